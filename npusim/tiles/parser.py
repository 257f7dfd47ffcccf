"""Reading a tile program from text.

It checks that the program means something for the graph. Whether it is safe is for a strict run
to say, so that a faulty program can be loaded and its fault shown.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast, get_args

from npusim.errors import NpusimError, suggest
from npusim.ir import Graph, Op, Value
from npusim.limits import MAX_NESTING, MAX_TILE_TOKENS
from npusim.target import Target
from npusim.target.memories import resident_memories
from npusim.tiles.checks import check_command, check_loop, check_memories
from npusim.tiles.printer import FORMAT
from npusim.tiles.program import (
    Buffer,
    Command,
    Loop,
    Place,
    Routine,
    Step,
    TileProgram,
    Verb,
    allocated_bytes,
)
from npusim.tiles.splits import Chain, split_ops
from npusim.tiles.stripes import stripe_chains
from npusim.tiles.tasks import Task, Tasks
from npusim.tiles.tensors import TensorLayouts

_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|#.*|@|[^\s@#]+')
_DECLARATIONS = ("buffer", "direct", "token")
_BUFFER_MEMORIES = ("scratchpad", "accumulator")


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


class _Declared(NamedTuple):
    buffers: dict[str, Buffer]
    tokens: dict[str, int]
    direct: list[str]


class _Heading(NamedTuple):
    """What the statements other than routines and steps say, each with its line."""

    splits: dict[str, int]
    chains: dict[Chain, int]
    joins: dict[str, int]
    kept: dict[str, tuple[int, str, int]]
    """For each input that starts on chip: the line, the memory and the address."""

    def read(self, keyword: str, line: _Line, target: Target) -> None:
        name = line.name()
        if keyword == "stripe":
            last, _ = line.name(), line.word("`rows`", ["rows"])
            self.chains[Chain(name, last, line.integer("the rows of a stripe", 1))] = line.number
        elif keyword == "keep":
            self.kept[name] = line.number, *line.address("a memory for tensors", resident_memories(target))
        else:
            (self.splits if keyword == "split" else self.joins)[name] = line.number
        line.close()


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
        heading, written = self._statements(target)
        last = self.at
        # A routine that leaves the output stage idle has the stages of a chip without one.
        tasks = {used: Tasks(graph, target, used) for used in (False, True)}
        split = split_ops(graph, lambda op: op.name in heading.splits)
        self._all_found(heading.splits, split.names, "composite '{}' that can be split")
        self.at = min(heading.chains.values(), default=last)
        split = stripe_chains(split, list(heading.chains), lambda op: tasks[True].pipeline(op).tiling)
        self._all_found(
            {name: x[0] for name, x in heading.kept.items()},
            graph.inputs.keys() - graph.states,
            "input '{}' that can be kept on chip",
        )
        allocation = {
            graph.inputs[name]: Place(
                memory, start, start + allocated_bytes(graph.inputs[name], memory, target)
            )
            for name, (_, memory, start) in heading.kept.items()
        }
        resident = {value: place.memory for value, place in allocation.items()}
        tensors = TensorLayouts(
            split.graph, lambda op: op.name in heading.joins or op in split.joins, [*allocation]
        )
        self._all_found(
            heading.joins,
            [op.name for op in tensors.joins.copied],
            "concat or transpose '{}' that can be joined",
        )
        steps, checked = [], set()
        for index, (op, (line, name, routine)) in enumerate(zip(tensors.working, written)):
            with self.reading(line):
                if name != op.name:
                    raise NpusimError(
                        f"expected the step of '{op.name}', but got '{name}'; steps follow the lowered "
                        "graph, so give the options with which the program was written"
                    )
                bindings = _Bindings(line, op, routine, tensors, target)
                for result in op.results:
                    base, place = tensors.base(result), bindings.kept.get(result)
                    if tensors.lifetimes[base].start < index and place != allocation.get(base):
                        raise NpusimError(f"all parts of '{base.name}' must be kept in the same place")
                    if place:
                        allocation[base], resident[base] = place, place.memory
            task = tasks[_uses_output_stage(routine)].task(op, tensors, resident)
            if (task, routine) not in checked:
                checked.add((task, routine))
                check_memories(routine, task, target)
                self._check(routine.body, routine, task, target, ())
            steps.append(Step(op, task, routine, bindings.addresses, bindings.prefetch, bindings.overlap))
        if len(written) != len(tensors.working):
            self.at = last
            raise NpusimError(f"there are {len(written)} steps, but the graph needs {len(tensors.working)}")
        return TileProgram(graph, target, split, tensors, tuple(steps), allocation)

    def _all_found(self, lines: Mapping[str, int], found: Collection[str], what: str) -> None:
        for name in lines.keys() - found:
            self.at = lines[name]
            raise NpusimError(f"the graph has no {what.format(name)}")

    def _statements(self, target: Target) -> tuple[_Heading, list[_Written]]:
        with self.reading(line := next(self.lines, _Line(1, ""))):
            line.word(f"the header `tiles {FORMAT}`", ["tiles"])
            if (version := line.integer("the format", 1)) > FORMAT:
                raise NpusimError(f"this is format {version}, and npusim reads {FORMAT}; upgrade npusim")
        heading = _Heading({}, {}, {}, {})
        routines: dict[str, Routine] = {}
        steps = []
        for line in self.lines:
            self.at = line.number
            keyword = line.word("a statement", ["split", "stripe", "join", "keep", "routine", "step"])
            if keyword == "step":
                steps.append(_Written(line, line.name(), routines[line.word("an earlier routine", routines)]))
                if version == 1:
                    line.words = list(_upgraded_clauses(line.words[::-1]))[::-1]
            elif keyword != "routine":
                heading.read(keyword, line, target)
            else:
                if (name := line.word("the routine's name")) in routines:
                    raise NpusimError(f"there are two routines named {name}")
                line.close()
                declared = _Declared({}, {}, [])
                body = self._body(declared, 0)
                routines[name] = Routine(declared.buffers, declared.tokens, body, tuple(declared.direct))
        return heading, steps

    def _body(self, declared: _Declared, depth: int) -> tuple[Command | Loop, ...]:
        if depth > MAX_NESTING:
            raise NpusimError(f"loops are nested past the limit of {MAX_NESTING}")
        body: list[Command | Loop] = []
        opened = self.at
        for line in self.lines:
            self.at = line.number
            keyword = line.word("a command or `end`", ["end", *_DECLARATIONS, "for", *get_args(Verb)])
            if keyword == "end":
                line.close()
                return tuple(body)
            if keyword == "buffer":
                name, memory = line.word("a value's name"), line.word("a memory", _BUFFER_MEMORIES)
                size, _ = line.integer("the bytes of a slot"), line.word("`x` and the slots", ["x"])
                declared.buffers[name] = Buffer(memory, size, line.integer("the slots", 1, MAX_TILE_TOKENS))
            elif keyword == "direct":
                declared.direct.append(line.word("a value's name"))
            elif keyword == "token":
                name = line.word("a token's name")
                declared.tokens[name] = line.integer("how many there are at the start", 0, MAX_TILE_TOKENS)
            elif keyword == "for":
                dim, _ = line.word("a dimension"), line.word("`step`", ["step"])
                step, cores = line.integer("a step", 1), line.integer("cores", 1) if line.skip("cores") else 1
                line.close()
                body.append(Loop(dim, step, cores, self._body(declared, depth + 1)))
            else:
                subject = "" if keyword == "stream" else line.word(f"what to {keyword}")
                multicast = keyword in ("fetch", "load") and line.skip("multicast")
                waits, signals = _clauses(line, declared.tokens)
                body.append(Command(cast(Verb, keyword), subject, waits, signals, multicast))
            line.close()
            if keyword not in _DECLARATIONS:
                self.line_of[id(body[-1])] = line.number
        self.at = opened
        raise NpusimError("this has no `end`")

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
                check_command(item, routine, task, target, outer)
            else:
                check_loop(item, routine, task, target, outer)
                self._check(item.body, routine, task, target, (*outer, item.dim))


class _Bindings:
    """What follows the routine's name in a step."""

    def __init__(self, line: _Line, op: Op, routine: Routine, tensors: TensorLayouts, target: Target) -> None:
        results = {f"out{index}": result for index, result in enumerate(op.results)}
        self.addresses: dict[str, int] = {}
        self.kept: dict[Value, Place] = {}
        self.prefetch, self.overlap = 0, False
        while line.words:
            if line.skip("prefetch"):
                self.prefetch = line.integer("how many steps ahead it fetches", 1)
            elif line.skip("overlap"):
                self.overlap = True
            elif line.skip("keep"):
                name = line.word("a result", results)
                memory, start = line.address("a memory for tensors", resident_memories(target))
                if (base := tensors.base(results[name])) in tensors.outputs:
                    raise NpusimError(f"{name} is an output of the graph, and must go to DRAM")
                self.kept[results[name]] = Place(memory, start, start + allocated_bytes(base, memory, target))
            else:
                self.addresses.update([line.address("a buffer of the routine", routine.buffers)])
        if absent := routine.buffers.keys() - self.addresses.keys():
            raise NpusimError(f"the buffer {min(absent)} has no address; add {min(absent)}@ADDRESS")


def _upgraded_clauses(words: Sequence[str]) -> Iterator[str]:
    """Format 1 kept tensors in the scratchpad alone, and fetched just one step ahead."""
    for before, word in zip(["", *words], words):
        yield word
        yield from ["scratchpad"] * (before == "keep") + ["1"] * (word == "prefetch")


def _uses_output_stage(routine: Routine) -> bool:
    return any(isinstance(item, Command) and "output" in item.subject for item in routine.walk())


def _clauses(line: _Line, tokens: Collection[str]) -> Iterator[tuple[str, ...]]:
    for keyword in ("wait", "signal"):
        names = [line.word("a declared token", tokens)] if line.skip(keyword) else []
        while names and line.words and line.words[-1] != "signal":
            names.append(line.word("a declared token", tokens))
        yield tuple(names)
