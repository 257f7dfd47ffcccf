"""Running a chain of ops in stripes of rows, so that what passes between them is small enough to stay on chip.

Each stripe is a copy of the chain's ops on fewer rows. It computes again the rows that its windows share
with its neighbours. The stripes of a result that is needed afterwards are written into one tensor.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache

from npusim.errors import NpusimError
from npusim.ir import Builder, Graph, Op, Value, decomposition, definition, inline
from npusim.ir.traits import is_elementwise, is_view, only_moves, primitives
from npusim.ops.tiling import Tiling, Window
from npusim.ops.tiling.rules import rule_of
from npusim.ops.tiling.tiles import Placement
from npusim.tiles.splits import Chain, Split

ROWS = 2
"""The axis of an image that is cut."""

Rows = dict[Value, range]


class Stripes:
    """How the ops of a graph follow the rows of their results."""

    def __init__(self, graph: Graph, tiling_of: Callable[[Op], Tiling]) -> None:
        self.graph, self.tiling_of = graph, tiling_of
        self.windows = cache(self._windows)
        self._outputs = set(graph.outputs.values())
        self._bodies: dict[tuple[object, ...], Graph] = {}

    def leaving(self, ops: Sequence[Op]) -> list[Value]:
        """The results in a chain that are needed after it. A view is needed as the tensor that it looks at."""
        inside, needed = set(ops), set()
        for op in reversed(ops):
            if op.result in self._outputs or not inside.issuperset(self.graph.users.get(op.result, ())):
                needed.add(op.result)
            if op.result in needed and is_view(op):
                needed.add(op.operands[0])
        return [op.result for op in ops if op.result in needed]

    def rows(self, ops: Sequence[Op], leaving: Sequence[Value], part: range) -> Rows | None:
        """What one stripe needs of each value, if it makes this part of the last result.

        None if it cannot be run, because a result that leaves would overlap that of the next stripe.
        """
        made, height = {op.result for op in ops}, ops[-1].result.shape[ROWS]
        own = {
            x: range(part.start * x.shape[ROWS] // height, part.stop * x.shape[ROWS] // height)
            for x in leaving
            if x.producer and not is_view(x.producer)
        }
        rows = dict(own)
        for op in (op for op in reversed(ops) if op.result in rows):
            if not rows[op.result] or rows[op.result] != own.get(op.result, rows[op.result]):
                return None
            for operand, window in zip(op.operands, self.windows(op) or ()):
                if window:
                    new = _covered(window, rows[op.result], operand)
                    old = rows.get(operand, new)
                    rows[operand] = range(min(old.start, new.start), max(old.stop, new.stop))
                elif operand in made:  # it is needed whole
                    return None
        return rows if all(rows.values()) else None

    def all_rows(self, ops: Sequence[Op], step: int) -> list[Rows] | None:
        """The rows of each stripe, if the last result is cut every `step` rows."""
        if not ops or any(self.windows(op) is None for op in ops) or is_view(ops[-1]):
            return None
        leaving, height = self.leaving(ops), ops[-1].result.shape[ROWS]
        stripes = [self.rows(ops, leaving, range(x, min(x + step, height))) for x in range(0, height, step)]
        return None if None in stripes or len(stripes) < 2 else list(filter(None, stripes))

    def emit(self, b: Builder, op: Op, operands: Sequence[Value], rows: range, name: str) -> Op:
        """Adds an op on some rows of its result. The operands are cut to what those need."""
        tiling, windows = self.tiling_of(op), self.windows(op) or ()
        tile = Placement(tiling, {_dim(tiling): rows}, {})
        if not definition(op.kind).inlinable or is_elementwise(op):
            flat = tiling.graph.ops[0]
            attrs = {} if definition(op.kind).composite else rule_of(flat).attrs(flat, tile)
            return b.emit(op.kind, operands, {**op.attrs, **attrs}, name=name, sources=op.sources)
        padding = [(min(0, (x := window.cover(rows)).start), len(x)) for window in windows if window]
        if (key := (op, *padding, *(x.type for x in operands))) not in self._bodies:
            self._bodies[key] = _body(op, operands, tile)
        return b.emit("fused", operands, {"body": self._bodies[key]}, name=name, sources=op.sources)

    def _windows(self, op: Op) -> tuple[Window | None, ...] | None:
        """For each operand, how its rows follow those of the result. None if the op cannot run in stripes."""
        if op.host or len(op.results) > 1 or op.result.rank != 4 or (only_moves(op) and not is_view(op)):
            return None
        tiling = self.tiling_of(op)
        graph, dim = tiling.graph, _dim(tiling)
        if not dim or graph.extents or len(graph.ops) != len(list(primitives([op]))):
            return None
        if any(dim in tiling.dims_of(x) for x in graph.constants) or not op.result.type.size:
            return None
        followed = [dim in tiling.dims_of(x) for x in graph.inputs.values()]
        windows = [(x.rank == 4 and tiling.axes[x][ROWS]) or None for x in graph.inputs.values()]
        if followed != [bool(window and window.dim == dim) for window in windows] or not any(followed):
            return None
        return tuple(window if follows else None for window, follows in zip(windows, followed))


def stripe_chains(split: Split, chains: Sequence[Chain], tiling_of: Callable[[Op], Tiling]) -> Split:
    """Replace each chain by its stripes, whose ops are named `op#0`, `op#1`, ..."""
    if not chains:
        return split
    graph, rewriter = split.graph, _Rewriter(split, tiling_of)
    places, done = {op.name: index for index, op in enumerate(graph.ops)}, 0
    for chain in chains:
        first, last = places.get(chain.first, -1), places.get(chain.last, -1)
        ops = graph.ops[first : last + 1]
        if first < done or not (stripes := rewriter.stripes.all_rows(ops, chain.rows)):
            raise NpusimError(
                f"the ops from '{chain.first}' to '{chain.last}' cannot run in stripes of {chain.rows} rows"
            )
        rewriter.copy(graph.ops[done:first])
        rewriter.stripe(ops, stripes)
        done = last + 1
    rewriter.copy(graph.ops[done:])
    outputs = {name: rewriter.whole(value) for name, value in graph.outputs.items()}
    striped = Graph(graph.inputs, tuple(rewriter.b.ops), outputs, graph.states)
    return Split(
        striped, split.names, rewriter.owners, tuple(chains), rewriter.useful, frozenset(rewriter.joins)
    )


class _Rewriter:
    def __init__(self, split: Split, tiling_of: Callable[[Op], Tiling]) -> None:
        self.b, self.split, self.stripes = Builder(), split, Stripes(split.graph, tiling_of)
        self.values: dict[Value, Value] = {}
        self.owners: dict[Op, Op] = {}
        self.useful: dict[Op, Fraction] = {}
        self.joins: list[Op] = []

    def whole(self, value: Value) -> Value:
        return self.values.get(value, value)

    def copy(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self._stands_for(op, self.b.copy(op, list(map(self.whole, op.operands))))

    def stripe(self, ops: Sequence[Op], stripes: Sequence[Rows]) -> None:
        parts = [dict(self._one_stripe(ops, stripes, index)) for index in range(len(stripes))]
        for value in self.stripes.leaving(ops):
            op = value.producer
            assert op
            if is_view(op):
                self.copy([op])
            else:
                self.joins.append(
                    self.b.emit("concat", [x[value] for x in parts], {"axis": ROWS}, name=op.name)
                )
                self._stands_for(op, self.joins[-1])

    def _one_stripe(
        self, ops: Sequence[Op], stripes: Sequence[Rows], index: int
    ) -> Iterator[tuple[Value, Value]]:
        rows, made = stripes[index], dict[Value, Value]()
        for op in (op for op in ops if op.result in rows):
            own, name = rows[op.result], f"{op.name}#{index}"
            operands = [
                self._cut(op, x, _covered(window, own, x), made, rows) if window else self.whole(x)
                for x, window in zip(op.operands, self.stripes.windows(op) or ())
            ]
            new = self.stripes.emit(self.b, op, operands, own, name)
            start = stripes[index - 1][op.result].stop if index else 0
            stop = own.stop if index + 1 < len(stripes) else op.result.shape[ROWS]
            self.owners[new], self.useful[new] = self.split.owners[op], Fraction(stop - start, len(own))
            made[op.result] = new.result
            yield op.result, new.result

    def _cut(self, reader: Op, value: Value, wanted: range, made: Mapping[Value, Value], rows: Rows) -> Value:
        """A view of some rows of a value, of which this stripe may hold only a part."""
        held, first = (made[value], rows[value].start) if value in made else (self.whole(value), 0)
        if len(wanted) == held.shape[ROWS]:
            return held
        sizes = (*held.shape[:ROWS], len(wanted), *held.shape[ROWS + 1 :])
        box = {"starts": (0, 0, wanted.start - first, 0), "sizes": sizes, "steps": (1,) * 4}
        view = self.b.emit("slice", [held], box, name=f"{reader.name}#rows")
        self.owners[view] = self.split.owners[reader]
        return view.result

    def _stands_for(self, old: Op, new: Op) -> None:
        self.owners[new] = self.split.owners[old]
        self.values.update(zip(old.results, new.results))


def _dim(tiling: Tiling) -> str:
    """The dimension along which the rows of an image are tiled, if there is one."""
    axis = tiling.axes[next(iter(tiling.graph.outputs.values()))][ROWS]
    return axis.dim if axis and axis.dim in ("y", f"d{ROWS}") else ""


def _covered(window: Window, rows: range, operand: Value) -> range:
    wanted = window.cover(rows)
    return range(max(wanted.start, 0), min(wanted.stop, operand.shape[ROWS]))


def _body(op: Op, operands: Sequence[Value], tile: Placement) -> Graph:
    """What a composite does on one tile. Elementwise composites in it stay whole, and so keep their costs."""
    b, flat = Builder(), iter(tile.tiling.graph.ops)

    def add(inner: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if definition(inner.kind).inlinable and not is_elementwise(inner):
            return inline(decomposition(inner), operands, add)
        same, *_ = (next(flat) for _ in primitives([inner]))
        attrs = {} if definition(inner.kind).composite else rule_of(same).attrs(same, tile)
        return b.emit(inner.kind, operands, {**inner.attrs, **attrs}).results

    inputs = [b.input(f"in{index}", x.shape, x.type.element) for index, x in enumerate(operands)]
    return b.build({"out0": add(op, inputs)[0]})
