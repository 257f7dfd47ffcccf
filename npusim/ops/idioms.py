"""Short sequences of ops that decompositions, frontends and passes all need."""

from collections.abc import Sequence
from math import prod

from npusim.ir import F32, I32, Builder, DType, Extent, Value, require


def widened(b: Builder, x: Value, acc: DType = F32) -> Value:
    """A float tensor in the type that a composite computes in. Nothing is narrowed on the way in."""
    require(x.type.is_float and acc.is_float, "expected a float tensor")
    return x if x.dtype is F32 else b.convert(x, acc)


def log1p(b: Builder, x: Value) -> Value:
    """`log(1 + x)` for finite `x`, corrected for what the sum rounds away."""
    rounded = b.add(x, 1)
    return b.add(b.log(rounded), b.div(b.sub(x, b.sub(rounded, 1)), rounded))


def expm1(b: Builder, x: Value) -> Value:
    """`exp(x) - 1` for `x` below 1. Written with tanh, it keeps its precision near 0, where that cancels."""
    half = b.tanh(b.mul(x, 0.5))
    return b.div(b.add(half, half), b.sub(1, half))


def times(b: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else b.mul(x, factor)


def reshaped(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else b.reshape(x, shape=shape)


def sliced(b: Builder, x: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
    """A slice of one axis."""
    starts, sizes, steps = [0] * x.rank, list(x.shape), [1] * x.rank
    starts[axis], sizes[axis], steps[axis] = start, size, step
    return b.slice(x, starts=starts, sizes=sizes, steps=steps)


def size_of(b: Builder, size: int) -> Value:
    """The number of valid entries of an axis, as an i32 scalar."""
    return b.extent(of=size) if isinstance(size, Extent) else b.scalar(size, I32)


def reduced(b: Builder, x: Value, kind: str, axes: Sequence[int], acc: DType = F32) -> Value:
    """Reduces several axes, each to size 1. Neighbouring axes are merged and reduced as one."""
    if not x.rank or not axes:
        return x
    first, last = min(axes), max(axes)
    merged = x.shape[first : last + 1]
    if 1 < len(axes) == len(merged) and not any(isinstance(size, Extent) for size in merged):
        flat = b.reshape(x, shape=(*x.shape[:first], prod(merged), *x.shape[last + 1 :]))
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return b.reshape(b.reduce(flat, kind=kind, axis=first, acc=acc), shape=shape)
    for axis in sorted(axes, reverse=True):
        x = b.reduce(x, kind=kind, axis=axis, acc=acc)
    return x


def averaged(b: Builder, x: Value, axes: Sequence[int], acc: DType = F32) -> Value:
    """The sum over axes divided by their size. The quotient is taken in f32, where any size is finite."""
    sizes = [x.shape[axis] for axis in axes] if x.rank else []
    count = b.scalar(prod(size for size in sizes if not isinstance(size, Extent)), F32)
    for size in sizes:
        if isinstance(size, Extent):
            count = b.mul(count, b.cast(size_of(b, size), to=F32))
    return b.convert(b.div(b.convert(reduced(b, x, "sum", axes, acc), F32), count), x.dtype)


def floor_remainder(b: Builder, x: Value, y: Value) -> Value:
    """The remainder with the sign of the divisor."""
    rest = b.rem(x, y)
    is_zero, negative = b.eq(rest, 0), b.lt(y, 0)
    signed = b.select(b.xor(b.lt(rest, 0), negative), b.add(rest, y), rest)
    zero = b.select(negative, b.scalar(-0.0, x.dtype), b.scalar(0, x.dtype)) if x.type.is_float else rest
    return b.select(is_zero, zero, signed)
