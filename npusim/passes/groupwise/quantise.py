"""Quantises the weights of linear layers and convolutions, and their inputs at run time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from npusim.ir import I8, Builder, Graph, Op, Value, definition
from npusim.ir.rewrite import Match, Pattern, either, op, rule
from npusim.ir.traits import index_operands, is_matrix, is_product
from npusim.ops.experts import LINEARS
from npusim.ops.matmul import activation_format, run_time_encoding
from npusim.passes.base import Context, Pass
from npusim.passes.fusion.regions import open_regions
from npusim.passes.integer.weights import BY_CHANNEL, channel_codes, has_weights, is_float_product
from npusim.passes.layers import schemes_by_layer
from npusim.passes.precision.tied import keep_tied, tie_embedding
from npusim.quant import Scheme
from npusim.quant.encodings import INT8, Encoding


@dataclass(frozen=True)
class _Plan:
    note: Callable[[str, Op], None]
    schemes: Mapping[str, Scheme | None]  # by the name of the layer
    activations: Encoding | None


def is_linear(op: Op) -> bool:
    if op.kind not in LINEARS or op.attrs.get("raw") or op.attrs.get("resume"):
        return False
    w, rank = op.operands[1], 2 + len(index_operands(op))
    return (
        w.recipe is not None and w.rank == rank and (w.type.is_float or w.type.quantised) and w.type.size > 0
    )


def routers(graph: Graph) -> set[Op]:
    """The linears that choose experts. They are tiny, and an error in one changes which experts run."""
    pending = [op.operands[place] for op in graph.ops if is_matrix(op) for place in index_operands(op)]
    seen: set[Op] = set()
    while pending:
        if (op := pending.pop().producer) and op not in seen:
            seen.add(op)
            pending += () if is_product(op) else op.operands
    return set(filter(is_product, seen))


def _product(b: Builder, linear: Op, x: Value, w: Value) -> Value:
    turned = {"transpose_b": True} if "transpose_b" in linear.attrs else {}
    attrs = {**linear.attrs, **turned, "to": linear.result.dtype}
    return b.emit(linear.kind, (x, w, *linear.operands[2:]), attrs).result


def _linear(rows: Pattern | str) -> Pattern:
    return either(op("matmul", rows, "w"), op("indexed_matmul", rows, "w", "indices"))


def _needs_new_weights(m: Match) -> bool:
    """Weights that come with the wanted bits, groups and symmetry keep their codes and scales."""
    scheme = m.context.schemes.get(m.root.name)
    return scheme is not None and str(m["w"].type.element) != str(scheme.format)


_INPUT = either(op("quantize", "x", shared=True).named("codes"), "x")


def _float_input(m: Match) -> str | None:
    return "its input arrives quantised, in the groups of the old weights" if m["x"].type.quantised else None


@rule(_linear(_INPUT).given(_needs_new_weights), _float_input)
def quantise_weights(b: Builder, m: Match) -> Value:
    """A linear layer takes its weights in the chosen scheme."""
    x, w, scheme = m["x"], m["w"], m.context.schemes[m.root.name]
    assert w.recipe is not None
    m.context.note(f"{w.type.element} weights are quantised to {scheme}", m.root)
    rows = w.recipe.dequantise() if w.type.quantised else w.recipe
    rows = rows if m.root.attrs.get("transpose_b", True) else rows.transpose((1, 0))
    if "codes" in m:
        x = b.quantize(x, format=activation_format(scheme.format.group, m["codes"].type.format.encoding))
    return _product(b, m.root, x, b.constant(rows.quantise(scheme), w.name))


def _takes_floats(op: Op) -> bool:
    return is_linear(op) and op.operands[0].type.is_float and op.operands[1].type.quantised


@rule(_linear("x").where(_takes_floats))
def quantise_activations(b: Builder, m: Match) -> Value:
    """The input of a quantised layer takes the chosen encoding, in the groups of the weights or those of MX."""
    format = activation_format(m["w"].type.format.group, m.context.activations)
    m.context.note(f"activations are quantised to {format.encoding.name} at run time", m.root)
    return _product(b, m.root, b.quantize(m["x"], format=format), m["w"])


def _has_filters(op: Op) -> bool:
    return op.kind == "conv" and has_weights(op) and len(op.operands) == 2


def _by_channel(m: Match) -> str | None:
    scheme = m.context.schemes[m.root.name]
    if str(scheme) in BY_CHANNEL:
        return None
    m.context.note(
        f"convolutions keep their weights: they take {', '.join(BY_CHANNEL)}, not {scheme}", m.root
    )
    return "filters have one scale for each output"


@rule(op("conv").where(_has_filters).given(lambda m: m.context.schemes.get(m.root.name)), _by_channel)
def quantise_filters(b: Builder, m: Match) -> Value:
    """A convolution takes codes with a scale for each filter. Its int8 input has one scale for the tensor."""
    (x, w), attrs, scheme = m.root.operands, m.root.attrs, m.context.schemes[m.root.name]
    m.context.note(f"{w.dtype} weights are quantised to {scheme}", m.root)
    codes, scale, *zero = channel_codes(b, m.root, scheme)
    if m.context.activations != INT8:
        if m.context.activations:
            m.context.note("convolutions keep their activations: they take only int8", m.root)
        return b.emit("conv", (x, b.convert(b.dequantize_linear(codes, scale, *zero), w.dtype)), attrs).result
    m.context.note("activations are quantised to int8 at run time", m.root)
    pixels, step, point = b.emit("dynamic_quantize_linear", [x], {"to": I8}).results
    place = {name: attrs[name] for name in definition("conv_integer").defaults}
    sums = b.emit("conv_integer", (pixels, codes, point, *zero), place, name=m.root.name).result
    return b.rescale(sums, step, b.reshape(scale, shape=scale.shape[:-1]), to=m.root.result.dtype)


def _quantise(graph: Graph, context: Context) -> Graph:
    weights, activations = context.options.weights, context.options.activations
    if context.options.static or not (weights or activations):
        return graph
    graph = open_regions(graph, context, is_float_product)
    layers = [op for op in graph.ops if is_linear(op) or _has_filters(op)]
    plan = _Plan(
        context.note,
        schemes_by_layer(layers, context, spared=routers(graph)),
        run_time_encoding(str(activations).strip().lower()),
    )
    rules = [quantise_weights, quantise_filters, *[quantise_activations] * bool(plan.activations)]
    graph = keep_tied(context.rewrite(graph, rules, plan, share=True), context)
    packed = any(is_linear(op) and op.operands[1].type.quantised for op in graph.ops)
    if not (packed or context.stats.counts[quantise_filters.name]):
        missing = "no layer takes this format" if weights else f"{activations} activations need --weights"
        context.note(f"nothing is quantised: {missing}")
    return graph


QUANTISE = Pass(
    "quantise",
    _quantise,
    (quantise_weights, quantise_filters, quantise_activations, tie_embedding),
    lossy=True,
)
