"""Transposed convolution, as ordinary convolutions whose results are interleaved.

An output's phase is its place within a stride. Each phase sees only some of the taps, so it is a convolution
with those. No zeros go between the inputs or among the taps, where they would cost time and turn inf into NaN.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from npusim.ir import Builder, Shape, Value, require
from npusim.ops.declare import composite_with
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import flipped, joined, padded, transposed

_MAX_CONVOLUTIONS = 4096


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that have equally many taps, and so share a convolution."""

    first: int
    width: int
    first_tap: int
    taps: int  # of each phase
    period: int  # the distance between them in the filter
    dilation: int  # and in the input
    delay: int  # whole strides before the first of them takes effect


def _phases(taps: int, stride: int, dilation: int) -> list[_Phases]:
    period, gap = (n // gcd(stride, dilation) for n in (stride, dilation))
    if dilation == 1:
        full, rest = divmod(taps, stride)
        runs = [(0, rest, full + 1), (rest, stride - rest, full)]
        return [_Phases(at, width, at, count, stride, 1, 0) for at, width, count in runs if width and count]
    require(min(period, taps) <= _MAX_CONVOLUTIONS, "its stride and its window are too large for a dilation")
    places = ((tap, *divmod(tap * dilation, stride)) for tap in range(min(period, taps)))
    return sorted(
        _Phases(phase, 1, tap, len(range(tap, taps, period)), period, gap, delay)
        for tap, delay, phase in places
    )


def _taps(b: Builder, w: Value, axis: int, run: _Phases) -> Value:
    """Turns one axis of the filters into two: the phases of a run, and their taps in reverse."""
    before, after = w.shape[:axis], w.shape[axis + 1 :]
    if run.width * run.taps == w.shape[axis]:
        order = [*range(axis), axis + 1, axis, *range(axis + 2, w.rank + 1)]
        steps = reshaped(b, w, (*before, run.taps, run.width, *after))
        return transposed(b, flipped(b, steps, axis), order)
    last = run.first_tap + (run.taps - 1) * run.period
    parts = [sliced(b, w, axis, last + phase, run.taps, -run.period) for phase in range(run.width)]
    return joined(b, [reshaped(b, part, (*before, 1, run.taps, *after)) for part in parts], axis)


@composite_with(expands="always")
def conv_transpose(
    b: Builder,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    strides: Shape,
    pads: Shape,
    dilations: Shape,
    groups: int = 1,
) -> Value:
    """Each input adds its multiple of the filters `w`, of shape `[channels, outputs / groups, ...]`, to the output,
    `strides` further on than its neighbour. `pads` are then cropped, and a negative one adds zeros. The dtypes are
    those of `conv`, or with scalar zero points those of `conv_integer`."""
    count = x.rank - 2
    require(
        w.rank - 2 == len(strides) == len(dilations) == len(pads) / 2 == count >= 1,
        "expected a window size, a stride, a dilation and two pads for each spatial axis",
    )
    require(
        min(w.shape[2:] + strides + dilations) >= 1, "window sizes, strides and dilations must be positive"
    )
    require(groups >= 1 and w.shape[0] % groups == 0, f"the channels do not divide into {groups} groups")
    require(w_zero is None or w_zero.rank == 0, "w_zero must be a scalar")
    axes = list(zip(w.shape[2:], strides, dilations))
    runs = [_phases(*axis) for axis in axes]
    require(
        prod(map(len, runs)) <= _MAX_CONVOLUTIONS, "its strides and its window are too large for a dilation"
    )
    tails = [(taps - 1) * dilation // stride for taps, stride, dilation in axes]
    outer, positions = (x.shape[0], w.shape[1] * groups), [n + tail for n, tail in zip(x.shape[2:], tails)]

    def convolved(filters: Value, chosen: Sequence[_Phases]) -> Value:
        """`[batch, outputs, *phases, *positions]`, for one run of each of the first axes and all of the others."""
        if (axis := len(chosen)) < count:
            parts, ends = [], [*(run.first for run in runs[axis][1:]), strides[axis]]
            for run, end in zip(runs[axis], ends):
                part = convolved(_taps(b, filters, 3 + 2 * axis, run), [*chosen, run])
                parts.append(padded(b, part, 2 + axis, 0, end - run.first - run.width))
            return joined(b, parts, 2 + axis)
        moved = b.transpose(filters, perm=(0, 2, *range(3, filters.rank, 2), 1, *range(4, filters.rank, 2)))
        filters = b.reshape(moved, shape=(prod(moved.shape[: 2 + count]), *moved.shape[2 + count :]))
        y = b.op(
            "conv" if x_zero is None else "conv_integer",
            *filter(None, (x, filters, x_zero, w_zero)),
            strides=[1] * count,
            dilations=[run.dilation for run in chosen],
            pads=[(run.taps - 1) * run.dilation + run.delay for run in chosen]
            + [tail - run.delay for run, tail in zip(chosen, tails)],
            groups=groups,
        )
        return b.reshape(y, shape=(*outer, *(run.width for run in chosen), *positions))

    phases = convolved(b.reshape(w, shape=(groups, w.shape[0] // groups, *w.shape[1:])), [])
    woven = b.transpose(
        phases, perm=(0, 1, *(at for axis in range(2, x.rank) for at in (axis + count, axis)))
    )
    y = b.reshape(woven, shape=(*outer, *(size * stride for size, stride in zip(positions, strides))))
    for axis, (taps, stride, dilation) in enumerate(axes):
        whole = (x.shape[2 + axis] - 1) * stride + (taps - 1) * dilation + 1
        y = padded(b, y, 2 + axis, -pads[axis], whole - pads[count + axis] - y.shape[2 + axis])
    return y
