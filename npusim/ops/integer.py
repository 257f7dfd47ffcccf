"""Composites for models that carry their scales and zero points as separate tensors."""

from functools import reduce
from math import prod

from npusim.ir import F32, I4, I8, I16, I32, U4, U8, U16, Builder, DType, Shape, Value, require
from npusim.ops.declare import composite, composite_with
from npusim.ops.idioms import reduced, reshaped, widened


@composite_with(fixed=("scale", "zero"))
def quantize_linear(b: Builder, x: Value, scale: Value, zero: Value) -> Value:
    """`round(x / scale) + zero`, saturated to the integer dtype of `zero`. Ties round to even."""
    require(zero.dtype.is_integer, "expected an integer zero point")
    steps = b.round(b.div(b.convert(x, F32), widened(b, scale)))
    return b.cast(b.add(steps, b.cast(zero, to=F32)), to=zero.dtype)


@composite_with(fixed=("x", "scale", "zero"))
def dequantize_linear(b: Builder, x: Value, scale: Value, zero: Value | None = None) -> Value:
    """`(x - zero) * scale`, in the dtype of `scale`."""
    require(
        x.dtype.is_integer and (zero is None or zero.dtype is x.dtype), "expected codes and zero of one type"
    )
    codes = b.convert(x, F32)
    if zero is not None:
        codes = b.sub(codes, b.convert(zero, F32))
    return b.convert(b.mul(codes, widened(b, scale)), scale.dtype)


@composite
def dynamic_quantize_linear(b: Builder, x: Value, *, to: DType = U8) -> tuple[Value, Value, Value]:
    """Spreads the range of the whole tensor, with 0 included, over u8. Gives the codes, the f32 scale and
    the zero point. A tensor of zeros gets the scale 1. With `to = i8`, codes and zero point are 128 lower."""
    require(to in (U8, I8), "to must be u8 or i8")
    wide = widened(b, x)
    least, greatest = (
        b.op(kind, reshaped(b, reduced(b, wide, kind, range(x.rank)), ()), 0) for kind in ("min", "max")
    )
    step = b.div(b.sub(greatest, least), 255)
    scale = b.select(b.eq(step, 0), 1, step)
    zero = b.cast(b.round(b.div(b.neg(least), scale)), to=U8)
    if to is I8:
        zero = _shifted(b, zero)
    return b.quantize_linear(wide, scale, zero), scale, zero


@composite_with(fixed=("scales",))
def rescale(b: Builder, x: Value, *scales: Value, to: DType = F32) -> Value:
    """Integer sums times the product of float scales, all in f32."""
    require(
        scales and x.dtype.is_integer and to.is_float, "expected integers, at least one scale and a float to"
    )
    return b.convert(b.mul(b.cast(x, to=F32), reduce(b.mul, [widened(b, scale) for scale in scales])), to)


_SIGNED = {U4: I4, U8: I8, U16: I16}


def _shifted(b: Builder, x: Value) -> Value:
    signed = _SIGNED[x.dtype]
    return b.cast(b.sub(b.cast(x, to=I32), -signed.range[0]), to=signed)


def as_signed(b: Builder, x: Value, zero: Value) -> tuple[Value, Value]:
    """Signed codes, and their zero point as i32. Unsigned ones drop by half their range, and so must that."""
    fits = x.dtype.is_integer and x.dtype.bits <= 16 and zero.dtype is x.dtype
    require(fits, "expected codes of up to 16 bits, and zero points like them")
    wide = b.cast(zero, to=I32)
    if x.dtype not in _SIGNED:
        return x, wide
    return _shifted(b, x), b.sub(wide, 1 << x.dtype.bits - 1)


def _sums(b: Builder, x: Value, axis: int, to: DType) -> Value:
    return b.reduce(b.cast(x, to=to), kind="sum", axis=axis)


@composite
def matmul_integer(b: Builder, x: Value, w: Value, x_zero: Value, w_zero: Value) -> Value:
    """`(x - x_zero) @ (w - w_zero)`, in i32 for 8-bit `x` and i64 for 16-bit. A zero point is a scalar, or has
    one entry for each row of `x` (`[..., M, 1]`) or each column of `w` (`[..., 1, N]`, or `[N]`)."""
    require(x_zero.shape[-1:] in ((), (1,)), "x_zero must be the same along a row")
    require(w_zero.shape[-2:-1] in ((), (1,)), "w_zero must be the same along a column")
    (x, x_zero), (w, w_zero) = as_signed(b, x, x_zero), as_signed(b, w, w_zero)
    product = b.matmul(x, w)
    x_zero, w_zero = (b.convert(zero, product.dtype) for zero in (x_zero, w_zero))
    columns = b.sub(_sums(b, w, -2, product.dtype), b.mul(w_zero, x.shape[-1]))
    result = b.sub(b.sub(product, b.mul(x_zero, columns)), b.mul(_sums(b, x, -1, product.dtype), w_zero))
    require(result.shape == product.shape, "the zero points must broadcast to the product")
    return result


@composite
def conv_integer(
    b: Builder,
    x: Value,
    w: Value,
    x_zero: Value,
    w_zero: Value | None = None,
    *,
    strides: Shape,
    pads: Shape,
    dilations: Shape,
    groups: int = 1,
) -> Value:
    """`conv(x - x_zero, w - w_zero)`, in the dtypes of `matmul_integer`. `x_zero` is a scalar; `w_zero` is one
    too, or has an entry for each filter."""
    require(x_zero.rank == 0, "x_zero must be a scalar")
    place = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    signed, x_zero = as_signed(b, x, x_zero)
    fill = b.cast(x_zero, to=signed.dtype)  # so that padding stands for 0
    filters, wide_zero = as_signed(b, w, w_zero or b.scalar(0, w.dtype))
    result = b.conv(signed, filters, fill, **place)
    per_filter = (w.shape[0], *[1] * (x.rank - 2))
    x_zero, wide_zero = (b.convert(zero, result.dtype) for zero in (x_zero, wide_zero))
    rows = b.reshape(filters, shape=(w.shape[0], prod(w.shape[1:])))
    totals = b.reshape(_sums(b, rows, 1, result.dtype), shape=per_filter)
    if w_zero is not None or w.dtype in _SIGNED:
        wide_zero = reshaped(b, wide_zero, per_filter if wide_zero.type.size > 1 else ())
        totals = b.sub(totals, b.mul(wide_zero, prod(w.shape[1:])))
        result = _less_window_sums(
            b, result, b.conv(signed, _ones(b, (groups, *w.shape[1:]), I8), fill, **place), wide_zero
        )
    return b.sub(result, b.mul(totals, x_zero))


def _ones(b: Builder, shape: Shape, dtype: DType) -> Value:
    return b.broadcast(b.scalar(1, dtype), shape=shape)


def _less_window_sums(b: Builder, result: Value, sums: Value, zero: Value) -> Value:
    """Takes from each filter's result its zero point times the window sums of its group."""
    batch, groups, *positions = sums.shape
    grouped = (batch, groups, result.shape[1] // groups, *positions)
    spread = b.broadcast(b.reshape(sums, shape=(batch, groups, 1, *positions)), shape=grouped)
    return b.sub(result, b.mul(b.reshape(spread, shape=result.shape), zero))
