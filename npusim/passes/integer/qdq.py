"""Graphs that dequantise, compute in float and quantise again become graphs that compute on the codes."""

from npusim.ir import F32, I8, Builder, Graph, Op, Value
from npusim.ir.rewrite import Match, constant, either, number, op, rule
from npusim.ops.folding import is_zero, repeated
from npusim.ops.groupwise import Grouped
from npusim.ops.idioms import reshaped
from npusim.passes.base import Context, Pass
from npusim.passes.integer.batch_norm import BATCH_NORM
from npusim.passes.integer.imported import FOR_FIXED_POINT, absorb_coded_padding, takes_fixed_point
from npusim.passes.simplify import TIDYING

_DECODED = op("dequantize_linear", shared=True)


def _keeps_shape(dequantize: Op) -> bool:
    return dequantize.operands[0].shape == dequantize.result.shape


def _is_whole(product: Op) -> bool:
    return product.attrs["acc"] is F32 and not (product.attrs["raw"] or product.attrs["resume"])


_X, _W = (_DECODED.where(_keeps_shape).named(name) for name in "xw")


def _varies(dequantize: Op, axis: int) -> bool:
    """Whether the scale or the zero point changes along an axis."""
    from_end = axis % dequantize.result.rank - dequantize.result.rank
    return any(x.rank >= -from_end and x.shape[from_end] != 1 for x in dequantize.operands[1:])


def _per_tensor(dequantize: Op) -> bool:
    return all(x.type.size == 1 for x in dequantize.operands[1:])


def _at_rank(b: Builder, x: Value, rank: int) -> Value:
    return reshaped(b, x, (1,) * (rank - x.rank) + x.shape)


def _parameters(b: Builder, dequantize: Op) -> list[Value]:
    """The scale, and the zero point unless it is known to be 0. One number becomes a scalar."""
    _, scale, *zero = dequantize.operands
    kept = [scale, *(point for point in zero if not is_zero(point))]
    return [reshaped(b, x, ()) if x.type.size == 1 else x for x in kept]


def _permuted(b: Builder, dequantize: Op, perm: tuple[int, ...]) -> list[Value]:
    """The operands that give the transposed result."""
    operands = (dequantize.operands[0], *_parameters(b, dequantize))
    return [b.transpose(_at_rank(b, x, len(perm)), perm=perm) if x.rank else x for x in operands]


def _commutes(m: Match) -> str | None:
    dequantize, attrs = m.op("x"), m.root.attrs
    if not (
        _per_tensor(dequantize)
        or m.root.kind == "transpose"
        or (m.root.kind, attrs.get("axis")) == ("gather", 0)
    ):
        return "the scale varies along an axis that it changes"
    if m.root.kind != "pool":
        return None
    if not (number(dequantize.operands[1]) or 0) > 0:
        return "the scale is not known to be positive"
    if dequantize.operands[0].dtype.bits < 8:
        return "4-bit codes cannot be compared"
    if max(attrs["pads"]) >= min(attrs["window"]) or max(attrs["dilations"]) > 1:
        return "a window may hold nothing but padding"
    return None


_MOVES = either(
    op(("reshape", "transpose", "slice"), _X),
    op("pool", _X, kind="max"),
    op("gather", _X, "indices"),
    op("resize", _X, mode="nearest", region=()),
)


@rule(_MOVES, _commutes)
def move_codes(b: Builder, m: Match) -> Value:
    """What only selects elements does so among the codes, which are then dequantised."""
    dequantize, rank = m.op("x"), m["x"].rank
    if m.root.kind == "transpose":
        return b.dequantize_linear(*_permuted(b, dequantize, m.root.attrs["perm"]))

    def moved(x: Value) -> Value:
        return b.emit(m.root.kind, (x, *m.root.operands[1:]), m.root.attrs).result

    def following(x: Value) -> Value:
        """Only a gather of rows has parameters that are not scalars."""
        if not x.rank or x.rank < rank:
            return x
        return reshaped(b, x, x.shape[1:]) if x.shape[0] == 1 else moved(x)

    return b.dequantize_linear(moved(dequantize.operands[0]), *map(following, _parameters(b, dequantize)))


def _same_codes(m: Match) -> str | None:
    codes, scale, *zero = m.op("x").operands
    step, point = number(scale), number(zero[0]) if zero else 0
    if scale is m["scale"] and scale.recipe and step is None and scale.rank == 0:
        step = 1.0  # one that calibration will give
    elif step is None or step != number(m["scale"]):
        return "the scales are not the same number"
    if m["zero"] not in zero and (point is None or point != number(m["zero"])):
        return "the zero points are not the same number"
    if codes.type != m.root.result.type:
        return "the codes change their type"
    if scale.dtype is not F32 or codes.dtype.bits > 16 or not 1e-30 < abs(step) < 1e30:
        return "rounding may change a code on the way"
    return None


@rule(op("quantize_linear", _X, "scale", "zero"), _same_codes)
def drop_requantise(b: Builder, m: Match) -> Value:
    """Quantising what was just dequantised in the same way gives back the codes."""
    return m.op("x").operands[0]


_MAX_TERMS = 2**31 // 255**2  # products of 8-bit differences that are sure to fit an i32 sum


def _fits_integers(m: Match, terms: int) -> str | None:
    x, w = (m.op(side).operands[0].dtype.bits for side in "xw")
    if x not in (8, 16) or w > x:
        return "the input's codes do not have 8 or 16 bits, and at least as many as the weights'"
    return f"a sum of {terms} products could overflow i32" if x == 8 and terms > _MAX_TERMS else None


def _depth_axis(matmul: Op) -> int:
    return -1 if matmul.attrs["transpose_b"] else -2


def _matmul_fits(m: Match) -> str | None:
    if _varies(m.op("x"), -1) or _varies(m.op("w"), _depth_axis(m.root)):
        return "a scale changes within a sum"
    return _fits_integers(m, m["x"].shape[-1])


def _zero_of(b: Builder, codes: Value, zero: list[Value]) -> Value:
    return zero[0] if zero else b.scalar(0, codes.dtype)


@rule(op("matmul", _X, _W).where(_is_whole), _matmul_fits)
def integer_matmul(b: Builder, m: Match) -> Value:
    """A product of two dequantised tensors multiplies their codes, and scales the sums."""
    rank = m["w"].rank
    x, (x_scale, *x_zero) = m.op("x").operands[0], _parameters(b, m.op("x"))
    last_two = (rank - 1, rank - 2) if m.root.attrs["transpose_b"] else (rank - 2, rank - 1)
    w, w_scale, *w_zero = _permuted(b, m.op("w"), (*range(rank - 2), *last_two))
    zeros = _zero_of(b, x, x_zero), _zero_of(b, w, w_zero)
    sums = b.emit("matmul_integer", (x, w, *zeros), {}, name=m.root.name).result
    return b.rescale(sums, x_scale, w_scale, to=m.root.result.dtype)


def _conv_fits(m: Match) -> str | None:
    w = m["w"]
    if not _per_tensor(m.op("x")) or any(_varies(m.op("w"), axis) for axis in range(1, w.rank)):
        return "a scale changes within a sum"
    return _fits_integers(m, w.type.size // max(w.shape[0], 1))


@rule(op("conv", _X, _W).where(_is_whole), _conv_fits)
def integer_conv(b: Builder, m: Match) -> Value:
    """A convolution of two dequantised tensors works on their codes, and scales the sums."""
    x, (x_scale, *x_zero) = m.op("x").operands[0], _parameters(b, m.op("x"))
    w, (w_scale, *w_zero) = m.op("w").operands[0], _parameters(b, m.op("w"))
    place = {name: m.root.attrs[name] for name in ("strides", "pads", "dilations", "groups")}
    sums = b.emit("conv_integer", (x, w, _zero_of(b, x, x_zero), *w_zero), place, name=m.root.name).result
    return b.rescale(sums, x_scale, reshaped(b, w_scale, w_scale.shape[:-1]), to=m.root.result.dtype)


def _is_stored_matrix(dequantize: Op) -> bool:
    codes = dequantize.operands[0]
    return codes.rank == 2 and codes.dtype.bits <= 8 and all(x.recipe for x in dequantize.operands)


def _one_group_a_row(m: Match) -> str | None:
    if _varies(m.op("w"), _depth_axis(m.root)):
        return "a scale changes within a sum"
    return None if m["input"].type.is_float else "its input is not float"


@rule(op("matmul", "input", _W.where(_is_stored_matrix)).where(_is_whole), _one_group_a_row)
def channelwise_weights(b: Builder, m: Match) -> Value:
    """Weights with a scale for each output stay packed, also where the input is float."""
    dequantize = m.op("w")
    codes, *parameters = (x.recipe for x in dequantize.operands if x.recipe)
    if len(parameters) > 1 and is_zero(dequantize.operands[2]):
        parameters.pop()
    rows = codes if m.root.attrs["transpose_b"] else codes.transpose((1, 0))
    column = (rows.type.shape[0], 1)
    per_row = [x.reshape(column) if x.type.size == column[0] else repeated(x, column) for x in parameters]
    weights = b.constant(Grouped(None, rows, *per_row), dequantize.operands[0].name)
    return b.emit("matmul", (m["input"], weights), {**m.root.attrs, "transpose_b": True}).result


def _scales_columns(m: Match) -> bool:
    codes, scale = m["codes"], m["scale"]
    by_column = (
        scale.shape in (codes.shape[1:], (1, *codes.shape[1:])) and not m.op("sums").attrs["transpose_b"]
    )
    return codes.dtype is I8 and codes.rank == 2 and by_column and m["sums"].shape == m.root.result.shape


_WIDENED = op("matmul", "input", op("cast", constant("codes"), shared=True)).where(_is_whole).named("sums")


@rule(op("mul", _WIDENED, constant("scale")).given(_scales_columns))
def scaled_codes(b: Builder, m: Match) -> Value:
    """A product with codes as floats, scaled afterwards, is one with the weights that they stand for."""
    matmul, w = m.op("sums"), b.dequantize_linear(m["codes"], m["scale"])
    return b.emit("matmul", (m["input"], w), matmul.attrs, name=matmul.name).result


def _is_table(dequantize: Op) -> bool:
    return dequantize.result.rank == 2


_UNPACKED = op("dequantize", "packed", shared=True).where(_is_table)
_PRODUCTS = either(
    op("matmul", "input", _UNPACKED, transpose_b=True),
    op("matmul", "input", op("transpose", _UNPACKED, shared=True, perm=(1, 0)), transpose_b=False),
)


@rule(_PRODUCTS.where(_is_whole).given(lambda m: m["packed"].recipe))
def groupwise_weights(b: Builder, m: Match) -> Value:
    """Weights in blocks along the summed axis stay packed."""
    return b.emit("matmul", (m["input"], m["packed"]), {**m.root.attrs, "transpose_b": True}).result


def _turned(m: Match) -> Grouped | None:
    return m["packed"].recipe.by_columns() if isinstance(m["packed"].recipe, Grouped) else None


@rule(op("matmul", "input", _UNPACKED, transpose_b=False).where(_is_whole).given(_turned))
def tensorwise_weights(b: Builder, m: Match) -> Value:
    """Packed weights with one scale stay packed, whichever axis is summed."""
    turned = _turned(m)
    assert turned
    weights = b.constant(turned, m["packed"].name)
    return b.emit("matmul", (m["input"], weights), {**m.root.attrs, "transpose_b": True}).result


@rule(op("gather", _UNPACKED, "indices", axis=0))
def groupwise_table(b: Builder, m: Match) -> Value:
    """Only the rows that are looked up are dequantised."""
    return b.convert(b.gather(m["packed"], m["indices"]), m.root.result.dtype)


PRODUCTS = (integer_matmul, integer_conv)
_PACKED = (scaled_codes, channelwise_weights, groupwise_weights, tensorwise_weights, groupwise_table)

_RULES = (move_codes, drop_requantise, absorb_coded_padding, *PRODUCTS, *_PACKED, *BATCH_NORM, *TIDYING)


def _qdq(graph: Graph, context: Context) -> Graph:
    if takes_fixed_point(context):
        graph = context.rewrite(graph, (*FOR_FIXED_POINT, *TIDYING), share=True)
    return context.rewrite(graph, _RULES, share=True)


QDQ = Pass("qdq", _qdq, (*FOR_FIXED_POINT, *_RULES))
