from unittest import mock

import numpy as np
import pytest

from npusim.ir import F32, I8, U8, Builder, DType
from npusim.kernels.elementwise.chains import CHAINS
from npusim.runtime import Executable
from npusim.runtime.lowering.registry import HOST_OPS
from npusim.runtime.planning import selection


def build(b, term, shapes):
    if term.number is not None:
        return b.scalar(term.number, DType(term.dtype))
    if term.terms:
        kind = next((kind for kind in HOST_OPS if kind == term.kind), term.kind)
        return b.op(kind, *(build(b, inner, shapes) for inner in term.terms), **term.attrs)
    return b.inputs.get(term.text) or b.input(term.text, shapes[term], term.dtype)


def layouts(chain):
    """Shapes for the operands: parameters by column, by row, for all, and mixed; then rows that fill no vector."""
    for rows, columns, repeating in [
        (50, 45, "c"),
        (7, 45, "r"),
        (7, 450, "a"),
        (7, 45, "cra"),
        (50, 3, "ca"),
    ]:
        small = [{"c": (columns,), "r": (rows, 1), "a": ()}[letter] for letter in repeating]
        yield {
            x: small[n % len(small)] if x.is_parameter or (n % 2 and len(small) > 1) else (rows, columns)
            for n, x in enumerate(chain.operands)
        }


@pytest.mark.parametrize("chain", CHAINS, ids=str)
def test_a_chain_is_used_and_gives_the_bits_of_its_ops(draw, monkeypatch, chain):
    rng, used = np.random.default_rng(0), []
    pattern = selection._pattern(chain).given(lambda m: not used.append(chain))
    for shapes in layouts(chain):
        b = Builder()
        graph = b.build({"y": build(b, chain, shapes)})
        inputs = {name: draw(rng, value.shape, value.dtype) for name, value in graph.inputs.items()}
        results = []
        for patterns in ([(chain, pattern)], []):
            monkeypatch.setattr(selection, "_patterns", lambda kind, dtype, patterns=patterns: patterns)
            results.append(Executable(graph).run(inputs)["y"].tobytes())
        assert results[0] == results[1]
    assert len(used) >= 5


def test_a_value_that_is_read_again_is_not_swallowed(agrees):
    b = Builder()
    x = b.input("x", (5, 40))
    kept, shared = b.mul(x, 3), b.mul(x, 5)
    twice = b.mul(x, 7)
    agrees(b.build({"twice": b.add(twice, twice)}))
    agrees(b.build({"kept": kept, "y": b.add(kept, x), "z": b.sub(b.add(shared, x), shared)}))


def test_a_chain_keeps_the_order_of_a_maximum_of_zeros():
    b = Builder()
    x, y = b.input("x", (3,)), b.input("y", (3,))
    outputs = {"chained": b.max(0, b.add(x, y)), "alone": b.max(0, x)}
    got = Executable(b.build(outputs)).run(dict.fromkeys("xy", np.full(3, -0.0, np.float32)))
    assert got["chained"].tobytes() == got["alone"].tobytes()


@pytest.mark.parametrize("dtype", [I8, U8])
def test_a_function_of_bytes_becomes_a_table_with_the_same_bits(dtype):
    def swish_of(codes):
        b = Builder()
        zero = b.scalar(3, dtype)
        x = b.dequantize_linear(b.input("x", codes.shape, dtype), b.scalar(0.05, F32), zero)
        gate = b.dequantize_linear(
            b.quantize_linear(b.sigmoid(x), b.scalar(0.01, F32), zero), b.scalar(0.01, F32), zero
        )
        graph = b.build({"y": b.quantize_linear(b.mul(x, gate), b.scalar(0.03, F32), zero)})
        return Executable(graph).run({"x": codes})["y"]

    every = np.arange(dtype.range[0], dtype.range[1] + 1).astype(dtype.numpy)
    picks = np.random.default_rng(0).integers(0, 256, (70, 83))
    direct = swish_of(every)  # too few to repay a table
    with mock.patch.object(selection, "_tabulated", wraps=selection._tabulated) as tabulated:
        np.testing.assert_array_equal(swish_of(every[picks]), direct[picks])
    assert tabulated.call_count == 1
    assert len(set(direct)) > 50


def test_a_sigmoid_keeps_its_bits_where_the_exponential_overflows_or_fades():
    x, results = np.float32([*np.linspace(-120, 120, 9601), -88.72283, -88.72284, np.inf, -np.inf]), []
    for apart in (False, True):
        b = Builder()
        power = b.exp(b.neg(b.input("x", x.shape)))
        outputs = {"y": b.div(1, b.add(power, 1)), **({"power": power} if apart else {})}
        results.append(Executable(b.build(outputs)).run({"x": x})["y"].tobytes())
    assert results[0] == results[1]
