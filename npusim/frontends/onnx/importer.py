"""Walks a model, through its branches and local functions, and hands each node to its converter."""

import os
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from numpy.typing import ArrayLike
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
)
from onnx.defs import get_schema, has

from npusim.errors import NpusimError, suggest
from npusim.frontends import Shapes
from npusim.frontends.inputs import fixed_input
from npusim.frontends.onnx import converters  # noqa: F401
from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.doubles import Doubles, in_float32
from npusim.frontends.onnx.files import ModelFiles
from npusim.frontends.onnx.functions import Functions, fuse_since
from npusim.frontends.onnx.inputs import declared_dims, declared_dtype, input_types
from npusim.frontends.onnx.narrow import NARROW_READERS, NARROW_TYPES, refuse_narrow
from npusim.frontends.onnx.order import in_order, node_name
from npusim.frontends.onnx.registry import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET
from npusim.frontends.onnx.tensors import TensorReader
from npusim.frontends.problems import Problems, refusing
from npusim.ir import Graph, TensorType, Value, require
from npusim.ir.types import BOOL

# Stands for a tensor whose node was refused. Nodes after it are still checked as far as they can be.
_UNKNOWN = Value(TensorType((), BOOL), "unknown")

_CONVERT = "convert the model with onnx.version_converter"
_REMEDIES = {
    "com.microsoft.nchwc": "it is specific to one CPU; save the model at ONNX Runtime's level ORT_ENABLE_EXTENDED"
}


def load_onnx(
    source: str | os.PathLike[str] | ModelProto,
    shapes: Shapes | None = None,
    *,
    constants: Mapping[str, ArrayLike] | None = None,
    fuse_functions: bool = False,
) -> Graph:
    """The graph of an ONNX model. Its weights are not read until they are needed.

    `shapes` gives whole inputs their shape, or named dimensions their size. `constants` fixes the values of
    inputs. With `fuse_functions`, each call of a model-local function becomes one fused op.
    """
    where = "the model" if isinstance(source, ModelProto) else os.fspath(source)
    files = ModelFiles(None if isinstance(source, ModelProto) else Path(source))
    with refusing(where):
        model = source if isinstance(source, ModelProto) else files.parse()
        return _Importer(model, files, fuse_functions).graph(shapes or {}, constants or {})


@dataclass(frozen=True)
class _Scope:
    """What the nodes of one graph, branch or function call can see."""

    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]  # of the call
    calls: tuple[str, ...]  # the nodes whose functions this is inside

    def qualified(self, name: str) -> str:
        return f"{self.calls[-1]}/{name}" if self.calls else str(name)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    if not 1 <= (version := opsets.get("", NEWEST_OPSET)) <= NEWEST_OPSET:
        raise NpusimError(
            f"it uses opset {version}, and the newest one supported is {NEWEST_OPSET}; {_CONVERT}"
        )
    return opsets


def _require_current(op: str, opset: int) -> None:
    """An older opset is fine for an op that it defines as the oldest supported one does."""
    if opset < OLDEST_OPSET and not (has(op, opset) and get_schema(op, OLDEST_OPSET).since_version <= opset):
        raise NpusimError(
            f"it is supported from opset {OLDEST_OPSET}, and the model uses {opset}; {_CONVERT}"
        )


class _Importer:
    def __init__(self, model: ModelProto, files: ModelFiles, fuse_functions: bool) -> None:
        require(model.graph.output, "it holds no graph with an output; export or download it again")
        self._model, self._fuse_functions = model, fuse_functions
        self._functions = Functions(model)
        self._b = NodeBuilder(TensorReader(files))
        self._doubles = Doubles(self._b)
        self._problems = Problems()

    def graph(self, shapes: Shapes, constants: Mapping[str, ArrayLike]) -> Graph:
        graph, scope = self._model.graph, _Scope(ChainMap(), _opsets(self._model.opset_import), {}, ())
        require(scope.opsets, "it names no opset, so it may be cut short; export or download it again")
        self._initialisers(graph, scope)
        self._inputs(graph, scope, shapes, constants)
        self._nodes(graph.node, scope)
        outputs = {}
        for info in graph.output:
            try:
                outputs[str(info.name)] = value = self._read(info.name, scope)
                require(value not in self._doubles, "it is float64; cast it to float32 before the export")
                typed = info.type.tensor_type.elem_type or info.type.WhichOneof("value") not in (
                    None,
                    "tensor_type",
                )
                if typed and value is not _UNKNOWN and (declared := declared_dtype(info)) is not value.dtype:
                    raise NpusimError(f"it is declared as {declared}, but computed as {value.dtype}")
            except NpusimError as error:
                self._problems.add("output", info.name, error)
        self._problems.raise_any()
        return self._b.build(outputs)

    def _inputs(
        self, graph: GraphProto, scope: _Scope, shapes: Shapes, constants: Mapping[str, ArrayLike]
    ) -> None:
        infos = {str(info.name): info for info in graph.input}
        require(len(infos) == len(graph.input), "two of its inputs have the same name; rename one")
        for name, given in constants.items():
            if name not in infos:
                raise NpusimError(f"it has no input named {name!r}; {suggest(name, infos)}")
            try:
                values = fixed_input(declared_dtype(infos[name]), declared_dims(infos[name]), given)
                scope.values[name] = self._b.constant(values, name)
            except NpusimError as error:
                scope.values[name] = _UNKNOWN
                self._problems.add("input", name, error)
        # Old exporters list every initialiser as an input too.
        free = [info for name, info in infos.items() if name not in scope.values]
        types = input_types(free, shapes, self._problems)
        for name in (str(info.name) for info in free):
            type = types.get(name)
            scope.values[name] = self._b.input(name, type.shape, type.dtype) if type else _UNKNOWN

    def _initialisers(self, graph: GraphProto, scope: _Scope) -> None:
        for tensor in graph.initializer:
            try:
                if tensor.data_type == TensorProto.DOUBLE:
                    value = self._doubles.constant(tensor)
                elif tensor.data_type in NARROW_TYPES:
                    value = self._b.constant(self._b.tensors.narrow(tensor))
                else:
                    value = self._b.constant(self._b.tensors.recipe(tensor))
                value.name = scope.qualified(tensor.name)
            except NpusimError as error:
                value = _UNKNOWN
                self._problems.add("initialiser", tensor.name, error)
            scope.values[tensor.name] = value
        for sparse in graph.sparse_initializer:
            scope.values[sparse.values.name] = _UNKNOWN
            self._problems.add("initialiser", sparse.values.name, "it is sparse; store it as a dense tensor")

    @staticmethod
    def _read(name: str, scope: _Scope) -> Value:
        value = scope.values.get(name)
        if value is None:
            raise NpusimError(f"no input, initialiser or node gives the tensor {name!r}")
        return value

    def _nodes(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        for node in in_order(nodes):
            name, first_op = scope.qualified(node_name(node)), len(self._b.ops)
            try:
                results = self._node(node, name, scope)
                for index, output in enumerate(node.output):
                    if output and (index >= len(results) or results[index] is None):
                        raise NpusimError(f"its output {index} is not supported")
                    if output and output in scope.values.maps[0]:
                        raise NpusimError(
                            f"its output {output!r} is also an input or an initialiser; rename it"
                        )
            except NpusimError as error:
                results = [_UNKNOWN] * len(node.output)
                op = f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type
                self._problems.add(f"{op} node", name, error)
            made = set(self._b.ops[first_op:])
            for output, value in zip(node.output, results):
                if output and value is not None:
                    scope.values[output] = value
                    if value.producer in made or (value.recipe and value.name == "constant"):
                        value.name = scope.qualified(output)

    def _node(self, node: NodeProto, name: str, scope: _Scope) -> Sequence[Value | None]:
        # An optional input that a call leaves out is None inside the function.
        inputs = [
            None if not x or scope.values.get(x, _UNKNOWN) is None else self._read(x, scope)
            for x in node.input
        ]
        attributes = {
            a.name: scope.attributes[a.ref_attr_name] if a.ref_attr_name else a
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.attributes
        }
        domain = _domain(node.domain)
        if function := self._functions.called_by(node):
            return self._call(function, name, inputs, attributes, scope)
        if (domain, node.op_type) == ("", "If"):
            return self._branch(node, inputs, attributes, scope)
        converter = CONVERTERS.get((domain, node.op_type))
        if converter is None:
            remedy = "export the model without it, or define it as a model-local function"
            raise NpusimError(f"this op is not supported; {_REMEDIES.get(domain, remedy)}")
        if not domain:
            require("" in scope.opsets, "the model names no opset for the standard ops")
            _require_current(node.op_type, scope.opsets[""])
        for x in inputs if node.op_type not in NARROW_READERS else ():
            refuse_narrow(x)
        values = converter.read(in_float32(attributes))
        if _UNKNOWN in inputs:
            return [_UNKNOWN] * len(node.output)
        try:
            self._b.opset, self._b.outputs = scope.opsets.get("", NEWEST_OPSET), node.output
            with self._b.node(name, (*scope.calls, name)):
                if self._doubles.involved(inputs, attributes):
                    return self._doubles.apply(node.op_type, converter, inputs, attributes)
                return converter.apply(self._b, inputs, values)
        except (IndexError, ValueError, ArithmeticError):
            # Converters index and unpack shapes as a valid node allows.
            types = ", ".join(str(x.type) if x else "none" for x in inputs)
            raise NpusimError(f"its inputs ({types}) do not fit the op and its attributes") from None

    def _branch(
        self,
        node: NodeProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        scope: _Scope,
    ) -> Sequence[Value]:
        """An If is replaced by the branch that its constant condition takes."""
        sides = [attributes.get(side) for side in ("else_branch", "then_branch")]
        branches = [side.g for side in sides if side is not None and side.type == AttributeProto.GRAPH]
        condition = inputs[0] if len(inputs) == 1 else None
        if len(branches) < 2 or condition is None or (condition.type.size, condition.dtype) != (1, BOOL):
            raise NpusimError("it needs one bool as its condition, a then_branch and an else_branch")
        if condition is _UNKNOWN:
            return [_UNKNOWN] * len(node.output)
        taken = branches[self._b.known(condition, "condition").item()]
        inner = replace(scope, values=scope.values.new_child())
        self._initialisers(taken, inner)
        self._nodes(taken.node, inner)
        return [self._read(info.name, inner) for info in taken.output]

    def _call(
        self,
        function: FunctionProto,
        name: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        scope: _Scope,
    ) -> Sequence[Value]:
        require(len(inputs) <= len(function.input), f"its function takes only {len(function.input)} inputs")
        inner = _Scope(
            ChainMap({**dict.fromkeys(function.input), **dict(zip(function.input, inputs))}),
            {**scope.opsets, **_opsets(function.opset_import)},
            {**{default.name: default for default in function.attribute_proto}, **attributes},
            (*scope.calls, name),
        )
        first_op = len(self._b.ops)
        self._nodes(function.node, inner)
        results = [self._read(output, inner) for output in function.output]
        if self._fuse_functions and not scope.calls and _UNKNOWN not in results:
            fused = fuse_since(self._b, first_op, results, name)
            self._doubles.moved(results, fused)
            return fused
        return results
