"""How convolutions and pools place their windows, and what they sum in."""

from enum import IntEnum
from typing import Annotated, Any

from npusim.frontends.flatbuffer import UINT32
from npusim.frontends.tosa.model import DTYPES
from npusim.frontends.tosa.registry import Ints
from npusim.ir import DType, Value, require


class AccumulatorType(IntEnum):
    UNKNOWN = 0
    INT32 = 5
    INT48 = 6
    FP32 = 7
    FP16 = 8
    BF16 = 9


Accumulator = Annotated[AccumulatorType, UINT32]


def accumulator(acc_type: AccumulatorType, *allowed: DType) -> DType:
    require(DTYPES.get(acc_type.name) in allowed, f"its acc_type cannot be {acc_type.name} for these inputs")
    return DTYPES[acc_type.name]


def placed(x: Value, window: Ints, pad: Ints, stride: Ints, dilation: Ints) -> dict[str, Any]:
    """The attributes of `conv`. TOSA pairs the pads of each axis, and leaves no entries over."""
    count = x.rank - 2
    require(
        len(window) == len(stride) == len(dilation) == len(pad) / 2 == count,
        f"it needs {count} window sizes, strides and dilations, and {2 * count} pads",
    )
    require(min(*window, *stride, *dilation) >= 1, "its window sizes, strides and dilations must be positive")
    require(min(pad) >= 0, "its pads cannot be negative")
    for size, taps, step, gap, before, after in zip(
        x.shape[1:], window, stride, dilation, pad[::2], pad[1::2]
    ):
        free = size + before + after - (taps - 1) * gap - 1
        require(free % step == 0, f"its stride of {step} does not divide the {free} entries that it crosses")
    return {"strides": stride, "dilations": dilation, "pads": (*pad[::2], *pad[1::2])}
