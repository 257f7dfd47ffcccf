"""Quantisers for the encodings that fix their scales: microscaling, nvfp4 and GGUF's K-quants."""

from math import frexp
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npusim.quant.encodings import BLOCK, ENCODINGS, Encoding, Scales
from npusim.quant.format import Format

Array = NDArray[Any]


def signed_extreme(values: Array) -> Array:
    return np.take_along_axis(values, np.abs(values).argmax(axis=-1, keepdims=True), axis=-1)


def with_fixed_scales(values: Array, format: Format, peak: float | None) -> tuple[Array, Array, Array | None]:
    """Takes `[..., groups, size]`, and gives codes of that shape, and scales and offsets as `[..., groups, 1]`."""
    row, fixed = format.encoding, format.encoding.scales
    assert fixed
    if fixed.kind == "block":
        return _k_quant(values, format, fixed)
    sizes = np.abs(values).max(axis=-1, keepdims=True)
    if fixed.kind == "power":
        scales = power_scales(sizes, row)
    else:
        scales = _fp8_scales(
            sizes / row.range[1], (sizes.max(initial=0) if peak is None else peak) / row.range[1]
        )
    return row.nearest(values / scales), scales, None


def power_scales(sizes: Array, row: Encoding) -> Array:
    """As OCP's MX specification has it: a group's largest power of two goes to that of the encoding."""
    exponents = np.where(sizes > 0, np.frexp(sizes)[1] - frexp(row.range[1])[1], -127)
    powers = np.ldexp(np.float32(1), np.clip(exponents, -127, 127))
    return np.where(np.isfinite(sizes), powers, np.float32(np.nan))


def _fp8_scales(wanted: Array, greatest: float) -> Array:
    """The tensor's own scale puts the greatest that a group wants at the top of fp8."""
    fp8 = ENCODINGS["fp8"]
    whole = max(np.float32(greatest) / np.float32(fp8.range[1]), np.finfo(np.float32).tiny)
    least = np.float32(ml_dtypes.finfo(fp8.dtype).smallest_subnormal)
    return np.asarray(fp8.levels[fp8.nearest(np.maximum(wanted / whole, least))] * whole)


def _k_quant(values: Array, format: Format, fixed: Scales) -> tuple[Array, Array, Array | None]:
    low, high = format.code_range
    offsets = None
    if fixed.offsets:
        offsets = -_two_levels(
            np.maximum(-values.min(axis=-1, keepdims=True), 0), fixed, (1 << fixed.bits) - 1
        )
        values = values - offsets
        scales = _two_levels(values.max(axis=-1, keepdims=True) / high, fixed, (1 << fixed.bits) - 1)
    else:
        scales = _two_levels(signed_extreme(values) / low, fixed, (1 << fixed.bits - 1) - 1)
    return np.clip(np.rint(np.where(scales == 0, 0, values / scales)), low, high), scales, offsets


def _two_levels(wanted: Array, fixed: Scales, top: int) -> Array:
    """Each number as an integer times its block's f16. Both round away from zero, so that no value is clipped."""
    count, sizes = BLOCK // fixed.group, np.abs(wanted)
    if not sizes.size:
        return wanted
    exact = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[-2], count), axis=-2) / top
    half = exact.astype(np.float16)
    half = np.minimum(
        np.where(half < exact, np.nextafter(half, np.float16(np.inf)), half), np.finfo(np.float16).max
    )
    units = np.repeat(half.astype(np.float32), count, axis=-2)[..., : sizes.shape[-2], :]
    return np.asarray(
        np.copysign(np.minimum(np.ceil(np.where(units > 0, sizes / units, 0)), top) * units, wanted)
    )
