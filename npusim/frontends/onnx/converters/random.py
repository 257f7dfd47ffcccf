"""Random ops. Their numbers are drawn once, at import, so every run of a model gives the same values.

With a seed they are those of ONNX Runtime's first run on Linux: C++'s `minstd_rand0`, and libstdc++'s
distributions. Without one, the name of the node's output is the seed.
"""

from zlib import crc32

import numpy as np

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.registry import Ints, converts
from npusim.ir import F32, I32, Array, DType, TensorType, Value, require
from npusim.ops.idioms import reshaped, sliced, widened
from npusim.ops.layout import unsqueezed

_MULTIPLIER, _MODULUS = 16807, 2**31 - 1


def _uniform(b: NodeBuilder, seed: float | None, count: int) -> Array:
    """The generator's first numbers, from 0 to just below 1."""
    start = crc32(b.outputs[0].encode()) if seed is None else int(seed) % 2**32
    states = np.array([(start % _MODULUS or 1) * _MULTIPLIER % _MODULUS], np.int64)
    while len(states) < count:
        states = np.append(states, states * pow(_MULTIPLIER, len(states), _MODULUS) % _MODULUS)
    numbers: Array = np.minimum(
        (states[:count] - 1).astype(np.float32) / np.float32(2**31), np.float32(1 - 2**-24)
    )
    return numbers


def _size(b: NodeBuilder, shape: Ints) -> int:
    b.reserve(size := TensorType(shape, F32).size)
    return size


@converts("RandomUniform")
def random_uniform(
    b: NodeBuilder,
    *,
    shape: Ints,
    dtype: DType = F32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    """Drawn once, at import."""
    numbers = _uniform(b, seed, _size(b, shape)) * np.float32(high - low) + np.float32(low)
    return b.table(numbers.reshape(shape), dtype)


@converts("RandomNormal")
def random_normal(
    b: NodeBuilder,
    *,
    shape: Ints,
    dtype: DType = F32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    """Drawn once, at import."""
    size = _size(b, shape)
    # The polar method makes two numbers of each point that falls in the unit circle, as 79% do.
    points = 2 * _uniform(b, seed, 2 * (size * 3 // 4 + 64)).reshape(-1, 2) - 1
    squares = points[:, :1] ** 2 + points[:, 1:] ** 2
    kept = (squares[:, 0] > 0) & (squares[:, 0] <= 1)
    numbers = points[kept, ::-1] * np.sqrt(-2 * np.log(squares[kept].astype(np.float64)) / squares[kept])
    return b.table(numbers.ravel()[:size].reshape(shape) * scale + mean, dtype)


@converts("RandomUniformLike", type_only=0)
def random_uniform_like(
    b: NodeBuilder,
    x: Value,
    *,
    dtype: DType | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    """Drawn once, at import."""
    return random_uniform(b, shape=x.shape, dtype=dtype or x.dtype, low=low, high=high, seed=seed)


@converts("RandomNormalLike", type_only=0)
def random_normal_like(
    b: NodeBuilder,
    x: Value,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    """Drawn once, at import."""
    return random_normal(b, shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@converts("Bernoulli")
def bernoulli(b: NodeBuilder, x: Value, *, dtype: DType | None = None, seed: float | None = None) -> Value:
    """The thresholds are drawn once, at import."""
    return b.convert(b.lt(random_uniform(b, shape=x.shape, seed=seed), widened(b, x)), dtype or x.dtype)


@converts("Multinomial")
def multinomial(
    b: NodeBuilder, x: Value, *, dtype: DType = I32, sample_size: int = 1, seed: float | None = None
) -> Value:
    """The thresholds are drawn once, at import."""
    require(x.rank == 2 and x.shape[1], f"expected a row of classes for each batch entry, not {x.type}")
    shape = (x.shape[0], sample_size)
    # ONNX Runtime draws doubles, and the second number of each pair gives their leading digits.
    thresholds = b.table(_uniform(b, seed, 2 * _size(b, shape))[1::2].reshape(*shape, 1), F32)
    totals = unsqueezed(b, b.cumsum(b.softmax(widened(b, x)), axis=1), [1])
    passed = b.le(totals, b.mul(thresholds, sliced(b, totals, -1, x.shape[1] - 1, 1)))
    return b.convert(reshaped(b, b.reduce(b.cast(passed, to=I32), kind="sum", axis=-1), shape), dtype)
