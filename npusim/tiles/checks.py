"""Whether a routine means something for an op on a target."""

from collections.abc import Collection

from npusim.errors import NpusimError, suggest
from npusim.ops.tiling import SUMMED
from npusim.target import Target
from npusim.tiles.program import QUEUES, Command, Loop, Routine
from npusim.tiles.tasks import Task


def check_memories(routine: Routine, task: Task, target: Target) -> None:
    if routine.direct and not target.scratchpad.direct:
        raise NpusimError(f"its routine has `direct`, and {target.name} has no scratchpad.direct")
    resident = [name for name, storage in task.storage.items() if storage.memory == "scratchpad"]
    for name in routine.direct:
        _require(name, resident, "kept in the scratchpad, as `direct` needs")


def check_loop(loop: Loop, routine: Routine, task: Task, target: Target, outer: tuple[str, ...]) -> None:
    """`outer` are the dimensions of the loops around it."""
    tiling = task.pipeline.tiling
    _require(loop.dim, tiling.dims.keys() - outer, f"a dimension along which {task.op!r} can still be cut")
    tiling.check_step(loop.dim, loop.step)
    if loop.cores > 1 and loop.dim == SUMMED:
        raise NpusimError(f"the tiles along {SUMMED} add up in order, so they need one core")
    if loop.cores > 1 and routine.cores > target.cores:
        raise NpusimError(f"the routine needs {routine.cores} cores, and there are {target.cores}")


def check_command(
    command: Command, routine: Routine, task: Task, target: Target, outer: tuple[str, ...]
) -> None:
    pipeline, (verb, subject, *_) = task.pipeline, command
    if verb == "stream":
        if outer:
            raise NpusimError("`stream` does the whole op, so it cannot be in a loop")
        return
    if task.op.host or not pipeline.tileable:
        raise NpusimError(f"{task.op!r} has no tiles, and can only `stream`")
    if command.multicast and not target.dma.multicast:
        raise NpusimError(f"{target.name} has no dma.multicast; leave out `multicast`")
    operands = [value.name for value in pipeline.operands if value.name in pipeline.values]
    choices, what = {
        "sync": (QUEUES, "a queue"),
        "run": (pipeline.stages, "a stage"),
        "load": (operands, "an operand"),
        "fetch": ([name for name in operands if task.storage[name].constant], "a constant operand"),
        "store": ([value.name for value in pipeline.results], "a result"),
    }[verb]
    _require(subject, choices, f"{what} of {task.op!r}")
    reads, writes = command.buffers(pipeline)
    for name in (*reads, *writes):
        sums = name in writes and SUMMED in outer and pipeline.holds_sums(pipeline.values[name])
        if verb != "run" or sums or name not in routine.direct:
            _require(name, routine.buffers, "a declared buffer")


def _require(name: str, choices: Collection[str], what: str) -> None:
    if name not in choices:
        raise NpusimError(f"'{name}' is not {what}; {suggest(name, choices) if choices else 'there is none'}")
