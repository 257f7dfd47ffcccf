"""A tile of an op as a tiny graph, which the ordinary runtime can run."""

from collections.abc import Mapping, Sequence
from typing import Any

from npusim.ir import I32, Builder, Graph, Op, Value
from npusim.ops.tiling.analysis import Ranges, Tiling, valid_size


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
    b = Builder()

    def shape(value: Value) -> tuple[int, ...]:
        return tuple(map(len, tiling.box(value, ranges, extents)))

    def cropped(constant: Value) -> Value:
        assert constant.recipe is not None
        return b.constant(constant.recipe.crop(tiling.box(constant, ranges, extents)))

    values = {value: b.input(value.name, shape(value), value.type.element) for value in inputs}
    for op in ops:
        if op.kind == "extent":
            values[op.result] = b.scalar(valid_size(op.attrs["of"], extents), I32)
            continue
        operands = [values.get(operand) or cropped(operand) for operand in op.operands]
        attrs = {**op.attrs, **_placed(tiling, op, ranges, extents)}
        if op is tiling.anchor and tiling.accumulator:
            attrs |= {"resume": resume, "raw": raw}
            if resume:
                operands.append(b.input("start", shape(tiling.accumulator), tiling.accumulator.dtype))
        values.update(zip(op.results, b.emit(op.kind, operands, attrs).results))
    return b.build({value.name: values[value] for value in outputs})


def _placed(tiling: Tiling, op: Op, ranges: Ranges, extents: Mapping[str, int]) -> dict[str, Any]:
    """The attributes that depend on the size of a tile, or on where it lies."""
    result = tiling.box(op.results[0], ranges, extents)
    shape = tuple(map(len, result))
    if op.kind in ("reshape", "broadcast"):
        return {"shape": shape}
    if op.kind == "slice":
        return {"sizes": shape}
    if op.kind == "iota":
        return {"size": shape[0]}
    if op.kind == "attention":
        queries, keys = op.operands[:2]
        rows_after = valid_size(queries.shape[2], extents) - result[2].stop
        keys_after = valid_size(keys.shape[2], extents) - tiling.box(keys, ranges, extents)[2].stop
        return {"shift": op.attrs["shift"] + keys_after - rows_after}
    if op.kind == "pool":
        return {"pads": _pads(tiling, op, ranges, extents)}
    if op.kind == "conv":
        channels = len(tiling.box(op.operands[0], ranges, extents)[1])
        groups = channels // op.operands[1].shape[1] if op.attrs["groups"] > 1 and channels else 1
        return {"pads": _pads(tiling, op, ranges, extents), "groups": groups}
    return {}


def _pads(tiling: Tiling, op: Op, ranges: Ranges, extents: Mapping[str, int]) -> tuple[int, ...]:
    """A tile is padded only where its windows reach past the edge of the whole input."""
    x, pads = op.operands[0], list(op.attrs["pads"])
    for index, (axis, held) in enumerate(zip(tiling.axes[x][2:], tiling.box(x, ranges, extents)[2:])):
        if axis and axis.dim in ranges:
            wanted = axis.cover(ranges[axis.dim])
            pads[index] = min(max(-wanted.start, 0), len(wanted))
            pads[index + x.rank - 2] = len(wanted) - len(held) - pads[index]
    return tuple(pads)
