"""A piece of a lowering beside the piece of the source that it stands for."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npusim.ir import BF16, F16, Builder, Graph, Op, Value
from npusim.ir.traits import is_exact, primitives
from npusim.ir.walk import cone
from npusim.ops.idioms import reshaped
from npusim.verify.links import Link, Links

ACCUMULATOR = "accumulator"


@dataclass(frozen=True, eq=False)
class RegionPair:
    """Two small graphs with the same inputs and the same one output, which should compute the same."""

    value: Value  # of the lowering
    link: Link
    theirs: Graph  # the source's ops, as they lie in the source
    ours: Graph
    inputs: Links  # of `ours`

    @staticmethod
    def at(value: Value, link: Link, links: Links, linked: Container[Value], whole: bool) -> "RegionPair":
        """Reaches back from a value to linked ones. Unless `whole`, a linked value is itself an input."""
        ours = cone([value], links, value if whole else None)
        inputs = {x: links[x] for x in ours.inputs.values()}
        given = any(each.source is link.source for each in inputs.values())
        return RegionPair(
            value, link, cone([link.source], linked, None if given else link.source), ours, inputs
        )

    @cached_property
    def cuts(self) -> list[Value]:
        """The values of the source that either side reads."""
        return list(dict.fromkeys([*self.theirs.inputs.values(), *(x.source for x in self.inputs.values())]))

    @cached_property
    def one_sided(self) -> set[Value]:
        return set(self.theirs.inputs.values()) ^ {link.source for link in self.inputs.values()}

    @cached_property
    def source(self) -> Graph:
        b, inputs = self._start()
        return b.build({"out": b.inline(self.theirs, [inputs[x] for x in self.theirs.inputs.values()])[0]})

    @cached_property
    def lowered(self) -> Graph:
        """With the views and casts that give it the inputs and the output of `source`."""
        b, inputs = self._start()
        with b.at("input", ()):
            operands = [_like(b, inputs[link.source], x, link) for x, link in self.inputs.items()]
        result, wanted = b.inline(self.ours, operands)[0], self.link.source
        if not result.type.quantised:
            with b.at("output", ()):
                if params := self.link.params:
                    result = b.dequantize_linear(result, *params.constants(b))
                result = result if self.link.perm is None else b.transpose(result, perm=self.link.perm)
                result = b.convert(reshaped(b, result, wanted.shape), wanted.dtype)
        return b.build({"out": result})

    @property
    def source_ops(self) -> tuple[Op, ...]:
        """The ops that the lowering stands for. If it only adds to what is there, the op that it follows."""
        return self.theirs.ops or tuple(filter(None, [self.link.source.producer]))

    @cached_property
    def narrows(self) -> Counter[str]:
        """The roundings to half types, and the f16 accumulators, that the lowering has beyond the source's."""
        return _half_roundings(self.lowered) - _half_roundings(self.source)

    def _start(self) -> tuple[Builder, dict[Value, Value]]:
        b = Builder()
        return b, {x: b.input(f"in{index}", x.shape, x.type.element) for index, x in enumerate(self.cuts)}


def _like(b: Builder, cut: Value, wanted: Value, link: Link) -> Value:
    if cut.type.quantised:
        return cut
    x = reshaped(b, cut, [wanted.shape[axis] for axis in link.perm or range(wanted.rank)])
    x = b.transpose(x, perm=np.argsort(link.perm)) if link.perm else x
    return b.quantize_linear(x, *link.params.constants(b)) if link.params else b.convert(x, wanted.dtype)


def _half_roundings(graph: Graph) -> Counter[str]:
    counts: Counter[str] = Counter()
    for op in primitives(graph.ops):
        element = op.results[0].type.element
        counts[str(element)] += element in (F16, BF16) and not is_exact(op)
        counts[ACCUMULATOR] += op.attrs.get("acc") is F16
    return counts
