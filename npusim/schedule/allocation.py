"""Scratchpad addresses: which tensors stay on chip, and where each step's buffers lie."""

from collections.abc import Mapping, Sequence

from npusim.errors import NpusimError
from npusim.ir import Op, Value
from npusim.schedule.plans import FREE, Pin
from npusim.target import Target
from npusim.tiles import Routine, allocated_bytes
from npusim.tiles.tensors import TensorLayouts

_MAX_RESIDENT = 32  # tensors at a time, which keeps placing them linear in the size of the graph


def place_tensors(
    tensors: TensorLayouts, least_bytes: Sequence[int], pins: Mapping[Op, Pin], target: Target
) -> tuple[dict[Value, int], list[int]]:
    """Keep results at the top of the scratchpad, first come first served.

    Returns their addresses, and for each step the budget that they leave below them, which is never
    less than its `least_bytes`.
    """
    top = target.scratchpad.bytes
    needed_off_chip = tensors.outputs | {
        tensors.base(x) for op in tensors.working if op.host for x in (*op.operands, *op.results)
    }
    allocation: dict[Value, int] = {}
    alive: list[Value] = []
    budgets = []
    for index, op in enumerate(tensors.working):
        alive = [tensor for tensor in alive if index in tensors.lifetimes[tensor]]
        pinned = pins.get(op, FREE).resident
        for tensor in op.results if pinned is not False else ():
            life, size = tensors.lifetimes[tensor], allocated_bytes(tensor, target)
            address = _highest_gap([(allocation[x], allocated_bytes(x, target)) for x in alive], size, top)
            fits = pinned or (
                top - address <= target.scratchpad.resident_share * top and len(alive) < _MAX_RESIDENT
            )
            if fits and tensor not in needed_off_chip and address >= max(least_bytes[life.start : life.stop]):
                allocation[tensor] = address
                alive.append(tensor)
            elif pinned and tensor not in needed_off_chip:
                raise NpusimError(f"the result of {op!r} is pinned on chip, but does not fit there")
        budgets.append(min((allocation[tensor] for tensor in alive), default=top))
    return allocation, budgets


def _highest_gap(taken: list[tuple[int, int]], size: int, top: int) -> int:
    for address, length in sorted(taken, reverse=True):
        if address + length <= top - size:
            break
        top = address
    return top - size


class Buffers:
    """Places the buffers of one step after another.

    Buffers for weights go where the step before has none of its own, if there is such a place,
    so that they can be filled while that step still runs.
    """

    def __init__(self) -> None:
        self._used = range(0)
        self._budget = 0

    def place(self, routine: Routine, weights: Sequence[str], budget: int) -> tuple[dict[str, int], bool]:
        """The address of each buffer, and whether those for weights are free during the step before."""
        total, early = routine.bytes_in("scratchpad"), sum(routine.buffers[name].bytes for name in weights)
        others = [name for name in routine.buffers if name not in weights]
        top = min(budget, self._budget)
        if weights and early <= self._used.start:
            start, names, free = 0, [*weights, *others], True
        elif weights and total <= top and top - early >= self._used.stop:
            start, names, free = top - total, [*others, *weights], True
        else:
            start, names, free = 0, [*others, *weights], False
        self._used, self._budget = range(start, start + total), budget
        addresses, ends = {}, {"scratchpad": start, "accumulator": 0}
        for name in names:
            buffer = routine.buffers[name]
            addresses[name] = ends[buffer.memory]
            ends[buffer.memory] += buffer.bytes
        return addresses, free
