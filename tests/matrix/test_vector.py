import ml_dtypes
import numpy as np
import pytest

from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.jit import emitted
from npusim.kernels.codegen.transpose import transpose
from npusim.kernels.codegen.vector import BF16, F16, F32, I32, Val
from npusim.kernels.isa.portable import PORTABLE


def convert(values, source, target, dtype, portable):
    def kernel(e: Emitter, x: Val, y: Val, length: Val) -> None:
        e = Emitter(e.builder, PORTABLE, e.chunk.ir, e.scratch.ir) if portable else e
        for i in e.range(0, length, e.lanes):
            part = (e.pointer(x, source) + i).load(e.lanes, length - i)
            (e.pointer(y, target) + i).store(part.to(target), length - i)

    kernel.__name__ = f"convert({source.name}, {target.name}, {portable})"
    result = np.full(len(values) + 1, 7, dtype)
    emitted(kernel).run(1, x=values.ctypes.data, y=result.ctypes.data, length=len(values))
    assert result[-1] == 7, "a ragged store went past its count"
    return result[:-1]


def assert_same_numbers(got, expected):
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("kind", "dtype"), [(F16, np.float16), (BF16, ml_dtypes.bfloat16)])
@np.errstate(all="ignore")
def test_every_half_and_every_tie_converts_as_numpy_does(kind, dtype, portable):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    singles = halves.astype(np.float32)
    assert_same_numbers(convert(halves, kind, F32, np.float32, portable), singles)

    ties = np.append(singles[:-1] / 2 + singles[1:] / 2, np.float32([65520, 3.4e38]))
    probes = np.concatenate([singles, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_same_numbers(convert(probes, F32, kind, dtype, portable), probes.astype(dtype))


@pytest.mark.parametrize("side", [4, 8, 16])
def test_transpose(side):
    def kernel(e: Emitter, square: Val) -> None:
        rows = [e.pointer(square, I32) + i * side for i in range(side)]
        for row, column in zip(rows, transpose([row.load(side) for row in rows])):
            row.store(column)

    kernel.__name__ = f"transpose({side})"
    square = np.arange(side * side, dtype=np.int32).reshape(side, side)
    expected = square.T.copy()
    emitted(kernel).run(1, square=square.ctypes.data)
    np.testing.assert_array_equal(square, expected)
