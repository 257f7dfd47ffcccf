"""Walks nodes, through their branches, loops and functions, and hands each to its converter."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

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

from npusim.errors import NpusimError
from npusim.frontends.onnx import converters  # noqa: F401
from npusim.frontends.onnx.builder import NodeBuilder, TensorList
from npusim.frontends.onnx.doubles import Doubles, in_float32
from npusim.frontends.onnx.error_bounds import REMEDY
from npusim.frontends.onnx.functions import Functions, fuse_since, is_function, standard_function
from npusim.frontends.onnx.loops import LOOPS, Body
from npusim.frontends.onnx.narrow import NARROW_READERS, NARROW_TYPES, refuse_narrow
from npusim.frontends.onnx.order import in_order, node_name
from npusim.frontends.onnx.registry import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET, Converter
from npusim.frontends.problems import NeedsConstants, Problems
from npusim.ir import TensorType, Value, require
from npusim.ir.registry import plugin_converters
from npusim.ir.types import BOOL
from npusim.limits import MAX_UNROLLED_NODES

# These stand for a tensor that was lost to a problem. Nodes after it are still checked as far as they can be.
LOST, LOST_CONSTANT = (Value(TensorType((), BOOL), "lost") for _ in range(2))

_CONVERT = "convert the model with onnx.version_converter"
_REMEDIES = {
    "com.microsoft.nchwc": "it is specific to one CPU; save the model at ONNX Runtime's level ORT_ENABLE_EXTENDED"
}


@dataclass(frozen=True)
class Scope:
    """What the nodes of one graph, branch or function call can see."""

    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]  # of the call
    calls: tuple[str, ...]  # the nodes whose functions this is inside

    def qualified(self, name: str) -> str:
        return f"{self.calls[-1]}/{name}" if self.calls else str(name)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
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


def is_lost(value: Value | None) -> bool:
    return value is LOST or value is LOST_CONSTANT


class _Lost(NpusimError):
    """A node cannot be converted, for a reason that is recorded already."""


class NodeReader:
    def __init__(self, model: ModelProto, b: NodeBuilder, fuse_functions: bool) -> None:
        self._b, self._functions, self._fuse_functions = b, Functions(model), fuse_functions
        self.doubles, self.problems = Doubles(b), Problems()
        self._unrolled = 0

    def varies(self, value: Value | None) -> bool:
        """Whether a value, lost or not, depends on the values of an input."""
        if isinstance(value, TensorList):
            return any(map(self.varies, value.tensors))
        return value is not None and value is not LOST_CONSTANT and self._b.varies(value)

    def is_plain(self, value: Value) -> bool:
        return not isinstance(value, TensorList) and value not in self.doubles

    def initialisers(self, graph: GraphProto, scope: Scope) -> None:
        for tensor in graph.initializer:
            try:
                if tensor.data_type == TensorProto.DOUBLE:
                    value = self.doubles.constant(tensor)
                elif tensor.data_type in NARROW_TYPES:
                    value = self._b.constant(self._b.tensors.narrow(tensor))
                else:
                    value = self._b.constant(self._b.tensors.recipe(tensor))
                value.name = scope.qualified(tensor.name)
            except NpusimError as error:
                value = LOST_CONSTANT
                self.problems.add("initialiser", tensor.name, error)
            scope.values[tensor.name] = value
        for sparse in graph.sparse_initializer:
            scope.values[sparse.values.name] = LOST_CONSTANT
            self.problems.add("initialiser", sparse.values.name, "it is sparse; store it as a dense tensor")

    @staticmethod
    def read(name: str, scope: Scope) -> Value:
        value = scope.values.get(name)
        if value is None:
            raise NpusimError(f"no input, initialiser or node gives the tensor {name!r}")
        return value

    def add(self, node: NodeProto, scope: Scope) -> None:
        """Puts a node's results into the scope. If it has a problem they are lost."""
        name, first_op, domain = scope.qualified(node_name(node)), len(self._b.ops), _domain(node.domain)
        converter = ChainMap(plugin_converters() or {}, CONVERTERS).get((domain, node.op_type))
        try:
            results = self._results(node, name, converter, scope)
            for index, output in enumerate(node.output):
                if output and (index >= len(results) or results[index] is None):
                    raise NpusimError(f"its output {index} is not supported")
                if output and output in scope.values.maps[0]:
                    raise NpusimError(f"its output {output!r} is also an input or an initialiser; rename it")
        except NpusimError as error:
            if not isinstance(error, _Lost):
                self.problems.add(f"{domain}.{node.op_type} node".lstrip("."), name, error)
            read = [x for at, x in enumerate(node.input) if not converter or at != converter.type_only]
            varies = any(self.varies(scope.values.get(x)) for x in read)
            results = [LOST if varies else LOST_CONSTANT] * len(node.output)
        made = set(self._b.ops[first_op:])
        for output, value in zip(node.output, results):
            if output and value is not None:
                scope.values[output] = value
                if value.producer in made or (value.recipe and value.name == "constant"):
                    value.name = scope.qualified(output)

    def _results(
        self, node: NodeProto, name: str, converter: Converter | None, scope: Scope
    ) -> Sequence[Value | None]:
        # An optional input that a call leaves out is None inside the function.
        inputs = [
            None if not x or scope.values.get(x, LOST) is None else self.read(x, scope) for x in node.input
        ]
        attributes = {
            a.name: scope.attributes[a.ref_attr_name] if a.ref_attr_name else a
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.attributes
        }
        domain = _domain(node.domain)
        if function := self._functions.called_by(node):
            return self._call(function, name, inputs, attributes, scope)
        opset, lost = scope.opsets.get("", NEWEST_OPSET), any(map(is_lost, inputs))
        self._b.opset, self._b.outputs = opset, node.output
        if converter is None:
            control = node.op_type == "If" or node.op_type in LOOPS
            if domain or not (control or is_function(str(node.op_type), opset)):
                remedy = "export the model without it, or define it as a model-local function"
                raise NpusimError(f"this op is not supported; {_REMEDIES.get(domain, remedy)}")
            if lost:
                raise _Lost
            if node.op_type == "If":
                return self._branch(inputs, attributes, scope)
            if control:
                return LOOPS[node.op_type](self._body(name, attributes, scope), inputs, attributes)
            require(
                not any(x in self.doubles for x in inputs), f"this op is not supported on float64; {REMEDY}"
            )
            return self._call(
                standard_function(node, opset, inputs, attributes), name, inputs, attributes, scope
            )
        if not domain:
            require("" in scope.opsets, "the model names no opset for the standard ops")
            _require_current(node.op_type, opset)
        for x in inputs if node.op_type not in NARROW_READERS else ():
            refuse_narrow(x)
        values = converter.read(in_float32(attributes))
        if lost:
            for parameter, x in zip(converter.inputs, inputs):
                if parameter.known and self.varies(x):
                    raise NeedsConstants(
                        f"its input {parameter.name!r} must be known at import, but depends on the values of an input"
                    )
            raise _Lost
        try:
            with self._b.node(name, (*scope.calls, name)):
                if self.doubles.involved(inputs, attributes):
                    return self.doubles.apply(node.op_type, converter, inputs, attributes)
                return converter.apply(self._b, inputs, values)
        except (IndexError, ValueError, ArithmeticError):
            # Converters index and unpack shapes as a valid node allows.
            types = ", ".join(str(x.type) if x else "none" for x in inputs)
            raise NpusimError(f"its inputs ({types}) do not fit the op and its attributes") from None

    def _subgraph(self, graph: GraphProto, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        require(
            len(inputs) == len(graph.input), f"its graph takes {len(graph.input)} inputs, not {len(inputs)}"
        )
        inner = replace(scope, values=scope.values.new_child())
        self.initialisers(graph, inner)
        inner.values.update(zip((info.name for info in graph.input), inputs))
        for node in in_order(graph.node):
            self.add(node, inner)
        return [self.read(info.name, inner) for info in graph.output]

    def _branch(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto], scope: Scope
    ) -> Sequence[Value]:
        """An If is replaced by the branch that its constant condition takes."""
        sides = [attributes.get(side) for side in ("else_branch", "then_branch")]
        branches = [side.g for side in sides if side is not None and side.type == AttributeProto.GRAPH]
        condition = inputs[0] if len(inputs) == 1 else None
        if len(branches) < 2 or condition is None or (condition.type.size, condition.dtype) != (1, BOOL):
            raise NpusimError("it needs one bool as its condition, a then_branch and an else_branch")
        return self._subgraph(branches[self._b.known(condition, "condition").item()], [], scope)

    def _body(self, name: str, attributes: Mapping[str, AttributeProto], scope: Scope) -> Body:
        require("body" in attributes and attributes["body"].g.output, "it needs a body with an output")
        graph, calls = attributes["body"].g, (*scope.calls, name)

        def run(inputs: Sequence[Value], trip: int | None) -> list[Value]:
            self._unrolled += len(graph.node) + 1
            require(
                self._unrolled <= MAX_UNROLLED_NODES,
                f"its trips differ, and unrolled it is past the limit of {MAX_UNROLLED_NODES:,} nodes",
            )
            inner = replace(scope, calls=calls if trip is None else (*calls, f"{name}/{trip}"))
            outer, self.problems = self.problems, Problems()
            try:
                results = self._subgraph(graph, inputs, inner)
            finally:
                found, self.problems = self.problems, outer
            if trip is not None:  # otherwise the trips get another try, one by one
                outer.extend(found)
            if found or any(map(is_lost, results)):
                raise _Lost
            return results

        return Body(self._b, name, calls, run, self.is_plain)

    def _call(
        self,
        function: FunctionProto,
        name: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        scope: Scope,
    ) -> Sequence[Value]:
        require(len(inputs) <= len(function.input), f"its function takes only {len(function.input)} inputs")
        inner = Scope(
            ChainMap({**dict.fromkeys(function.input), **dict(zip(function.input, inputs))}),
            {**scope.opsets, **opsets_of(function.opset_import)},
            {**{default.name: default for default in function.attribute_proto}, **attributes},
            (*scope.calls, name),
        )
        first_op = len(self._b.ops)
        for node in in_order(function.node):
            self.add(node, inner)
        results = [self.read(output, inner) for output in function.output]
        if (
            self._fuse_functions
            and not scope.calls
            and not any(is_lost(x) or isinstance(x, TensorList) for x in results)
        ):
            fused = fuse_since(self._b, first_op, results, name)
            self.doubles.moved(results, fused)
            return fused
        return results
