"""Loops become the ops of their trips, so that no other pass has to look inside one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.ir import Builder, Graph, Op, Value, decomposition, inline
from npusim.limits import MAX_NODES
from npusim.passes.kinds import expands
from npusim.target import Target

_LONG = 2048  # ops: a loop of fewer is not worth folding
_STEADY = 32  # ops: fewer would cost less or more for what they fuse with at their ends


class Unrolled(NamedTuple):
    graph: Graph
    repeats: Mapping[str, int]
    """If trips were left out: how often the ops count whose names start with each key. The longest key decides."""

    def times(self, name: str) -> int:
        while name and f"{name}/" not in self.repeats:
            name = name.rpartition("/")[0]
        return self.repeats.get(f"{name}/", 1)


def unrolled(graph: Graph, target: Target, fold: bool = False) -> Unrolled:
    """The graph without loops. The ops of trip 3 of `scan` are named `scan/3/...`.

    With `fold`, one stretch of a long loop stands for its like. Such a graph can be timed, but not run.
    """
    unroller = _Unroller(target, fold)
    if not (loops := list(filter(unroller.opens, graph.ops))):
        return Unrolled(graph, {})
    if not fold and sum(map(unroller.size, loops)) > MAX_NODES:
        raise NpusimError(
            f"with {max(loops, key=unroller.size)!r} unrolled, the graph is past the limit of {MAX_NODES:,} ops; "
            "give it fewer trips, or only estimate it"
        )
    results = inline(graph, graph.inputs.values(), unroller.outermost)
    ops = unroller.b.build(outputs := dict(zip(graph.outputs, results))).ops
    return Unrolled(replace(graph, ops=ops, outputs=outputs), unroller.repeats)


class _Place(NamedTuple):
    """What the ops that are added stand for."""

    name: str
    sources: tuple[str, ...]
    times: int = 1


class _Unroller:
    def __init__(self, target: Target, fold: bool) -> None:
        self.b, self.repeats, self._target, self._fold = Builder(), dict[str, int](), target, fold

    def opens(self, op: Op) -> bool:
        wraps = op.kind == "fused" or expands(op, "always", self._target)
        return op.kind == "loop" or (wraps and any(map(self.opens, decomposition(op).ops)))

    def size(self, op: Op) -> int:
        """About how many ops it becomes."""
        if op.kind == "loop":
            return int(op.attrs["trips"]) * (1 + sum(map(self.size, op.attrs["body"].ops)))
        return sum(map(self.size, decomposition(op).ops)) if self.opens(op) else 1

    def outermost(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if self.opens(op):
            return self._add(op, operands, _Place(op.name, op.sources))
        return self.b.copy(op, operands).results

    def _add(self, op: Op, operands: Sequence[Value], place: _Place) -> Sequence[Value]:
        if op.kind == "loop":
            return self._stretch(op, operands, place, op.name, 0)
        if self.opens(op):
            return inline(decomposition(op), operands, partial(self._add, place=place))
        return self.b.emit(op.kind, operands, op.attrs, name=place.name, sources=place.sources).results

    def _stretch(
        self, loop: Op, operands: Sequence[Value], place: _Place, own: str, first: int
    ) -> Sequence[Value]:
        """The trips of a loop, which are those from `first` on of the loop whose `own` name is given."""
        count, steps = loop.attrs["trips"], decomposition(loop)
        prefix = f"{place.name}/{first}/" if count == 1 else f"{place.name}/{first}-{first + count - 1}/"
        parts = [step for step in steps.ops if step.kind == "loop" and count > 1]
        folds = self._fold and len(parts) > 3 and self.size(loop) > _LONG and self.size(parts[0]) >= _STEADY
        if place.times > 1:
            self.repeats[prefix] = place.times
        latest: Sequence[Value] = ()

        def step(op: Op, given: list[Value]) -> Sequence[Value]:
            nonlocal latest
            if op not in parts:
                # The ops of a model's loop name its nodes. Those that a composite made name nothing.
                nodes, name = (
                    op.sources if own in op.sources else place.sources,
                    op.name.removeprefix(f"{own}/"),
                )
                return self._add(op, given, _Place(prefix + name, nodes, place.times))
            index = parts.index(op)
            if not (folds and 1 < index < len(parts) - 1):
                times = place.times * (len(parts) - 2 if folds and index == 1 else 1)
                latest = self._stretch(
                    op, given, place._replace(times=times), own, first + index * parts[0].attrs["trips"]
                )
            return latest

        return inline(steps, operands, step)
