"""Integer products with zero points become signed products, with the corrections as their epilogue."""

from npusim.ir import F32, I8, I16, Builder, Graph, Op, Value, decomposition, inline
from npusim.ir.graph import SMALL
from npusim.ir.rewrite import Match, constant, either, op, rule
from npusim.ir.traits import is_matrix
from npusim.ops.folding import Computed, folded, is_zero
from npusim.ops.rules import broadcast_shapes
from npusim.passes.base import Context, Pass
from npusim.passes.fusion.regions import outline
from npusim.passes.simplify import TIDYING

_PRODUCTS = ("matmul_integer", "conv_integer")
_SCALES = either(op("mul", "scale", "second", shared=True), "scale")


def _dynamic_quantiser(m: Match) -> Op | None:
    """The unsigned quantiser that gives a product its codes, its zero point and its first scale."""
    codes, _, zero = m.op("sums").operands[:3]
    quantiser = codes.producer
    if quantiser and quantiser.kind == "dynamic_quantize_linear" and codes.dtype is not I8:
        return quantiser if quantiser.results == (codes, m["scale"], zero) else None
    return None


_PRODUCT = op(_PRODUCTS, shared=True)
_SUMS = either(_PRODUCT, op("add", _PRODUCT, "bias", shared=True)).named("sums")
_RESCALED = op("mul", op("cast", _SUMS, to=F32), _SCALES)
_DYNAMIC = op("mul", op("cast", op(_PRODUCTS).named("sums"), to=F32), _SCALES).given(_dynamic_quantiser)


def _others(m: Match) -> list[Value]:
    return [m["second"]] if "second" in m else []


@rule(_DYNAMIC)
def dynamic_quantisation(b: Builder, m: Match) -> Value:
    """`DynamicQuantizeLinear` gives signed codes at once, so that no op has to shift them."""
    product, quantiser = m.op("sums"), _dynamic_quantiser(m)
    assert quantiser is not None
    signed = b.emit(
        quantiser.kind, quantiser.operands, {"to": I8}, name=quantiser.name, sources=quantiser.sources
    )
    codes, scale, zero = signed.results
    operands = (codes, product.operands[1], zero, *product.operands[3:])
    return b.rescale(
        b.emit(product.kind, operands, product.attrs, name=product.name).result, scale, *_others(m)
    )


@rule(_RESCALED)
def rescale_sums(b: Builder, m: Match) -> Value:
    """The cast and the scales after an integer product are one op, so the sums never pass through a half type."""
    return b.rescale(m["sums"], m["scale"], *_others(m))


def _shortcut(b: Builder, op: Op, lazy: set[Value]) -> Value:
    """The result of one op of the decomposition, without the op where it can be had so.

    `lazy` holds the constants that derive from the weights, which must not be read. Unlike in plain folding
    they may widen, as they only do so on their way to i8 or to their sums.
    """
    zeros = [op.kind in ("mul", "sub") and x not in lazy and is_zero(x) for x in op.operands]
    if op.kind == "mul" and any(zeros):
        return b.scalar(0, op.result.dtype)
    if op.kind == "sub" and zeros[1] and op.operands[0].type == op.result.type:
        return op.operands[0]
    recipes = tuple(x.recipe for x in op.operands if x.recipe)
    if len(recipes) < len(op.operands) or is_matrix(op) or op.kind == "broadcast":
        return op.result
    unread = not lazy.isdisjoint(op.operands)
    recipe = (None if unread else folded(op)) or Computed(
        op.kind, tuple(op.attrs.items()), recipes, op.result.type
    )
    value = b.constant(recipe, op.operands[0].name + (".sums" if op.kind == "reduce" else ""))
    if unread:
        lazy.add(value)
    return value


@rule(op(_PRODUCTS))
def signed_product(b: Builder, m: Match) -> Value:
    """Unsigned codes and their zero points drop by 128. What depends only on weights is computed once, and a
    zero point of 0 needs no correction."""
    lazy = {x for x in m.root.operands[:2] if x.type.size > SMALL}

    def add(inner: Op, operands: list[Value]) -> list[Value]:
        name = m.root.name if is_matrix(inner) else None
        return [_shortcut(b, b.emit(inner.kind, operands, inner.attrs, name=name), lazy)]

    return inline(decomposition(m.root), m.root.operands, add)[0]


_CORRECTED = op(("add", "sub"), "sums", constant("correction")).named("corrected")


def _has_vectors(m: Match) -> bool:
    vectors = all(m[name].type.size == max(m[name].shape, default=1) for name in ("correction", "bias"))
    ordered = m.op("corrected").operands[0] is m["sums"]
    return m["sums"].dtype.is_integer and vectors and ordered and m["sums"].shape == m.root.result.shape


@rule(op("add", _CORRECTED, constant("bias")).given(_has_vectors))
def merge_biases(b: Builder, m: Match) -> Value:
    """The correction for the input's zero point is part of the bias."""
    kind, bias, correction = m.op("corrected").kind, m["bias"], m["correction"]
    assert bias.recipe is not None and correction.recipe is not None
    type = bias.type.with_shape(broadcast_shapes(bias.shape, correction.shape))
    return b.add(m["sums"], b.constant(Computed(kind, (), (bias.recipe, correction.recipe), type), bias.name))


@rule(op("reduce", op("cast", "codes").named("wide")).given(lambda m: m["codes"].dtype in (I8, I16)))
def sum_codes(b: Builder, m: Match) -> tuple[Value, ...]:
    """Codes are widened on their way into the sum that a zero point needs, and not in memory."""
    return outline(b, (m.op("wide"), m.root), m.root.name)


def _integer(graph: Graph, context: Context) -> Graph:
    if not any(op.kind in _PRODUCTS for op in graph.ops):
        return graph
    graph = context.rewrite(graph, (dynamic_quantisation, rescale_sums), share=True)
    graph = context.rewrite(graph, (signed_product, merge_biases, *TIDYING), share=True)
    return context.rewrite(graph, [sum_codes])


INTEGER = Pass(
    "integer", _integer, (dynamic_quantisation, rescale_sums, signed_product, merge_biases, sum_codes)
)
