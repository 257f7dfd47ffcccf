"""The order in which a graph's nodes can run."""

from collections.abc import Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from npusim.errors import NpusimError
from npusim.frontends.problems import listed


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


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes as they are listed, except that a node listed too late moves before its first user."""
    nodes = list(nodes)
    writers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in writers:
                both = listed([node_name(nodes[writers[name]]), node_name(node)])
                raise NpusimError(f"the tensor {name!r} is written twice, by the nodes {both}; rename one")
            writers[name] = index

    placed: dict[int, NodeProto] = {}
    for first in range(len(nodes)):
        path = [] if first in placed else [(first, reads(nodes[first]))]
        waiting = {first}
        while path:
            index, names = path[-1]
            before = next((writers[x] for x in names if x in writers and writers[x] not in placed), None)
            if before is None:
                placed[index] = nodes[index]
                path.pop()
            elif before in waiting:
                indices = [index for index, _ in path]
                cycle = listed([node_name(nodes[index]) for index in indices[indices.index(before) :]])
                raise NpusimError(f"the nodes {cycle} form a cycle; no node may depend on its own output")
            else:
                waiting.add(before)
                path.append((before, reads(nodes[before])))
    return list(placed.values())
