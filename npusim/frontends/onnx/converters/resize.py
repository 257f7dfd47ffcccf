"""Resampling, one axis at a time: gather each output's neighbours, weigh them and sum."""

from dataclasses import dataclass
from functools import reduce
from math import ceil, floor
from typing import Literal

import numpy as np

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import as_float
from npusim.frontends.onnx.registry import Floats, Ints, converts
from npusim.ir import BOOL, F32, I32, Array, Value, require
from npusim.ops.idioms import reshaped
from npusim.ops.layout import along, axes_of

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


def _taps(b: NodeBuilder, sources: Array, cubic: float | None, squeeze: float) -> tuple[Array, Array]:
    """The neighbours of each coordinate and their weights. `squeeze` below 1 widens the filter."""
    reach = ceil((1 if cubic is None else 2) / squeeze)
    b.reserve(len(sources) * 2 * reach)
    indices = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    gap = np.abs(indices - sources[:, None]) * squeeze
    if cubic is None:
        return indices, np.maximum(1 - gap, 0)
    near, far = ((cubic + 2) * gap - (cubic + 3)) * gap**2 + 1, cubic * (gap - 1) * (gap - 2) ** 2
    return indices, np.where(gap <= 1, near, np.where(gap < 2, far, 0))


def _picked(b: NodeBuilder, x: Value, axis: int, indices: Array) -> Value:
    """Entries of an axis, where the edge stands in for those outside."""
    return b.gather(x, b.table(np.clip(indices, 0, x.shape[axis] - 1), I32), axis=axis)


def _weighed(b: NodeBuilder, x: Value, axis: int, indices: Array, weights: Array) -> Value:
    def terms(at: Array, factors: Array) -> Value:
        spread = factors.reshape(*factors.shape, *[1] * (x.rank - 1 - axis))
        return b.mul(_picked(b, x, axis, at), b.table(spread, F32))

    if indices.shape[1] <= _FEW_TAPS:
        return reduce(b.add, map(terms, indices.T, weights.T))
    total = b.reduce(terms(indices.T, weights.T), kind="sum", axis=axis)
    return reshaped(b, total, x.type.with_axis(axis, len(indices)).shape)


def _lengths(held: list[int], scales: Floats, sizes: Ints, policy: str) -> list[tuple[float, int]]:
    """For each axis, its exact new length and that as a whole number."""
    require(bool(scales) != bool(sizes), "it needs either scales or sizes")
    require(len(scales or sizes) == len(held), f"expected {len(held)} scales or sizes")
    require(min(scales or sizes) > 0, "scales and sizes must be positive")
    if scales:
        return [(size * scale, floor(np.float32(size * scale))) for size, scale in zip(held, scales)]
    if policy == "stretch":
        return [(count, count) for count in sizes]
    scale = (min if policy == "not_larger" else max)(count / size for count, size in zip(sizes, held))
    return [(size * scale, floor(size * scale + 0.5)) for size in held]


@converts("Resize")
def resize(
    b: NodeBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Floats = (),
    sizes: Ints = (),
    *,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    axes: Ints | None = None,
    antialias: bool = False,
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
) -> Value:
    """Interpolated integers round to the nearest."""
    coordinates, legacy = coordinate_transformation_mode, b.opset < 11
    if legacy:  # the second input is the scales
        scales, coordinates = scales or tuple(b.known(roi, "scales").tolist() if roi else ()), "asymmetric"
    crops = coordinates == "tf_crop_and_resize"
    counted = axes_of(range(x.rank) if axes is None else axes, x.rank)
    regions = [[0.0, 1.0]] * len(counted)
    if crops and roi and roi.type.size:
        regions = b.known(roi, "roi").astype(np.float64).reshape(2, len(counted)).T.tolist()
    lengths = _lengths([x.shape[axis] for axis in counted], scales, sizes, keep_aspect_ratio_policy)

    y, outside = x if mode == "nearest" else as_float(b, x), []
    stretches = {
        axis: _Stretch(x.shape[axis], *length, *region)
        for axis, length, region in zip(counted, lengths, regions)
    }
    # Inner axes are the dearest to gather along, so they are done while the tensor is small.
    for axis in sorted(stretches, key=lambda axis: (True, -axis) if stretches[axis].grows else (False, axis)):
        stretch = stretches[axis]
        b.reserve(stretch.count)
        sources, scale = stretch.sources(coordinates), stretch.wanted / stretch.size
        if crops and (beyond := (sources < 0) | (sources > stretch.size - 1)).any():
            outside.append(along(b, b.table(beyond, BOOL), axis, x.rank))
        if scale == 1 and (stretch.start, stretch.end) == (0, 1):
            continue
        if mode == "nearest":
            rounding = nearest_mode if not legacy else "ceil" if scale < 1 else "floor"
            y = _picked(b, y, axis, _nearest(sources, rounding))
            continue
        indices, weights = _taps(
            b, sources, cubic_coeff_a if mode == "cubic" else None, min(scale, 1) if antialias else 1
        )
        if exclude_outside:
            weights = np.where((indices >= 0) & (indices < stretch.size), weights, 0)
        totals = weights.sum(axis=1, keepdims=True)
        y = _weighed(b, y, axis, indices, weights / np.where(totals == 0, 1, totals))
    y = b.convert(y if x.type.is_float or mode == "nearest" else b.round(y), x.dtype)
    for mask in outside:
        y = b.select(mask, extrapolation_value, y)
    return y


@converts("Upsample")
def upsample(
    b: NodeBuilder, x: Value, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Value:
    return resize(
        b, x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
