"""Links a plan into one array of words, which the driver runs."""

from collections.abc import Iterable
from typing import Any
from weakref import ref

import numpy as np

from npusim.errors import NpusimError
from npusim.kernels import driver
from npusim.kernels.memory import ALIGNMENT, aligned_empty
from npusim.runtime.execution.arena import allocate
from npusim.runtime.execution.team import TEAM
from npusim.runtime.planning.arguments import Allocation, Argument, ArgumentList, Formula, Placeholder
from npusim.runtime.planning.steps import Steps

_BASE, _ARENA = 0, 1  # The cells that hold a workspace's own addresses.


class Image:
    """Every table and word of a plan, and the formulas that fill in those which are not constant."""

    def __init__(self, plan: Steps, slots: Iterable[Placeholder]) -> None:
        self._words: list[int] = [0, 0]
        self._cells: dict[Argument | tuple[int, int, int], int] = {}
        self._tables: dict[ArgumentList, int] = {}
        self._varying: set[int] = set()  # Cells that may change from call to call.
        self._formulas: tuple[list[int], list[int]] = ([], [])  # Worked out once, and for each call.

        pairs = zip(plan.steps, plan.upcoming_streams())
        steps = ArgumentList(
            word for s, later in pairs for word in (s.kernel.address, s.arguments, s.chunks, *later, 0)
        )
        self._offsets, self.arena_bytes = allocate(steps.buffers)
        self.slots = {slot: self._cell(slot) for slot in (plan.threads, *slots)}
        self.threads = self.slots[plan.threads]
        self.status, self.steps = self._table(plan.status), self._table(steps)
        fixed, varying = self._formulas
        self.formulas, self.formula_counts = len(self._words), (len(fixed) // 4, len(fixed + varying) // 4)
        self.words = np.array(self._words + fixed + varying, np.int64)

        self.names = [(step.label, step.kernel.name) for step in plan.steps]
        self.faults = plan.faults
        self.is_parallel = any(step.chunks != 1 for step in plan.steps)
        self.frame_bytes = plan.frame_bytes
        self.thread_bytes = (plan.frame_bytes + plan.scratch_bytes) // ALIGNMENT * ALIGNMENT + 4 * ALIGNMENT
        del self._words, self._cells, self._tables, self._varying, self._formulas, self._offsets

    def _cell(self, word: Argument) -> int:
        """The index of a cell that holds the word."""
        if (cell := self._cells.get(word)) is not None:
            return cell
        # Every layer of a model works out the same sizes, and once is enough.
        key = (
            (word.operation, self._cell(word.left), self._cell(word.right))
            if isinstance(word, Formula)
            else word
        )
        if (cell := self._cells.get(key)) is None:
            cell = self._cells[key] = len(self._words)
            self._words.append(0)
            if isinstance(word, Placeholder) and word.value is None:
                self._varying.add(cell)
            else:
                self._fill(cell, word)
        self._cells[word] = cell
        return cell

    def _fill(self, cell: int, word: Argument) -> None:
        if isinstance(word, int):
            self._words[cell] = word
        elif isinstance(word, ArgumentList):
            self._formula(driver.ADD, cell, _BASE, self._cell(8 * self._table(word)))
        elif isinstance(word, Allocation):
            self._formula(driver.ADD, cell, _ARENA, self._cell(self._offsets[word]))
        elif isinstance(word, Formula):
            self._formula(word.operation, cell, self._cell(word.left), self._cell(word.right))
        elif isinstance(word, Placeholder) and word.value is not None:
            self._words[cell] = word.value
        elif isinstance(word, Placeholder):
            self._formula(driver.ADD, cell, self._cell(word), self._cell(0))
        else:
            self._words[cell] = int(word)  # type: ignore[call-overload]  # A NumPy integer.

    def _formula(self, operation: int, cell: int, left: int, right: int) -> None:
        varies = left in self._varying or right in self._varying
        if varies:
            self._varying.add(cell)
        self._formulas[varies].extend((operation, cell, left, right))

    def _table(self, table: ArgumentList) -> int:
        """The index of a table's first word."""
        if table not in self._tables:
            first = self._tables[table] = len(self._words)
            self._words += [word if type(word) is int else 0 for word in table.words]
            for cell, word in enumerate(table.words, first):
                if type(word) is not int:
                    self._fill(cell, word)
        return self._tables[table]


class Workspace:
    """The memory of one call at a time: a copy of the image, an arena, and scratch for each thread."""

    def __init__(self, image: Image, timed: bool = False) -> None:
        self._image = image
        self._words, self._arena = aligned_empty(len(image.words), np.int64), aligned_empty(image.arena_bytes)
        self._words[:] = image.words
        self.cells = self._words.data.cast("B").cast("q")
        self.cells[_BASE] = base = self._words.ctypes.data
        self.cells[_ARENA] = self._arena.ctypes.data
        arguments = {
            "crew": TEAM.crew,
            "formulas": (base, base + 8 * image.formulas, *image.formula_counts),
            "steps": base + 8 * image.steps,
            "total": len(image.names),
            "status": base + 8 * image.status,
            "scratch_bytes": image.thread_bytes,
            "timed": int(timed),
        }
        self._arguments = np.array(driver.drive.pack(arguments), np.int64).tobytes()
        self._drive = driver.drive.entry
        self._threads = 0
        self.states: dict[str, ref[Any]] = {}  # Those that the cells already point to.
        self.held: list[Any] = []  # Keeps their arrays alive, if it serves just one set of states.

    def run(self, threads: int) -> None:
        image, cells, status = self._image, self.cells, self._image.status
        if not image.is_parallel:
            threads = 1
        if threads > self._threads:
            self._scratch = aligned_empty(threads * image.thread_bytes)
            self._threads, self._scratch_address = threads, self._scratch.ctypes.data + image.frame_bytes
        cells[image.threads], cells[status + driver.STEP] = threads, 0
        while True:
            if threads > 1:
                TEAM.wake(threads)
            self._drive(self._arguments, threads, self._scratch_address)
            if fault := cells[status + driver.FAULT]:
                where, complaint = image.faults[fault - 1]
                index = cells[status + driver.DETAIL]
                raise NpusimError(
                    f"{where}: {complaint() if callable(complaint) else f'the index {index} {complaint}'}"
                )
            if cells[status + driver.STEP] == len(image.names):
                return

    def times(self) -> list[int]:
        """The nanoseconds that a timed workspace has spent in each step."""
        first = self._image.steps + driver.STEP_WORDS - 1
        return self.cells[first :: driver.STEP_WORDS][: len(self._image.names)].tolist()
