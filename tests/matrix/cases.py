"""Random operands, and one op run on the kernels or on the reference."""

import numpy as np
from hypothesis import strategies as st

from npusim import ops
from npusim.ir import Builder, DType, TensorType
from npusim.quant import Format, Quantised
from npusim.runtime import Executable
from npusim.testing import drawing

EPSILON = 2.0**-24
seeds = st.integers(0, 2**16).map(np.random.default_rng)
formats = drawing.formats([None, 2, 6, 16, 32, 64, 128, 300])


def draw(rng, shape, element="f32"):
    """Normal floats, or integers and codes from their whole range."""
    if isinstance(element, Format):
        low, high = element.code_range
        groups = (*shape[:-1], element.groups(shape[-1]))
        zeros = {
            "none": None,
            "point": rng.integers(low, high + 1, groups),
            "offset": rng.normal(size=groups),
        }
        codes, scales = rng.integers(low, high + 1, shape), rng.normal(size=groups) / high
        if not element.encoding.affine:
            codes = np.where(np.isfinite(element.encoding.levels)[codes], codes, 0)
        return Quantised.from_codes(element, codes, scales, zeros[element.zero])
    dtype = DType(element)
    if dtype.is_float:
        return np.asarray(rng.normal(size=shape)).astype(dtype.numpy)
    return np.asarray(rng.integers(*dtype.range, shape, endpoint=True)).astype(dtype.numpy)


def one_op(kind, operands, constant=(), **attrs):
    """A graph of one op, and its inputs. The operands at the positions in `constant` are weights."""
    b, inputs, values = Builder(), {}, []
    for position, data in enumerate(operands):
        if position in constant:
            values.append(b.constant(data))
        else:
            inputs[f"x{position}"] = data
            values.append(b.input(f"x{position}", data.shape, TensorType.of(data).element))
    return b.build({"y": b.op(kind, *values, **attrs)}), inputs


def run(kind, *operands, constant=(), threads=2, **attrs):
    graph, inputs = one_op(kind, operands, constant, **attrs)
    return Executable(graph).run(inputs, threads)["y"]


def reference(kind, *operands, **attrs):
    return ops.evaluate(*one_op(kind, operands, **attrs))["y"]


def magnitudes(data):
    """What the terms of a sum can reach: an offset may cancel the scaled code that it is added to."""
    if not isinstance(data, Quantised):
        return np.abs(data.astype(np.float64))
    if data.format.zero != "offset":
        return np.abs(data.dequantise())
    plain = Quantised(data.format, data.length, data.codes, data.scales, np.zeros_like(data.zeros))
    return np.abs(plain.dequantise()) + np.abs(data.dequantise() - plain.dequantise())


def assert_within(got, expected, bound):
    assert got.shape == expected.shape
    excess = np.abs(got.astype(np.float64) - expected) - bound
    assert (excess <= 0).all(), f"off by {excess.max()} more than the bound"


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()
