"""Fourier transforms, and the parts of complex numbers."""

from npusim.errors import NpusimError
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.registry import Ints, converts
from npusim.frontends.tflite.tensors import Complex, Tensor
from npusim.ir import F32, Value
from npusim.ops.layout import split, squeezed, unsqueezed


@converts("RFFT2D", takes=(F32,))
def rfft2d(b: OperatorBuilder, x: Tensor, fft_length: Ints) -> Complex:
    height, width = fft_length
    spectrum = b.dft(unsqueezed(b, x.value, [-1]), axis=-2, length=width, onesided=True)
    if (height, x.shape[-2]) != (1, 1):
        spectrum = b.dft(spectrum, axis=-3, length=height)
    return Complex(*(squeezed(b, part, [-1]) for part in split(b, spectrum, -1, (1, 1))))


def _parts(x: Tensor) -> Complex:
    if x.imaginary is None:
        raise NpusimError("its input must be complex")
    return Complex(x.value, x.imaginary)


@converts("REAL", complexes="takes")
def real(b: OperatorBuilder, x: Tensor) -> Value:
    return _parts(x).real


@converts("IMAG", complexes="takes")
def imag(b: OperatorBuilder, x: Tensor) -> Value:
    return _parts(x).imaginary


@converts("COMPLEX_ABS", complexes="takes")
def complex_abs(b: OperatorBuilder, x: Tensor) -> Value:
    return b.sqrt(b.add(*(b.mul(part, part) for part in _parts(x))))
