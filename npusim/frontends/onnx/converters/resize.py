"""Ops that resample an image."""

from math import floor
from typing import Literal

import numpy as np

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.registry import Floats, Ints, converts
from npusim.ir import Value, require
from npusim.ops.layout import axes_of
from npusim.ops.resize import Coordinates, Mode, Rounding
from npusim.ops.sampling import Padding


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
    mode: Mode = "nearest",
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
    counted = axes_of(range(x.rank) if axes is None else axes, x.rank)
    crops = coordinates == "tf_crop_and_resize" and roi
    region = b.known(roi, "roi").astype(np.float64).ravel() if roi and crops else ()
    lengths = _lengths([x.shape[axis] for axis in counted], scales, sizes, keep_aspect_ratio_policy)
    changes: dict[Rounding, list[tuple[int, float, int]]] = {}
    for axis, (length, size) in zip(counted, lengths):
        rounding = nearest_mode
        if legacy and mode == "nearest":
            rounding = "ceil" if length < x.shape[axis] else "floor"
        if crops or length != x.shape[axis]:
            changes.setdefault(rounding, []).append((axis, length, size))
    for rounding, changed in changes.items():
        at, exact, whole = zip(*changed)
        x = b.resize(
            x,
            axes=at,
            sizes=whole,
            lengths=() if exact == whole else exact,
            mode=mode,
            coordinates=coordinates,
            rounding=rounding,
            region=region,
            fill=extrapolation_value,
            antialias=antialias,
            cubic=cubic_coeff_a,
            exclude_outside=exclude_outside,
        )
    return x


@converts("Upsample")
def upsample(
    b: NodeBuilder, x: Value, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Value:
    return resize(
        b, x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


@converts("GridSample")
def grid_sample(
    b: NodeBuilder,
    x: Value,
    grid: Value,
    *,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] | None = None,
    padding_mode: Padding = "zeros",
    align_corners: bool = False,
) -> Value:
    """One to three spatial axes."""
    return b.grid_sample(
        x, grid, mode=(mode or "linear").removeprefix("bi"), padding=padding_mode, align_corners=align_corners
    )


@converts("RoiAlign")
def roi_align(
    b: NodeBuilder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """`max` needs a `sampling_ratio`. Without one, `avg` is two products with the whole image for each region."""
    return b.roi_align(
        x,
        rois,
        batch_indices,
        bins=(output_height, output_width),
        scale=spatial_scale,
        ratio=max(sampling_ratio, 0),
        aligned=b.opset >= 16 and coordinate_transformation_mode == "half_pixel",
        kind="mean" if mode == "avg" else "max",
    )
