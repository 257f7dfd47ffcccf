"""Reading a tile program from text.

It checks that the program means something for the graph. Whether it is safe is for a strict run
to say, so that a faulty program can be loaded and its fault shown.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast, get_args

from npusim.errors import NpusimError, suggest
from npusim.ir import Graph, Op, Value
from npusim.limits import MAX_NESTING, MAX_TILE_TOKENS
from npusim.ops.tiling import SUMMED
from npusim.target import Target
from npusim.tiles.printer import FORMAT
from npusim.tiles.program import QUEUES, Buffer, Command, Loop, Memory, Routine, Step, TileProgram, Verb
from npusim.tiles.tasks import Task, Tasks, split_ops
from npusim.tiles.tensors import TensorLayouts

_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|#.*|@|[^\s@#]+')


class _Line:
    """The words of one line, taken from the left."""

    def __init__(self, number: int, text: str) -> None:
        self.number = number
        words = [word for word in _WORD.findall(text) if not word.startswith("#")]
        self.words = [word if word.startswith('"') else word.lower() for word in reversed(words)]

    def word(self, what: str, choices: Collection[str] | None = None) -> str:
        if not self.words:
            raise NpusimError(f"expected {what}, but the line ends")
        word: str = self.words.pop()
        if choices is not None and word not in choices:
            hint = f"; {suggest(word, choices)}" if len(choices) > 1 else ""
            raise NpusimError(f"expected {what}, but got '{word}'{hint}")
        return word

    def skip(self, keyword: str) -> bool:
        return self.words[-1:] == [keyword] and bool(self.words.pop())

    def integer(self, what: str, least: int = 0, most: int = 2**60) -> int:
        word = self.word(what)
        if not (re.fullmatch(r"[0-9]{1,19}", word) and least <= int(word) <= most):
            raise NpusimError(f"expected {what}, a whole number from {least} to {most:,}, but got '{word}'")
        return int(word)

    def name(self) -> str:
        word = self.word("an op's name in double quotes")
        try:
            if word.startswith('"'):
                return str(json.loads(word))
        except ValueError:
            pass
        raise NpusimError(f"expected an op's name in double quotes, but got {word}")

    def address(self, what: str, names: Collection[str]) -> tuple[str, int]:
        name = self.word(what, names)
        self.word(f"@ and the address of {name}", ["@"])
        return name, self.integer("an address")

    def close(self) -> None:
        if self.words:
            raise NpusimError(f"expected the end of the line, but got '{self.words[-1]}'")


class _Written(NamedTuple):
    line: _Line
    op: str
    routine: Routine


def from_text(text: str, graph: Graph, target: Target, where: str = "<tiles>") -> TileProgram:
    """The program that `text` describes for a lowered graph."""
    parser = _Parser(text)
    try:
        return parser.program(graph, target)
    except NpusimError as error:
        raise NpusimError(f"{where}:{parser.at}: {error}") from None


class _Parser:
    def __init__(self, text: str) -> None:
        lines = (_Line(number, line) for number, line in enumerate(text.lstrip("\ufeff").split("\n"), 1))
        self.lines = (line for line in lines if line.words)
        self.at = 1
        """The line that an error is about."""
        self.line_of: dict[int, int] = {}

    @contextmanager
    def reading(self, line: _Line) -> Iterator[None]:
        self.at = line.number
        yield
        line.close()

    def program(self, graph: Graph, target: Target) -> TileProgram:
        splits, written = self._statements()
        split = split_ops(graph, lambda op: op.name in splits)
        for name in splits.keys() - split.names:
            self.at = splits[name]
            raise NpusimError(f"the graph has no composite '{name}' that can be split")
        tensors, tasks, last = TensorLayouts(split.graph), Tasks(graph), self.at
        allocation: dict[Value, int] = {}
        steps, checked = [], set()
        for op, (line, name, routine) in zip(tensors.working, written):
            with self.reading(line):
                if name != op.name:
                    raise NpusimError(
                        f"expected the step of '{op.name}', but got '{name}'; steps follow the lowered "
                        "graph, so give the options with which the program was written"
                    )
                addresses, prefetch = self._bindings(line, op, routine, tensors, allocation)
            task = tasks.task(op, tensors, allocation)
            if (task, routine) not in checked:
                checked.add((task, routine))
                self._check(routine.body, routine, task, target, ())
            steps.append(Step(op, task, routine, addresses, prefetch))
        if len(written) != len(tensors.working):
            self.at = last
            raise NpusimError(f"there are {len(written)} steps, but the graph needs {len(tensors.working)}")
        return TileProgram(graph, target, split, tensors, tuple(steps), allocation)

    def _statements(self) -> tuple[dict[str, int], list[_Written]]:
        with self.reading(line := next(self.lines, _Line(1, ""))):
            line.word(f"the header `tiles {FORMAT}`", ["tiles"])
            if (version := line.integer("the format", 1)) > FORMAT:
                raise NpusimError(f"this is format {version}, and npusim reads {FORMAT}; upgrade npusim")
        splits: dict[str, int] = {}
        routines: dict[str, Routine] = {}
        steps = []
        for line in self.lines:
            self.at = line.number
            keyword = line.word("a statement", ["split", "routine", "step"])
            if keyword == "step":
                steps.append(_Written(line, line.name(), routines[line.word("an earlier routine", routines)]))
            elif keyword == "split":
                splits[line.name()] = line.number
                line.close()
            else:
                if (name := line.word("the routine's name")) in routines:
                    raise NpusimError(f"there are two routines named {name}")
                line.close()
                buffers: dict[str, Buffer] = {}
                tokens: dict[str, int] = {}
                routines[name] = Routine(buffers, tokens, self._body(buffers, tokens, 0))
        return splits, steps

    def _body(
        self, buffers: dict[str, Buffer], tokens: dict[str, int], depth: int
    ) -> tuple[Command | Loop, ...]:
        if depth > MAX_NESTING:
            raise NpusimError(f"loops are nested past the limit of {MAX_NESTING}")
        body: list[Command | Loop] = []
        opened = self.at
        for line in self.lines:
            self.at = line.number
            keyword = line.word("a command or `end`", ["end", "buffer", "token", "for", *get_args(Verb)])
            if keyword == "end":
                line.close()
                return tuple(body)
            if keyword == "buffer":
                name, memory = line.word("a value's name"), line.word("a memory", get_args(Memory))
                size, _ = line.integer("the bytes of a slot"), line.word("`x` and the slots", ["x"])
                buffers[name] = Buffer(
                    cast(Memory, memory), size, line.integer("the slots", 1, MAX_TILE_TOKENS)
                )
            elif keyword == "token":
                name = line.word("a token's name")
                tokens[name] = line.integer("how many there are at the start", 0, MAX_TILE_TOKENS)
            elif keyword == "for":
                dim, _ = line.word("a dimension"), line.word("`step`", ["step"])
                step, cores = line.integer("a step", 1), line.integer("cores", 1) if line.skip("cores") else 1
                line.close()
                body.append(Loop(dim, step, cores, self._body(buffers, tokens, depth + 1)))
            else:
                subject = "" if keyword == "stream" else line.word(f"what to {keyword}")
                body.append(Command(cast(Verb, keyword), subject, *_clauses(line, tokens)))
            line.close()
            if keyword not in ("buffer", "token"):
                self.line_of[id(body[-1])] = line.number
        self.at = opened
        raise NpusimError("this has no `end`")

    def _bindings(
        self, line: _Line, op: Op, routine: Routine, tensors: TensorLayouts, allocation: dict[Value, int]
    ) -> tuple[dict[str, int], bool]:
        results = {f"out{index}": result for index, result in enumerate(op.results)}
        addresses: dict[str, int] = {}
        prefetch = False
        while line.words:
            if line.skip("prefetch"):
                prefetch = True
            elif line.skip("keep"):
                name, address = line.address("a result", results)
                if results[name] in tensors.outputs:
                    raise NpusimError(f"{name} is an output of the graph, and must go to DRAM")
                allocation[results[name]] = address
            else:
                addresses.update([line.address("a buffer of the routine", routine.buffers)])
        if absent := routine.buffers.keys() - addresses.keys():
            raise NpusimError(f"the buffer {min(absent)} has no address; add {min(absent)}@ADDRESS")
        return addresses, prefetch

    def _check(
        self,
        body: Sequence[Command | Loop],
        routine: Routine,
        task: Task,
        target: Target,
        outer: tuple[str, ...],
    ) -> None:
        for item in body:
            self.at = self.line_of[id(item)]
            if isinstance(item, Command):
                _check_command(item, routine, task, outer)
                continue
            tiling = task.pipeline.tiling
            _require(
                item.dim, tiling.dims.keys() - outer, f"a dimension along which {task.op!r} can still be cut"
            )
            tiling.check_step(item.dim, item.step)
            if item.cores > 1 and item.dim == SUMMED:
                raise NpusimError(f"the tiles along {SUMMED} add up in order, so they need one core")
            if item.cores > 1 and routine.cores > target.cores:
                raise NpusimError(f"the routine needs {routine.cores} cores, and there are {target.cores}")
            self._check(item.body, routine, task, target, (*outer, item.dim))


def _clauses(line: _Line, tokens: Collection[str]) -> Iterator[tuple[str, ...]]:
    for keyword in ("wait", "signal"):
        names = [line.word("a declared token", tokens)] if line.skip(keyword) else []
        while names and line.words and line.words[-1] != "signal":
            names.append(line.word("a declared token", tokens))
        yield tuple(names)


def _check_command(command: Command, routine: Routine, task: Task, outer: tuple[str, ...]) -> None:
    pipeline, (verb, subject, *_) = task.pipeline, command
    if verb == "stream":
        if outer:
            raise NpusimError("`stream` does the whole op, so it cannot be in a loop")
        return
    if task.op.host or not pipeline.tileable:
        raise NpusimError(f"{task.op!r} has no tiles, and can only `stream`")
    operands = [value.name for value in pipeline.operands if value.name in pipeline.values]
    choices, what = {
        "sync": (QUEUES, "a queue"),
        "run": (pipeline.stages, "a stage"),
        "load": (operands, "an operand"),
        "fetch": ([name for name in operands if task.storage[name].constant], "a constant operand"),
        "store": ([value.name for value in pipeline.results], "a result"),
    }[verb]
    _require(subject, choices, f"{what} of {task.op!r}")
    for names in command.buffers(pipeline):
        for name in names:
            _require(name, routine.buffers, "a declared buffer")


def _require(name: str, choices: Collection[str], what: str) -> None:
    if name not in choices:
        raise NpusimError(f"'{name}' is not {what}; {suggest(name, choices) if choices else 'there is none'}")
