"""How the operands of an 8-bit integer product are held."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npusim.ir import I8, I16, I32, U8, Array, Builder, DType, Op, Value
from npusim.ir.rewrite import Match, op
from npusim.kernels.isa import current_isa
from npusim.kernels.matrix import segmenting, segments
from npusim.kernels.matrix.dots import Dot
from npusim.kernels.matrix.matmul_integer import heights, integer_matmul
from npusim.kernels.matrix.panels import panel_count
from npusim.runtime.lowering.panels import Constant, Matrices, Panels, pack, packed, starts
from npusim.runtime.lowering.products import Multiplier, lookup
from npusim.runtime.lowering.reductions import sum_of_bytes
from npusim.runtime.lowering.registry import host_op, host_rule, lowers
from npusim.runtime.pages import streamed_memory
from npusim.runtime.planning.arguments import Argument
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.views import has_extent

_SMALL = 36  # With a larger mean magnitude, segments are so short that products of words are quicker.
_WIDE = 16  # columns: so many fill the lanes on any host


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

    def multiplier(
        self, plan: Plan, lines: Argument, places: Array, spans: Array | None = None
    ) -> Multiplier:
        """`places` says where in a row each line's four values of k lie, in elements.

        `spans` has for each row the first line that is not all zeros, and the end of the last.
        """
        places, bias = places.astype(np.int32), self.bias
        row_bytes = 4 * len(places) * self.dtype.numpy.itemsize
        if self.in_segments:
            assert isinstance(self.weights, Constant)
            panels = _segment_panels(plan, self.weights, places)
            return Multiplier(
                segments.segmented_matmul(),
                panels,
                {"bias": bias},
                segments.HEIGHTS[0],
                row_bytes,
                stage=I32,
            )
        arguments = {"lines": lines, "places": lookup(plan, places), "spans": 0, "bias": bias}
        if spans is not None:
            tiles = sliding_window_view(
                np.pad(spans, ((0, heights(self.dot)[0] - 1), (0, 0)), "edge"), len(spans), 0
            )
            arguments["spans"] = lookup(
                plan, np.stack([tiles[:, 0].min(0), tiles[:, 1].max(0)], 1, dtype=np.int32)
            )
        kernel = integer_matmul(self.dot.signed)
        return Multiplier(
            kernel, pack(plan, self.weights), arguments, heights(self.dot)[0], row_bytes, stage=I32
        )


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


@host_op
def lowered_by_128(b: Builder, x: Value) -> Value:
    """Unsigned codes as signed ones. Only products read it, and they take the unsigned codes where they lie."""
    return with_other_sign(b, x)


@lowers(lowered_by_128, may_alias=True)
def keep_unsigned(plan: Plan, op: Op) -> None:
    plan.bind(op.result, plan.view(op.operands[0])._replace(zero=128))


def with_other_sign(b: Builder, codes: Value) -> Value:
    """Signed bytes plus 128, or unsigned ones less 128. As ops, that joins the region that makes them."""
    if codes.dtype is I8:
        return b.add(b.cast(codes, to=U8), 128)
    return b.cast(b.sub(b.cast(codes, to=I32), 128), to=I8)


_WIDE_CODES = op("cast", "codes", to=I32, shared=True)
_SHIFTED = op("cast", op("sub", _WIDE_CODES, 128, shared=True), to=I8, shared=True).named("x")
_WAS_UNSIGNED = _SHIFTED.given(lambda m: m["codes"].type == m["x"].type.with_element(U8))


@host_rule(op("add", op("cast", _WAS_UNSIGNED, to=U8), 128), lambda m: m["codes"].type == m.root.result.type)
def stay_unsigned(b: Builder, m: Match) -> Value:
    return m["codes"]


PRODUCTS = ("matmul", "conv")


def _wants_unsigned(m: Match) -> bool:
    """Whether this is a wide product of signed bytes with constant ones, on a host that mixes signs."""
    product, (x, w, *_) = m.root, m.root.operands
    if (x.type.element, w.type.element) != (I8, I8) or not w.recipe or has_extent(w):
        return False
    if not current_isa().mixed_signs or (x.producer and x.producer.kind == lowered_by_128):
        return False
    if product.kind == "matmul":
        return product.result.shape[-1] >= _WIDE
    return w.shape[0] >= _WIDE * product.attrs["groups"] and w.shape[1] > 1


@host_rule(op(PRODUCTS), _wants_unsigned)
def unsigned_activations(b: Builder, m: Match) -> Value:
    x, *others = m.root.operands
    return b.op(m.root.kind, b.op(lowered_by_128, with_other_sign(b, x)), *others, **m.root.attrs)


_PRODUCT = op("matmul", _WAS_UNSIGNED, "w", transpose_b=False).named("product")
_SUMS = (
    op(sum_of_bytes, "w", shared=True)
    .named("sums")
    .given(lambda m: m.op("sums").attrs["axis"] == m["w"].rank - 2)
)


@host_rule(op("sub", _PRODUCT, op("mul", -128, _SUMS)), lambda m: m.root.result.type == m["product"].type)
def unsigned_product(b: Builder, m: Match) -> Value:
    """Unsigned activations were shifted to signed ones, and the weights' sums make up for just that."""
    return b.matmul(m["codes"], m["w"], **m.op("product").attrs)
