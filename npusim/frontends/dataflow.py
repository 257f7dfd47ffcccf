"""Nodes that name their tensors: the order in which they can run, those that a part needs, and where to cut."""

from collections.abc import Callable, Iterable, Sequence, Set
from shlex import quote
from typing import Generic, TypeVar

from npusim.errors import NpusimError
from npusim.frontends.problems import listed

Node = TypeVar("Node")
Tensors = Callable[[Node], Iterable[str]]


def in_order(
    nodes: Sequence[Node], reads: Tensors[Node], writes: Tensors[Node], node_name: Callable[[Node], str]
) -> list[Node]:
    """The nodes as they are listed, except that a node listed too late moves before its first user."""
    nodes = list(nodes)
    writers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in writes(node):
            if name in writers:
                both = listed([node_name(nodes[writers[name]]), node_name(node)])
                raise NpusimError(f"the tensor {name!r} is written twice, by the nodes {both}; rename one")
            writers[name] = index

    placed: dict[int, Node] = {}
    for first in range(len(nodes)):
        path = [] if first in placed else [(first, iter(reads(nodes[first])))]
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
                path.append((before, iter(reads(nodes[before]))))
    return list(placed.values())


class Dataflow(Generic[Node]):
    """Which node of a graph gives each tensor."""

    def __init__(self, nodes: Sequence[Node], reads: Tensors[Node], writes: Tensors[Node]) -> None:
        self.makers, self._reads = {name: node for node in nodes for name in writes(node)}, reads

    def behind(self, names: Iterable[str], through: Callable[[str], bool]) -> list[str]:
        """These tensors, and those that they come from by way of tensors that pass the test."""
        found = dict.fromkeys(names)
        pending = list(found)
        for name in pending:
            if name in self.makers and through(name):
                earlier = [x for x in dict.fromkeys(self._reads(self.makers[name])) if x and x not in found]
                found |= dict.fromkeys(earlier)
                pending += earlier
        return list(found)

    def proposal(
        self, outputs: Sequence[str], refused: Set[str], lost: Set[str], varying: Set[str], cuts: Set[str]
    ) -> list[str]:
        """The cuts before and after the nodes whose outputs are `refused`. The tensors that are `lost` with them
        have no type, those that are `varying` depend on the values of inputs, and `cuts` are inputs already."""
        place = {name: index for index, name in enumerate(self.makers) if name not in cuts}

        def options(option: str, names: Iterable[str]) -> str:
            chosen = sorted((x for x in names if x in varying and x in place), key=place.__getitem__)
            return " ".join(f"{option} {quote(x) if x.isprintable() else repr(x)}" for x in chosen)

        def computed(name: str) -> bool:
            """Whether a tensor takes work at run time, or might."""
            return name in varying or name in lost

        # The first part is only what the refused nodes need, so that few tensors cross the cuts.
        early = {x for x in self.behind(refused, computed) if x in varying or x in refused}
        ends = [x for x in outputs if x in lost]
        after = [x for x in self.behind(ends, lambda x: computed(x) and x not in early) if x in early]
        before = {*self.behind(refused, lost.__contains__), *after, *outputs} - lost
        lines = []
        if first := options("--cut-output", before):
            lines.append(f"to take the part before these nodes, add {first}")
        if not early.issuperset(ends) and (last := options("--cut-input", after)):
            sizes = ", ".join(repr(x) for x in after if x in lost)
            lines.append(f"to take the part after them, add {last}, and a --shape for {sizes}")
        return lines
