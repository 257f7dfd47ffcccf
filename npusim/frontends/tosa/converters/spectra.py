"""Fourier transforms of images."""

from npusim.frontends.flatbuffer import Bool
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.operands import check_rank
from npusim.frontends.tosa.registry import converts
from npusim.ir import F32, Value, require
from npusim.ops.layout import joined, split, squeezed, unsqueezed


def _transformed(b: OperatorBuilder, *parts: Value) -> list[Value]:
    """The real and imaginary parts of the spectrum. That of a real image has only the first half of each row."""
    check_rank(parts[0], 3)
    _, height, width = parts[0].shape
    require(height.bit_count() == width.bit_count() == 1, "its height and width must be powers of 2")
    image = joined(b, [unsqueezed(b, part, [3]) for part in parts], 3)
    rows = b.dft(image, axis=2, length=width, onesided=len(parts) == 1)
    return [squeezed(b, part, [3]) for part in split(b, b.dft(rows, axis=1, length=height), 3, [1, 1])]


@converts("FFT2D", takes=(F32,))
def fft2d(
    b: OperatorBuilder, real: Value, imaginary: Value, *, inverse: Bool, local_bound: Bool
) -> list[Value]:
    # TOSA's inverse is not divided by the size, so it is the forward transform with the parts exchanged.
    return _transformed(b, imaginary, real)[::-1] if inverse else _transformed(b, real, imaginary)


@converts("RFFT2D", takes=(F32,))
def rfft2d(b: OperatorBuilder, x: Value, *, local_bound: Bool) -> list[Value]:
    return _transformed(b, x)
