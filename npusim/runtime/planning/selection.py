"""Chooses the instructions of a region: one for each run of ops that is a chain, and one for each other op."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from npusim.ir import DType, Graph, Op, Value
from npusim.ir.rewrite import Match, Pattern, either, op, scalar
from npusim.kernels.elementwise.chains import CHAINS
from npusim.kernels.elementwise.terms import Term


class Choice(NamedTuple):
    last: Op
    chain: Term | None
    operands: Sequence[Value]


def select(ops: Sequence[Op], graph: Graph, kept: Collection[Value]) -> list[Choice]:
    """Works backwards, so that the longest chain is found before any part of it."""
    left, chosen = set(ops), []

    def chains(last: Op) -> Iterator[tuple[Choice, Match]]:
        for chain, pattern in _patterns(last.kind, last.result.dtype):
            for m in pattern.matches(last.result, Match(last, None, {}, ())):
                if all(x in left and x.result not in kept and len(graph.users[x.result]) == 1 for x in m.ops):
                    yield Choice(last, chain, [m[x.text] for x in chain.operands]), m

    for last in reversed(ops):
        if last in left:
            choice, m = next(chains(last), (Choice(last, None, last.operands), None))
            left.difference_update(m.ops if m else ())
            chosen.append(choice)
    return chosen[::-1]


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
    found = op(term.kind, *map(_pattern, term.terms), shared=False, **term.attrs).named(name)
    if term.kind in ("max", "min") and DType(term.dtype).is_float:  # Of two zeros, these give the second.
        return found.given(lambda m: m.op(name).operands[0] is m[term.terms[0].text])
    return found


def _repeats(m: Match, name: str) -> bool:
    return m[name].recipe is not None or m[name].type.size < max(2, m.root.result.type.size)
