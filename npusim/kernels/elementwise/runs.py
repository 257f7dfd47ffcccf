"""Instructions with parameters, which are loaded once for each run of vectors that shares them.

LLVM then moves all that depends on them alone out of the run's loop.
"""

import operator
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr, Var, emitter_of
from npusim.kernels.codegen.nest import covering
from npusim.kernels.codegen.transpose import joined
from npusim.kernels.codegen.vector import I64, Val
from npusim.kernels.elementwise.copying import Strided
from npusim.kernels.elementwise.estimates import TOGETHER, Estimate, rounds_to_bytes
from npusim.kernels.elementwise.terms import STORAGE, Term

_LONGEST = 384  # The lines of so many rows stay in the cache from one run to the next.
_ABREAST = 4  # vectors of floats at a time, so that their steps need not wait for one another


class _Run(NamedTuple):
    """Equal pieces of a block, one after another: along a row, or else down a column."""

    top: Val
    column: Val
    length: Val
    width: Val  # of a piece, in vectors
    sideways: Val
    columns: Val  # of the block

    @property
    def unit(self) -> Val:
        """The columns or rows from piece to piece."""
        return self.sideways.select(self.width * self.top.code.isa.lanes, 1)

    def at(self, block: Strided, dtype: str, distance: Index = 0) -> Ptr:
        """So many columns or rows on."""
        e, onward = emitter_of(self.top), self.sideways.select(block.step, block.stride)
        return e.pointer(block.row(e, self.top, I64, self.column).address + onward * distance, STORAGE[dtype])


def _runs(e: Emitter, rows: Val, columns: Val, parameters: list[Strided], widest: int) -> Iterator[_Run]:
    """Loops that cover a block. A ragged end overlaps the vector before it."""
    same_down, same_along = (
        reduce(operator.or_, strides).eq(0) for strides in zip(*(x[1:] for x in parameters))
    )
    sideways = same_along & (~same_down | (columns >= rows.min(_LONGEST) * (widest * e.lanes)))
    band, done = (same_down & ~sideways).select(_LONGEST, 1), e.var(0)
    for top in e.range(0, rows, band):
        done.set(0)
        for _ in e.repeat(lambda: done < columns):
            column = done.min((columns - e.lanes).max(0))
            left, width = (columns - column) // e.lanes, e.index(1)
            for wider in (2, 4)[: widest // 2]:
                width = (left >= wider).select(wider, width)
            pieces = (
                (left >> (width >> 1)).min(_LONGEST) if widest > 1 else (columns - column).ceil_div(e.lanes)
            )
            across = sideways.select(pieces.max(1), 1)
            done.set(column + across * width * e.lanes)
            yield _Run(top, column, across * band.min(rows - top), width, sideways, columns)


def _repeating(start: Ptr, block: Strided, lanes: int, count: Val | None) -> Val:
    e = start.emitter
    value = e.var(start.load().splat(lanes))
    with e.when(block.step.ne(0)):
        value.set(start.load(lanes, count))
    return value.get()


def in_runs(e: Emitter, term: Term, rows: Val, columns: Val, result: Strided, *operands: Strided) -> None:
    blocks, quick = dict(zip(term.operands, operands)), rounds_to_bytes(term)
    parameters = [block for x, block in blocks.items() if x.is_parameter]
    for run in _runs(e, rows, columns, parameters, TOGETHER if quick else 1):
        if quick:
            _estimate(e, term, run, result, blocks)
        else:
            _evaluate(e, term, run, result, blocks, _ABREAST if term.dtype == "f32" else 1)


def _parameters(run: _Run, blocks: Mapping[Term, Strided], lanes: int, count: Val | None) -> dict[Term, Val]:
    return {
        x: _repeating(run.at(block, x.dtype), block, lanes, count)
        for x, block in blocks.items()
        if x.is_parameter
    }


def _evaluate(
    e: Emitter, term: Term, run: _Run, result: Strided, blocks: Mapping[Term, Strided], abreast: int = 1
) -> None:
    parameters = _parameters(run, blocks, e.lanes, run.columns)
    for whole in e.either(run.columns >= e.lanes):
        count, pieces = (None, abreast) if whole else (run.columns, 1)
        last = ((run.length - 1) * run.unit).min(
            run.sideways.select(run.columns - run.column - e.lanes, run.length).max(0)
        )
        values = {x: joined([value] * pieces) for x, value in parameters.items()}
        for n in e.range(0, run.length * run.unit, pieces * run.unit):
            places = [(n + run.unit * i).min(last) for i in range(pieces)]
            for x in (x for x in blocks if not x.is_parameter):
                values[x] = joined([run.at(blocks[x], x.dtype, at).load(e.lanes, count) for at in places])
            results = term.evaluate(values)
            for i, at in enumerate(places):
                run.at(result, term.dtype, at).store(
                    results.shuffle(range(i * e.lanes, (i + 1) * e.lanes)), count
                )


def _estimate(e: Emitter, term: Term, run: _Run, result: Strided, blocks: Mapping[Term, Strided]) -> None:
    """Takes `TOGETHER` vectors at a time, and lists those in doubt, so that its loop has no branch to mispredict."""
    doubts, found = e.stack(I64, _LONGEST + 1), e.var(0)
    for width in e.switch((run.columns < e.lanes).select(0, run.width), [0, 1, 2, TOGETHER], exhaustive=True):
        _guess(e, term, run, result, blocks, width, doubts, found)
    everywhere = found * 8 > run.length  # as with scales that are powers of two, which make many ties
    for number in e.range(everywhere.select(1, found)):
        first = everywhere.select(0, doubts[number])
        length = everywhere.select(run.length, (e.index(TOGETHER) >> (run.width >> 1)).min(run.length))
        for vector in e.range(run.width):
            top, column = run.top + run.sideways.select(0, first), run.column + vector * e.lanes
            column += run.sideways.select(first * run.width * e.lanes, 0)
            _evaluate(e, term, run._replace(top=top, column=column, length=length), result, blocks)


def _guess(
    e: Emitter,
    term: Term,
    run: _Run,
    result: Strided,
    blocks: Mapping[Term, Strided],
    width: int,
    doubts: Ptr,
    found: Var,
) -> None:
    """A `width` of 0 stands for part of a vector."""
    lanes, count = max(width, 1) * e.lanes, None if width else run.columns
    parameters, pieces = _parameters(run, blocks, lanes, count), TOGETHER * e.lanes // lanes
    terms, estimate = Estimate.of(term, parameters)
    estimate, later = estimate.ready(hold=True), [(run.length - 1).min(i) for i in range(pieces)]

    def pointers(block: Strided, dtype: str, n: Val) -> list[Ptr]:
        first = run.at(block, dtype, n * run.unit).address - run.at(block, dtype).address
        return [e.pointer(run.at(block, dtype, i * run.unit).address + first, STORAGE[dtype]) for i in later]

    for n in covering(e, run.length, pieces):
        values = [dict(parameters) for _ in later]
        for x in (x for x in blocks if not x.is_parameter):
            for piece, pointer in zip(values, pointers(blocks[x], x.dtype, n)):
                piece[x] = pointer.load(lanes, count)
        codes, doubtful = estimate.codes([[x.evaluate(piece) for x in terms] for piece in values])
        for i, pointer in enumerate(pointers(result, "u8", n)):
            pointer.store(codes.shuffle(range(i * lanes, (i + 1) * lanes)), count)
        doubts[found] = n
        found.set(found + doubtful.to(I64))
