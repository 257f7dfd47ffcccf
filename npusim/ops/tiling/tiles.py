"""A tile of an op as a tiny graph, which the ordinary runtime can run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npusim.ir import I32, Box, Builder, Graph, Op, Shape, Value, interpret, require
from npusim.ops.tiling.analysis import Ranges, Tiling, valid_size
from npusim.ops.tiling.rules import rule_of


class Placement(NamedTuple):
    """Where one tile lies in the values of a tiling."""

    tiling: Tiling
    ranges: Ranges
    extents: Mapping[str, int]

    def box(self, value: Value) -> Box:
        return self.tiling.box(value, self.ranges, self.extents)

    def shape(self, value: Value) -> Shape:
        return tuple(map(len, self.box(value)))

    def beyond(self, value: Value, axis: int) -> int:
        """The valid entries of an axis that come after the tile."""
        return valid_size(value.shape[axis], self.extents) - self.box(value)[axis].stop

    def reach(self, value: Value, axis: int) -> range | None:
        """The entries of an axis that the tile needs, padding included. None if the axis is not tiled."""
        window = self.tiling.axes[value][axis]
        return window.cover(self.ranges[window.dim]) if window and window.dim in self.ranges else None


def tile_graph(
    tiling: Tiling,
    ops: Sequence[Op],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    ranges: Ranges,
    extents: Mapping[str, int],
    *,
    resume: bool = False,
    raw: bool = False,
) -> Graph:
    """Some of `tiling.graph`'s ops on one tile, with plain sizes. Values keep their names.

    With `resume` the sum goes on from a last input, `start`. With `raw` it is left unfinished.
    """
    b, tile, made = Builder(), Placement(tiling, ranges, extents), dict[Value, Value]()

    def cropped(constant: Value) -> Value:
        assert constant.recipe is not None
        return b.constant(constant.recipe.crop(tile.box(constant)))

    def add(op: Op, operands: list[Value]) -> Sequence[Value]:
        made.update(zip(op.operands, operands))
        if op not in tiling.own_arithmetic:
            return add_primitive(op, operands)
        whole, read, parts = tiling.own_arithmetic[op]
        split = not set(parts) <= set(ops) or ((resume or raw) and tiling.anchor in parts)
        require(
            not split and all(x in made or x.recipe for x in read),
            f"a strict run needs {whole.kind} in one step, since it has an arithmetic of its own; run without --strict",
        )
        return b.emit(whole.kind, [made.get(x) or cropped(x) for x in read], whole.attrs).results

    def add_primitive(op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind == "extent":
            return [b.scalar(valid_size(op.attrs["of"], extents), I32)]
        attrs = {**op.attrs, **rule_of(op).attrs(op, tile)}
        if op is tiling.anchor and tiling.accumulator:
            attrs |= {"resume": resume, "raw": raw or op.attrs["raw"]}
            if resume:
                operands.append(b.input("start", tile.shape(tiling.accumulator), tiling.accumulator.dtype))
        return b.emit(op.kind, operands, attrs).results

    part = Graph({x.name: x for x in inputs}, tuple(ops), {x.name: x for x in outputs})
    tiles = [b.input(x.name, tile.shape(x), x.type.element) for x in inputs]
    return b.build(dict(zip(part.outputs, interpret(part, tiles, add, cropped))))
