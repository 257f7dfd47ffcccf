"""Static quantisation: a quantiser on each tensor between two ops, with scales that samples decide.

The result computes in float between quantisers, as a QDQ model does. `fixed_point` then makes it integer.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import F32, I8, I32, I64, Builder, Graph, Op, Value
from npusim.ir.rewrite import number
from npusim.passes.base import Context, Pass
from npusim.passes.integer.floats import OPENING, opened
from npusim.passes.integer.lazy import Lazy
from npusim.passes.integer.linear import bias_limit, codes_of
from npusim.passes.integer.placement import Group, Placement
from npusim.passes.integer.ranges import constant_range, find_ranges
from npusim.passes.integer.weights import (
    BY_CHANNEL,
    channel_codes,
    channel_shape,
    has_weights,
    is_float_product,
)
from npusim.passes.layers import schemes_by_layer
from npusim.quant.fixed_point import scale_of, zero_point_of


class _Parameters(NamedTuple):
    scale: Value
    zero: Value


class Quantiser:
    """Copies a graph, with each read that the placement chose passed through a quantiser."""

    def __init__(self, graph: Graph, context: Context) -> None:
        assert context.options.static is not None
        self.graph, self.static, self.context = opened(graph, context), context.options.static, context
        self.schemes = schemes_by_layer(list(filter(has_weights, self.graph.ops)), context, default="int8")
        self.placement, self.b = Placement(self.graph), Builder()
        self.ranges = find_ranges(self.placement, self.static, context.options.calibration)
        self.values = {
            x: self.b.input(name, x.shape, x.type.element) for name, x in self.graph.inputs.items()
        }
        self.parameters, self.quantised = cache(self._parameters), cache(self._quantised)

    def run(self) -> Graph:
        for op in self.graph.ops:
            self.values.update(zip(op.results, self.copy(op, [self._read(op, x) for x in op.operands])))
        return self.b.build({name: self._read(None, x) for name, x in self.graph.outputs.items()})

    def copy(self, op: Op, operands: list[Value]) -> tuple[Value, ...]:
        """An op on other operands, with its constant multiplicands as codes."""
        if is_float_product(op):
            with self.b.at(f"{op.name}.weights", op.sources):
                operands[0] = self._constant_input(operands[0])
                operands[1] = self._weights(op, *operands[:2])
        return self.b.copy(op, operands).results

    def through_codes(self, x: Value, values: Value) -> Value:
        """The `values` that stand for `x`, quantised in its range and dequantised again."""
        group = self.placement.groups[x]
        name, sources = (x.producer.name, x.producer.sources) if x.producer else (x.name, (x.name,))
        with self.b.at(f"{name}.codes", sources):
            codes = self.b.quantize_linear(self._unclipped(values, group), *self.parameters(group))
        if x.producer:  # a dump then has the codes under the name of the tensor that they stand for
            codes.name = x.name
        with self.b.at(f"{name}.values", sources):
            return self.b.convert(self.b.dequantize_linear(codes, *self.parameters(group)), x.dtype)

    def _quantised(self, x: Value) -> Value:
        return self.through_codes(x, self.values.get(x, x))

    def _read(self, reader: Op | None, x: Value) -> Value:
        return self.quantised(x) if (reader, x) in self.placement.reads else self.values.get(x, x)

    def _unclipped(self, x: Value, group: Group) -> Value:
        """`x` before the clips that its codes make anyway: a range that starts at 0 acts as a ReLU."""
        low, high = self.placement.group_limits(group)
        if low < 0 or high <= 0 or self.placement.is_symmetric(group, self.static):
            return x
        while (clip := x.producer) and clip.kind in ("max", "min"):
            inner, limit = sorted(clip.operands, key=lambda operand: operand.recipe is not None)
            bound = number(limit)
            if bound is None or inner.shape != x.shape or (bound > 0 if clip.kind == "max" else bound < high):
                break
            x = inner
        return x

    def _parameters(self, group: Group) -> _Parameters:
        top = min(self.placement.group_limits(group)[1], 1)  # for a tensor that the samples leave at 0
        ends = Lazy(lambda ends: ends if ends.any() else (0, top), self.ranges[group])
        return self._covering(ends, group.members[0].name, self.placement.is_symmetric(group, self.static))

    def _covering(self, ends: Lazy, name: str, symmetric: bool) -> _Parameters:
        b, codes = self.b, self.static.codes
        scale = Lazy(lambda ends: scale_of(ends[0], ends[1], codes.range, symmetric), ends, shape=())
        zero = Lazy(lambda ends, scale: zero_point_of(ends[0], scale, codes.range), ends, scale, shape=())
        point = b.scalar(0, codes) if symmetric else zero.constant(b, codes, f"{name}.zero")
        return _Parameters(scale.constant(b, F32, f"{name}.scale"), point)

    def _constant_input(self, x: Value) -> Value:
        if x.recipe is None or not x.type.is_float:
            return x
        parameters = self._covering(constant_range(x), x.name, symmetric=True)
        return self.b.dequantize_linear(self.b.quantize_linear(x, *parameters), *parameters)

    def _weights(self, product: Op, x: Value, w: Value) -> Value:
        scheme = self.schemes.get(product.name)
        if scheme is None:
            return w
        if str(scheme) not in BY_CHANNEL:
            raise NpusimError(
                f"{product!r} cannot take {scheme} weights: in a static network a sum of codes has one scale. "
                f"Choose from {', '.join(BY_CHANNEL)}, or keep the weights with --activations int8"
            )
        self.context.note(f"weights are quantised to {scheme}, with a scale for each output", product)
        return self.b.dequantize_linear(
            *channel_codes(self.b, product, scheme, self._least_scale(product, x))
        )

    def _least_scale(self, product: Op, x: Value) -> Lazy | None:
        """A channel of tiny weights takes a coarser scale than it needs, if its bias would not fit otherwise."""
        shape, codes, users = channel_shape(product), codes_of(x), self.graph.users.get(product.result, ())
        added = (y for user in users if user.kind == "add" for y in user.operands if y.recipe)
        bias = next((y for y in added if y.type.size == max(shape)), None)
        if not (codes and codes.per_tensor):
            return None
        room = codes.scale * (bias_limit(I32 if self.static.codes is I8 else I64) / 2)
        sizes = Lazy(np.abs, Lazy.of(bias), shape=shape) if bias else Lazy.of(0)
        return sizes / Lazy(np.abs, room, shape=())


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
    return Quantiser(graph, context).run()


STATIC = Pass("static", _static, OPENING, lossy=True)
