"""Groupwise linears for targets that scale only per channel: ipex-llm's split along K.

Each group of columns becomes a per-channel linear of its own, with the same codes and scales. They are
stacked as one batched product, so a layer stays a few ops however many groups it has.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from npusim.ir import F32, Box, Builder, Data, Graph, Op, Recipe, TensorType, Value
from npusim.ir.recipes import Quantise, as_slices
from npusim.ir.rewrite import Match, constant, either, op, rule
from npusim.ops.matmul import activation_format
from npusim.passes.base import Context, Pass
from npusim.passes.fusion.regions import open_regions
from npusim.passes.groupwise.partial_sums import stacked, sum_of_slices
from npusim.passes.legalise.formats import takes_weights
from npusim.quant import Quantised
from npusim.target import Target


@dataclass(frozen=True)
class Slices(Recipe):
    """Groups of a groupwise `[N, K]` matrix, as per-channel matrices `[groups, N, width]`."""

    source: Recipe
    starts: range  # the first column of each group
    width: int

    @cached_property
    def type(self) -> TensorType:
        whole = self.source.type
        return TensorType((len(self.starts), whole.shape[0], self.width), replace(whole.format, group=None))

    def make(self, box: Box) -> Data:
        groups, rows, columns = box
        parts = [self._group(self.starts[index], rows) for index in groups or range(1)]
        arrays = [np.stack(same)[: len(groups)] for same in zip(*(part.arrays for part in parts))]
        return self.type.from_parts(arrays)[(slice(None), slice(None), *as_slices((columns,)))]

    def _group(self, start: int, rows: range) -> Quantised:
        box = (rows, range(start, start + self.width))
        if isinstance(self.source, Quantise):  # groups are independent, so quantise only this one
            data = self.source.source.crop(box).quantise(self.source.scheme).read()
        else:
            data = self.source.make(box)
        assert isinstance(data, Quantised)
        return data


def _needs_split(op: Op, target: Target) -> bool:
    if op.kind != "matmul" or op.host or not op.operands[1].type.quantised:
        return False
    x, w = op.operands[:2]
    per_channel = replace(w.type.format, group=None)
    return not takes_weights(target, w.type.format, x) and takes_weights(target, per_channel, x)


def _can_slice(m: Match) -> str | None:
    if m["x"].type.quantised:
        return "its input arrives quantised, and cannot be sliced"
    if m.root.attrs["raw"] or m["w"].rank != 2 or not m["w"].type.size:
        return "it is not a whole product with one matrix"
    return None


def _partial_sums(b: Builder, m: Match, start: int, count: int, width: int) -> Value:
    w, x = m["w"], stacked(b, m["x"], -1, start, count, width)
    assert w.recipe is not None
    if "codes" in m:
        x = b.quantize(x, format=activation_format(None, m["codes"].type.format.encoding))
    weights = b.constant(Slices(w.recipe, range(start, start + count * width, width), width), w.name)
    to = F32 if m.context.target.types.has(F32) else m.root.result.dtype
    if to is not F32:
        m.context.note(f"the partial sums of split linears are rounded to {to}", m.root)
    return b.emit("matmul", (x, weights), {**m.root.attrs, "to": to}).result


_LINEAR = op("matmul", either(op("quantize", "x", shared=True).named("codes"), "x"), constant("w"))


@rule(_LINEAR.given(lambda m: _needs_split(m.root, m.context.target)), _can_slice)
def split_groups(b: Builder, m: Match) -> Value:
    """A linear in groups that the target lacks becomes a sum of per-channel linears."""
    format = m["w"].type.format
    m.context.note(f"the target lacks {format} weights, so linears are split along K", m.root)
    return sum_of_slices(b, m.root, format.group_size(m["w"].shape[1]), partial(_partial_sums, b, m))


def _split(graph: Graph, context: Context) -> Graph:
    graph = open_regions(graph, context, lambda inner: _needs_split(inner, context.target))
    if not any(_needs_split(op, context.target) for op in graph.ops):
        return graph
    return context.rewrite(graph, SPLIT.rules, share=True)


SPLIT = Pass("split", _split, (split_groups,), lossy=True)
