"""Host-only fusion. It changes neither bits nor cycles, only how often the host passes over memory."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from npusim.ir import Graph, Op, Value, definition
from npusim.runtime.lowering.registry import LOWERINGS

_MOST_OPS = 48


@dataclass(eq=False, slots=True)
class FusedOps:
    """An op, or elementwise ops of one shape, or both: the op and then its followers."""

    head: Op | None
    followers: list[Op] = field(default_factory=list)

    @property
    def ops(self) -> list[Op]:
        return [self.head, *self.followers] if self.head else self.followers


def overwrites(op: Op) -> bool:
    """Whether an op's result is its first operand with some entries changed."""
    return definition(op.kind).access == "writes part"


def _decodes(op: Op, after: Collection[Op], graph: Graph) -> bool:
    """Whether this widens bytes, or goes on from such ops with constants, for a single elementwise reader."""
    if op.kind in LOWERINGS or op.result.dtype.bits <= 8 or op.result in graph.outputs.values():
        return False
    tensors, readers = [x for x in op.operands if not x.recipe], set(graph.users[op.result])
    if len(tensors) != 1 or len(readers) != 1 or not (after or tensors[0].dtype.bits == 8):
        return False
    (reader,) = readers
    return reader.kind not in LOWERINGS and reader.result.shape == op.result.shape


def fuse(graph: Graph) -> Iterator[FusedOps]:
    """Groups in an order in which they can run.

    A group stays open to elementwise ops until something else reads from it, so no cycle can form.
    Codes are decoded in the group that needs their values, so that it is the bytes that are stored.
    """
    waiting: dict[Value, FusedOps] = {}

    def close(groups: Iterable[FusedOps]) -> list[FusedOps]:
        closed = list(dict.fromkeys(groups))
        for group in closed:
            for member in group.ops:
                del waiting[member.result]
        return closed

    decoding: dict[Value, list[Op]] = {}
    for op in graph.ops:
        ops = [earlier for x in op.operands for earlier in decoding.pop(x, ())]
        if _decodes(op, ops, graph):
            decoding[op.result] = [*ops, op]
            continue
        ops.append(op)
        feeding = list(dict.fromkeys(waiting[x] for each in ops for x in each.operands if x in waiting))
        if op.kind not in LOWERINGS:
            group = FusedOps(None)
            for other in reversed(close(feeding)):
                fits = len(group.followers) + len(other.followers) < _MOST_OPS
                if fits and other.ops[0].result.shape == op.result.shape and not (group.head and other.head):
                    group = FusedOps(group.head or other.head, other.followers + group.followers)
                else:
                    yield other
            group.followers += ops
        else:
            # All that waits must read a state before it is overwritten.
            yield from close(waiting.values() if overwrites(op) else feeding)
            group = FusedOps(op)
            if not LOWERINGS[op.kind].has_epilogue:
                yield group
                continue
        waiting.update((member.result, group) for member in group.ops)
    yield from close(waiting.values())
