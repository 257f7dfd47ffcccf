"""Host-only fusion. It changes neither bits nor cycles, only how often the host passes over memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from npusim.ir import Op, Value, definition
from npusim.runtime.lowering import norms
from npusim.runtime.planning.plan import LOWERINGS

_WITH_EPILOGUE = ("matmul", "conv", *(f"host_{kind}" for kind in norms.KINDS))
OVERWRITING = ("update", "scatter")
_MOST_OPS = 48


@dataclass(eq=False, slots=True)
class Group:
    """An op, or elementwise ops of one shape, or both: the op and then its followers."""

    head: Op | None
    followers: list[Op] = field(default_factory=list)

    @property
    def ops(self) -> list[Op]:
        return [self.head, *self.followers] if self.head else self.followers


def fuse(ops: Iterable[Op]) -> Iterator[Group]:
    """Groups in an order in which they can run.

    A group stays open to elementwise ops until something else reads from it, so no cycle can form.
    """
    waiting: dict[Value, Group] = {}

    def close(groups: Iterable[Group]) -> list[Group]:
        closed = list(dict.fromkeys(groups))
        for group in closed:
            for member in group.ops:
                del waiting[member.result]
        return closed

    for op in ops:
        feeding = list(dict.fromkeys(waiting[x] for x in op.operands if x in waiting))
        if op.kind not in LOWERINGS and definition(op.kind).family == "elementwise":
            group = Group(None)
            for other in reversed(close(feeding)):
                fits = len(group.followers) + len(other.followers) < _MOST_OPS
                if fits and other.ops[0].result.shape == op.result.shape and not (group.head and other.head):
                    group = Group(group.head or other.head, other.followers + group.followers)
                else:
                    yield other
            group.followers.append(op)
        else:
            # All that waits must read a state before it is overwritten.
            yield from close(waiting.values() if op.kind in OVERWRITING else feeding)
            group = Group(op)
            if op.kind not in _WITH_EPILOGUE:
                yield group
                continue
        waiting.update((member.result, group) for member in group.ops)
    yield from close(waiting.values())
