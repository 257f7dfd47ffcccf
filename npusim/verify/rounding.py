"""Tells whether stored numbers are a quantisation of the source's weights."""

from collections.abc import Iterator
from math import prod

import numpy as np

from npusim.ir import Array, Shape
from npusim.quant import Quantised
from npusim.verify.measure import rms

_LEAST_SHARED = 2  # weights that must share a scale before they can tell what it is
_MAX_SPARSITY = 64  # steps that the nearest two codes of a small group may lie apart


def groupings(shape: Shape) -> Iterator[Shape]:
    """The axes over which one scale may hold: all of them, or all but one."""
    axes = tuple(range(len(shape)))
    for kept in (None, *(axis for axis in axes if shape[axis] > 1)):
        shared = tuple(axis for axis in axes if axis != kept)
        if prod(shape[axis] for axis in shared) >= _LEAST_SHARED:
            yield shared


def is_rounding(errors: Array, step: Array, weights: Array, axes: Shape) -> bool:
    """Whether errors are those of the nearest codes, or of codes that were moved to make up for each other, as
    GPTQ and AdaRound do. Then they are still small, unbiased noise. One scale holds along `axes`."""
    with np.errstate(all="ignore"):
        steps = np.where(errors == 0, 0, errors / step)
        if (worst := np.abs(steps).max(initial=0)) <= 0.51:
            return True
        if not ((size := rms(steps)) <= 1.5 and abs(steps.mean()) <= 0.05 + 4 * size / np.sqrt(steps.size)):
            return False
        # A wrong scale, and truncation, leave errors that grow with the weights.
        along = np.nan_to_num((steps * weights).sum(axes) ** 2 / (weights * weights).sum(axes))
    if along.sum() > (0.2 + 2 * along.size / steps.size) * size**2 * steps.size:
        return False
    # One wrong code stands alone, while moved ones thin out gradually.
    beyond = np.abs(steps[np.abs(steps) > 0.5]) - 0.5
    return bool(
        worst <= 0.75 or (beyond.size >= max(4, steps.size / 200) and worst <= 1 + 24 * np.median(beyond))
    )


def is_groupwise_rounding(stored: Quantised, weights: Array) -> bool:
    size = stored.format.group_size(stored.length)

    def grouped(x: Array) -> Array:
        padded = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -stored.length % size)])
        return padded.reshape(-1, size)

    errors, step = grouped(stored.dequantise() - weights), stored.scales.astype(np.float64).reshape(-1, 1)
    clipped = grouped(np.isin(stored.levels(), stored.format.level_range)) & (
        np.abs(errors) <= 1.01 * np.abs(step)
    )
    return is_rounding(np.where(clipped, 0, errors), step, grouped(weights), (1,))


def is_dequantised(values: Array, weights: Array) -> bool:
    """Whether real numbers are whole steps, of one size for the tensor or each channel, that round the weights."""
    errors = values - weights
    if not rms(errors) <= rms(weights) / 2:
        return False
    return any(is_rounding(errors, _steps(values, axes), weights, axes) for axes in groupings(values.shape))


def _steps(values: Array, axes: Shape) -> Array:
    """The largest step of which each group's values are multiples, or 0. It is at most that of 3 bits."""
    moved = np.moveaxis(values, axes, range(-len(axes), 0))
    rows = moved.reshape(-1, prod(moved.shape[-len(axes) :]))[:, :4096].astype(np.float64)
    gaps, peak = np.diff(np.sort(np.append(rows, rows[:, :1] * 0, -1))), np.abs(rows).max(-1)
    least, found = gaps.min(-1, initial=np.inf, where=gaps > 0), np.zeros(len(rows))
    with np.errstate(all="ignore"):
        for parts in range(1, _MAX_SPARSITY + 1):
            if not (left := np.flatnonzero((found == 0) & (peak > 0) & (peak * parts < least * 2**12))).size:
                break
            count = np.rint(peak[left] * parts / least[left])
            codes = rows[left] * (count / peak[left])[:, None]
            whole = (np.abs(codes - np.rint(codes)).max(-1) < 2.0**-10) & (count >= 3)
            found[left[whole]] = (peak[left] / count)[whole]
    return np.expand_dims(found.reshape(moved.shape[: -len(axes)]), axes)
