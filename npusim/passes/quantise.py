"""Quantises the weights of linear layers, and their inputs at run time."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import translate

from npusim.errors import NpusimError
from npusim.ir import F32, Builder, Graph, Op, Recipe, Value
from npusim.ir.recipes import Cast
from npusim.ir.rewrite import Match, either, op, rule
from npusim.ops.matmul import activation_format
from npusim.passes.base import Context, Pass
from npusim.passes.regions import open_regions
from npusim.quant import Scheme, parse_scheme

_DEFAULT, _KEEP = "*", "none"


@dataclass
class _Plan:
    context: Context
    int8_inputs: bool
    weights: dict[str, Value] = field(default_factory=dict)  # by the name of their matmul
    tables: dict[str, Value] = field(default_factory=dict)  # by the name of the op that gives the rows


def _is_linear(op: Op) -> bool:
    if op.kind != "matmul" or op.attrs["raw"] or op.attrs["resume"]:
        return False
    w = op.operands[1]
    return w.recipe is not None and w.rank == 2 and (w.type.is_float or w.type.quantised) and w.type.size > 0


def _stored(w: Value) -> Recipe:
    """A constant's recipe without its widening to f32, so that a table and a head compare equal."""
    recipe = w.recipe
    assert recipe is not None
    widened = isinstance(recipe, Cast) and recipe.to is F32 and recipe.source.type.is_float
    return recipe.source if isinstance(recipe, Cast) and widened else recipe


def _rows(linear: Op) -> Recipe:
    """The weights as `[N, K]`."""
    stored = _stored(linear.operands[1])
    return stored if linear.attrs["transpose_b"] else stored.transpose((1, 0))


def _layers_like(pattern: str, linears: list[Op]) -> list[Op]:
    """The layers in whose own, weight or source names a glob matches whole words."""
    glob = translate(pattern).removesuffix(r"\Z").removesuffix(r"\z")
    before, after = (
        edge if end.isalnum() else ""
        for edge, end in ((r"(?<![^\W_])", pattern[:1]), (r"(?![^\W_])", pattern[-1:]))
    )
    search = re.compile(before + glob + after, re.IGNORECASE).search
    found = [op for op in linears if any(map(search, (op.name, op.operands[1].name, *op.sources)))]
    if not found:
        names = [op.name for op in linears]
        hint = (
            f"the names are like {', '.join(get_close_matches(pattern, names, 3, 0))}"
            if names
            else "there is none"
        )
        raise NpusimError(f"the weights pattern '{pattern}' matches no linear layer; {hint}")
    return found


def _schemes(linears: list[Op], context: Context) -> dict[Op, Scheme | None]:
    """The scheme of each layer. `*` is the default wherever it stands, and among the rest the last wins."""
    weights = context.options.weights or {}
    texts = weights if isinstance(weights, Mapping) else {_DEFAULT: weights}
    chosen: dict[Op, Scheme | None] = {}
    for pattern in sorted(texts, key=lambda pattern: pattern != _DEFAULT):
        text = str(texts[pattern])
        scheme = None if text.lower() == _KEEP else parse_scheme(text, context.target.types.scale)
        chosen |= dict.fromkeys(linears if pattern == _DEFAULT else _layers_like(pattern, linears), scheme)
    return chosen


def _plan(graph: Graph, context: Context, int8_inputs: bool) -> _Plan:
    plan, linears = _Plan(context, int8_inputs), list(filter(_is_linear, graph.ops))
    heads: dict[Recipe, Value] = {}
    for linear, scheme in _schemes(linears, context).items():
        w, rows = linear.operands[1], _rows(linear)
        # Weights that come in the wanted format keep their codes and scales.
        if scheme and str(w.type.element) != str(scheme.format):
            recipe = (rows.dequantise() if w.type.quantised else rows).quantise(scheme)
            plan.weights[linear.name] = heads[rows] = Value(recipe.type, w.name, recipe=recipe)
    for gather in graph.ops if context.enabled(quantise_weights.name) else ():
        table = gather.operands[0] if gather.kind == "gather" and gather.attrs["axis"] == 0 else None
        if table and table.recipe and (head := heads.get(_stored(table))):
            # The rows come out as f32, so they must not pass through the stored type on their way there.
            readers = graph.users.get(gather.result, [])
            widened = len(readers) == 1 and readers[0].kind == "cast" and readers[0].result.dtype is F32
            alone = widened and gather.result not in graph.outputs.values()
            plan.tables[readers[0].name if alone else gather.name] = head
    return plan


def _product(b: Builder, linear: Op, x: Value, w: Value) -> Value:
    attrs = {**linear.attrs, "transpose_b": True, "to": linear.result.dtype}
    return b.emit("matmul", (x, w), attrs).result


def _has_new_weights(m: Match) -> bool:
    return m.context.weights.get(m.root.name, m["w"]) is not m["w"]


_INPUT = either(op("quantize", "x", shared=True).named("codes"), "x")


def _float_input(m: Match) -> str | None:
    return "its input arrives quantised, in the groups of the old weights" if m["x"].type.quantised else None


@rule(op("matmul", _INPUT, "w").given(_has_new_weights), _float_input)
def quantise_weights(b: Builder, m: Match) -> Value:
    """A linear layer takes its weights in the chosen scheme."""
    x, w = m["x"], m.context.weights[m.root.name]
    scheme = w.recipe.scheme
    m.context.context.note(f"{m['w'].type.element} weights are quantised to {scheme}", m.root)
    if "codes" in m:
        x = b.quantize(x, format=activation_format(scheme.format.group))
    return _product(b, m.root, x, w)


def _takes_floats(op: Op) -> bool:
    return _is_linear(op) and op.operands[0].type.is_float and op.operands[1].type.quantised


@rule(op("matmul", "x", "w").where(_takes_floats).given(lambda m: m.context.int8_inputs))
def quantise_activations(b: Builder, m: Match) -> Value:
    """The input of a quantised layer becomes int8, in the groups of the weights."""
    m.context.context.note("activations are quantised to int8 at run time", m.root)
    return _product(b, m.root, b.quantize(m["x"], format=activation_format(m["w"].type.format.group)), m["w"])


def _has_new_table(m: Match) -> bool:
    return m.context.tables.get(m.root.name, m["table"]) is not m["table"]


_LOOKUP = op("gather", "table", "indices")


@rule(either(_LOOKUP, op("cast", _LOOKUP)).given(_has_new_table))
def tie_embedding(b: Builder, m: Match) -> Value:
    """An embedding that shares its table with a quantised head gathers from that head."""
    m.context.context.note("a tied embedding is gathered from the quantised head", m.root)
    return b.convert(b.gather(m.context.tables[m.root.name], m["indices"]), m.root.result.dtype)


_RULES = (quantise_weights, quantise_activations, tie_embedding)


def _quantise(graph: Graph, context: Context) -> Graph:
    weights, activations = context.options.weights, context.options.activations
    if activations is not None and str(activations).lower() != "int8":
        raise NpusimError(f"activations can only be quantised to int8, not '{activations}'")
    if not (weights or activations):
        return graph
    graph = open_regions(graph, context, lambda inner: inner.kind == "matmul")
    graph = context.rewrite(graph, _RULES, _plan(graph, context, bool(activations)), share=True)
    if not any(_is_linear(op) and op.operands[1].type.quantised for op in graph.ops):
        missing = (
            "no linear layer has constant float weights" if weights else "int8 activations need --weights"
        )
        context.note(f"nothing is quantised: {missing}")
    return graph


QUANTISE = Pass("quantise", _quantise, _RULES, lossy=True)
