"""Which instructions are sure to finish before which, whatever time each of them takes."""

from dataclasses import dataclass

from npusim.errors import HazardError
from npusim.tiles import Instruction, TileProgram


@dataclass(frozen=True, slots=True)
class Issued:
    """An instruction, with all that is known to have finished when it begins."""

    instruction: Instruction
    op: str
    clock: dict[str, int]  # the last such instruction of each queue of its core, itself included
    settled: int  # the last step that has finished on every core

    def __str__(self) -> str:
        return f"{self.instruction} of op '{self.op}'"

    def follows(self, other: "Issued") -> bool:
        earlier = other.instruction
        same_core = earlier.core == self.instruction.core
        return earlier.step <= self.settled or (
            same_core and earlier.index <= self.clock.get(earlier.queue, -1)
        )

    def must_follow(self, other: "Issued", what: str) -> None:
        if not self.follows(other):
            raise HazardError(f"race: no wait orders {other} and {self}, and both use {what}")


class Order:
    """Vector clocks. They find a race even when this run happens to give the right values."""

    def __init__(self, program: TileProgram) -> None:
        self._steps = program.steps
        self._last: dict[tuple[int, str], Issued] = {}
        self._senders: dict[int, Issued] = {}
        self._step = -1

    def begin(self, instruction: Instruction) -> Issued:
        if instruction.step != self._step:
            self._step, self._senders = instruction.step, {}  # tokens do not outlive their step
        lane = instruction.core, instruction.queue
        before = [self._senders[index] for index in instruction.after]
        if lane in self._last:
            before.append(self._last[lane])
        clock: dict[str, int] = {}
        for event in before:
            for queue, index in event.clock.items():
                clock[queue] = max(index, clock.get(queue, -1))
        clock[instruction.queue] = instruction.index
        settled = max([instruction.step - 1 - instruction.early, *(event.settled for event in before)])
        event = self._last[lane] = Issued(instruction, self._steps[instruction.step].op.name, clock, settled)
        if instruction.starved:
            raise HazardError(
                f"deadlock: {event} waits for `{instruction.starved[0]}`, which nothing before it signals"
            )
        if instruction.command.signals:
            self._senders[instruction.index] = event
        return event
