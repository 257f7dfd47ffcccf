"""How the operands of an 8-bit integer product are held."""

from typing import NamedTuple

import numpy as np

from npusim.ir import I8, I16, I32, U8, Array, Data, DType, Shape
from npusim.kernels.dots import Dot
from npusim.kernels.isa import AVX2, current_isa
from npusim.kernels.matmul_integer import heights, integer_matmul
from npusim.runtime.panels import Constant, Matrices, pack
from npusim.runtime.plan import Plan, memory_order
from npusim.runtime.products import Multiplier, lookup
from npusim.runtime.region import Region
from npusim.runtime.views import View
from npusim.runtime.words import Word

_MOST_REPEATED = 0.2  # of the lines; with more, products of words are as quick


class IntegerProduct(NamedTuple):
    """The activations are to be held as `dtype`, with `bias` added."""

    dot: Dot
    dtype: DType
    bias: int
    weights: Matrices
    repeated: Array  # the lines that come again at the end of `weights`

    @staticmethod
    def of(activations: DType, weights: Matrices) -> "IntegerProduct":
        isa, signed = current_isa(), weights.type.element is I8
        dot, repeated = Dot(isa, 8, signed), np.zeros(0, np.int64)
        if isa == AVX2 and signed and isinstance(weights, Constant):
            large = _large_lines(weights)
            if len(large) <= _MOST_REPEATED * weights.type.shape[-1] / 4:
                dot, weights, repeated = Dot(isa, 8, signed, small=True), _halved(weights, large), large
        if dot.activation.bits == 16:
            return IntegerProduct(dot, I16, 0, weights, repeated)
        dtype = U8 if signed else I8
        return IntegerProduct(dot, dtype, dtype.range[0] - activations.range[0], weights, repeated)

    def multiplier(self, plan: Plan, lines: Word, places: Array) -> Multiplier:
        """`places` says where in a row each line's four values of k lie, in elements."""
        places = np.concatenate([places, places[self.repeated]]).astype(np.int32)
        return Multiplier(
            integer_matmul(self.dot.signed, self.dot.small),
            pack(plan, self.weights, self.dot.small),
            {"lines": lines + len(self.repeated), "places": lookup(plan, places), "bias": self.bias},
            height=heights(self.dot)[0],
            row_bytes=4 * len(places) * self.dtype.numpy.itemsize,
        )


def _lines(block: Data) -> Array:
    """`[columns, depth]` as `[columns, lines, 4]`."""
    assert isinstance(block, np.ndarray)
    return np.pad(block, [(0, 0), (0, -block.shape[1] % 4)]).reshape(len(block), -(-block.shape[1] // 4), 4)


def _large_lines(weights: Constant) -> Array:
    """The lines that are not `small` in some column. Quantising by tensor, or to 7 bits, leaves few."""
    large = np.zeros(-(-weights.type.shape[-1] // 4), np.bool_)
    for _, _, block in weights.blocks():
        assert isinstance(block, np.ndarray)
        if block.min(initial=0) < -64 or block.max(initial=0) > 64:
            lines = _lines(block).astype(np.int16)
            large |= (np.abs(lines[..., ::2] + lines[..., 1::2]) > 128).any(axis=(0, 2))
    return np.flatnonzero(large)


def _halved(weights: Constant, large: Array) -> Constant:
    """Half of each large line stays in its place, and the rest goes into a new line at the end."""
    if not len(large):
        return weights

    def read(index: Shape, columns: slice) -> Array:
        lines = _lines(weights.read(index, columns))
        halves = lines[:, large] >> 1
        lines[:, large] -= halves
        return np.concatenate([lines, halves], axis=1).reshape(len(lines), -1)

    depth = 4 * (-(-weights.type.shape[-1] // 4) + len(large))
    return weights._replace(type=weights.type.with_axis(-1, depth), read=read)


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
