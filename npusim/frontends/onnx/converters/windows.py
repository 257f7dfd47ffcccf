"""Convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import plus
from npusim.frontends.onnx.converters.elementwise import is_nan
from npusim.frontends.onnx.registry import Ints, converts
from npusim.ir import F32, I64, Array, Value, require
from npusim.ops.idioms import reshaped, widened
from npusim.ops.layout import along, flipped, padded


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

    def seen(self, b: NodeBuilder, positions: int) -> Array:
        """The input index of each tap of each window."""
        b.reserve(positions * self.taps)
        return (
            np.arange(positions)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.before
        )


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


def _phase_filters(b: NodeBuilder, w: Value, axes: Sequence[_Axis], group: int) -> Value:
    """Transposed filters as ordinary ones, with an output channel for each place within a stride."""
    for at, axis in enumerate(axes, 2):
        if axis.dilation > 1:
            spaced = padded(
                b, reshaped(b, w, (*w.shape[: at + 1], 1, *w.shape[at + 1 :])), at + 1, 0, axis.dilation - 1
            )
            w = reshaped(b, spaced, w.type.with_axis(at, axis.taps * axis.dilation).shape)
        w = padded(b, w, at, 0, axis.span + -axis.span % axis.stride - w.shape[at])
    channels, taps = w.shape[0] // group, [size // axis.stride for size, axis in zip(w.shape[2:], axes)]
    steps = [size for count, axis in zip(taps, axes) for size in (count, axis.stride)]
    filters = b.reshape(w, shape=(group, channels, w.shape[1], *steps))
    tap_axes = range(3, filters.rank, 2)
    for at in tap_axes:
        filters = flipped(b, filters, at)
    moved = b.transpose(filters, perm=(0, 2, *range(4, filters.rank, 2), 1, *tap_axes))
    return b.reshape(moved, shape=(prod(moved.shape[: 2 + len(axes)]), channels, *taps))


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
    """An ordinary convolution whose channels are then interleaved, so no zeros are put between the inputs."""
    require(x.type.is_float, "expected float operands")
    axes, mode = _axes(x, window, w), window.get("auto_pad", "NOTSET")
    count, strides = len(axes), [axis.stride for axis in axes]
    filters = _phase_filters(b, w, axes, group)
    full = [taps - 1 for taps in filters.shape[2:]] * 2
    phases = b.conv(x, filters, strides=[1] * count, dilations=[1] * count, pads=full, groups=group)
    outer, positions = (x.shape[0], w.shape[1] * group), phases.shape[2:]
    perm = (0, 1, *(at for axis in range(2, 2 + count) for at in (axis + count, axis)))
    woven = b.transpose(b.reshape(phases, shape=(*outer, *strides, *positions)), perm=perm)
    y = b.reshape(woven, shape=(*outer, *(size * stride for size, stride in zip(positions, strides))))
    wanted = output_shape[-count:] or [axis.size * axis.stride if "SAME" in mode else None for axis in axes]
    for at, (axis, extra, size) in enumerate(
        zip(axes, output_padding or [0] * count, wanted, strict=True), 2
    ):
        whole = (axis.size - 1) * axis.stride + axis.span + extra
        if size is None:
            before, size = axis.before, whole - axis.before - axis.after
        else:
            before = _halves(max(whole - size, 0), mode)[0]
        y = padded(b, y, at, -before, before + size - y.shape[at])
    return with_bias(b, y, bias)


def _pool(b: NodeBuilder, x: Value, kind: str, axes: Sequence[_Axis], ceil_mode: bool) -> Value:
    return b.pool(x, kind=kind, window=[axis.taps for axis in axes], **_placement(axes, ceil_mode))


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
    sums = _pool(b, widened(b, x), "sum", axes, _rounds_up(ceil_mode, window))
    counts = []
    for axis, positions in zip(axes, sums.shape[2:]):
        low, high = (-axis.before, axis.size + axis.after) if count_include_pad else (0, axis.size)
        seen = axis.seen(b, positions)
        count = ((low <= seen) & (seen < high)).sum(axis=1)
        counts.append(count[:1] if count.min() == count.max() else count)
    b.reserve(prod(map(len, counts)))
    return b.convert(b.div(sums, b.table(reduce(np.multiply.outer, counts), F32)), x.dtype)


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
    peaks = _pool(b, x, "max", axes, _rounds_up(ceil_mode, window))
    return peaks, _peak_indices(b, x, peaks, axes, storage_order) if b.wants(1) else None


def _peak_indices(b: NodeBuilder, x: Value, peaks: Value, axes: Sequence[_Axis], column_major: bool) -> Value:
    """The flat index in `x` of the first element of each window that equals its peak."""
    planes, area, positions = prod(x.shape[:2]), prod(x.shape[2:]), prod(peaks.shape[2:])
    b.reserve(max(area, positions * prod(axis.taps for axis in axes)))
    table = np.zeros((1, 1), np.int64)
    for axis, count in zip(axes, peaks.shape[2:]):
        seen = axis.seen(b, count)
        inside = (seen >= 0) & (seen < axis.size)
        # A tap in the padding repeats the last one that is inside, which changes no first match.
        seen = np.where(inside, seen, np.where(inside, seen, 0).max(axis=1, keepdims=True))
        table = (table[:, None, :, None] * axis.size + seen[:, None, :]).reshape(len(table) * count, -1)
    indices = b.table(table, I64)
    windows = b.gather(reshaped(b, x, (planes, area)), indices, axis=1)
    found = b.eq(windows, reshaped(b, peaks, (planes, positions, 1)))
    if x.type.is_float:
        found = b.op("or", found, is_nan(b, windows))
    first = b.reduce(b.select(found, indices, area - 1), kind="min", axis=-1)
    if column_major:
        first = b.gather(b.table(np.arange(area).reshape(x.shape[:1:-1]).T.ravel(), I64), first)
    starts = along(b, b.mul(b.iota(size=planes, to=I64), area), 0, 3)
    return reshaped(b, b.add(first, starts), peaks.shape)
