"""Ways to choose the codes and scales of a format."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npusim.quant.fixed_scales import signed_extreme, with_fixed_scales
from npusim.quant.format import Format
from npusim.quant.packed import Quantised

Array = NDArray[Any]
# Takes float32 values as [..., groups, size]. Gives codes of that shape, and scales and zeros as [..., groups, 1].
Quantiser = Callable[[Array, Format], tuple[Array, Array, Array | None]]


def quantise(
    values: Array, format: Format, quantiser: str = "default", peak: float | None = None
) -> Quantised:
    """Quantises along the last axis. `peak` is the largest magnitude of a tensor of which these are some rows."""
    *leading, length = values.shape
    size, groups = format.group_size(length), format.groups(length)
    values = np.ascontiguousarray(values, np.float32)
    if size * groups != length:
        # Repeating the last value fills a ragged group without moving its extremes.
        values = np.pad(values, [(0, 0)] * len(leading) + [(0, size * groups - length)], mode="edge")
    with np.errstate(all="ignore"):
        grouped = values.reshape(*leading, groups, size)
        if format.encoding.scales:
            codes, scales, zeros = with_fixed_scales(grouped, format, peak)
        else:
            codes, scales, zeros = QUANTISERS[quantiser](grouped, format)
        narrow = codes.astype(np.int8 if format.signed else np.uint8)
        narrow = narrow.reshape(*leading, groups * size)[..., :length]
        return Quantised.from_codes(format, narrow, scales[..., 0], None if zeros is None else zeros[..., 0])


def _stored(scales: Array, format: Format) -> Array:
    """Scales as the format will hold them, kept finite and away from zero."""
    info = ml_dtypes.finfo(format.scale_dtype)
    least = info.smallest_subnormal if format.scale == "f16" else info.tiny
    size = np.clip(np.abs(scales), np.float32(least), np.float32(info.max))
    return np.asarray(np.copysign(size, scales).astype(format.scale_dtype), np.float32)


def _default(values: Array, format: Format, signed_scale: bool = True) -> tuple[Array, Array, Array | None]:
    """Codes are chosen with the stored scale, and ties round to even."""
    low, high = format.level_range
    points = None
    if format.zero == "offset":
        least = values.min(axis=-1, keepdims=True)
        scales = _stored((values.max(axis=-1, keepdims=True) - least) / (high - low), format)
        offsets = _stored(least - low * scales, format)
        return np.clip(np.rint((values - offsets) / scales), low, high), scales, offsets
    if format.zero == "point":
        least = np.minimum(values.min(axis=-1, keepdims=True), 0)
        greatest = np.maximum(values.max(axis=-1, keepdims=True), 0)
        scales = _stored((greatest - least) / (high - low), format)
        points = np.clip(np.rint(-least / scales) + low, low, high).astype(np.int16)
    elif (
        signed_scale and format.bits < 8 and -low > high
    ):  # The extreme takes the level that has no opposite.
        scales = _stored(signed_extreme(values) / low, format)
    else:
        scales, low = _stored(np.abs(signed_extreme(values)) / high, format), -high
    codes = values / scales
    if not format.encoding.affine:
        return format.encoding.nearest(codes), scales, None
    np.rint(codes, out=codes)
    if points is not None:
        codes += points
    return np.clip(codes, low, high, out=codes), scales, points


def _ipex(values: Array, format: Format) -> tuple[Array, Array, Array | None]:
    """ipex-llm's NPU quantisers. They multiply by the reciprocal of the float32 scale, then store it."""
    (low, high), least = format.code_range, values.min(axis=-1, keepdims=True)
    if format.zero == "offset":
        scales = (values.max(axis=-1, keepdims=True) - least) / (high - low)
    else:
        scales = np.abs(signed_extreme(values)) / (low if format.bits < 8 else high)
    reciprocals = np.where(scales == 0, np.float32(0), 1 / scales)
    if format.zero == "offset":
        steps = np.trunc((values - least) * reciprocals + np.float32(0.5))
        return np.minimum(steps, high - low) + low, scales, least - low * scales
    # Halves round away from zero. In float64, adding the half is exact.
    exact = (values * reciprocals).astype(np.float64)
    return np.clip(np.trunc(exact + np.copysign(0.5, exact)), low, high), scales, None


QUANTISERS: dict[str, Quantiser] = {
    "default": _default,
    "absmax": partial(_default, signed_scale=False),
    "ipex": _ipex,
}
