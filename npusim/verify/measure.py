"""How far apart two tensors are."""

from functools import lru_cache

import numpy as np

from npusim.ir import Array, Data
from npusim.ops.bounds import real

SAMPLE = 512  # elements that stand for a tensor which is not kept
HUGE = 2.0**100  # values beyond this are masks, and would hide every other difference


def scale_of(want: Array) -> float:
    """The largest ordinary magnitude, or 1 if there is none."""
    sizes = np.abs(want.astype(np.float64, copy=False))
    return float(sizes.max(initial=0, where=sizes < HUGE)) or 1.0


def relative_error(got: Data, want: Data) -> float:
    """The largest difference over the largest right value. Inf if `got` is not finite where `want` is."""
    ours, theirs = (real(x).astype(np.float64, copy=False) for x in (got, want))
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.abs(ours - theirs).max(initial=0, where=np.abs(theirs) < HUGE)
    return float(difference / scale_of(theirs)) if np.isfinite(difference) else np.inf


def rms(values: Array) -> float:
    flat = np.asarray(values, np.float64).ravel("K")
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.sqrt(flat @ flat / max(flat.size, 1)))


def rms_error(got: Data, want: Data) -> float:
    """The size of the differences over that of the right values. Unlike the largest, it tells noise from ruin."""
    ours, theirs = (real(x).astype(np.float64, copy=False) for x in (got, want))
    if not (ordinary := np.abs(theirs) < HUGE).all():
        ours, theirs = ours[ordinary], theirs[ordinary]
    return float(np.nan_to_num(rms(ours - theirs) / (rms(theirs) or 1.0), nan=np.inf, posinf=np.inf))


def worst_place(errors: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(errors), errors.shape)))


@lru_cache(maxsize=256)
def _places(size: int, count: int) -> Array:
    return np.arange(size) if size <= count else np.random.default_rng(size).integers(0, size, count)


def sketch(data: Array, count: int = SAMPLE) -> Array:
    """The same few elements, in row-major order, of any tensor of this size."""
    return np.asarray(data.flat[_places(data.size, count)], np.float64)


def distances(one: Array, others: Array) -> Array:
    """The mean relative difference of sketches, from 0 to 1. No single large element sways it."""
    with np.errstate(all="ignore"):
        apart = np.abs(others - one) / (np.abs(others) + np.abs(one))
    same = (others == one) | (np.isnan(others) & np.isnan(one))
    return np.asarray(np.where(same, 0, np.nan_to_num(apart, nan=1)).mean(axis=-1))
