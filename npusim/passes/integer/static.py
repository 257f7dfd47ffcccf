"""Static quantisation: a quantiser on each tensor between two ops, with scales that samples decide.

The result computes in float between quantisers, as a QDQ model does. `fixed_point` then makes it integer.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import F32, I4, I8, I32, I64, Array, Box, Builder, DType, Graph, Op, Source, Value
from npusim.ir.recipes import as_slices
from npusim.ir.rewrite import number
from npusim.passes.base import Context, Pass
from npusim.passes.integer.floats import OPENING, opened
from npusim.passes.integer.lazy import Lazy
from npusim.passes.integer.linear import bias_limit
from npusim.passes.integer.placement import Group, Placement, is_product
from npusim.passes.integer.ranges import constant_range, find_ranges
from npusim.passes.layers import schemes_by_layer
from npusim.passes.options import Static
from npusim.quant import Scheme
from npusim.quant.fixed_point import scale_of, zero_point_of

_WEIGHTS: dict[str, tuple[DType, bool]] = {
    f"int{codes.bits}{suffix}": (codes, not suffix) for codes in (I8, I4) for suffix in ("", ":asym")
}


class _Parameters(NamedTuple):
    scale: Value
    zero: Value


def _weighted(op: Op) -> bool:
    return is_product(op) and op.operands[1].recipe is not None and op.operands[1].type.size > 0


def _channel_axis(product: Op) -> int:
    rank = product.operands[1].rank
    return 0 if "groups" in product.attrs else rank - 1 - int(product.attrs["transpose_b"])


class _Quantiser:
    """Copies a graph, with each read that the placement chose passed through a quantiser."""

    def __init__(self, graph: Graph, static: Static, context: Context) -> None:
        self.graph, self.static, self.context, self.b = graph, static, context, Builder()
        layers = list(filter(_weighted, graph.ops))
        self.schemes = schemes_by_layer(layers, context, default="int8")
        self.placement = Placement(graph)
        self.ranges = find_ranges(self.placement, static, context.options.calibration)
        self.values = {x: self.b.input(name, x.shape, x.type.element) for name, x in graph.inputs.items()}
        self.parameters, self.quantised = cache(self._parameters), cache(self._quantised)

    def run(self) -> Graph:
        for op in self.graph.ops:
            operands = [self._read(op, x) for x in op.operands]
            if is_product(op):
                operands[:2] = self._multiplicands(op, *operands[:2])
            self.values.update(zip(op.results, self.b.copy(op, operands).results))
        return self.b.build({name: self._read(None, x) for name, x in self.graph.outputs.items()})

    def _read(self, reader: Op | None, x: Value) -> Value:
        return self.quantised(x) if (reader, x) in self.placement.reads else self.values.get(x, x)

    def _quantised(self, x: Value) -> Value:
        group = self.placement.groups[x]
        with self.b.at(f"{x.name}.codes", x.producer.sources if x.producer else [x.name]):
            codes = self.b.quantize_linear(self._unclipped(x, group), *self.parameters(group))
        with self.b.at(f"{x.name}.values", x.producer.sources if x.producer else [x.name]):
            return self.b.convert(self.b.dequantize_linear(codes, *self.parameters(group)), x.dtype)

    def _limits(self, group: Group) -> tuple[float, float]:
        lows, highs = zip(*map(self.placement.limits, group.members))
        return min(lows), max(highs)

    def _unclipped(self, x: Value, group: Group) -> Value:
        """`x` before the clips that its codes make anyway: a range that starts at 0 acts as a ReLU."""
        low, high = self._limits(group)
        if low < 0 or high <= 0 or self._is_symmetric(group):
            return self.values.get(x, x)
        x = self.values.get(x, x)
        while (clip := x.producer) and clip.kind in ("max", "min"):
            inner, limit = sorted(clip.operands, key=lambda operand: operand.recipe is not None)
            bound = number(limit)
            if bound is None or inner.shape != x.shape or (bound > 0 if clip.kind == "max" else bound < high):
                break
            x = inner
        return x

    def _is_symmetric(self, group: Group) -> bool:
        """A zero point in a product of two activations costs a sum over the other, so it must gain a bit."""
        return self.static.symmetric or (group in self.placement.multiplied and self._limits(group)[0] < 0)

    def _parameters(self, group: Group) -> _Parameters:
        top = min(self._limits(group)[1], 1)  # for a tensor that the samples leave at 0
        ends = Lazy(lambda ends: ends if ends.any() else (0, top), self.ranges[group])
        return self._covering(ends, group.members[0].name, self._is_symmetric(group))

    def _covering(self, ends: Lazy, name: str, symmetric: bool) -> _Parameters:
        b, codes = self.b, self.static.codes
        scale = Lazy(lambda ends: scale_of(ends[0], ends[1], codes.range, symmetric), ends, shape=())
        zero = Lazy(lambda ends, scale: zero_point_of(ends[0], scale, codes.range), ends, scale, shape=())
        point = b.scalar(0, codes) if symmetric else zero.constant(b, codes, f"{name}.zero")
        return _Parameters(scale.constant(b, F32, f"{name}.scale"), point)

    def _multiplicands(self, product: Op, x: Value, w: Value) -> tuple[Value, Value]:
        with self.b.at(f"{product.name}.weights", product.sources):
            if x.recipe is not None and x.type.is_float:
                parameters = self._covering(constant_range(x), x.name, symmetric=True)
                x = self.b.dequantize_linear(self.b.quantize_linear(x, *parameters), *parameters)
            if scheme := self.schemes.get(product.name):
                self.context.note(f"weights are quantised to {scheme}, with a scale for each output", product)
                w = self._weights(product, x, w, scheme)
        return x, w

    def _weights(self, product: Op, x: Value, w: Value, scheme: Scheme) -> Value:
        if str(scheme) not in _WEIGHTS:
            raise NpusimError(
                f"{product!r} cannot take {scheme} weights: in a static network a sum of codes has one scale. "
                f"Choose from {', '.join(_WEIGHTS)}, or keep the weights with --activations int8"
            )
        assert w.recipe is not None
        (codes, symmetric), floats = (
            _WEIGHTS[str(scheme)],
            w.recipe.dequantise() if w.type.quantised else w.recipe,
        )
        # Symmetric int8 leaves out -128, as TFLite and TOSA require.
        span = (-127, 127) if (codes, symmetric) == (I8, True) else codes.range
        others = tuple(axis for axis in range(w.rank) if axis != _channel_axis(product))
        shape = tuple(1 if axis in others else size for axis, size in enumerate(w.shape))

        def extremes(least_scale: Array) -> Array:
            values = np.asarray(floats.array(), np.float32)
            low, high = values.min(others, keepdims=True), values.max(others, keepdims=True)
            if not np.isfinite([low, high]).all():
                raise NpusimError(f"the weights '{w.name}' hold inf or NaN and cannot be quantised")
            least = np.asarray(
                least_scale.reshape(shape) if least_scale.size > 1 else least_scale.item(), np.float32
            )
            return np.stack([low, np.maximum(scale_of(low, high, span, symmetric), least)])

        found = Lazy(extremes, self._least_scale(product, x, max(shape)), shape=(2, *shape))
        scale = Lazy(lambda found: found[1], found, shape=shape)
        zero = Lazy(
            lambda found: 0 * found[0] if symmetric else zero_point_of(found[0], found[1], span),
            found,
            shape=shape,
        )

        def fetch(box: Box) -> Array:
            step, point = (
                np.broadcast_to(y.values.astype(np.float32), w.shape)[as_slices(box)] for y in (scale, zero)
            )
            steps = np.rint(np.asarray(floats.make(box), np.float32) / step)
            return np.asarray(np.clip(steps + point, *span), codes.numpy)

        b = self.b
        points = [] if symmetric else [zero.constant(b, codes, f"{w.name}.zero")]
        stored = b.constant(Source(w.type.with_element(codes), fetch), w.name)
        return b.dequantize_linear(stored, scale.constant(b, F32, f"{w.name}.scale"), *points)

    def _least_scale(self, product: Op, x: Value, channels: int) -> Lazy:
        """A channel of tiny weights takes a coarser scale than it needs, if its bias would not fit otherwise."""
        users = self.graph.users.get(product.result, ())
        biases = [y for user in users if user.kind == "add" for y in user.operands if y.recipe]
        quantiser = x.producer if x.producer and x.producer.kind == "dequantize_linear" else None
        if not (quantiser and quantiser.operands[1].recipe and quantiser.operands[1].type.size == 1):
            return Lazy.of(0)
        bias = Lazy.of(biases[0] if biases and biases[0].type.size == channels else 0)
        room = Lazy.of(quantiser.operands[1]) * (bias_limit(I32 if self.static.codes is I8 else I64) / 2)
        return Lazy(np.abs, bias / room)


def _static(graph: Graph, context: Context) -> Graph:
    static = context.options.static
    if static is None:
        return graph
    if graph.states:
        raise NpusimError(
            f"--activations {static} cannot keep the state '{next(iter(graph.states))}' in codes from one run to "
            "the next; for a model with a KV cache, use --activations int8"
        )
    context.note(f"activations are quantised to {static}, with a scale for each tensor")
    return _Quantiser(opened(graph, context), static, context).run()


STATIC = Pass("static", _static, OPENING, lossy=True)
