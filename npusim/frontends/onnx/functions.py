"""Functions, the model's and ONNX's own: finding them, bounding their expansion, and keeping a call as one op."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    ModelProto,
    NodeProto,
    TypeProto,
    defs,
    helper,
    shape_inference,
)

from npusim.errors import NpusimError
from npusim.frontends.builder import outlined
from npusim.frontends.onnx.builder import TensorList
from npusim.frontends.onnx.order import subgraphs
from npusim.frontends.onnx.tensors import CODES
from npusim.ir import Builder, Value, require
from npusim.limits import MAX_NESTING, MAX_NODES

_Key = tuple[str, str, str]


class Functions:
    """The functions of a model. A model that expands past the limits is refused before it is expanded."""

    def __init__(self, model: ModelProto) -> None:
        self._bodies = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._sizes: dict[_Key, tuple[int, int]] = {}
        self._measure(model.graph.node, 0)

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        return self._bodies.get((node.domain, node.op_type, node.overload)) if self._bodies else None

    def _measure(self, nodes: Sequence[NodeProto], level: int) -> tuple[int, int]:
        """How many nodes these expand to, and how many levels lie below them."""
        count, depth = len(nodes), 0
        _check(count, level)
        for node in nodes:
            inner = [self._measure(graph.node, level + 1) for graph in subgraphs(node)]
            if function := self.called_by(node):
                key = (function.domain, function.name, function.overload)
                if key not in self._sizes:
                    self._sizes[key] = self._measure(function.node, level + 1)
                inner.append(self._sizes[key])
            for inner_count, inner_depth in inner:
                count, depth = count + inner_count, max(depth, inner_depth + 1)
                _check(count, level + depth)
        return count, depth


def _check(nodes: int, depth: int) -> None:
    if nodes > MAX_NODES:
        raise NpusimError(f"with its functions inlined it is past the limit of {MAX_NODES:,} nodes")
    if depth > MAX_NESTING:
        raise NpusimError(
            f"its functions and branches nest deeper than the limit of {MAX_NESTING}, or a function calls itself"
        )


def is_function(op: str, opset: int) -> bool:
    """Whether ONNX defines an op by a body of other ops."""
    schema: Any = defs.get_schema(op, opset) if defs.has(op, opset) else None
    return bool(schema and schema.all_function_opset_versions)


def standard_function(
    node: NodeProto, opset: int, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto]
) -> FunctionProto:
    """That body, for these inputs and attributes."""
    schema: Any = defs.get_schema(node.op_type, opset)
    versions, dependent = schema.all_function_opset_versions, schema.context_dependent_function_opset_versions
    bound = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        require(name in schema.attributes, f"its attribute {name!r} is not supported")
        bound.attribute.append(attribute)
        bound.attribute[-1].name = name  # inside a function it may have the caller's
    version = max((v for v in versions if v <= opset), default=min(versions))
    defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
    types = [helper.make_tensor_type_proto(CODES[x.dtype], x.shape) if x else TypeProto() for x in inputs]
    for at, x in enumerate(inputs):
        if isinstance(x, TensorList):
            types[at] = helper.make_sequence_type_proto(helper.make_tensor_type_proto(CODES[x.dtype], None))
    try:
        if version in dependent:
            given = bound.SerializeToString(), [type.SerializeToString() for type in types]
            body = schema.get_context_dependent_function_with_opset_version(version, *given)
        else:
            body = schema.get_function_with_opset_version(version)
    except (RuntimeError, ValueError, shape_inference.InferenceError):
        body = b""
    function = FunctionProto.FromString(body)
    require(function.node, "its inputs do not fit the op and its attributes")
    del function.output[len(node.output) :]
    function.attribute_proto.extend(defaults.values())
    return function


def fuse_since(b: Builder, first_op: int, results: Sequence[Value], name: str) -> list[Value]:
    """Moves the builder's latest ops into the body of one fused op, and gives what became of `results`."""
    ops = b.ops[first_op:]
    del b.ops[first_op:]
    made = {x for op in ops for x in op.results}
    if not (computed := [x for x in dict.fromkeys(results) if x in made]):
        return list(results)
    graph, operands = outlined(ops, [], computed)
    sources = dict.fromkeys(source for op in graph.ops for source in op.sources)
    fused = dict(
        zip(computed, b.emit("fused", operands, {"body": graph}, name=name, sources=[*sources]).results)
    )
    return [fused.get(x, x) for x in results]
