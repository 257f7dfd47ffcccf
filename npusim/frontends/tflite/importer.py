"""Walks a model, through the subgraphs that it calls, and hands each operator to its converter."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from npusim.errors import NpusimError, suggest
from npusim.frontends import Shapes, flatbuffer
from npusim.frontends.inputs import Dims, fixed_input, given_shapes
from npusim.frontends.model_file import ModelFile
from npusim.frontends.problems import Problems, refusing
from npusim.frontends.tflite import converters, schema  # noqa: F401
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.cutting import cut, proposal
from npusim.frontends.tflite.registry import CONVERTERS
from npusim.frontends.tflite.sparse import densified
from npusim.frontends.tflite.tensors import Declared, Tensor
from npusim.ir import Graph, TensorType, Value, require
from npusim.ir.names import Names
from npusim.limits import MAX_NESTING, MAX_NODES
from npusim.ops.folding import repeated

_CUSTOM = "custom ops are not supported; convert the model with builtin ops alone"


def load_tflite(
    path: str | os.PathLike[str],
    shapes: Shapes | None = None,
    *,
    constants: Mapping[str, ArrayLike] | None = None,
    states: bool = False,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> Graph:
    """The graph of a TFLite model's first subgraph. Its weights are not read until they are needed.

    `shapes` gives inputs other sizes along the axes that the file leaves open, and `constants` fixes the values of
    inputs. With `states`, each variable is a state of the graph; otherwise every run starts from its initial value.
    `inputs` and `outputs` cut the model at the tensors of those names.
    """
    with refusing(os.fspath(path)), np.errstate(all="ignore"):
        return _Importer(ModelFile(Path(path)), states).graph(shapes or {}, constants or {}, inputs, outputs)


class _Unknown(Exception):
    """A tensor or the operator that gives it was refused, and that problem is listed already."""


class _Scope:
    """The tensors of one call of a subgraph, by index. None stands for one that is unknown."""

    def __init__(self, number: int, subgraph: schema.SubGraph) -> None:
        self.number, self.subgraph = number, subgraph
        self.tensors: dict[int, Tensor | None] = {}

    def port_names(self, indices: Sequence[int], side: str) -> list[str]:
        names = Names()
        return [
            names.claim(self.subgraph.tensor(index).name or f"{side}_{at}")
            for at, index in enumerate(indices)
        ]


class _Importer:
    def __init__(self, file: ModelFile, states: bool) -> None:
        self._file, self._model = file, flatbuffer.root(file.data, b"TFL3").read(schema.Model)
        if self._model.version != schema.VERSION:
            raise NpusimError(
                f"its schema is version {self._model.version}, and only {schema.VERSION} is supported"
            )
        self._b, self._problems = OperatorBuilder(self._call, states), Problems()
        self._declarations: dict[tuple[int, int], Declared | None] = {}
        self._constants: dict[tuple[int, int], Tensor | None] = {}
        self._stored: dict[tuple[int, TensorType], Value] = {}
        self._depth = self._steps = 0

    def graph(
        self, shapes: Shapes, constants: Mapping[str, ArrayLike], starts: Sequence[str], ends: Sequence[str]
    ) -> Graph:
        scope = self._scope(0)
        if starts or ends:
            scope.subgraph = cut(scope.subgraph, starts, ends)
        require(scope.subgraph.outputs, "it has no outputs; export or download it again")
        self._inputs(scope, shapes, constants)
        self._operators(scope)
        outputs = {}
        for name, index in zip(scope.port_names(scope.subgraph.outputs, "output"), scope.subgraph.outputs):
            try:
                tensor = self._read(scope, index)
                require(not tensor.is_complex, "it is complex; give its real and imaginary parts instead")
                outputs[name] = tensor.value
            except NpusimError as error:
                self._problems.add("output", name, error)
            except _Unknown:
                continue
        lost = {index for index, x in scope.tensors.items() if x is None}
        computed = [
            index for index, x in scope.tensors.items() if x and x.value.producer and self._b.varies(x.value)
        ]
        self._problems.raise_any(proposal(scope.subgraph, lost, computed))
        return self._b.build(outputs, self._b.variables.finish(outputs))

    def _scope(self, number: int) -> _Scope:
        if not 0 <= number < len(self._model.subgraphs):
            raise flatbuffer.Damaged(f"it has no subgraph {number}")
        return _Scope(number, self._model.subgraphs[number])

    def _inputs(self, scope: _Scope, shapes: Shapes, constants: Mapping[str, ArrayLike]) -> None:
        indices = dict(zip(scope.port_names(scope.subgraph.inputs, "input"), scope.subgraph.inputs))
        for name in constants:
            require(name in indices, f"it has no input named {name!r}; {suggest(name, indices)}")
        dims = {name: _dims(scope.subgraph.tensor(index)) for name, index in indices.items()}
        given, _ = given_shapes(dims, shapes)
        for name, index in indices.items():
            scope.tensors[index] = None
            try:
                declared = self._declared(scope, index)
                require(not declared.is_complex, "it is complex; take its real and imaginary parts instead")
                if name in constants:
                    value = self._b.constant(fixed_input(declared.dtype, dims[name], constants[name]), name)
                else:
                    value = self._b.input(
                        name, given.get(name, scope.subgraph.tensor(index).shape), declared.dtype
                    )
                scope.tensors[index] = self._labelled(declared.holding(value))
            except NpusimError as error:
                self._problems.add("input", name, error)
            except _Unknown:
                continue

    def _declared(self, scope: _Scope, index: int) -> Declared:
        key, stated = (scope.number, index), scope.subgraph.tensor(index)
        if key not in self._declarations:
            try:
                self._declarations[key] = Declared.of(stated, scope.subgraph.name(index))
            except NpusimError as error:
                self._declarations[key] = None
                self._problems.add("tensor", scope.subgraph.name(index), error)
        return self._declarations[key] or _unknown()

    def _read(self, scope: _Scope, index: int) -> Tensor:
        if index in scope.tensors:
            return scope.tensors[index] or _unknown()
        key, stated, declared = (
            (scope.number, index),
            scope.subgraph.tensor(index),
            self._declared(scope, index),
        )
        if stated.is_variable:
            number = self._b.variables.number(declared, declared.name)
            zero = self._b.scalar(declared.zero, declared.dtype).recipe
            assert zero is not None
            self._b.variables.start(number, self._b.constant(repeated(zero, stated.shape), declared.name))
            return self._labelled(declared.variable(self._b.variables.read(number), number))
        if key not in self._constants:
            try:
                self._constants[key] = declared.holding(self._constant(stated, declared))
            except NpusimError as error:
                self._constants[key] = None
                self._problems.add("tensor", declared.name, error)
        return self._constants[key] or _unknown()

    def _constant(self, stated: schema.Tensor, declared: Declared) -> Value:
        require(not stated.external_buffer, "its data is in another file; save the model with its weights")
        require(not declared.is_complex, "complex constants are not supported")
        if stated.buffer >= len(self._model.buffers):
            raise flatbuffer.Damaged(f"it has no buffer {stated.buffer}")
        type, span = TensorType(stated.shape, declared.dtype), self._model.buffers[stated.buffer].span
        require(span.length or not type.size, "it has no data, and no earlier operator gives it")
        if stated.sparsity:
            return self._b.constant(densified(self._file, span, type, stated.sparsity), declared.name)
        # Tensors that share a buffer, as tied weights do, are stored and counted once.
        if (key := (span.offset, type)) not in self._stored:
            self._stored[key] = self._b.constant(self._file.recipe(*span, type), declared.name)
        return self._stored[key]

    def _call(self, number: int, arguments: Sequence[Tensor]) -> list[Tensor]:
        scope = self._scope(number)
        require(self._depth < MAX_NESTING, f"its subgraphs nest deeper than the limit of {MAX_NESTING}")
        require(len(arguments) == len(scope.subgraph.inputs), "its subgraph takes another number of inputs")
        for index, x in zip(scope.subgraph.inputs, arguments):
            scope.tensors[index] = self._declared(scope, index).holding(x.whole)
        self._depth += 1
        try:
            self._operators(scope)
        finally:
            self._depth -= 1
        return [self._read(scope, index) for index in scope.subgraph.outputs]

    def _operators(self, scope: _Scope) -> None:
        for place, operator in enumerate(scope.subgraph.operators):
            self._steps += 1
            require(self._steps <= MAX_NODES, f"it is past the limit of {MAX_NODES:,} ops")
            kind, name = "unknown", f"operator_{place}"
            try:
                code = self._code(operator)
                kind = code.custom_code if code.name == "CUSTOM" else code.name
                name = scope.subgraph.tensor(operator.outputs[0]).name if operator.outputs else ""
                name = name or f"{kind.lower()}_{place}"
                results: Sequence[Tensor | None] = self._operator(scope, operator, code, name)
            except NpusimError as error:
                self._problems.add(f"{kind} op", name, error)
                results = [None] * len(operator.outputs)
            except _Unknown:
                results = [None] * len(operator.outputs)
            for index, result in zip(operator.outputs, results):
                if index not in scope.subgraph.inputs:  # a cut may have made it one
                    scope.tensors[index] = result

    def _code(self, operator: schema.Operator) -> schema.OperatorCode:
        if operator.opcode_index >= len(self._model.operator_codes):
            raise flatbuffer.Damaged(f"it has no operator code {operator.opcode_index}")
        return self._model.operator_codes[operator.opcode_index]

    def _operator(
        self, scope: _Scope, operator: schema.Operator, code: schema.OperatorCode, name: str
    ) -> list[Tensor]:
        if code.name not in CONVERTERS:
            remedy = "this op is not supported; convert the model without it"
            raise NpusimError(_CUSTOM if code.name == "CUSTOM" else remedy)
        converter, b = CONVERTERS[code.name], self._b
        options = converter.read(operator)
        inputs = self._operands(scope, operator.inputs)
        b.outs = outs = [self._declared(scope, index) for index in operator.outputs]
        b.intermediates = [self._declared(scope, index) for index in operator.intermediates]
        try:
            # TensorFlow joins the names of all the nodes that it fused.
            with b.node(name.partition(";")[0] or name, (name,)):
                results = converter.apply(b, inputs, options)
        except (IndexError, ValueError, ArithmeticError):
            # Converters index and unpack shapes as a valid operator allows.
            types = ", ".join(str(x.value.type) if x else "none" for x in inputs)
            raise NpusimError(f"its inputs ({types}) do not fit the op and its options") from None
        require(len(results) == len(outs), f"it gives {len(results)} outputs, and the file lists {len(outs)}")
        return [self._labelled(out.holding(result)) for out, result in zip(outs, results)]

    def _labelled(self, x: Tensor) -> Tensor:
        self._b.label(
            x.value, x.name, (float(x.scales[0]), x.zero) if len(x.scales) == 1 and x.scales[0] else None
        )
        return x

    def _operands(self, scope: _Scope, indices: Sequence[int]) -> list[Tensor | None]:
        """Reads them all, even after an unknown one, so that each bad constant is listed."""
        operands: list[Tensor | None] = []
        for index in indices:
            try:
                operands.append(None if index == -1 else self._read(scope, index))
            except _Unknown:
                continue
        return operands if len(operands) == len(indices) else _unknown()


def _unknown() -> NoReturn:
    raise _Unknown


def _dims(tensor: schema.Tensor) -> Dims:
    signature = tensor.shape_signature if len(tensor.shape_signature) == len(tensor.shape) else tensor.shape
    return ["" if stated < 0 else size for stated, size in zip(signature, tensor.shape)]
