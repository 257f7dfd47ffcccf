"""Reading an image at coordinates that are computed at run time."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Literal, NamedTuple

from npusim.ir import F32, I32, Builder, Shape, Value, require
from npusim.ops.declare import composite
from npusim.ops.idioms import floor_remainder, reduced, reshaped, sliced, widened
from npusim.ops.layout import along, transposed, unsqueezed
from npusim.ops.resize import Mode

Padding = Literal["zeros", "border", "reflection"]

_CUBIC = -0.75


class _Tap(NamedTuple):
    """One neighbour along one axis of each point that is sampled."""

    place: Value  # in f32, and within the axis
    weight: Value
    inside: Value | None = None  # where it is not, the tap reads 0


def _clamped(b: Builder, x: Value, high: float) -> Value:
    return b.min(b.max(x, 0), high)


def _terms(b: Builder, x: Value, images: Value, axes: Sequence[Sequence[_Tap]]) -> Iterator[Value]:
    """For each choice of one tap from each axis: the pixels there, weighed and with their channels last."""
    require(prod(x.shape[2:]), "expected images that are not empty")
    last = transposed(b, x, (0, *range(2, x.rank), 1))
    pixels = b.convert(reshaped(b, last, (prod(last.shape[:-1]), x.shape[1])), F32)
    for taps in product(*axes):
        row = images
        for tap, size in zip(taps, x.shape[2:]):
            row = b.add(b.mul(row, size), b.cast(tap.place, to=row.dtype))
        weight = reduce(b.mul, [tap.weight for tap in taps])
        term = b.mul(b.gather(pixels, row), unsqueezed(b, weight, [-1]))
        if conditions := [tap.inside for tap in taps if tap.inside]:
            term = b.select(unsqueezed(b, reduce(partial(b.op, "and"), conditions), [-1]), term, 0)
        yield term


def _channels_first(b: Builder, y: Value, like: Value) -> Value:
    return b.convert(transposed(b, y, (0, y.rank - 1, *range(1, y.rank - 1))), like.dtype)


def _neighbours(b: Builder, at: Value, mode: Mode) -> list[tuple[Value, Value]]:
    """The whole coordinates around each point, and their weights."""
    if mode == "nearest":
        return [(b.round(at), b.scalar(1, F32))]
    low = b.floor(at)
    behind = b.sub(at, low)
    ahead = b.sub(1, behind)
    if mode == "linear":
        return [(low, ahead), (b.add(low, 1), behind)]

    def near(gap: Value) -> Value:
        return b.add(b.mul(b.sub(b.mul(gap, _CUBIC + 2), _CUBIC + 3), b.mul(gap, gap)), 1)

    def far(past: Value, left: Value) -> Value:
        return b.mul(b.mul(past, _CUBIC), b.mul(left, left))

    weights = far(behind, ahead), near(behind), near(ahead), far(ahead, behind)
    return [(b.add(low, step), weight) for step, weight in enumerate(weights, -1)]


def _padded(b: Builder, at: Value, weight: Value, size: int, padding: Padding, align_corners: bool) -> _Tap:
    if padding == "reflection" and size > 1:
        period = 2 * (size - align_corners)
        at = floor_remainder(b, at, b.scalar(period, F32))
        at = b.min(at, b.sub(period - (not align_corners), at))
    index = _clamped(b, at, size - 1)
    return _Tap(index, weight, b.eq(index, at) if padding == "zeros" else None)


@composite
def grid_sample(
    b: Builder,
    x: Value,
    grid: Value,
    *,
    mode: Mode = "linear",
    padding: Padding = "zeros",
    align_corners: bool = False,
) -> Value:
    """Samples `[batch, channels, ...]` at the points of `grid`, `[batch, ..., axes]`. Coordinates start with the
    last axis, and run from -1 to 1 between the outer edges, or if `align_corners` the centres, of the end pixels."""
    fits = x.rank == grid.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], x.rank - 2)
    require(
        fits and 3 <= x.rank <= 5, "expected a grid with a coordinate for each of one to three spatial axes"
    )
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        unit = reshaped(b, sliced(b, widened(b, grid), -1, x.rank - 3 - axis, 1), grid.shape[:-1])
        twice = b.mul(b.add(unit, 1), size - align_corners)
        at = b.mul(twice if align_corners else b.sub(twice, 1), 0.5)
        axes.append([_padded(b, *each, size, padding, align_corners) for each in _neighbours(b, at, mode)])
    images = along(b, b.iota(size=x.shape[0], to=I32), 0, x.rank - 1)
    return _channels_first(b, reduce(b.add, _terms(b, x, images, axes)), x)


def _bin_taps(b: Builder, start: Value, length: Value, bins: int, ratio: int, size: int) -> list[_Tap]:
    """The two taps of each sample along one axis, as `[regions, bins, samples]`. Their weights give a bin's sum."""
    width, steps = b.div(length, bins), b.iota(size=ratio or size + 3, to=F32)
    count = b.scalar(ratio, F32) if ratio else b.max(b.ceil(width), 1)
    edges = b.add(start, b.mul(along(b, b.iota(size=bins, to=F32), 0, 2), width))
    if not ratio:  # a bin may be any size, so only the samples from where it enters the image are taken
        steps = b.add(steps, b.max(b.floor(b.div(b.mul(b.sub(-1.5, edges), count), b.max(width, 1))), 0))
    at = b.add(edges, b.div(b.mul(b.add(steps, 0.5), width), count))
    inside = b.op("and", b.le(-1, at), b.le(at, size))
    if not ratio:
        inside = b.op("and", inside, b.op("and", b.lt(steps, count), b.lt(0, width)))
    taps = _neighbours(b, _clamped(b, at, size - 1), "linear")
    return [
        _Tap(b.min(index, size - 1), weight if ratio else b.div(weight, count), inside)
        for index, weight in taps
    ]


def _shares(b: Builder, taps: Sequence[_Tap], size: int) -> Value:
    """What each pixel along an axis adds to each bin: `[regions, 1, bins, size]`."""
    parts = []
    for index, weight, inside in taps:
        assert inside
        chosen = b.eq(unsqueezed(b, index, [-1]), b.iota(size=size, to=F32))
        parts.append(b.select(chosen, unsqueezed(b, b.select(inside, weight, 0), [-1]), 0))
    total = b.reduce(b.add(*parts), kind="sum", axis=2)
    return b.reshape(total, shape=(total.shape[0], 1, total.shape[1], size))


@composite
def roi_align(
    b: Builder,
    x: Value,
    regions: Value,
    indices: Value,
    *,
    bins: Shape,
    scale: float = 1.0,
    ratio: int = 0,
    aligned: bool = True,
    kind: Literal["mean", "max"] = "mean",
) -> Value:
    """Pools `bins` of bilinear samples from `regions`, rows of `x1, y1, x2, y2` in the images at `indices`. A bin has
    `ratio` samples each way, or with 0 about one a pixel. `max` is the greatest weighed neighbour, as in ONNX."""
    fits = x.rank == 4 and indices.rank == 1 and regions.shape == (*indices.shape, 4)
    require(fits, "expected images with two spatial axes, and four coordinates and an index for each region")
    require(
        len(bins) == 2 and min(bins) > 0 <= ratio, "expected two positive bin counts, and no negative ratio"
    )
    require(ratio or kind == "mean", "a maximum needs a fixed number of samples; set the sampling ratio")
    corners, axes = b.sub(b.mul(unsqueezed(b, widened(b, regions), [1]), scale), 0.5 * aligned), []
    for column, count, size in zip((1, 0), bins, x.shape[2:]):
        start, end = (sliced(b, corners, -1, at, 1) for at in (column, column + 2))
        length = b.sub(end, start)
        axes.append(_bin_taps(b, start, length if aligned else b.max(length, 1), count, ratio, size))
    if not ratio:
        down, across = map(partial(_shares, b), axes, x.shape[2:])
        rows = b.matmul(down, b.gather(widened(b, x), indices))
        return b.convert(b.matmul(rows, across, transpose_b=True), x.dtype)
    # The samples lie as [regions, bins down, samples down, bins across, samples across].
    axes = [
        [_Tap(*(unsqueezed(b, part, added) for part in tap if part)) for tap in taps]
        for taps, added in zip(axes, ([3, 4], [1, 2]))
    ]
    terms = _terms(b, x, along(b, indices, 0, 5), axes)
    pooled = reduced(
        b, reduce(b.add if kind == "mean" else b.max, terms), "sum" if kind == "mean" else "max", [2, 4]
    )
    y = reshaped(b, pooled, (*indices.shape, *bins, x.shape[1]))
    return _channels_first(b, b.div(y, ratio**2) if kind == "mean" else y, x)
