"""Builds the program that the region kernel runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from npusim.errors import NpusimError
from npusim.ir import F32, I32, I64, DType
from npusim.kernels.codegen.jit import Kernel
from npusim.kernels.elementwise import instructions, regions
from npusim.kernels.elementwise.terms import PRIMITIVES, Term
from npusim.runtime.planning.arguments import Argument, ArgumentList, product
from npusim.runtime.planning.steps import CHUNK_ELEMENTS, Chunking, Steps
from npusim.runtime.planning.views import Axis, View, axes_of, merged

_BLOCK = 1024  # Elements. A few registers and operands of this size fit the first-level cache.
_TALL_BLOCK = 1 << 15  # For a lone instruction, which hardly ever needs a register.
_NARROW = 64  # The columns of a tall block that is kept in registers.
_TILE = 32  # The columns of a block that is read transposed.
_FEW_COLUMNS = 8  # Below this, strided loops along another axis beat partial vectors.
_FEW_ELEMENTS = 48  # A block of fewer takes longer to set up than to run.


def computed_in(dtype: DType) -> DType:
    return F32 if dtype.is_float else I64 if dtype is I64 else I32


@dataclass(eq=False, slots=True)
class Node:
    """A value in a region: in memory if it has a view, and computed if it has operands.

    With neither, it is the block that a kernel hands to its epilogue.
    """

    dtype: DType
    view: View | None = None
    operands: Sequence["Node"] = ()
    term: Term | None = None  # Without one, it copies its operand.

    @property
    def itemsize(self) -> int:
        return self.dtype.numpy.itemsize

    @property
    def kernel(self) -> Kernel:
        return instructions.instruction(self.term) if self.term else instructions.copy(self.itemsize)

    def copied(self) -> "Node":
        return Node(self.dtype, None, (self,))


class Region:
    """Elementwise work on views of one shape, in the order in which it is added."""

    def __init__(self) -> None:
        self._tensors: dict[Node, View] = {}
        self._program: list[Node] = []

    def load(self, view: View) -> Node:
        node = Node(view.dtype, view)
        self._tensors[node] = view
        return node

    def store(self, node: Node, view: View) -> None:
        node = self.cast(node, view.dtype)
        if node.view or not node.operands:
            self._program.append(node := node.copied())
        node.view = self._tensors[node] = view

    def cast(self, node: Node, to: DType) -> Node:
        if node.dtype is to:
            return node
        if term := PRIMITIVES.get(("cast", node.dtype, to)):
            return self.compute(term, [node])
        return self.cast(self.cast(node, F32 if to.is_float or node.dtype.is_float else I32), to)

    def apply(self, kind: str, operands: Sequence[Node], gives: DType, attrs: Mapping[str, Any] = {}) -> Node:
        """Any elementwise primitive. Operands are widened if it has no kernel for their dtypes."""
        if kind == "cast":
            return self.cast(operands[0], gives)
        given = [x.dtype for x in operands]
        for dtypes in (given, [computed_in(given[0]), *given[1:]], list(map(computed_in, given))):
            if term := PRIMITIVES.get((kind, *dtypes, *attrs.values())):
                return self.cast(self.compute(term, list(map(self.cast, operands, dtypes))), gives)
        raise NpusimError(f"the op '{kind}' has no kernel for {', '.join(given)}")

    def compute(self, term: Term, operands: Sequence[Node]) -> Node:
        self._program.append(Node(DType(term.dtype), None, operands, term))
        return self._program[-1]

    def run(self, steps: Steps, order: Sequence[int]) -> None:
        """Adds the region as a step of its own, with its loops nested as in `order`."""
        axes = self._axes(order)
        if any(axis.capacity == 0 for axis in axes):
            return
        *rows, columns = merged(axes) or [self._unit_axis()]
        layers: list[Axis] = []
        if len(rows) > 1 and columns.capacity * rows[-1].capacity < _FEW_ELEMENTS:
            longest = max(range(len(rows)), key=lambda place: rows[place].capacity)
            if longest < len(rows) - 1:  # The short axis goes outermost, yet each chunk takes all of it.
                layers.append(rows.pop())
                rows.append(rows.pop(longest))
        if rows and columns.capacity < _FEW_COLUMNS <= rows[-1].capacity:
            rows[-1], columns = columns, rows[-1]
        block = width = self._block()
        transposed, chunk = self._transposed_axis(rows, columns), CHUNK_ELEMENTS
        if self._shares_parameters(rows) and transposed is None:
            chunk = _TALL_BLOCK
            block, width = self._tall_block() if rows else (block, width)
        if transposed is not None:
            rows.append(rows.pop(transposed))
            width = max(_TILE, block // rows[-1].capacity & -_TILE)
        chunk //= prod(axis.capacity for axis in layers)
        height = block // width if transposed is None else min(block // width, rows[-1].capacity)
        breadth = min(columns.capacity, max(1, chunk // height // width) * width)
        across = Chunking(columns.size, breadth)
        down = Chunking(product(axis.size for axis in rows), max(1, chunk // breadth // height) * height)
        table, count = (
            self._encode(steps, layers + rows, columns, block, width),
            product(axis.size for axis in layers),
        )
        steps.call(
            regions.elementwise,
            down.chunks * across.chunks,
            region=table,
            layers=count,
            rows=down,
            columns=across,
        )

    def epilogue(self, steps: Steps, order: Sequence[int], split: int) -> Argument:
        """The table for `regions.finish`. The axes from `split` on must merge into one, the columns."""
        axes = [axis._replace(size=axis.capacity) for axis in self._axes(order)]
        *unmerged, columns = merged(axes[split:]) or [self._unit_axis()]
        assert not unmerged or not all(axis.capacity for axis in axes)
        rows = merged(axes[:split])
        block, width = self._tall_block() if self._shares_parameters(rows) else (self._block(), _BLOCK)
        return self._encode(steps, rows, columns, block, width)

    def matrices(self, order: Sequence[int], split: int) -> list[tuple[Argument, int, int]]:
        """The tensors with an element for each row and column of an epilogue, as a kernel's `Footprint`."""
        axes = [axis._replace(size=axis.capacity) for axis in self._axes(order)]
        rows, columns = merged(axes[:split]), merged(axes[split:])
        if len(rows) > 1 or len(columns) != 1:
            return []
        strides = zip(self._tensors.values(), (rows or columns)[0].strides, columns[0].strides)
        return [(view.address, down, across) for view, down, across in strides if down and across]

    def _block(self) -> int:
        """The elements in a block. A lone instruction keeps nothing for later, so its blocks may be longer."""
        lone = len(self._program) == 1
        widest = max(node.itemsize for node in (*self._tensors, *self._program))
        return CHUNK_ELEMENTS if lone else _BLOCK * max(1, 4 // widest)

    def _shares_parameters(self, rows: list[Axis]) -> bool:
        """Whether it has parameters, and they stay the same from row to row."""
        strides = dict(zip(self._tensors, rows[-1].strides if rows else ()))
        slots = (zip(node.term.operands, node.operands) for node in self._program if node.term)
        parameters = [operand for pairs in slots for slot, operand in pairs if slot.is_parameter]
        return bool(parameters) and not any(map(strides.get, parameters))

    def _tall_block(self) -> tuple[int, int]:
        """Its elements and its columns. Parameters are loaded once for each run down a column."""
        return (_TALL_BLOCK, 4 * _NARROW) if len(self._program) == 1 else (2 * self._block(), _NARROW)

    def _axes(self, order: Sequence[int]) -> list[Axis]:
        axes = axes_of(list(self._tensors.values()))
        return [axes[axis] for axis in order]

    def _unit_axis(self) -> Axis:
        return Axis(1, 1, tuple(node.itemsize for node in self._tensors))

    def _transposed_axis(self, rows: list[Axis], columns: Axis) -> int | None:
        """The axis of the rows along which a tensor lies, if it does not lie along the columns."""
        for index, node in enumerate(self._tensors):
            if columns.strides[index] not in (0, node.itemsize):
                for place, axis in enumerate(rows):
                    # A few short rows are better read one at a time, in blocks along a longer axis.
                    worthwhile = axis.capacity > 4 or columns.capacity > 4 * _TILE
                    if axis.strides[index] == node.itemsize and worthwhile:
                        return place
        return None

    def _encode(self, steps: Steps, rows: list[Axis], columns: Axis, block: int, width: int) -> ArgumentList:
        rows = rows[::-1] or [self._unit_axis()]
        tensors = [
            word
            for index, view in enumerate(self._tensors.values())
            for word in (view.address, columns.strides[index], *(axis.strides[index] for axis in rows))
        ]
        encoder = _Encoder(list(self._tensors), columns.strides)
        code = encoder.encode(self._program)
        frame = 8 * regions.FRAME_HEADER_WORDS + 24 * (1 + len(self._tensors) + len(encoder.registers))
        frame += -frame % 64
        registers = []
        for itemsize in encoder.registers:
            registers += [frame, itemsize]
            frame += block * itemsize + 192  # The gap keeps registers from sharing cache sets.
        steps.frame_bytes = max(steps.frame_bytes, frame)
        region = (
            *(len(rows), ArgumentList(axis.size for axis in rows)),
            *(len(self._tensors), ArgumentList(tensors)),
            *(len(encoder.registers), ArgumentList(registers)),
            *(len(code) // 2, ArgumentList(code)),
            *(block, width, encoder.block_step, frame),
        )
        return ArgumentList([regions.run_region.address, *regions.run_region.pack({"region": region})])


class _Encoder:
    """Gives each node a place in the frame. A tensor whose columns are strided goes through a register."""

    def __init__(self, tensors: list[Node], steps: Sequence[int]) -> None:
        self._places = {node: place for place, node in enumerate(tensors, 1)}
        self._steps = dict(zip(tensors, steps))
        self._first_register = 1 + len(tensors)
        self.block_step = 4  # The size of the elements that a kernel hands over.
        self.registers: list[int] = []  # The size of each one's elements.

    def encode(self, program: list[Node]) -> list[Argument]:
        program = self._staged(program)
        last_reader = {operand: node for node in program for operand in node.operands}
        free: dict[int, list[int]] = {size: [] for size in instructions.SIZES}
        code: list[Argument] = []
        for node in program:
            if node not in self._places:
                if not free[node.itemsize]:
                    free[node.itemsize].append(self._first_register + len(self.registers))
                    self.registers.append(node.itemsize)
                self._places[node] = free[node.itemsize].pop()
            operands = [self._places.get(operand, 0) for operand in node.operands]
            for operand, place in dict(zip(node.operands, operands)).items():
                self.block_step = self.block_step if place else operand.itemsize
                if place >= self._first_register and last_reader[operand] is node:
                    free[operand.itemsize].append(place)
            code += [node.kernel.address, ArgumentList([self._places[node], *operands])]
        return code

    def _is_direct(self, node: Node, may_repeat: bool = True) -> bool:
        step = self._steps.get(node, node.itemsize)
        return step == node.itemsize or (may_repeat and not step)

    def _staged(self, program: list[Node]) -> list[Node]:
        result: list[Node] = []
        staged: dict[Node, Node] = {}
        for node in program:
            if term := node.term:
                for slot, operand in zip(term.operands, node.operands):
                    may_repeat = slot.is_parameter or not instructions.has_parameters(term)
                    if operand not in staged and not self._is_direct(operand, may_repeat):
                        staged[operand] = operand.copied()
                        result.append(staged[operand])
                node.operands = [staged.get(operand, operand) for operand in node.operands]
                if not self._is_direct(node):
                    staged[node] = Node(node.dtype, None, node.operands, term)
                    result.append(staged[node])
                    node.term, node.operands = None, [staged[node]]
            result.append(node)
        return result
