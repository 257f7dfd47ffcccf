"""Quantises the weights of linear layers, and their inputs at run time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from npusim.ir import Builder, Graph, Op, Value
from npusim.ir.rewrite import Match, either, op, rule
from npusim.ops.matmul import activation_format
from npusim.passes.base import Context, Pass
from npusim.passes.fusion.regions import open_regions
from npusim.passes.layers import schemes_by_layer
from npusim.passes.precision.tied import keep_tied, tie_embedding
from npusim.quant import Scheme


@dataclass(frozen=True)
class _Plan:
    note: Callable[[str, Op], None]
    schemes: Mapping[str, Scheme | None]  # by the name of the matmul


def _is_linear(op: Op) -> bool:
    if op.kind != "matmul" or op.attrs["raw"] or op.attrs["resume"]:
        return False
    w = op.operands[1]
    return w.recipe is not None and w.rank == 2 and (w.type.is_float or w.type.quantised) and w.type.size > 0


def _product(b: Builder, linear: Op, x: Value, w: Value) -> Value:
    attrs = {**linear.attrs, "transpose_b": True, "to": linear.result.dtype}
    return b.emit("matmul", (x, w), attrs).result


def _needs_new_weights(m: Match) -> bool:
    """Weights that come with the wanted bits, groups and symmetry keep their codes and scales."""
    scheme = m.context.schemes.get(m.root.name)
    return scheme is not None and str(m["w"].type.element) != str(scheme.format)


_INPUT = either(op("quantize", "x", shared=True).named("codes"), "x")


def _float_input(m: Match) -> str | None:
    return "its input arrives quantised, in the groups of the old weights" if m["x"].type.quantised else None


@rule(op("matmul", _INPUT, "w").given(_needs_new_weights), _float_input)
def quantise_weights(b: Builder, m: Match) -> Value:
    """A linear layer takes its weights in the chosen scheme."""
    x, w, scheme = m["x"], m["w"], m.context.schemes[m.root.name]
    assert w.recipe is not None
    m.context.note(f"{w.type.element} weights are quantised to {scheme}", m.root)
    rows = w.recipe.dequantise() if w.type.quantised else w.recipe
    rows = rows if m.root.attrs["transpose_b"] else rows.transpose((1, 0))
    if "codes" in m:
        x = b.quantize(x, format=activation_format(scheme.format.group))
    return _product(b, m.root, x, b.constant(rows.quantise(scheme), w.name))


def _takes_floats(op: Op) -> bool:
    return _is_linear(op) and op.operands[0].type.is_float and op.operands[1].type.quantised


@rule(op("matmul", "x", "w").where(_takes_floats))
def quantise_activations(b: Builder, m: Match) -> Value:
    """The input of a quantised layer becomes int8, in the groups of the weights."""
    m.context.note("activations are quantised to int8 at run time", m.root)
    return _product(b, m.root, b.quantize(m["x"], format=activation_format(m["w"].type.format.group)), m["w"])


def _quantise(graph: Graph, context: Context) -> Graph:
    weights, activations = context.options.weights, context.options.activations
    if context.options.static or not (weights or activations):
        return graph
    graph = open_regions(graph, context, lambda inner: inner.kind == "matmul")
    plan = _Plan(context.note, schemes_by_layer(list(filter(_is_linear, graph.ops)), context))
    rules = [quantise_weights, quantise_activations] if activations else [quantise_weights]
    graph = keep_tied(context.rewrite(graph, rules, plan, share=True), context)
    if not any(_is_linear(op) and op.operands[1].type.quantised for op in graph.ops):
        missing = (
            "no linear layer has constant float weights" if weights else "int8 activations need --weights"
        )
        context.note(f"nothing is quantised: {missing}")
    return graph


QUANTISE = Pass("quantise", _quantise, (quantise_weights, quantise_activations, tie_embedding), lossy=True)
