"""Model-local functions: finding them, bounding their expansion, and keeping a call as one op."""

from collections.abc import Sequence

from onnx import FunctionProto, ModelProto, NodeProto

from npusim.errors import NpusimError
from npusim.frontends.onnx.order import subgraphs
from npusim.ir import Builder, Value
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


def fuse_since(b: Builder, first_op: int, results: Sequence[Value], name: str) -> list[Value]:
    """Moves the builder's latest ops into the body of one fused op, and gives what became of `results`."""
    ops, body = b.ops[first_op:], Builder()
    del b.ops[first_op:]
    inside: dict[Value, Value] = {}
    operands: list[Value] = []
    for op in ops:
        for x in op.operands:
            if x not in inside and not (x.recipe and x.type.size == 1):
                inside[x] = body.input(f"in{len(operands)}", x.shape, x.type.element)
                operands.append(x)
        inside.update(zip(op.results, body.copy(op, [inside.get(x, x) for x in op.operands]).results))
    computed = [x for x in dict.fromkeys(results) if x in inside and inside[x].producer]
    if not computed:
        return list(results)
    graph = body.build({f"out{index}": inside[x] for index, x in enumerate(computed)})
    sources = dict.fromkeys(source for op in graph.ops for source in op.sources)
    fused = dict(
        zip(computed, b.emit("fused", operands, {"body": graph}, name=name, sources=[*sources]).results)
    )
    return [fused.get(x, x) for x in results]
