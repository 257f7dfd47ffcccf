"""Plans a pool or a convolution that runs over planes, with the positions along a row in the lanes."""

from math import prod
from typing import NamedTuple

import numpy as np

from npusim.ir import Op, Shape
from npusim.kernels.elementwise import instructions
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix.panels import round_up
from npusim.kernels.windows import planes
from npusim.runtime.lowering.products import lookup
from npusim.runtime.planning.arguments import Argument
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.steps import CHUNK_ELEMENTS, Chunking, nest_of
from npusim.runtime.planning.views import Axis, View, merged, offsets

_STAGE = 4096  # Elements. A stage of this size stays in the first-level cache.
_LARGEST_STAGE = 1 << 17
_LEAST_COLUMNS = 128


class Sliding(NamedTuple):
    """The arguments of a kernel's `Slide`."""

    size: int
    stride: int
    positions: int
    window: int
    step: int
    pad: int
    dilation: int

    def span(self, positions: int) -> int:
        """The entries, padding included, that so many positions in a row see."""
        return (positions - 1) * self.step + (self.window - 1) * self.dilation + 1


def slides(op: Op, x: View, window: Shape) -> list[Sliding]:
    """Depth, height and width. An axis that the input lacks has one entry, which spans a whole image."""
    strides = (stride * x.itemsize for stride in x.strides[2:])
    settings = (op.attrs[name] for name in ("strides", "pads", "dilations"))
    given = list(map(Sliding, x.shape[2:], strides, op.result.shape[2:], window, *settings))
    return [Sliding(1, x.strides[0] * x.itemsize, 1, 1, 1, 0, 1)] * (3 - len(given)) + given


class Patch(NamedTuple):
    """The positions that a chunk makes, and the stage that holds what they see."""

    rows: int
    columns: int
    stage: Shape  # Channels, depth, rows and pitch.

    @staticmethod
    def of(op: Op, x: View, window: Shape, channels: int, breadth: int) -> "Patch | None":
        """None if the kernel with channels in the lanes, which would fill `breadth` of them, is better."""
        (depth, height, width), lanes = slides(op, x, window), current_isa().lanes
        # Wide channels are worth keeping in the lanes, unless the input would have to be transposed for it.
        wanted = breadth < lanes or (channels == 1 and x.strides[-1] == 1)
        if not wanted or width.positions < min(breadth, lanes) or 0 in (*x.shape, *op.result.shape):
            return None
        capacity = _STAGE // (channels * depth.window)
        columns = _even(width.positions, max(_LEAST_COLUMNS, capacity // height.span(1) // width.step))
        pitch = round_up(width.span(columns), width.step)
        # Neighbouring patches stage some rows twice, so a patch is not much lower than the window.
        rows = _even(
            height.positions, max(1, capacity // pitch // height.step, 2 * (height.span(1) - height.step))
        )
        stage = channels, depth.window, height.span(rows), pitch
        return Patch(rows, columns, stage) if prod(stage) <= _LARGEST_STAGE else None


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces of at most `most`."""
    return -(-total // -(-total // most))


def slide_over_planes(
    plan: Plan,
    op: Op,
    patch: Patch,
    window: Shape,
    out: View,
    fill: Argument,
    initial: Argument,
    weights: View | None,
) -> None:
    """Adds the step: a convolution with dense `weights`, or else a pool. All is in the dtype of `out`."""
    x, (channels, _, rows, pitch), lanes = (
        plan.rows(op.operands[0], out.dtype),
        patch.stage,
        current_isa().lanes,
    )
    depth, height, width = slides(op, x, window)
    groups, staged = x.shape[1] // channels, prod(patch.stage)
    filters, size = out.shape[1] // groups, round_up(staged + lanes, 16)

    taps = (channels * depth.window, height.window, width.window)
    phase_places, phases = np.divmod(
        offsets(taps, (rows * pitch, height.dilation * pitch, width.dilation)), width.step
    )
    places = phases * (staged // width.step) + phase_places

    per_image = x.strides[0] * x.itemsize, 0, out.strides[0] * 4
    per_group = channels * x.strides[1] * x.itemsize, filters * len(places) * 4, filters * out.strides[1] * 4
    axes = merged([Axis(x.shape[0], x.sizes[0], per_image), Axis(groups, groups, per_group)])
    loops, total = nest_of(axes, [x.address, weights.address if weights else 0, out.address])
    each = Chunking(total, max(1, 2 * CHUNK_ELEMENTS // (staged * filters)))
    down, across = Chunking(height.positions, patch.rows), Chunking(width.positions, patch.columns)

    spots = patch.rows * -(-patch.columns // lanes) + planes.WIDEST_TILE
    plan.call(
        planes.slide_over_planes("conv" if weights else op.attrs["kind"], out.dtype.value),
        each.chunks * depth.positions * down.chunks * across.chunks,
        scratch=4 * size + 8 * spots,
        nest=loops,
        groups=each,
        rows=down,
        columns=across,
        source=(channels, x.strides[1] * x.itemsize, depth, height, width),
        stage=(
            rows,
            pitch // width.step,
            size,
            fill,
            plan.table([instructions.copy(4).address, plan.table([0, 1])]),
        ),
        filters=(filters, len(places), lookup(plan, places.astype(np.int32)), initial, out.strides[1]),
    )
