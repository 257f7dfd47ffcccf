"""Host-only fusion. It changes neither bits nor cycles, only how often the host passes over memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from npusim.ir import Op, Value, definition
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


def fuse(ops: Iterable[Op]) -> Iterator[FusedOps]:
    """Groups in an order in which they can run.

    A group stays open to elementwise ops until something else reads from it, so no cycle can form.
    """
    waiting: dict[Value, FusedOps] = {}

    def close(groups: Iterable[FusedOps]) -> list[FusedOps]:
        closed = list(dict.fromkeys(groups))
        for group in closed:
            for member in group.ops:
                del waiting[member.result]
        return closed

    for op in ops:
        feeding = list(dict.fromkeys(waiting[x] for x in op.operands if x in waiting))
        if op.kind not in LOWERINGS:
            group = FusedOps(None)
            for other in reversed(close(feeding)):
                fits = len(group.followers) + len(other.followers) < _MOST_OPS
                if fits and other.ops[0].result.shape == op.result.shape and not (group.head and other.head):
                    group = FusedOps(group.head or other.head, other.followers + group.followers)
                else:
                    yield other
            group.followers.append(op)
        else:
            # All that waits must read a state before it is overwritten.
            yield from close(waiting.values() if overwrites(op) else feeding)
            group = FusedOps(op)
            if not LOWERINGS[op.kind].has_epilogue:
                yield group
                continue
        waiting.update((member.result, group) for member in group.ops)
    yield from close(waiting.values())
