"""Concats and transposed outputs without a copy: the ops that make their operands write straight into the result."""

from collections.abc import Callable, Sequence

from npusim.ir import Graph, Op, Value
from npusim.ir.traits import is_view
from npusim.ops.views import slice_box


def is_joined(op: Op, concat_in_place: bool) -> bool:
    """Any DMA that reads through a transpose can also store through one. Joining concats is a policy."""
    return concat_in_place or op.kind == "transpose"


class Joins:
    """A tensor can lie in only one other. Operands that cannot lie in their concat are still copied."""

    def __init__(self, graph: Graph, wanted: Callable[[Op], bool]) -> None:
        self.wholes: dict[Value, Value] = {}
        """For each tensor that lies in the result of a concat or a transpose, that result."""
        self.copied: dict[Op, tuple[int, ...]] = {}
        """For each of those ops that has any operand in place, the places of the others."""
        self._latest: dict[Value, Op] = {}  # concats, by first operand
        outputs = set(graph.outputs.values())
        for op in graph.ops:
            joinable = op.kind == "concat" or (op.kind == "transpose" and op.result in outputs)
            if not joinable or op.host or not wanted(op):
                continue
            copied: list[int] = []
            index = 0
            while index < len(op.operands):
                part, count = (
                    self._part(op.operands[index:], op.attrs["axis"])
                    if op.kind == "concat"
                    else (op.operands[0], 1)
                )
                made = part.producer and not is_view(part.producer) and part.type.size
                if made and part not in outputs and part not in self.wholes:
                    self.wholes[part] = op.result
                else:
                    copied += range(index, index + count)
                index += count
            if len(copied) < len(op.operands):
                self.copied[op] = tuple(copied)
                if op.kind == "concat":
                    self._latest[op.operands[0]] = op

    def _part(self, operands: Sequence[Value], axis: int) -> tuple[Value, int]:
        """The tensor that the first few operands make up, and how many they are.

        A dense block joins all that an earlier concat did, and a split block joins the slices of one tensor.
        """
        earlier = self._latest.get(operands[0])
        if (
            earlier
            and earlier.attrs["axis"] == axis
            and earlier.operands == operands[: len(earlier.operands)]
        ):
            return earlier.result, len(earlier.operands)
        start, source = 0, None
        for count, operand in enumerate(operands, 1):
            if not (view := operand.producer) or view.kind != "slice":
                break
            source = source or view.operands[0]
            box = [range(size) for size in source.shape]
            box[axis] = range(start, start := start + operand.shape[axis])
            if view.operands[0] is not source or slice_box(view) != tuple(box):
                break
            if start == source.shape[axis]:
                return source, count
        return operands[0], 1
