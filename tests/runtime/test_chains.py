import numpy as np
import pytest

from npusim.ir import Builder, DType
from npusim.kernels.elementwise.chains import CHAINS
from npusim.runtime import Executable
from npusim.runtime.planning import region


def build(b, term, operands):
    dtype = DType(term.dtype)
    if isinstance(term.kind, float):
        return b.scalar(term.kind, dtype)
    if not term.terms:
        # Some operands repeat along the rows or the columns.
        shape = [(7, 45), (45,), (7, 45), (7, 1)][len(operands) % 4 if dtype.bits > 8 else 0]
        return operands.get(term.kind) or operands.setdefault(term.kind, b.input(term.kind, shape, dtype))
    values = [build(b, inner, operands) for inner in term.terms]
    return b.cast(*values, to=dtype) if term.kind == "cast" else b.op(term.kind, *values)


@pytest.mark.parametrize("text", CHAINS)
def test_a_chain_is_used_and_gives_the_bits_of_its_ops(draw, monkeypatch, text):
    b, rng, used = Builder(), np.random.default_rng(0), []
    graph = b.build({"y": build(b, CHAINS[text], {})})
    inputs = {name: draw(rng, value.shape, value.dtype) for name, value in graph.inputs.items()}
    chained = region.chained

    def noting(program):
        program = chained(program)
        used.extend(node.kind for node in program)
        return program

    monkeypatch.setattr(region, "chained", noting)
    together = Executable(graph).run(inputs)["y"]
    monkeypatch.setattr(region, "chained", list)
    assert used == [text]
    assert together.tobytes() == Executable(graph).run(inputs)["y"].tobytes()


def test_a_value_that_is_read_again_is_not_swallowed(agrees):
    b = Builder()
    x = b.input("x", (5, 40))
    kept, shared = b.mul(x, 3), b.mul(x, 5)
    agrees(b.build({"kept": kept, "y": b.add(kept, x), "z": b.sub(b.add(shared, x), shared)}))
