"""Fourier transforms, as products with tables of sines and cosines, and the parts of complex numbers."""

import numpy as np

from npusim.errors import NpusimError
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.registry import Ints, converts
from npusim.frontends.tflite.tensors import Complex, Tensor
from npusim.ir import F32, Value
from npusim.ops.layout import cropped, table


def _waves(b: OperatorBuilder, frequencies: int, samples: int, period: int) -> Complex:
    b.reserve(2 * frequencies * samples)
    angles = np.outer(np.arange(frequencies), np.arange(samples)) % period * (-2 * np.pi / period)
    return Complex(table(b, np.cos(angles), F32), table(b, np.sin(angles), F32))


@converts("RFFT2D", takes=(F32,))
def rfft2d(b: OperatorBuilder, x: Tensor, fft_length: Ints) -> Complex:
    """It is costed as matrix products."""
    height, width = fft_length
    rows, columns = map(min, x.shape[-2:], fft_length)
    kept = cropped(b, x.value, [*map(range, x.shape[:-2]), range(rows), range(columns)])
    real, imaginary = (
        b.matmul(kept, wave, transpose_b=True) for wave in _waves(b, width // 2 + 1, columns, width)
    )
    if height == 1:
        return Complex(real, imaginary)
    cos, sin = _waves(b, height, rows, height)
    return Complex(
        b.sub(b.matmul(cos, real), b.matmul(sin, imaginary)),
        b.add(b.matmul(cos, imaginary), b.matmul(sin, real)),
    )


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
