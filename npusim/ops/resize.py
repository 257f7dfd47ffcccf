"""Resampling, one axis at a time: gather each output's neighbours, weigh them and sum."""

from dataclasses import dataclass
from functools import reduce
from math import ceil, inf
from typing import Literal

import numpy as np

from npusim.ir import BOOL, F32, I32, Array, Axes, Builder, Shape, Value, require
from npusim.ir.attributes import Floats
from npusim.ops.declare import stepwise
from npusim.ops.idioms import reshaped
from npusim.ops.layout import along, check_table, table
from npusim.ops.rules import require_fixed

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_FEW_TAPS = 4  # up to so many, a sum that is spelled out fuses into one pass


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. The scale is `wanted / size`, and `count` is `wanted` made whole."""

    size: int
    wanted: float
    count: int
    start: float = 0.0
    end: float = 1.0

    @property
    def grows(self) -> bool:
        return self.count > self.size

    def sources(self, mode: Coordinates) -> Array:
        """The input coordinate of each output."""
        at, last = np.arange(self.count, dtype=np.float64), self.size - 1
        if mode in ("align_corners", "tf_crop_and_resize"):
            if self.count > 1:
                return self.start * last + at * (self.end - self.start) * last / (self.count - 1)
            return at + (0 if mode == "align_corners" else (self.start + self.end) * last / 2)
        if mode == "asymmetric":
            return at * self.size / self.wanted
        centres = (at + 0.5) * self.size / self.wanted
        if mode == "half_pixel_symmetric":
            return centres - 0.5 + self.size / 2 * (1 - self.count / self.wanted)
        if mode == "pytorch_half_pixel" and self.count == 1:
            return at
        return centres if mode == "tf_half_pixel_for_nn" else centres - 0.5


def _nearest(sources: Array, rounding: Rounding) -> Array:
    # A scale such as 1.1 is not exact in float32. Rounding alike puts its multiples back on the whole numbers.
    at = sources.astype(np.float32).astype(np.float64)
    if rounding in ("floor", "ceil"):
        return np.floor(at) if rounding == "floor" else np.ceil(at)
    return np.ceil(at - 0.5) if rounding == "round_prefer_floor" else np.floor(at + 0.5)


def _taps(sources: Array, cubic: float | None, squeeze: float) -> tuple[Array, Array]:
    """The neighbours of each coordinate and their weights. `squeeze` below 1 widens the filter."""
    reach = ceil((1 if cubic is None else 2) / squeeze)
    check_table(len(sources) * 2 * reach)
    indices = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    gap = np.abs(indices - sources[:, None]) * squeeze
    if cubic is None:
        return indices, np.maximum(1 - gap, 0)
    near, far = ((cubic + 2) * gap - (cubic + 3)) * gap**2 + 1, cubic * (gap - 1) * (gap - 2) ** 2
    return indices, np.where(gap <= 1, near, np.where(gap < 2, far, 0))


@stepwise
def weighted_sum(b: Builder, x: Value, weight: Value, *rest: Value) -> Value:
    """The operands are pairs of a term and its weight. Their products are added in order."""
    require(len(rest) % 2 == 0, "expected a weight after each term")
    return reduce(b.add, map(b.mul, (x, *rest[::2]), (weight, *rest[1::2])))


def _weighed(b: Builder, x: Value, axis: int, indices: Array, weights: Array) -> Value:
    def term(at: Array, factors: Array) -> tuple[Value, Value]:
        spread = factors.reshape(*factors.shape, *[1] * (x.rank - 1 - axis))
        return b.gather(x, table(b, at, I32), axis=axis), table(b, spread, F32)

    if indices.shape[1] <= _FEW_TAPS:
        return b.weighted_sum(*(part for pair in map(term, indices.T, weights.T) for part in pair))
    total = b.reduce(b.mul(*term(indices.T, weights.T)), kind="sum", axis=axis)
    return reshaped(b, total, x.type.with_axis(axis, len(indices)).shape)


@stepwise
def resize(
    b: Builder,
    x: Value,
    *,
    axes: Axes,
    sizes: Shape,
    mode: Mode = "nearest",
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "round_prefer_floor",
    lengths: Floats = (),
    region: Floats = (),
    fill: float = 0.0,
    antialias: bool = False,
    cubic: float = -0.75,
    exclude_outside: bool = False,
) -> Value:
    """Resamples `axes` to `sizes`, with the `coordinates`, `rounding` and filters of ONNX's Resize. `lengths` are
    the sizes before they were made whole, where those set the scale. A crop has the starts and then the ends of its
    `region` as fractions, and `fill` outside `x`. Integers are interpolated in f32 and round to the nearest."""
    count, crops = len(axes), coordinates == "tf_crop_and_resize"
    lengths, region = lengths or sizes, region if crops and region else (0.0,) * count + (1.0,) * count
    require(
        len(sizes) == len(lengths) == len(region) / 2 == count, "sizes, lengths and region must fit the axes"
    )
    held = [x.shape[axis] for axis in axes]
    require_fixed([*held, *sizes], "a resized axis")
    require(
        all(size and 0 < length < inf for size, length in zip(held, lengths)), "an empty axis has no scale"
    )
    stretches = dict(zip(axes, map(_Stretch, held, lengths, sizes, region, region[count:])))
    y, outside = x if mode == "nearest" else b.convert(x, F32), []
    # Inner axes are the dearest to gather along, so they are done while the tensor is small.
    for axis in sorted(axes, key=lambda axis: (True, -axis) if stretches[axis].grows else (False, axis)):
        stretch = stretches[axis]
        check_table(stretch.count)
        sources, scale, last = stretch.sources(coordinates), stretch.wanted / stretch.size, stretch.size - 1
        if crops and (beyond := (sources < 0) | (sources > last)).any():
            outside.append(along(b, table(b, beyond, BOOL), axis, x.rank))
        if (scale, stretch.count, stretch.start, stretch.end) == (1, stretch.size, 0, 1):
            continue
        if mode == "nearest":
            y = b.gather(y, table(b, np.clip(_nearest(sources, rounding), 0, last), I32), axis=axis)
            continue
        indices, weights = _taps(
            sources, cubic if mode == "cubic" else None, min(scale, 1) if antialias else 1
        )
        if exclude_outside:
            weights = np.where((indices >= 0) & (indices <= last), weights, 0)
        # A tap of no weight reads the heaviest one's element, so that an inf beside it does not spread.
        indices = np.where(weights == 0, np.take_along_axis(indices, weights.argmax(1)[:, None], 1), indices)
        totals = weights.sum(axis=1, keepdims=True)
        y = _weighed(b, y, axis, np.clip(indices, 0, last), weights / np.where(totals == 0, 1, totals))
    y = b.convert(y if x.type.is_float or mode == "nearest" else b.round(y), x.dtype)
    for mask in outside:
        y = b.select(mask, fill, y)
    return y
