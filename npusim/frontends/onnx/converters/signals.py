"""Fourier transforms."""

from math import prod

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.registry import converts
from npusim.ir import I32, Value, require
from npusim.ops.idioms import reshaped
from npusim.ops.layout import along, axis_of
from npusim.ops.pooling import tap_indices


@converts("DFT")
def dft(
    b: NodeBuilder,
    x: Value,
    dft_length: int | None = None,
    axis: int | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    axis = axis_of((-2 if b.opset >= 20 else 1) if axis is None else axis, x.rank)
    if dft_length is None:
        dft_length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    return b.dft(x, axis=axis, length=dft_length, inverse=inverse, onesided=onesided)


@converts("STFT")
def stft(
    b: NodeBuilder,
    signal: Value,
    frame_step: int,
    window: Value | None = None,
    frame_length: int | None = None,
    *,
    onesided: bool = True,
) -> Value:
    samples = signal.shape[1]
    length = frame_length or (window.type.size if window else samples)
    require(
        frame_step > 0 and 0 < length <= samples,
        f"no frames of {length} fit {signal.type} in steps of {frame_step}",
    )
    places = tap_indices((samples - length) // frame_step + 1, length, frame_step, 1, 0)
    b.reserve(places.size)
    # PyTorch leaves out the axis of a real signal's one part.
    frames = b.gather(
        reshaped(b, signal, (*signal.shape[:2], prod(signal.shape[2:]))), b.table(places, I32), axis=1
    )
    if window:
        frames = b.mul(frames, along(b, window, 2, 4))
    return b.dft(frames, axis=2, length=length, onesided=onesided)
