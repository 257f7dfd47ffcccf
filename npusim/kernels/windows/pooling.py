"""Pooling over three spatial axes, with the channels in the vector lanes."""

from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Share, vectors
from npusim.kernels.codegen.vector import KINDS, Val
from npusim.kernels.rows.reductions import COMBINE


class Slide(NamedTuple):
    """How the window moves along one axis."""

    size: Val
    stride: Val  # Bytes from one entry of the input to the next.
    positions: Val
    window: Val
    step: Val
    pad: Val
    dilation: Val

    def inside(self, position: Val) -> tuple[Val, Val, Val]:
        """The byte offsets of the taps that miss the padding: the first, the end, and the step."""
        origin = position * self.step - self.pad
        first = origin + (-origin).max(0).ceil_div(self.dilation) * self.dilation
        end = (origin + self.window * self.dilation).min(self.size)
        return first * self.stride, end * self.stride, self.dilation * self.stride


@variants(kind=("max", "sum"), dtype=("f32", "i32", "i64", "i8", "u8"))
def pool(kind: str, dtype: str) -> Kernel:
    """Both tensors have their channels last. A line is one batch entry, depth and height of the dense result."""
    element, combine = KINDS[dtype], COMBINE[kind]

    @emitted
    def kernel(
        e: Emitter,
        x: Val,
        out: Val,
        initial: Val,
        lines: Share,
        channels: Val,
        depth: Slide,
        height: Slide,
        width: Slide,
    ) -> None:
        for line in e.range(*lines.of(e.chunk)):
            plane = line // height.positions
            image = x + plane // depth.positions * depth.size * depth.stride
            deep, high = depth.inside(plane % depth.positions), height.inside(line % height.positions)
            for position in e.range(width.positions):
                wide = width.inside(position)
                target = e.pointer(out, element) + (line * width.positions + position) * channels
                for channel, lanes, count in vectors(e, channels, 4 * e.lanes, e.lanes):
                    total = e.var(e.pointer(initial, element)[0].splat(lanes))
                    for i in e.range(*deep):
                        for j in e.range(*high):
                            for k in e.range(*wide):
                                tap = e.pointer(image + i + j + k, element) + channel
                                total.set(combine(total, tap.load(lanes, count)))
                    (target + channel).store(total, count)

    return kernel
