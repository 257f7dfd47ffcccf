"""Average and maximum pools."""

import numpy as np

from npusim.frontends.flatbuffer import Int32s
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.converters.reductions import without_nans
from npusim.frontends.tosa.operands import centred, check_rank, ignores_nans, zero_point
from npusim.frontends.tosa.registry import CODES, FLOATS, Ints, Nans, converts
from npusim.frontends.tosa.windows import Accumulator, accumulator, placed
from npusim.ir import F32, I8, I32, Value, require
from npusim.ops.pooling import window_counts

_POOLED = (*CODES, *FLOATS)


def _placed(x: Value, kernel: Ints, stride: Ints, pad: Ints) -> dict[str, Ints]:
    check_rank(x, 4)
    place = placed(x, kernel, pad, stride, (1, 1))
    require(
        all(count < kernel[at // 2] for at, count in enumerate(pad)), "its pads must be less than its kernel"
    )
    return {"window": kernel, **place}


@converts("MAX_POOL2D", takes=_POOLED)
def max_pool2d(
    b: OperatorBuilder, x: Value, *, kernel: Int32s, stride: Int32s, pad: Int32s, nan_mode: Nans
) -> Value:
    place = _placed(x, kernel, stride, pad)

    def choose(image: Value, kind: str) -> Value:
        return b.channels_last(b.pool(b.channels_first(image), kind=kind, **place))

    return without_nans(b, x, "max", choose) if ignores_nans(x, nan_mode) else choose(x, "max")


@converts("AVG_POOL2D", takes=_POOLED)
def avg_pool2d(
    b: OperatorBuilder,
    x: Value,
    input_zp: Value,
    output_zp: Value,
    *,
    kernel: Int32s,
    stride: Int32s,
    pad: Int32s,
    acc_type: Accumulator,
) -> Value:
    """Floats are summed in f32, whatever `acc_type` says."""
    place, image = _placed(x, kernel, stride, pad), b.channels_first(x)
    before, after = (zero_point(b, zero, x.dtype) for zero in (input_zp, output_zp))
    if x.type.is_float:
        accumulator(acc_type, F32, x.dtype)
        return b.channels_last(b.average_pool(image, **place))
    accumulator(acc_type, I32)
    sums = b.pool(centred(b, image, before), kind="sum", **place)
    counts = window_counts(image.shape[2:], sums.shape[2:], **place)
    # TOSA's reciprocal of a count has 31 bits, and is a little large.
    bits = np.frexp(counts - 1)[1].astype(np.int64)
    multiplier, shift = b.table(((2**30 + 1) << bits) // counts, I32), b.table(30 + bits, I8)
    return b.channels_last(b.requantize(sums, multiplier, shift, after or b.scalar(0, x.dtype)))


@converts("MAX_POOL2D_ADAPTIVE", takes=_POOLED, draft=True)
def max_pool2d_adaptive(
    b: OperatorBuilder, x: Value, kernel: Ints, stride: Ints, pad: Ints, *, nan_mode: Nans
) -> Value:
    return max_pool2d(b, x, kernel=kernel, stride=stride, pad=pad, nan_mode=nan_mode)


@converts("AVG_POOL2D_ADAPTIVE", takes=_POOLED, draft=True)
def avg_pool2d_adaptive(
    b: OperatorBuilder,
    x: Value,
    input_zp: Value,
    output_zp: Value,
    kernel: Ints,
    stride: Ints,
    pad: Ints,
    *,
    acc_type: Accumulator,
) -> Value:
    return avg_pool2d(b, x, input_zp, output_zp, kernel=kernel, stride=stride, pad=pad, acc_type=acc_type)
