"""The instructions of a region. Each is a small kernel that makes one pass over a block.

Its arguments are the places of its result and operands in a frame, and its chunk is the frame's address.
A frame holds the block's rows and columns, then a `Stream` for each place.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import vectors
from npusim.kernels.codegen.vector import I64, KINDS, U8, Kind, Val
from npusim.kernels.elementwise import scalars
from npusim.kernels.elementwise.chains import CHAINS, dtype_of
from npusim.kernels.elementwise.copying import Stream, copy_block
from npusim.kernels.elementwise.scalars import OPERATIONS, STORAGE, narrow, widen

FRAME_HEADER_WORDS = 2
SIZES = (1, 2, 4, 8)

_COMPARISONS = ("eq", "lt", "le")
_BINARY = {"add", "sub", "mul", "div", "rem", "pow", "max", "min", "and", "or", "xor", *_COMPARISONS}
_LONG = {"rem", "pow", "sin", "cos"}  # Too long, or too wide, to gain from unrolling.
_RARE = {*_LONG, "log", "floor", "ceil", "round", "square", "cube"}  # Halves are cast to f32 for these.
_BYTES = ("i8", "u8")
_ON_BYTES = {"add", "sub", "mul", "max", "min", "neg", "abs", *_COMPARISONS}  # These need no wider type.


class Places(NamedTuple):
    result: Val
    first: Val
    second: Val
    third: Val
    fourth: Val
    fifth: Val
    sixth: Val
    seventh: Val
    eighth: Val


def _stream(frame: Ptr, place: Val) -> Stream:
    words = frame + (FRAME_HEADER_WORDS + place * 3)
    return Stream(words[0], words[1], words[2])


def _map(
    e: Emitter,
    frame: Val,
    places: Places,
    kinds: Sequence[Kind],
    compute: Callable[..., Val],
    unroll: int = 4,
) -> None:
    """Stores `compute` of the operands' vectors. `kinds` lists the result's, then theirs."""
    words, width = e.pointer(frame, I64), unroll * e.lanes
    rows, columns = words[0], words[1]
    result, *operands = (_stream(words, place) for place in places[: len(kinds)])
    # Part of a vector is slow to store, so a ragged end is a whole vector that overlaps the one before.
    overlaps = (columns > e.lanes) & (columns & e.lanes - 1).ne(0)

    def computed(sources: list[Val], start: Val, lanes: int, count: Val | None = None) -> Val:
        starts = (e.pointer(at + start * x.step, kind) for at, x, kind in zip(sources, operands, kinds[1:]))
        return compute(*(pointer.load(lanes, count) for pointer in starts))

    for row in e.range(rows):
        sources = []
        for stream, kind in zip(operands, kinds[1:]):
            address = e.var(stream.row(e, row, kind).address)
            with e.when(stream.step.eq(0)):  # Read a vector of copies over and over.
                copies = e.stack(kind, width)
                with e.when(row.eq(0) | stream.stride.ne(0)):
                    copies.store(e.pointer(address, kind).load().splat(width))
                address.set(copies.address)
            sources.append(address.get())
        target, last = result.row(e, row, kinds[0]), e.var(e.const(0, kinds[0], e.lanes))
        with e.when(overlaps):  # It comes first, since the result may overwrite an operand.
            last.set(computed(sources, columns - e.lanes, e.lanes))
        for start, lanes, count in vectors(e, overlaps.select(columns & -e.lanes, columns), width, e.lanes):
            (target + start).store(computed(sources, start, lanes, count), count)
        with e.when(overlaps):
            (target + (columns - e.lanes)).store(last)


def has_arithmetic(kind: str, dtype: str) -> bool:
    if dtype in _BYTES:
        return kind in _ON_BYTES
    return kind in OPERATIONS.get(dtype, ()) and not (kind in _RARE and dtype in ("f16", "bf16"))


@variants(has_arithmetic, kind=(*scalars.ON_FLOATS, *scalars.ON_BOOLS), dtype=(*OPERATIONS, *_BYTES))
def arithmetic(kind: str, dtype: str) -> Kernel:
    gives = "bool" if kind in _COMPARISONS else dtype

    @emitted
    def instruction(e: Emitter, frame: Val, scratch: Val, places: Places) -> None:
        def compute(*operands: Val) -> Val:
            if dtype in _BYTES:
                return narrow(scalars.ON_INTEGERS[kind](e, *operands), gives)
            return narrow(OPERATIONS[dtype][kind](e, *(widen(x, dtype) for x in operands)), gives)

        kinds = [STORAGE[gives]] + [STORAGE[dtype]] * (2 if kind in _BINARY else 1)
        _map(e, frame, places, kinds, compute, unroll=1 if kind in _LONG else 4)

    return instruction


@variants(text=tuple(CHAINS))
def chain(text: str) -> Kernel:
    term, letters = CHAINS[text], CHAINS[text].letters()

    @emitted
    def instruction(e: Emitter, frame: Val, scratch: Val, places: Places) -> None:
        kinds = [STORAGE[dtype] for dtype in (term.dtype, *map(dtype_of, letters))]
        _map(e, frame, places, kinds, lambda *operands: term.evaluate(e, dict(zip(letters, operands))))

    return instruction


def has_cast(source: str, to: str) -> bool:
    """Other casts go by way of f32 or i32."""
    return source != to and (not {"f32", "i32"}.isdisjoint((source, to)) or (source, to) == ("i64", "bool"))


@variants(has_cast, source=tuple(STORAGE), to=tuple(STORAGE))
def cast(source: str, to: str) -> Kernel:
    @emitted
    def instruction(e: Emitter, frame: Val, scratch: Val, places: Places) -> None:
        _map(e, frame, places, [STORAGE[to], STORAGE[source]], lambda x: narrow(widen(x, source), to))

    return instruction


@variants(size=SIZES)
def select(size: int) -> Kernel:
    @emitted
    def instruction(e: Emitter, frame: Val, scratch: Val, places: Places) -> None:
        kind = KINDS[f"u{8 * size}"]
        _map(e, frame, places, [kind, U8, kind, kind], lambda mask, x, y: mask.ne(0).select(x, y))

    return instruction


@variants(size=SIZES)
def copy(size: int) -> Kernel:
    kind = KINDS[f"u{8 * size}"]

    @emitted
    def instruction(e: Emitter, frame: Val, scratch: Val, places: Places) -> None:
        words = e.pointer(frame, I64)
        copy_block(e, _stream(words, places.result), _stream(words, places.first), words[0], words[1], kind)

    return instruction
