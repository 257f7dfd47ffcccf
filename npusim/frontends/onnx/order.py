"""The order in which a graph's nodes can run."""

from collections.abc import Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from npusim.frontends import dataflow


def node_name(node: NodeProto) -> str:
    """A node without a name goes by its first output."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [a.g for a in node.attribute if a.type == AttributeProto.GRAPH and not a.ref_attr_name]


def reads(node: NodeProto) -> Iterator[str]:
    """The tensors that a node uses, with those that its branches take from around it."""
    yield from node.input
    for graph in subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own.update(tensor.name for tensor in graph.initializer)
        own.update(info.name for info in graph.input)
        used = [
            *(name for inner in graph.node for name in reads(inner)),
            *(out.name for out in graph.output),
        ]
        yield from (name for name in used if name not in own)


def writes(node: NodeProto) -> Iterator[str]:
    return map(str, filter(None, node.output))


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    return dataflow.in_order(nodes, reads, writes, node_name)
