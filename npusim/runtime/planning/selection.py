"""Chooses the instructions of a region: tables and chains for runs of ops, and one for each other op."""

from collections.abc import Callable, Collection, Iterator, Reversible, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from npusim.ir import I8, I16, U8, Builder, Data, DType, Graph, Held, Op, Recipe, Source, Value
from npusim.ir.rewrite import Match, Pattern, either, op, scalar
from npusim.kernels.elementwise.chains import CHAINS
from npusim.kernels.elementwise.terms import PRIMITIVES, Term
from npusim.kernels.isa import current_isa

Evaluate = Callable[[Graph], Data]

_LEAST_TABULATED = 2048  # elements. Fewer do not repay making a table.
_LOOKUP_COST = 96  # A vector's lookup takes as long as this many ops, over the number of lanes.


class Choice(NamedTuple):
    ops: Sequence[Op]  # The last gives the result.
    term: Term | None  # Without one, it is a single op as it stands.
    operands: Sequence[Value]
    table: Value | None = None  # A constant whose address is a further operand.


def select(
    ops: Sequence[Op], graph: Graph, kept: Collection[Value], evaluate: Evaluate | None
) -> list[Choice]:
    """Works backwards, so that the longest run is found before any part of it."""
    left, chosen = dict.fromkeys(ops), []

    def is_inner(op: Op, readers: Collection[Op]) -> bool:
        return op in left and op.result not in kept and all(x in readers for x in graph.users[op.result])

    def choices(last: Op) -> Iterator[Choice]:
        if evaluate and (found := _function_of_bytes(last, left, is_inner)):
            yield _tabulated(*found, evaluate)
        if entries := last.attrs.get("entries"):
            held = I16 if last.operands[0].dtype is I16 else last.result.dtype
            yield _lookup([last], last.operands[0], Held(np.array(entries, held.numpy)))
        for chain, pattern in _patterns(last.kind, last.result.dtype):
            for choice in _fitting(chain, pattern, last):
                if all(is_inner(x, choice.ops) and x.result not in choice.operands for x in choice.ops[:-1]):
                    yield choice
        yield Choice([last], None, last.operands)

    while left:
        chosen.append(next(choices(left.popitem()[0])))
        for taken in chosen[-1].ops:
            left.pop(taken, None)
    return chosen[::-1]


def _fitting(chain: Term, pattern: Pattern, last: Op) -> Iterator[Choice]:
    for m in pattern.matches(last.result, Match(last, None, {}, ())):
        operands = [m.get(x.text) or _neutral(x.dtype, repr(x.neutral)) for x in chain.operands]
        yield Choice([*m.ops, last], chain, operands)


def as_chain(chain: Term, ops: Sequence[Op], first: Value) -> Choice | None:
    """All of these ops as one chain, whose first operand is given."""
    assert first.producer
    found = _fitting(chain, _pattern(chain), ops[-1] if ops else first.producer)
    return next(
        (x for x in found if x.operands[0] is first and set(x.ops) - {first.producer} == set(ops)), None
    )


def _function_of_bytes(
    last: Op, earlier: Reversible[Op], is_inner: Callable[[Op, Collection[Op]], bool]
) -> tuple[list[Op], Value] | None:
    """The longest run of ops that turns one tensor of bytes into another with nothing but numbers, and its input."""
    if last.result.dtype not in (I8, U8) or last.result.type.size < _LEAST_TABULATED:
        return None
    run, reads, found = list[Op](), {last.result}, None
    for each in (last, *reversed(earlier)):
        if each is last or (each.result in reads and is_inner(each, run)):
            run.append(each)
            reads = reads - {each.result} | {x for x in each.operands if not (x.recipe and x.type.size == 1)}
            source = next(iter(reads), None)
            if source and len(reads) == 1 and source.dtype in (I8, U8) and source.shape == last.result.shape:
                found = run[::-1], source
    return found if found and len(found[0]) * current_isa().lanes >= _LOOKUP_COST else None


def _tabulated(ops: list[Op], source: Value, evaluate: Evaluate) -> Choice:
    """The table is what the kernels of those ops give for every code."""
    b, (least, greatest) = Builder(), source.dtype.range
    codes = b.constant(np.arange(least, greatest + 1).astype(source.dtype.numpy))
    (result,) = b.inline(Graph({"codes": source}, tuple(ops), {"out": ops[-1].result}), [codes])
    graph = b.build({"entries": result})
    return _lookup(ops, source, Source(result.type, lambda box: Held(evaluate(graph)).make(box)))


def _lookup(ops: list[Op], source: Value, entries: Recipe) -> Choice:
    term = PRIMITIVES["table", source.dtype, "i64", ops[-1].result.dtype]
    return Choice(ops, term, [source], Value(entries.type, "table", recipe=entries))


@cache
def _neutral(dtype: str, number: str) -> Value:
    """As text, which tells the two zeros apart."""
    return Builder().constant(np.array(float(number)).astype(DType(dtype).numpy))


@cache
def _patterns(kind: str, dtype: DType) -> list[tuple[Term, Pattern]]:
    return [(chain, _pattern(chain)) for chain in CHAINS if (chain.kind, chain.dtype) == (kind, dtype)]


def _pattern(term: Term) -> Pattern:
    name = term.text
    if term.number is not None:
        name += f"@{id(term)}"  # Equal numbers need not be one constant.
        wanted = np.array(term.number, DType(term.dtype).numpy).tobytes()
        return scalar(name).given(lambda m: np.asarray(m[name].small()).tobytes() == wanted)
    if not term.terms:
        typed = either(name).given(lambda m: m[name].dtype == term.dtype)
        return typed.given(lambda m: _repeats(m, name)) if term.is_parameter else typed
    inner = list(map(_pattern, term.terms))
    found = op(term.kind, *inner, shared=False, **term.attrs).named(name)
    if term.kind in ("max", "min") and DType(term.dtype).is_float:  # Of two zeros, these give the second.
        found = found.given(lambda m: m.op(name).operands[0] is m[term.terms[0].text])
    return found if term.terms[-1].neutral is None else either(found, inner[0].named(name))


def _repeats(m: Match, name: str) -> bool:
    return m[name].recipe is not None or m[name].type.size < max(2, m.root.result.type.size)
