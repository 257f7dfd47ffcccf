"""Convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import plus
from npusim.frontends.onnx.registry import Ints, converts
from npusim.ir import BOOL, I32, I64, Value, require
from npusim.ops.extremes import equal_or_nan
from npusim.ops.idioms import reshaped
from npusim.ops.layout import along
from npusim.ops.pooling import tap_indices


class Window(TypedDict, total=False):
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
    dilations: Ints
    kernel_shape: Ints
    pads: Ints
    strides: Ints


@dataclass(frozen=True)
class _Axis:
    """How a window moves along one spatial axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def overhang(self, ceil_mode: bool) -> int:
        """The padding that `ceil_mode` adds at the end. A window never starts beyond the input."""
        last = self.size + self.before + self.after - self.span
        start = last + -last % self.stride
        return start - last if ceil_mode and start < self.size + self.before else 0


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def _axes(x: Value, window: Window, filters: Value | None = None) -> list[_Axis]:
    count, mode = x.rank - 2, window.get("auto_pad", "NOTSET")
    require(1 <= count <= 3, f"one to three spatial axes are supported, and {x.type} has {count}")
    kernel = window.get("kernel_shape") or (filters.shape[2:] if filters else ())
    require(not filters or kernel == filters.shape[2:], "its kernel_shape is not that of its weights")
    strides, dilations = (window.get("strides") or (1,) * count), (window.get("dilations") or (1,) * count)
    pads = window.get("pads") if mode == "NOTSET" else None
    pads = pads or (0,) * 2 * count
    require(
        len(kernel) == len(strides) == len(dilations) == count == len(pads) / 2,
        f"expected {count} entries in kernel_shape, strides and dilations, and {2 * count} in pads",
    )
    require(min(kernel + strides + dilations) > 0, "kernel_shape, strides and dilations must be positive")
    axes = []
    for size, taps, stride, dilation, *ends in zip(
        x.shape[2:], kernel, strides, dilations, pads, pads[count:]
    ):
        if mode.startswith("SAME"):
            ends = list(
                _halves(max((size - 1) // stride * stride + (taps - 1) * dilation + 1 - size, 0), mode)
            )
        axes.append(_Axis(size, taps, stride, dilation, *ends))
    return axes


def _placement(axes: Sequence[_Axis], ceil_mode: bool = False) -> dict[str, Any]:
    return {
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": [axis.before for axis in axes] + [axis.after + axis.overhang(ceil_mode) for axis in axes],
    }


def conv_attributes(x: Value, w: Value, group: int, window: Window) -> dict[str, Any]:
    return {**_placement(_axes(x, window, w)), "groups": group}


def with_bias(b: NodeBuilder, y: Value, bias: Value | None) -> Value:
    return plus(b, y, bias and along(b, bias, 1, y.rank))


@converts("Conv")
def conv(
    b: NodeBuilder, x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **window: Unpack[Window]
) -> Value:
    """One to three spatial axes."""
    require(x.type.is_float, "expected float operands")
    return with_bias(b, b.conv(x, w, **conv_attributes(x, w, group, window)), bias)


@converts("ConvTranspose")
def conv_transpose(
    b: NodeBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **window: Unpack[Window],
) -> Value:
    """One to three spatial axes."""
    require(x.type.is_float, "expected float operands")
    axes, mode = _axes(x, window, w), window.get("auto_pad", "NOTSET")
    wanted = output_shape[-len(axes) :] or [
        axis.size * axis.stride if "SAME" in mode else None for axis in axes
    ]
    cropped = []
    for axis, extra, size in zip(axes, output_padding or [0] * len(axes), wanted, strict=True):
        whole = (axis.size - 1) * axis.stride + axis.span
        before = axis.before if size is None else _halves(max(whole + extra - size, 0), mode)[0]
        after = axis.after - extra if size is None else whole - before - size
        cropped.append(replace(axis, before=before, after=after))
    return with_bias(b, b.conv_transpose(x, w, **_placement(cropped), groups=group), bias)


def _pooling(axes: Sequence[_Axis], ceil_mode: bool) -> dict[str, Any]:
    return {"window": [axis.taps for axis in axes], **_placement(axes, ceil_mode)}


def _rounds_up(ceil_mode: bool, window: Window) -> bool:
    return ceil_mode and window.get("auto_pad", "NOTSET") == "NOTSET"


@converts("AveragePool")
def average_pool(
    b: NodeBuilder,
    x: Value,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    **window: Unpack[Window],
) -> Value:
    """One to three spatial axes. What `ceil_mode` adds never counts as padding, as in PyTorch and ONNX Runtime.
    ONNX's reference does count it, so with dilations, which PyTorch does not have, that case is refused."""
    axes = _axes(x, window)
    overhangs = _rounds_up(ceil_mode, window) and any(axis.overhang(True) for axis in axes)
    require(
        not (overhangs and count_include_pad and any(axis.dilation > 1 for axis in axes)),
        "runtimes disagree on count_include_pad with ceil_mode and dilations; state the padding in pads instead",
    )
    counted = _placement(axes)["pads"] if count_include_pad else ()
    return b.average_pool(x, counted=counted, **_pooling(axes, _rounds_up(ceil_mode, window)))


@converts("LpPool")
def lp_pool(
    b: NodeBuilder, x: Value, *, p: int = 2, ceil_mode: bool = False, **window: Unpack[Window]
) -> Value:
    """One to three spatial axes."""
    return b.lp_pool(x, p=p, **_pooling(_axes(x, window), _rounds_up(ceil_mode, window)))


@converts("GlobalLpPool")
def global_lp_pool(b: NodeBuilder, x: Value, *, p: int = 2) -> Value:
    rows = reshaped(b, x, (*x.shape[:2], prod(x.shape[2:])))
    return reshaped(
        b, lp_pool(b, rows, p=p, kernel_shape=rows.shape[2:]), (*x.shape[:2], *[1] * (x.rank - 2))
    )


@converts("Col2Im")
def col2im(
    b: NodeBuilder,
    x: Value,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    ones, none = (1,) * len(image_shape), (0,) * 2 * len(image_shape)
    place = {"strides": strides or ones, "dilations": dilations or ones, "pads": pads or none}
    codes = b.cast(x, to=I32) if x.dtype is BOOL else x
    return b.convert(b.col2im(codes, image=image_shape, window=block_shape, **place), x.dtype)


@converts("MaxPool")
def max_pool(
    b: NodeBuilder,
    x: Value,
    *,
    ceil_mode: bool = False,
    storage_order: bool = False,
    **window: Unpack[Window],
) -> tuple[Value, Value | None]:
    """One to three spatial axes."""
    axes = _axes(x, window)
    peaks = b.pool(x, kind="max", **_pooling(axes, _rounds_up(ceil_mode, window)))
    return peaks, _peak_indices(b, x, peaks, axes, storage_order) if b.wants(1) else None


def _peak_indices(b: NodeBuilder, x: Value, peaks: Value, axes: Sequence[_Axis], column_major: bool) -> Value:
    """The flat index in `x` of the first element of each window that equals its peak."""
    planes, area, positions = prod(x.shape[:2]), prod(x.shape[2:]), prod(peaks.shape[2:])
    b.reserve(max(area, positions * prod(axis.taps for axis in axes)))
    table = np.zeros((1, 1), np.int64)
    for axis, count in zip(axes, peaks.shape[2:]):
        seen = tap_indices(count, axis.taps, axis.stride, axis.dilation, axis.before)
        inside = (seen >= 0) & (seen < axis.size)
        # A tap in the padding repeats the last one that is inside, which changes no first match.
        seen = np.where(inside, seen, np.where(inside, seen, 0).max(axis=1, keepdims=True))
        table = (table[:, None, :, None] * axis.size + seen[:, None, :]).reshape(len(table) * count, -1)
    indices = b.table(table, I64)
    windows = b.gather(reshaped(b, x, (planes, area)), indices, axis=1)
    found = equal_or_nan(b, windows, reshaped(b, peaks, (planes, positions, 1)))
    first = b.reduce(b.select(found, indices, area - 1), kind="min", axis=-1)
    if column_major:
        first = b.gather(b.table(np.arange(area).reshape(x.shape[:1:-1]).T.ravel(), I64), first)
    starts = along(b, b.mul(b.iota(size=planes, to=I64), area), 0, 3)
    return reshaped(b, b.add(first, starts), peaks.shape)
