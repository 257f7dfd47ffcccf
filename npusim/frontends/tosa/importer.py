"""Walks a model, through the blocks that it calls, and hands each operator to its converter."""

import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npusim.errors import NpusimError, suggest
from npusim.frontends import Shapes
from npusim.frontends.dataflow import Dataflow, in_order
from npusim.frontends.inputs import Dims, fixed_input, given_shapes
from npusim.frontends.model_file import ModelFile
from npusim.frontends.problems import Problems, refusing
from npusim.frontends.tosa import converters  # noqa: F401
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.model import Block, Model, Operator, Tensor
from npusim.frontends.tosa.registry import CONVERTERS, BlockName
from npusim.frontends.tosa.schema import read_model
from npusim.ir import Graph, Value, require
from npusim.ir.names import Names
from npusim.limits import MAX_NESTING, MAX_NODES


def load_tosa(
    path: str | os.PathLike[str],
    shapes: Shapes | None = None,
    *,
    constants: Mapping[str, ArrayLike] | None = None,
    states: bool = False,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> Graph:
    """The graph of a TOSA flatbuffer's main block. Its weights are not read until they are needed.

    `shapes` sizes the axes that the file leaves open, and `constants` fixes the values of inputs. With `states`,
    each variable is a state of the graph. `inputs` and `outputs` cut it at the tensors of those names.
    """
    with refusing(os.fspath(path)):
        return Importer(read_model(ModelFile(Path(path))), states).graph(shapes, constants, inputs, outputs)


class _Unknown(Exception):
    """A tensor or the operator that gives it was refused, and that problem is listed already."""


class Importer:
    def __init__(self, model: Model, states: bool) -> None:
        self._model, self._b, self._problems = model, OperatorBuilder(self._call, states), Problems()
        # A block sees the names of the blocks around it. None stands for a value that is unknown.
        self._tensors = ChainMap(dict(model.main.tensors))
        self._values = ChainMap[str, Value | None]()
        self._refused: set[str] = set()
        self._captured: dict[int, list[str]] = {}
        self._steps = 0

    def graph(
        self,
        shapes: Shapes | None,
        constants: Mapping[str, ArrayLike] | None,
        starts: Sequence[str],
        ends: Sequence[str],
    ) -> Graph:
        main = self._model.main
        flow = Dataflow(main.operators, self._reads, attrgetter("outputs"))
        if starts or ends:
            main = _cut(main, flow, starts, ends)
        require(main.outputs, "it has no outputs; export or download it again")
        self._inputs(main.inputs, shapes or {}, constants or {})
        with np.errstate(all="ignore"):
            self._operators(main, starts)
        names, outputs = Names(), {}
        for name in main.outputs:
            with self._listing("output", name):
                outputs[names.claim(name)] = self._read(name)
        if self._problems:
            lost = {name for name, x in self._values.items() if x is None}
            varying = {name for name, x in self._values.items() if x is None or self._b.varies(x)}
            self._problems.raise_any(
                flow.proposal(main.outputs, self._refused, lost, varying, set(starts))[:1]
            )
        return self._b.build(outputs, self._b.variables.finish(outputs))

    @contextmanager
    def _listing(self, what: str, name: str) -> Iterator[None]:
        try:
            yield
        except NpusimError as error:
            self._problems.add(what, name, error)
        except _Unknown:
            pass

    def _inputs(self, names: Sequence[str], shapes: Shapes, constants: Mapping[str, ArrayLike]) -> None:
        for name in constants:
            require(name in names, f"it has no input named {name!r}; {suggest(name, names)}")
        dims = {name: _dims(self._tensors[name]) for name in names if name in self._tensors}
        given, _ = given_shapes(dims, shapes)
        for name in names:
            self._values[name] = None
            with self._listing("input", name):
                x = self._declared(name)
                if name in constants:
                    value = self._b.constant(fixed_input(x.dtype, dims[name], constants[name]), name)
                else:
                    shape = given.get(name, x.shape)
                    if shape is None or min(shape, default=0) < 0:
                        raise NpusimError("its shape is open; give it with --shape NAME=1x8x8x3")
                    value = self._b.input(name, shape, x.dtype)
                self._write(x, value)

    def _declared(self, name: str) -> Tensor:
        require(name in self._tensors, f"no tensor is named {name!r}; export or download it again")
        return self._tensors[name]

    def _variable(self, x: Tensor) -> int:
        assert x.variable is not None
        number = self._b.variables.number(x.variable, x.variable)
        if x.data:
            self._b.variables.start(number, self._b.stored(x))
        return number

    def _read(self, name: str) -> Value:
        if name in self._values:
            if (value := self._values[name]) is None:
                raise _Unknown
            return value
        x = self._declared(name)
        require(x.variable is not None, f"no input or operator gives {name!r}")
        return self._b.variables.read(self._variable(x))

    def _write(self, x: Tensor, value: Value) -> None:
        sizes = zip(x.shape or (), value.shape)
        fits = x.shape is None or (len(x.shape) == value.rank and all(a < 0 or a == b for a, b in sizes))
        if not fits or value.dtype is not x.dtype:
            stated = (
                "*" if x.shape is None else ", ".join(str(size) if size >= 0 else "?" for size in x.shape)
            )
            raise NpusimError(f"{x.name!r} is declared as {x.dtype}[{stated}], but computed as {value.type}")
        if x.variable is None:
            self._values[x.name] = value
            self._b.label(value, x.name)
        else:
            self._values.pop(x.name, None)
            self._b.variables.write(self._variable(x), value)

    def _call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        require(name in self._model.blocks, f"it calls a block {name!r} that the file lacks")
        require(
            len(self._values.maps) <= MAX_NESTING, f"its blocks nest deeper than the limit of {MAX_NESTING}"
        )
        block, outer = self._model.blocks[name], (self._tensors, self._values)
        require(len(arguments) == len(block.inputs), f"its block {name!r} takes another number of inputs")
        self._tensors, self._values = self._tensors.new_child(dict(block.tensors)), self._values.new_child()
        try:
            for local, value in zip(block.inputs, arguments):
                self._write(self._declared(local), value)
            self._operators(block)
            return [self._read(local) for local in block.outputs]
        finally:
            self._tensors, self._values = outer

    def _reads(self, operator: Operator, depth: int = 0) -> list[str]:
        """Its inputs, and what its blocks take from around it."""
        declared = CONVERTERS[operator.kind].attributes if operator.kind in CONVERTERS else ()
        if depth > MAX_NESTING or not any(p.annotation is BlockName for p in declared):
            return list(operator.inputs)
        try:
            called = [self._model.blocks.get(name) for name in operator.attributes(declared).values()]
        except NpusimError:
            called = []  # its converter reports it
        return [
            *operator.inputs,
            *(name for block in called if block for name in self._captures(block, depth + 1)),
        ]

    def _captures(self, block: Block, depth: int) -> list[str]:
        if id(block) not in self._captured:
            own = {*block.inputs, *(name for operator in block.operators for name in operator.outputs)}
            used = [
                *(name for operator in block.operators for name in self._reads(operator, depth)),
                *block.outputs,
            ]
            self._captured[id(block)] = [name for name in dict.fromkeys(used) if name not in own]
        return self._captured[id(block)]

    def _operators(self, block: Block, given: Sequence[str] = ()) -> None:
        def writes(operator: Operator) -> list[str]:
            """Reads and writes of a variable stay in the file's order."""
            return [
                x for x in operator.outputs if x not in block.tensors or block.tensors[x].variable is None
            ]

        for operator in in_order(block.operators, self._reads, writes, attrgetter("name")):
            self._steps += 1
            require(self._steps <= MAX_NODES, f"it is past the limit of {MAX_NODES:,} ops")
            wanted = [name for name in operator.outputs if name not in given]
            try:
                for x, value in self._results(operator):
                    if x.name in wanted:
                        self._write(x, value)
                continue
            except NpusimError as error:
                self._problems.add(f"{operator.kind} op", operator.name, error)
                self._refused.update(wanted)
            except _Unknown:
                pass
            self._values.update(dict.fromkeys(wanted))

    def _results(self, operator: Operator) -> list[tuple[Tensor, Value]]:
        require(operator.kind in CONVERTERS, "this op is not supported; export the model without it")
        converter, b = CONVERTERS[operator.kind], self._b
        attributes = operator.attributes(converter.attributes)
        b.outs = outs = [self._declared(name) for name in operator.outputs]
        inputs = [self._read(name) for name in operator.inputs]
        try:
            with b.node(operator.name, operator.sources or (operator.name,)):
                results = converter.apply(b, inputs, attributes)
        except (IndexError, ValueError, ArithmeticError):
            # Converters index and unpack shapes as a valid operator allows.
            types = ", ".join(str(x.type) for x in inputs)
            raise NpusimError(f"its inputs ({types}) do not fit the op and its attributes") from None
        require(len(results) == len(outs), f"it gives {len(results)} outputs, and the file lists {len(outs)}")
        return list(zip(outs, results))


def _cut(block: Block, flow: Dataflow[Operator], starts: Sequence[str], ends: Sequence[str]) -> Block:
    """The operators that lead to `ends`, with `starts` beside those of the block's own inputs that they need."""
    for name in (*starts, *ends):
        require(name in block.tensors, f"it has no tensor named {name!r}; {suggest(name, block.tensors)}")
    needed = set(flow.behind(ends or block.outputs, lambda name: name not in starts))
    return replace(
        block,
        operators=[op for op in block.operators if needed.intersection(op.outputs).difference(starts)],
        inputs=list(dict.fromkeys([*(name for name in block.inputs if name in needed), *starts])),
        outputs=ends or block.outputs,
    )


def _dims(x: Tensor) -> Dims | None:
    return None if x.shape is None else ["" if size < 0 else size for size in x.shape]
