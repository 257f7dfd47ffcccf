"""Each quantiser, with the float ops between it and the codes before it, becomes integer arithmetic."""

from itertools import permutations
from math import prod, sqrt

import numpy as np

from npusim.ir import I32, Builder, Graph, Op, Value, decomposition, definition
from npusim.ir.rewrite import Match, Pattern, constant, either, number, op, rule
from npusim.ir.traits import is_composite, is_exact, only_moves, only_presents
from npusim.ops.fixed_norms import EXP_STEP, MAX_ROW, NORM_BITS
from npusim.ops.fixed_point import Rounding, guard_bits
from npusim.ops.folding import FoldingBuilder
from npusim.ops.layout import broadcast
from npusim.passes.base import Context, Pass
from npusim.passes.fusion.regions import outline
from npusim.passes.integer.imported import join_functions, takes_fixed_point
from npusim.passes.integer.lazy import Lazy
from npusim.passes.integer.linear import Codes, clipped, codes_of, linear_form, requantised
from npusim.passes.integer.qdq import PRODUCTS, drop_requantise
from npusim.passes.integer.tables import function_of, looked_up
from npusim.passes.simplify import TIDYING


def moves_elements(op: Op) -> bool:
    """Whether each result is an element of a float operand, picked by its place or by its order."""
    if len(op.results) > 1 or not op.results[0].type.is_float or op.attrs.get("raw"):
        return False
    if is_composite(op):
        body = decomposition(op)  # a float of its own, such as a fill, would not be a code
        return all(map(only_moves, body.ops)) and not any(x.type.is_float for x in body.constants)
    return definition(op.kind).family in ("view", "movement", "reduction") and is_exact(op)


def chooses(op: Op) -> bool:
    """Whether an op chooses between two floats, element by element."""
    return op.kind in ("max", "min", "select") and op.result.type.is_float


def _is_fixed(m: Match) -> bool:
    scale, zero = m["scale"], m["zero"]
    plain = zero.dtype.bits in (8, 16) and m["x"].shape == m.root.result.shape
    return bool(scale.recipe and zero.recipe and plain and not m.root.host)


def _quantiser(x: Pattern | None = None) -> Pattern:
    return op("quantize_linear", x.named("x") if x else "x", "scale", "zero").given(_is_fixed)


def _by_tensor(m: Match) -> bool:
    """One scale, which keeps the order of values. An unknown one is ours, and so is positive."""
    return m["scale"].rank == m["zero"].rank == 0 and (number(m["scale"]) or 1) > 0


def _rounding(m: Match) -> Rounding:
    rounding: Rounding = m.context.target.types.requantise
    return rounding


def _name(m: Match) -> str:
    return m["x"].name


def _has_table(m: Match, bits: int) -> bool:
    function = function_of(m["x"])
    return function is not None and function.codes.values.dtype.bits == bits


def _table(b: Builder, m: Match) -> Value:
    function = function_of(m["x"])
    assert function is not None
    return looked_up(b, function, Lazy.of(m["scale"]), Lazy.of(m["zero"]), m["zero"].dtype)


@rule(_quantiser().given(_by_tensor).given(lambda m: _has_table(m, 8)))
def direct_table(b: Builder, m: Match) -> Value:
    """A function of 8-bit codes is a table with an entry for each."""
    return _table(b, m)


@rule(_quantiser().given(_by_tensor).given(lambda m: _has_table(m, 16)))
def interpolated_table(b: Builder, m: Match) -> Value:
    """A function of 16-bit codes is a table of 512 straight pieces."""
    return _table(b, m)


@rule(_quantiser().given(lambda m: (form := linear_form(m["x"])) and form.terms))
def requantise_sum(b: Builder, m: Match) -> Value:
    """Sums, products and means of codes are integers, which multipliers and shifts bring to the new scale."""
    form = linear_form(m["x"])
    assert form is not None
    arguments = form, Lazy.of(m["scale"]), m["zero"], _rounding(m), _name(m)
    if not any(term.reduces for term in form.terms):
        return broadcast(b, requantised(b, *arguments), m["x"].shape)
    # The wide tensors around a reduction must not leave the chip, and no fusion would join them.
    inner, name = FoldingBuilder(), m.op("x").name
    with inner.at(f"{name}.step", m.root.sources):
        broadcast(inner, requantised(inner, *arguments), m["x"].shape)
    return outline(b, inner.ops, name)[0]


def _on_codes(b: Builder, m: Match) -> Value:
    inner = m.op("x")
    operands = [b.quantize_linear(x, m["scale"], m["zero"]) if x.type.is_float else x for x in inner.operands]
    return b.emit(inner.kind, operands, inner.attrs, name=inner.name, sources=inner.sources).result


def _clips(op: Op) -> bool:
    return chooses(op) and len(op.operands) == 2 and any(x.recipe for x in op.operands)


_ANY = op(None, shared=True)


@rule(_quantiser(_ANY.where(lambda op: moves_elements(op) or _clips(op))).given(_by_tensor))
def quantise_early(b: Builder, m: Match) -> Value:
    """A quantiser keeps the order of values, so what moves or clips them can work on its codes."""
    return _on_codes(b, m)


@rule(_quantiser(_ANY.where(chooses)).given(_by_tensor))
def choose_codes(b: Builder, m: Match) -> Value:
    """A choice between two tensors is made once both have the result's scale."""
    return _on_codes(b, m)


def _rising(x: Value) -> Codes | None:
    """The codes of a tensor, if they are in the order of its values."""
    codes = codes_of(x)
    if not (codes and codes.per_tensor):
        return None
    scale = codes.scale.known()
    return codes if scale is None or scale > 0 else None


def _input_codes(op: Op) -> Codes | None:
    """The codes of an op's first operand, if its others are constants."""
    return _rising(op.operands[0]) if all(x.recipe for x in op.operands[1:]) else None


def _row(op: Op) -> int:
    return int(prod(op.operands[0].shape[axis] for axis in op.attrs.get("axes") or [op.attrs["axis"]]))


def _short_rows(m: Match) -> str | None:
    return f"a sum of more than {MAX_ROW} codes could overflow" if _row(m.op("x")) > MAX_ROW else None


@rule(_quantiser(op("softmax", shared=True).where(_input_codes)).given(_by_tensor), _short_rows)
def integer_softmax(b: Builder, m: Match) -> Value:
    """A softmax between quantisers runs in fixed point."""
    softmax, name = m.op("x"), _name(m)
    codes = _input_codes(softmax)
    assert codes is not None
    before, after = (x.fixed_point(b, name) for x in (codes.scale / EXP_STEP, Lazy.of(1) / m["scale"]))
    attrs = {"axis": softmax.attrs["axis"], "rounding": _rounding(m)}
    return b.emit(
        "softmax_integer", (codes.values, *before, *after, m["zero"]), attrs, name=softmax.name
    ).result


_NORM = op(None, shared=True).where(lambda op: definition(op.kind).norm and _input_codes(op))


@rule(_quantiser(_NORM).given(_by_tensor), _short_rows)
def integer_norm(b: Builder, m: Match) -> Value:
    """So does a layer norm or an RMS norm, with its gamma as multipliers and its beta as a bias."""
    norm, name = m.op("x"), _name(m)
    codes, (_, *parameters), count = _input_codes(norm), norm.operands, _row(norm)
    assert codes is not None
    x, step = codes.values, Lazy.of(m["scale"]) / 2 ** guard_bits(m["zero"].dtype)
    gamma, beta = [*map(Lazy.of, parameters), *map(Lazy.of, (1, 0)[len(parameters) :])]
    epsilon = Lazy.of(sqrt(norm.attrs["epsilon"] * count) * 2 ** (NORM_BITS - x.dtype.bits)) / codes.scale
    operands = [
        x,
        clipped(epsilon, 2**30).constant(b, I32, f"{name}.epsilon"),
        *(gamma * (sqrt(count) / 2**NORM_BITS) / step).fixed_point(b, name),
        clipped(beta / step, 2**29).constant(b, I32, f"{name}.bias"),
        m["zero"],
        *([codes.zero or b.scalar(0, x.dtype)] if norm.kind == "rms_norm" else []),
    ]
    attrs = {"axes": norm.attrs["axes"], "rounding": _rounding(m)}
    return b.emit("norm_integer", operands, attrs, name=norm.name).result


_DECODED = op(None, shared=True).where(lambda op: _rising(op.results[0])).named("x")
_COMPARISONS = either(*(op(("lt", "le"), *order) for order in permutations((_DECODED, constant("limit")))))


@rule(_COMPARISONS)
def compare_codes(b: Builder, m: Match) -> Value:
    """A comparison with a constant is one between the codes and the last code on its side."""
    codes, first = _rising(m["x"]), m.root.operands[0] is m["x"]
    assert codes is not None
    whole = np.ceil if first == (m.root.kind == "lt") else np.floor
    limit = Lazy(whole, clipped(Lazy.of(m["limit"]) / codes.scale, 2**30)).constant(b, I32, m["limit"].name)
    return b.op(m.root.kind, *(codes.centred(b), limit)[:: 1 if first else -1])


@rule(op("arg_reduce").where(_input_codes))
def rank_codes(b: Builder, m: Match) -> Value:
    """The extreme of the codes lies where that of their values does."""
    codes = _input_codes(m.root)
    assert codes is not None
    return b.emit(m.root.kind, [codes.values], m.root.attrs).result


_RULES = (
    direct_table, requantise_sum, quantise_early, interpolated_table, choose_codes,
    integer_softmax, integer_norm, rank_codes,
)  # fmt: skip


def _fixed_point(graph: Graph, context: Context) -> Graph:
    if not (takes_fixed_point(context) and any(op.kind == "quantize_linear" for op in graph.ops)):
        return graph
    before, rounding = graph, context.target.types.requantise
    graph = context.rewrite(graph, (join_functions,))
    graph = context.rewrite(graph, (*PRODUCTS, drop_requantise, *_RULES, *TIDYING), share=True)
    graph = context.rewrite(graph, (compare_codes, *TIDYING), share=True)  # those that no table took
    if graph is not before:
        context.note(f"codes are requantised by multiplier and shift, with {rounding} rounding")
    decoded = {each.result for each in graph.ops if each.kind == "dequantize_linear"}
    for each in graph.ops:
        if not (decoded.isdisjoint(each.operands) or only_presents(each)):
            context.note(f"{each.kind} computes in float, between quantisers or after the last", each)
    return graph


FIXED_POINT = Pass("fixed_point", _fixed_point, (join_functions, *_RULES, compare_codes), lossy=True)
