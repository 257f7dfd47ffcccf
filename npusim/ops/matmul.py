"""Matrix products, and the conversions to and from the groupwise formats that they take."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from npusim.ir import F16, F32, I4, I8, I16, I32, I64, U8, Array, Data, DType, Op, TensorType, require
from npusim.ops.bounds.arithmetic import UNIT, Arithmetic, stretched
from npusim.ops.bounds.interval import Bound, Enclosure, as_bound
from npusim.ops.bounds.sums import summed
from npusim.ops.declare import ACCUMULATED, FREE, ROUNDED, SIMPLE, primitive
from npusim.ops.rules import broadcast_shapes, check_start
from npusim.ops.tiling.rules import BY_ELEMENT, TiledAxes, TilingRule, Window, aligned
from npusim.quant import INT8, Format, Quantised, quantise
from npusim.quant.encodings import ENCODINGS, Encoding
from npusim.quant.fixed_scales import power_scales

_conversion = partial(primitive, family="quantisation", cost=SIMPLE)

# Beside the sum itself: a zero point or offset, each operand's scale, and the accumulator that it starts from.
_EXTRA_STEPS = 4


def activation_format(group: int | None, encoding: Encoding = INT8) -> Format:
    """A format that `quantize` makes: symmetric, with f32 scales unless the encoding has its own."""
    return Format(encoding, group=None if encoding.scales else group, scale="f32")


def at_run_time(encoding: Encoding) -> bool:
    """Whether `quantize` makes an encoding: one that is rounded to, with a scale from each group alone."""
    return encoding.decoding != "table" and (encoding.scales is None or encoding.scales.kind == "power")


def run_time_encoding(name: str) -> Encoding | None:
    return ENCODINGS[name] if name in ENCODINGS and at_run_time(ENCODINGS[name]) else None


def _as_quantize_makes(format: Format) -> bool:
    return at_run_time(format.encoding) and format == activation_format(format.group, format.encoding)


def _quantize_type(x: TensorType, *, format: Format) -> TensorType:
    require(x.is_float, "expected a float tensor")
    require(
        _as_quantize_makes(format), "the format must be symmetric integers or floats, with f32 or MX scales"
    )
    return x.with_element(format)


def _quantize_bound(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Bound:
    """Codes times scales. A scale is one quotient; `x / scale` may also be a product with a reciprocal.
    So a code is uncertain only where `x / scale` is within a few roundings of a tie."""
    x, length = as_bound(operands[0]), op.result.shape[-1]
    format = op.result.type.format
    size, row, top = format.group_size(length), format.encoding, format.level_range[1]
    if not x.low.size:
        return x

    def per_group(sizes: Array) -> Array:
        peaks = np.maximum.reduceat(sizes, np.arange(0, length, size), axis=-1)
        scales = (
            power_scales(peaks, row) if row.scales else np.maximum(peaks / top, np.finfo(np.float32).tiny)
        )
        return np.repeat(scales.astype(np.float64), size, axis=-1)[..., :length]

    least = np.where((x.low <= 0) & (x.high >= 0), 0, np.minimum(np.abs(x.low), np.abs(x.high)))
    greatest = np.maximum(np.abs(x.low), np.abs(x.high))
    scales = stretched(Bound(per_group(least), per_group(greatest)), 2 * UNIT)
    steps = stretched(Bound.hull([end / scale for end in x.ends for scale in scales.ends]), 2 * UNIT)
    with np.errstate(invalid="ignore"):
        codes = [
            np.clip(np.rint(end), -top, top) if row.affine else row.levels[row.nearest(end)]
            for end in steps.ends
        ]
    bound = Bound.hull([code * scale for code in codes for scale in scales.ends])
    return bound.unless(~np.isfinite(scales.high))


_BY_GROUP = TilingRule(lambda op, result, _: [result if op.attrs["format"].group else (*result[:-1], None)])


@_conversion("quantize", rule=_quantize_type, ulps=1, bound=_quantize_bound, tiling=_BY_GROUP)
def _quantize(op: Op, x: Array) -> Quantised:
    """Quantises at run time: each group's scale is its largest magnitude over the greatest level, such as
    127, or for MX a power of two. Ties round to even."""
    return quantise(x, op.attrs["format"], "absmax")


def _dequantize_type(x: TensorType, *, to: DType = F32) -> TensorType:
    require(x.quantised and to.is_float, "it turns a quantised tensor into a float one")
    return x.with_element(to)


def _dequantize_bound(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Bound:
    return arithmetic.rounded(as_bound(operands[0]), op.result.dtype)


@_conversion("dequantize", rule=_dequantize_type, ulps=ROUNDED, bound=_dequantize_bound, tiling=BY_ELEMENT)
def _dequantize(op: Op, x: Quantised) -> Array:
    """The values that a quantised tensor stands for."""
    return x.dequantise()


def sums_codes(a: TensorType, b: TensorType) -> bool:
    """Whether a product of int8 rows sums each group's codes exactly. Any other dequantises its operands."""
    return a.quantised and b.quantised and a.format.encoding == INT8 and b.format.encoding.affine


def product_types(a: TensorType, b: TensorType, acc: DType, to: DType | None) -> tuple[DType, DType]:
    """The dtypes of the raw accumulator and of the result, for a product of these operands."""
    require(acc in (F32, F16), "acc must be f32 or f16")
    if a.element in (I8, U8):
        require(
            b.element in (I4, I8, U8) and to in (None, I32), "8-bit integers take i4, i8 or u8 and give i32"
        )
        return I32, I32
    if a.element is I16:
        require(b.element in (I4, I8, I16) and to in (None, I64), "i16 takes i4, i8 or i16 and gives i64")
        return I64, I64
    require(to is None or to.is_float, "to must be a float type")
    if a.quantised:
        require(b.quantised, "quantised activations need quantised weights")
        group = b.format.group
        fits = _as_quantize_makes(a.format) and a.format == activation_format(group, a.format.encoding)
        require(fits, "activations must be as quantize makes them, in b's groups unless they are MX")
        return (I32 if sums_codes(a, b) and not group else F32), to or F32
    require(a.is_float, "expected float, i8, u8, i16 or quantised operands")
    widens = a.element is F32 and b.is_float  # exact, so weights can stay as narrow as they are stored
    require(b.quantised or b.element is a.element or widens, "expected operands of one dtype; add a cast")
    return F32, to or a.dtype


def exact_product(a: Array, b: Array) -> Any:
    """`a @ b`. Integer products sum exactly in float64, where NumPy is far quicker than in integers."""
    if a.dtype.kind == "f":
        return a @ b
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)


def _matmul_type(
    a: TensorType,
    b: TensorType,
    start: TensorType | None = None,
    *,
    transpose_b: bool = False,
    acc: DType = F32,
    to: DType | None = None,
    raw: bool = False,
    resume: bool = False,
) -> TensorType:
    require(a.rank >= 2 and b.rank >= 2, "expected operands with at least two axes")
    require(not b.quantised or transpose_b, "quantised weights are [..., N, K], with transpose_b")
    k, n = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    require(a.shape[-1] == k, f"the rows of a have {a.shape[-1]!r} elements, but b expects {k!r}")
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], n)
    accumulator, result = product_types(a, b, acc, to)
    check_start(start, resume, TensorType(shape, accumulator))
    if a.quantised and accumulator is I32 and b.format.zero == "offset":
        require(
            not (raw or resume), "the offset needs the sum of a whole row, so this product cannot be tiled"
        )
    return TensorType(shape, accumulator if raw else result)


def _matmul_axes(op: Op, result: TiledAxes, summed: Window | None) -> list[TiledAxes]:
    (a, b), (m, n) = op.operands[:2], result[-2:]
    weights = (n, summed) if op.attrs["transpose_b"] else (summed, n)
    return [(*aligned(a, result[:-2], -2), m, summed), (*aligned(b, result[:-2], -2), *weights)]


def _matmul_sum(op: Op) -> tuple[int, int] | None:
    a, b = (x.type for x in op.operands[:2])
    whole_rows = a.quantised and (b.format.group, b.format.zero) == (None, "offset")
    return None if whole_rows else (a.shape[-1], 1)  # an offset multiplies the sum of a whole row


def product_bound(op: Op, operands: Sequence[Enclosure], arithmetic: Arithmetic) -> Bound:
    steps: Any
    if sums_codes(a := op.operands[0].type, op.operands[1].type):
        steps = 2 * a.format.groups(a.shape[-1])  # codes sum exactly
    else:  # Adding a zero is exact, so a sparse row has a tight bound.
        rows = as_bound(operands[0])
        steps = np.count_nonzero((rows.low != 0) | (rows.high != 0), axis=-1, keepdims=True)
    return summed(op, operands, arithmetic, steps + _EXTRA_STEPS, op.attrs["acc"])


@primitive(
    "matmul",
    "matrix",
    _matmul_type,
    ulps=ACCUMULATED,
    bound=product_bound,
    tiling=TilingRule(
        _matmul_axes, summed=_matmul_sum, names=lambda rank: [*(f"b{i}" for i in range(rank - 2)), "m", "n"]
    ),
    cost=FREE,
    macs=lambda op, shapes: prod(shapes[0]) * shapes[1][-1],
)
def _matmul(op: Op, a: Data, b: Data, start: Array | None = None) -> Any:
    """`a @ b` over broadcast batch axes, with `b` as `[N, K]` if `transpose_b`. Floats are summed in order of
    k by fused multiply-adds that round to `acc`. i8 or u8 times i4, i8 or u8 gives i32, and i16
    times i4, i8 or i16 gives i64, the wide accumulator. `b` may be a half type beside an f32 `a`. It may also be
    quantised, and then `a` may be too. The result has the dtype `to`, by default that of `a`, or f32 if `a`
    is quantised."""
    if (
        isinstance(a, Quantised)
        and isinstance(b, Quantised)
        and b.format.group is None
        and sums_codes(*(x.type for x in op.operands[:2]))
    ):
        return _per_channel(op, a, b, start)
    left, right = (x.dequantise() if isinstance(x, Quantised) else x for x in (a, b))
    product = exact_product(left, right.swapaxes(-1, -2) if op.attrs["transpose_b"] else right)
    return product if start is None else start + product


def _per_channel(op: Op, a: Quantised, b: Quantised, start: Array | None) -> Any:
    """With one scale a row the accumulator is an integer, and the scales apply after the last tile."""
    codes, weights, zeros = a.unpacked_codes(), b.unpacked_codes().astype(np.int16), b.unpacked_zeros()
    if zeros is not None and b.format.zero == "point":
        weights = weights - zeros
    dots = exact_product(codes, weights.mT) + (0 if start is None else start)
    if op.attrs["raw"]:
        return dots
    scaled = dots * b.scales.astype(np.float64).mT
    if zeros is not None and b.format.zero == "offset":
        scaled = scaled + codes.sum(axis=-1, keepdims=True) * zeros.astype(np.float64).mT
    return scaled * a.scales
