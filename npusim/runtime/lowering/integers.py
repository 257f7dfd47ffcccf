"""How the operands of an 8-bit integer product are held."""

from functools import partial
from typing import NamedTuple

import numpy as np

from npusim.ir import I8, I16, I32, U8, Array, DType, Op
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix import segmenting, segments
from npusim.kernels.matrix.dots import Dot
from npusim.kernels.matrix.matmul_integer import heights, integer_matmul
from npusim.kernels.matrix.panels import panel_count
from npusim.runtime.lowering.panels import Constant, Matrices, Panels, pack, packed, starts
from npusim.runtime.lowering.products import Multiplier, lookup
from npusim.runtime.pages import streamed_memory
from npusim.runtime.planning.arguments import Word
from npusim.runtime.planning.plan import Plan, memory_order
from npusim.runtime.planning.region import Region
from npusim.runtime.planning.views import View

_SMALL = 32  # With a larger mean magnitude, segments are so short that products of words are quicker.


class IntegerProduct(NamedTuple):
    """The activations are to be held as `dtype`, with `bias` added."""

    dot: Dot
    dtype: DType
    bias: int
    weights: Matrices
    in_segments: bool

    @staticmethod
    def of(activations: DType, weights: Matrices) -> "IntegerProduct":
        dot = Dot(current_isa(), 8, weights.type.element is I8)
        in_segments = not dot.isa.multiplies_bytes and dot.signed and _look_small(weights)
        if dot.activation.bits == 16 and not in_segments:
            return IntegerProduct(dot, I16, 0, weights, in_segments)
        dtype = U8 if in_segments else DType(dot.partner.name)
        return IntegerProduct(dot, dtype, dtype.range[0] - activations.range[0], weights, in_segments)

    def multiplier(self, plan: Plan, op: Op, lines: Word, places: Array) -> Multiplier:
        """`places` says where in a row each line's four values of k lie, in elements."""
        places, bias = places.astype(np.int32), self.bias + op.attrs.get("bias", 0)
        row_bytes = 4 * len(places) * self.dtype.numpy.itemsize
        if self.in_segments:
            assert isinstance(self.weights, Constant)
            panels = _segment_panels(plan, self.weights, places)
            return Multiplier(
                segments.segmented_matmul, panels, {"bias": bias}, segments.HEIGHTS[0], row_bytes
            )
        arguments = {"lines": lines, "places": lookup(plan, places), "bias": bias}
        kernel = integer_matmul(self.dot.signed)
        return Multiplier(kernel, pack(plan, self.weights), arguments, heights(self.dot)[0], row_bytes)


def _look_small(weights: Matrices) -> bool:
    """Judged from a few columns, since only the speed depends on it."""
    if not (isinstance(weights, Constant) and weights.type.size):
        return False
    sample = weights.read((0,) * (weights.type.rank - 2), slice(0, 32))
    assert isinstance(sample, np.ndarray)
    return bool(np.abs(sample, dtype=np.int16).mean() <= _SMALL)


def _segment_panels(plan: Plan, weights: Constant, places: Array) -> Panels:
    *batch, columns, _ = weights.type.shape
    count, make = panel_count(current_isa(), columns), partial(_make_segments, weights, places)
    address = plan.weight(weights.value, ("segments", weights.key, places.tobytes()), make)
    return Panels(starts(address, tuple(batch), count * segmenting.ENTRY_BYTES), segmenting.ENTRY_BYTES)


def _make_segments(weights: Constant, places: Array) -> Array:
    panels = []
    for _, _, block in weights.blocks():
        assert isinstance(block, np.ndarray)
        panels += segmenting.cut(packed(block), places)
    return segmenting.gathered(panels, streamed_memory)


def copy_biased(plan: Plan, source: View, target: View, bias: int) -> None:
    """`plan.copy`, adding a number to integers on the way."""
    region = Region()
    values = region.load(source)
    if bias:
        addend = View(plan.literal(np.array(bias, np.int32)), I32, (), (), ())
        terms = [region.cast(values, I32), region.load(addend.broadcast(source.shape, source.sizes))]
        values = region.apply("add", terms, I32)
    region.store(values, target)
    region.run(plan, memory_order(target))
