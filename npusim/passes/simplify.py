"""Exact clean-up: constants fold, views and casts merge, and ops that do nothing go."""

from typing import Any

from npusim.ir import BOOL, F32, I32, I64, Builder, Graph, Op, Value, decomposition
from npusim.ir.rewrite import Match, either, number, op, rule
from npusim.ops.folding import folded, is_filled
from npusim.ops.idioms import reshaped
from npusim.ops.layout import joined
from npusim.ops.rules import broadcast_shapes
from npusim.passes.base import Context, Pass
from npusim.passes.kinds import expands, holds_all_of, kinds_where, last_two_swapped
from npusim.passes.unroll import unrolled


def _changes_nothing(op: Op) -> bool:
    if op.operands[0].type != op.result.type:
        return False
    if op.kind == "transpose":
        return list(op.attrs["perm"]) == sorted(op.attrs["perm"])
    if op.kind == "slice":
        return all(step == 1 for step in op.attrs["steps"])
    return len(op.operands) == 1


@rule(op((*kinds_where(lambda x: x.family == "view"), "cast", "concat")).where(_changes_nothing))
def drop_identity(b: Builder, m: Match) -> Value:
    """A view, cast or concat that gives back its operand."""
    return m.root.operands[0]


def _reads_only_constants(op: Op) -> bool:
    return all(operand.recipe for operand in op.operands)


def _as_constant(m: Match) -> Value | None:
    """The root's result as a constant, under the name of its largest operand."""
    x = max(m.root.operands, key=lambda operand: operand.type.size, default=m.root.results[0])
    if x.recipe and x.type.is_float and m.root.kind == "cast" and m.root.attrs["to"] is F32:
        return Value(
            m.root.result.type, x.name, recipe=x.recipe.cast(F32)
        )  # larger, but a matmul needs it so
    recipe = folded(m.root)
    return Value(recipe.type, x.name, recipe=recipe) if recipe else None


@rule(op(None).where(_reads_only_constants).deriving("constant", _as_constant))
def fold_constants(b: Builder, m: Match) -> Value:
    """An exact or correctly rounded op on constants becomes a constant."""
    return m["constant"]


@rule(op("reshape", op("reshape", "x", shared=True)))
def merge_reshapes(b: Builder, m: Match) -> Value:
    """Two reshapes are one."""
    return reshaped(b, m["x"], m.root.result.shape)


@rule(op("transpose", op("transpose", "x", shared=True).named("inner")))
def merge_transposes(b: Builder, m: Match) -> Value:
    """Two transposes are one."""
    inner = m.op("inner").attrs["perm"]
    return b.transpose(m["x"], perm=[inner[axis] for axis in m.root.attrs["perm"]])


def _regroups_matrices(reshape: Op) -> bool:
    x = reshape.operands[0]
    swapped = x.producer and x.producer.attrs.get("perm") == last_two_swapped(x.rank)
    return bool(swapped) and x.rank > 1 and x.shape[-2:] == reshape.result.shape[-2:]


@rule(op("reshape", op("transpose", "x")).where(_regroups_matrices))
def sink_transpose(b: Builder, m: Match) -> Value:
    """A stack of matrices is regrouped before it is transposed, so that reshapes and transposes can merge."""
    shape = m.root.result.shape
    return b.transpose(
        b.reshape(m["x"], shape=(*shape[:-2], *m["x"].shape[-2:])), perm=last_two_swapped(len(shape))
    )


@rule(op("slice", op("slice", "x", shared=True).named("inner")).where(lambda op: op.result.type.size))
def merge_slices(b: Builder, m: Match) -> Value:
    """Two slices are one."""
    inner, outer = m.op("inner").attrs, m.root.attrs
    starts = [
        first + step * skipped
        for first, step, skipped in zip(inner["starts"], inner["steps"], outer["starts"])
    ]
    steps = [one * other for one, other in zip(inner["steps"], outer["steps"])]
    return b.slice(m["x"], starts=starts, sizes=outer["sizes"], steps=steps)


def _is_lossless(cast: Op) -> bool:
    return holds_all_of(cast.result.dtype, cast.operands[0].dtype)


def _same_conversion(m: Match) -> str | None:
    if m["wide"].type.is_float and not m["x"].type.is_float and m.root.result.dtype.is_integer:
        return "a float saturates where an integer would wrap"
    return None


@rule(op("cast", op("cast", "x", shared=True).where(_is_lossless).named("wide")), _same_conversion)
def merge_casts(b: Builder, m: Match) -> Value:
    """A cast that keeps every value is redundant before another."""
    x, attrs = m["x"], m.root.attrs
    return x if x.dtype is attrs["to"] else b.cast(x, **attrs)


def _unbroadcast(op: Op) -> list[Value]:
    return [
        x.producer.operands[0] if x.producer and x.producer.kind == "broadcast" else x for x in op.operands
    ]


def _broadcasts_anyway(op: Op) -> bool:
    operands = _unbroadcast(op)
    return operands != list(op.operands) and broadcast_shapes(*(x.shape for x in operands)) == op.result.shape


@rule(op(kinds_where(lambda x: x.family == "elementwise")).where(_broadcasts_anyway))
def drop_broadcast(b: Builder, m: Match) -> Value:
    """An elementwise op broadcasts by itself."""
    return b.emit(m.root.kind, _unbroadcast(m.root), m.root.attrs).result


def _is_integer(op: Op) -> bool:
    return op.result.dtype.is_integer


def _has_scalar(op: Op) -> bool:
    return any(number(operand) in (0, 1) for operand in op.operands)


# A float `x + 0` is not here, because it turns -0 into +0.
_NEUTRAL = either(op(("mul", "div", "pow"), "x", 1), op(("add", "sub"), "x", 0).where(_is_integer))


@rule(_NEUTRAL.where(_has_scalar))
def drop_neutral(b: Builder, m: Match) -> Value:
    """Multiplying or dividing by 1, and adding an integer 0."""
    return reshaped(b, m["x"], m.root.result.shape)


def _flattens_rows(outer: Op) -> bool:
    """Whether a reshape restores the leading axes around a product of two matrices."""
    inner = outer.operands[0]
    return inner.rank == 2 < outer.result.rank and inner.shape[-1] == outer.result.shape[-1]


_PRODUCT = op("matmul", "x", "w").named("product")


def _bias_by_column(m: Match) -> str | None:
    if m["x"].type.quantised:
        return "quantised rows cannot be reshaped"
    bias = m.get("bias")
    if bias and (bias.shape[:-1] not in ((), (1,)) or m["product"].shape != m.root.operands[0].shape):
        return "what is added is not one value for each column"
    return None


@rule(op("reshape", either(_PRODUCT, op("add", _PRODUCT, "bias"))).where(_flattens_rows), _bias_by_column)
def unflatten_matmul(b: Builder, m: Match) -> Value:
    """Moves the reshape after a `Gemm` in front of it, so that what follows can be its epilogue."""
    rows = b.reshape(m["x"], shape=(*m.root.result.shape[:-1], m["x"].shape[-1]))
    matmul = m.op("product")
    product = b.emit("matmul", (rows, m["w"]), matmul.attrs, name=matmul.name).result
    return b.add(product, m["bias"]) if "bias" in m else product


def _rows_stay(m: Match) -> bool:
    inner, x = m.op("inner"), m["x"]
    along_rows = inner.attrs["axis"] == inner.result.rank - 1
    return along_rows and x.shape == m.root.result.shape and x.shape[-1:] == inner.result.shape[-1:]


_FLAT_SOFTMAX = op(("softmax", "log_softmax"), op("reshape", "x", shared=True)).named("inner")


@rule(op("reshape", _FLAT_SOFTMAX).given(_rows_stay))
def unflatten_softmax(b: Builder, m: Match) -> Value:
    """A softmax over the last axis needs no matrix, as that of old ONNX opsets does."""
    inner = m.op("inner")
    return b.emit(inner.kind, [m["x"]], {**inner.attrs, "axis": -1}, name=inner.name).result


def _counts_flags(m: Match) -> bool:
    return m["flags"].dtype is BOOL and m.root.result.dtype is I64 and m["flags"].type.size <= I32.range[1]


@rule(op("cumsum", op("cast", "flags", shared=True)).given(_counts_flags))
def narrow_count(b: Builder, m: Match) -> Value:
    """A running count of booleans fits i32, in which one exporter writes it."""
    return b.cast(b.cumsum(b.cast(m["flags"], to=I32), **m.root.attrs), to=I64)


def _filled_ends(concat: Op, fill: float) -> tuple[int, int]:
    """How many parts of a concatenation are known to hold only `fill`: at its start, and at its end."""
    filled = [is_filled(x, fill) for x in concat.operands]
    return (0, 0) if all(filled) else (filled.index(False), filled[::-1].index(False))


def pads_image(concat: Op, fill: float | None = 0) -> bool:
    return fill is not None and concat.attrs["axis"] >= 2 and any(_filled_ends(concat, fill))


def absorbed(b: Builder, concat: Op, conv: Op, fill: float = 0) -> tuple[Value, dict[str, Any]]:
    """The image within the padding, and the attributes of a convolution that pads it itself."""
    pads = list(conv.attrs["pads"])
    (before, after), axis, parts = _filled_ends(concat, fill), concat.attrs["axis"], concat.operands
    pads[axis - 2] += sum(x.shape[axis] for x in parts[:before])
    pads[axis - 2 + len(pads) // 2] += sum(x.shape[axis] for x in parts[len(parts) - after :])
    return joined(b, parts[before : len(parts) - after], axis), {**conv.attrs, "pads": pads}


def _fill(conv: Op) -> float | None:
    if conv.attrs.get("resume"):
        return None
    return number(conv.operands[2]) if len(conv.operands) > 2 else 0


def _reads_padding(conv: Op) -> bool:
    concat = conv.operands[0].producer
    return bool(concat and concat.kind == "concat" and pads_image(concat, _fill(conv)))


@rule(op(("conv", "conv_integer")).where(_reads_padding))
def absorb_padding(b: Builder, m: Match) -> Value:
    """Zeros, or their code, that are joined to an image become the padding of the convolution that reads it."""
    padded, *rest = m.root.operands
    assert padded.producer
    image, attrs = absorbed(b, padded.producer, m.root, _fill(m.root) or 0)
    return b.emit(m.root.kind, (image, *rest), attrs).result


@rule(op(None).given(lambda m: expands(m.root, "always", m.context.target)))
def expand_composite(b: Builder, m: Match) -> tuple[Value, ...]:
    """A composite whose parameters are better folded, such as a batch norm, unless the target lists its name."""
    return b.inline(decomposition(m.root), m.root.operands)


# Other passes run these beside their own rules, to tidy what those make.
TIDYING = (drop_identity, fold_constants, merge_reshapes, merge_transposes, merge_slices, merge_casts)

_RULES = (
    *TIDYING,
    expand_composite,
    absorb_padding,
    narrow_count,
    drop_broadcast,
    drop_neutral,
    sink_transpose,
    unflatten_matmul,
    unflatten_softmax,
)


def _simplify(graph: Graph, context: Context) -> Graph:
    return context.rewrite(unrolled(graph, context.target).graph, _RULES, share=True)


SIMPLIFY = Pass("simplify", _simplify, _RULES)
