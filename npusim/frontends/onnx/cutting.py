"""Cutting a model at named tensors: which nodes a part needs, and where a model that is refused could be cut."""

from collections.abc import Callable, Iterable, Sequence, Set
from shlex import quote

from onnx import NodeProto

from npusim.frontends.onnx.order import reads


class Dataflow:
    """Which node of a graph gives each tensor."""

    def __init__(self, nodes: Sequence[NodeProto]) -> None:
        self.makers = {str(name): node for node in nodes for name in node.output if name}

    def behind(self, names: Iterable[str], through: Callable[[str], bool]) -> list[str]:
        """These tensors, and those that they come from by way of tensors that pass the test."""
        found = dict.fromkeys(names)
        pending = list(found)
        for name in pending:
            if name in self.makers and through(name):
                earlier = [x for x in dict.fromkeys(reads(self.makers[name])) if x and x not in found]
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

        before = [x for x in self.behind(outputs, lost.__contains__) if x not in lost]
        early = {x for x in self.behind(refused, lost.__contains__) if x in varying or x in refused}
        needed = self.behind(outputs, lambda x: x in lost and x not in early)
        after = [x for x in needed if x in early or x not in lost]
        lines = []
        if first := options("--cut-output", before):
            lines.append(f"to take the part before these nodes, add {first}")
        if not early >= lost & set(outputs) and (last := options("--cut-input", after)):
            sizes = ", ".join(repr(x) for x in after if x in lost)
            lines.append(f"to take the part after them, add {last}, and a --shape for {sizes}")
        return lines
