"""One step of an LSTM, in floats and in integers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from npusim.errors import NpusimError
from npusim.frontends.tflite import fixed_point
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.converters.products import float_sums, integer_sums, plus_bias
from npusim.frontends.tflite.converters.recurrent import as_floats, looped
from npusim.frontends.tflite.fixed_point import apply_scale, clipped, halved, saturated
from npusim.frontends.tflite.scaling import curved, power_of_two, requantised, scaled
from npusim.frontends.tflite.schema import Activation
from npusim.frontends.tflite.tables import computed
from npusim.frontends.tflite.tensors import Tensor
from npusim.ir import I8, I16, I32, I64, Array, Recipe, Shape, Source, Stacked, TensorType, Value, require
from npusim.ir.recipes import as_slices
from npusim.ops.idioms import reshaped
from npusim.ops.layout import flexibly_reshaped, joined, padded, split

INPUT, FORGET, CELL, OUTPUT = range(4)  # as the file lists them


class Settings(NamedTuple):
    activation: Activation
    cell_clip: float
    projection_clip: float
    asymmetric: bool


def _present(tensors: Sequence[Tensor | None], role: str) -> list[Tensor]:
    require(all(tensors), f"its {role} are incomplete")
    return list(filter(None, tensors))


@dataclass(frozen=True)
class Layer:
    """The tensors of one direction. Without an input gate, that gate is the forget gate's complement."""

    gates: tuple[int, ...]  # in the order of the op `lstm`, as the three lists are
    weights: list[Tensor]
    recurrent: list[Tensor]
    biases: list[Tensor]
    peepholes: dict[int, Tensor]
    norms: dict[int, Tensor]
    projection: Tensor | None
    projection_bias: Tensor | None
    output: Tensor
    memory: Tensor

    @staticmethod
    def of(inputs: Sequence[Tensor | None]) -> "Layer":
        require(len(inputs) in (19, 23), f"it has {len(inputs) + 1} inputs, and takes 20 or 24")
        gates = (INPUT, OUTPUT, FORGET, CELL)[inputs[0] is None :]

        def of_gates(first: int, role: str) -> list[Tensor]:
            return _present([inputs[first + gate] for gate in gates], role)

        output, memory = _present(inputs[17:19], "states")
        norms = of_gates(19, "layer norms") if any(inputs[19:]) else []
        return Layer(
            gates,
            of_gates(0, "weights"),
            of_gates(4, "recurrent weights"),
            of_gates(11, "biases"),
            {gate: x for gate, x in zip((INPUT, FORGET, OUTPUT), inputs[8:11]) if x},
            dict(zip(gates, norms)),
            inputs[15],
            inputs[16],
            output,
            memory,
        )


class Cell(ABC):
    """It adds the ops of one step. Meanwhile it holds the states as far as they have come."""

    def __init__(self, b: OperatorBuilder, layer: Layer, settings: Settings) -> None:
        self._b, self._layer, self._settings = b, layer, settings
        self._units = layer.weights[0].shape[0]
        self._weights, self._recurrent = self._stacked(layer.weights), self._stacked(layer.recurrent)
        self._bias = (
            None if layer.norms else self._stacked([replace(x, scales=x.scales[:0]) for x in layer.biases])
        )
        self._output = flexibly_reshaped(b, layer.output.value, (-1, self._recurrent.shape[1]))
        self._memory = flexibly_reshaped(b, layer.memory.value, (-1, self._units))

    def _stacked(self, parts: Sequence[Tensor]) -> Tensor:
        """The rows of all gates, with a scale for each row."""
        require(len({x.value.type for x in parts}) == 1, "the tensors of its gates must be alike")
        recipes = tuple(x.value.recipe for x in parts if x.value.recipe)
        if len(recipes) == len(parts):
            value = self._b.shared(Stacked(recipes), parts[0].name)
        else:
            value = joined(self._b, [x.value for x in parts], 0)
        scales = [np.broadcast_to(x.channel_scales(0), self._units) for x in parts if x.is_quantised]
        return replace(
            parts[0], value=value, scales=np.ravel(scales).astype(np.float32), zeros=np.zeros(0), axis=0
        )

    def run(self, fed: Value) -> tuple[Value, Sequence[Value]]:
        """Every output and the last states, given `fed` with time as its first axis."""
        return looped(self._b, self._step, [self._output, self._memory])(fed)

    def _step(self, output: Value, memory: Value, fed: Value) -> list[Value]:
        self._output, self._memory = output, memory
        gates = self._layer.gates
        sums = dict(zip(gates, split(self._b, self._with_output(fed), 1, [self._units] * len(gates))))
        forget = self._gate(FORGET, sums[FORGET])
        let_in = self._gate(INPUT, sums[INPUT]) if INPUT in gates else None
        self._remember(forget, let_in, self._gate(CELL, sums[CELL]))
        return [self._emitted(self._gate(OUTPUT, sums[OUTPUT])), self._memory]

    @abstractmethod
    def fed(self, x: Tensor) -> Value:
        """What the input adds to the gates."""

    @abstractmethod
    def _with_output(self, fed: Value) -> Value:
        """Adds what the last output does."""

    @abstractmethod
    def _gate(self, gate: int, sums: Value) -> Value: ...

    @abstractmethod
    def _remember(self, forget: Value, let_in: Value | None, candidate: Value) -> None: ...

    @abstractmethod
    def _emitted(self, gate: Value) -> Value: ...


class FloatCell(Cell):
    """Its weights may be integers, and the products are then of dynamic range."""

    def fed(self, x: Tensor) -> Value:
        return plus_bias(self._b, self._times(x.value, self._weights), self._bias)

    def run(self, fed: Value) -> tuple[Value, Sequence[Value]]:
        layer, settings = self._layer, self._settings
        varied = layer.norms or layer.peepholes or layer.projection or INPUT not in layer.gates
        if varied or self._recurrent.dtype.is_integer or settings.activation is not Activation.TANH:
            return super().run(fed)
        operands = fed, self._output, self._memory, self._recurrent.value
        *last, outputs, _ = self._b.emit("lstm", operands, {"cell_clip": max(settings.cell_clip, 0)}).results
        return outputs, last

    def _times(self, x: Value, w: Tensor) -> Value:
        return float_sums(self._b, x, w, self._settings.asymmetric)

    def _within(self, x: Value, bound: float) -> Value:
        return self._b.clip(x, -bound, bound) if bound > 0 else x

    def _with_output(self, fed: Value) -> Value:
        return self._b.add(fed, self._times(self._output, self._recurrent))

    def _gate(self, gate: int, sums: Value) -> Value:
        b, layer = self._b, self._layer
        if gate in layer.peepholes:
            sums = b.add(sums, b.mul(self._memory, as_floats(b, layer.peepholes[gate])))
        if layer.norms:
            bias = layer.biases[layer.gates.index(gate)]
            sums = b.layer_norm(sums, layer.norms[gate].value, bias.value, epsilon=1e-8)
        return curved(b, sums, self._settings.activation) if gate == CELL else b.sigmoid(sums)

    def _remember(self, forget: Value, let_in: Value | None, candidate: Value) -> None:
        b = self._b
        mixed = b.add(b.mul(self._memory, forget), b.mul(candidate, let_in or b.sub(1, forget)))
        self._memory = self._within(mixed, self._settings.cell_clip)

    def _emitted(self, gate: Value) -> Value:
        b, layer = self._b, self._layer
        hidden = b.mul(gate, curved(b, self._memory, self._settings.activation))
        if layer.projection is None:
            return hidden
        projected = plus_bias(b, self._times(hidden, layer.projection), layer.projection_bias)
        return self._within(projected, self._settings.projection_clip)


@cache
def _curve(name: str, integer_bits: int) -> Recipe:
    """A function of `fixed_point` at every 16-bit code. Negative codes count from the end, as indices do."""

    @cache
    def entries() -> Array:
        codes = np.arange(1 << 16).astype(np.int16).astype(np.int32)
        return computed(lambda b, x: getattr(fixed_point, name)(b, x, integer_bits), codes).astype(np.int16)

    return Source(TensorType((1 << 16,), I16), lambda box: entries()[as_slices(box)])


def _resized(b: OperatorBuilder, x: Value, shape: Shape) -> Value:
    """The leading elements, and zeros after them."""
    if x.shape == shape:
        return x
    return reshaped(b, padded(b, reshaped(b, x, (x.type.size,)), 0, 0, prod(shape) - x.type.size), shape)


class IntegerCell(Cell):
    """Inputs, outputs and weights have 8 bits. Gates and memory have 16, and a gate has 3 integer bits."""

    def __init__(self, b: OperatorBuilder, layer: Layer, settings: Settings) -> None:
        super().__init__(b, layer, settings)
        require(
            len(b.intermediates) == 5, "it needs the scales of 5 intermediates; 8-bit gates are not supported"
        )
        require((layer.output.dtype, layer.memory.dtype) == (I8, I16), "its states must be i8 and i16")
        power = power_of_two(float(layer.memory.scale))
        if power is None or not -15 <= power <= -9:
            raise NpusimError("the scale of its cell state must be a power of two from 2**-15 to 2**-9")
        # Before a projection, the kernel gives the zero point the other sign, which moves where codes saturate.
        zero = -b.intermediates[4].zero if layer.projection else b.intermediates[4].zero
        require(I8.range[0] <= zero <= I8.range[1], "the zero point of its hidden state is out of range")
        self._power, self._hidden = power, replace(b.intermediates[4], dtype=I8, zeros=np.array([zero]))
        self._gate_scales = {
            gate: b.intermediates[gate].scale if layer.norms else np.float32(2**-12) for gate in layer.gates
        }

    def _in_gate_units(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Value:
        b, units = self._b, np.repeat(list(self._gate_scales.values()), self._units)
        return scaled(b, plus_bias(b, integer_sums(b, x, w), bias), w.channel_scales(0) * x.scale / units)

    def fed(self, x: Tensor) -> Value:
        return self._b.cast(saturated(self._b, self._in_gate_units(x, self._weights, self._bias), 16), to=I16)

    def _with_output(self, fed: Value) -> Value:
        b, last = self._b, self._layer.output.with_value(self._output)
        return saturated(b, b.add(self._in_gate_units(last, self._recurrent, None), b.cast(fed, to=I32)), 16)

    def _curved(self, name: str, x: Value, integer_bits: int) -> Value:
        b = self._b
        return b.cast(b.gather(b.shared(_curve(name, integer_bits), name), b.convert(x, I32)), to=I32)

    def _gate(self, gate: int, sums: Value) -> Value:
        b, layer = self._b, self._layer
        if peephole := layer.peepholes.get(gate):
            real = peephole.scale * 2.0**self._power / self._gate_scales[gate]
            sums = saturated(b, b.add(sums, scaled(b, self._peeped(peephole.value), real)), 16)
        if layer.norms:
            sums = self._normalised(sums, layer.norms[gate], layer.biases[layer.gates.index(gate)])
        return self._curved("tanh" if gate == CELL else "logistic", sums, 3)

    def _peeped(self, weights: Value) -> Value:
        """The memory times the weights. The kernel takes its rows to be as long as those of the output, and so
        after a projection it leaves the last entries out."""
        b, rows = self._b, self._output.shape
        seen = _resized(b, self._memory, rows), _resized(b, weights, rows[1:])
        return _resized(b, b.mul(*(b.cast(x, to=I32) for x in seen)), self._memory.shape)

    def _normalised(self, x: Value, weights: Tensor, bias: Tensor) -> Value:
        """With 10 more fraction bits inside."""
        b, wide = self._b, self._b.cast(x, to=I64)
        total, squares = (b.reduce(terms, kind="sum", axis=1) for terms in (wide, b.mul(wide, wide)))
        mean = b.div(b.mul(total, 1 << 10), self._units)
        variance = b.cast(
            b.div(b.sub(b.mul(squares, (1 << 20) // self._units), b.mul(mean, mean)), 1 << 20), to=I32
        )
        floor = max(1, int(10000 * weights.scale))
        multiplier, shift = fixed_point.inverse_root(b, b.select(b.lt(variance, 1), floor, variance))
        standard = apply_scale(b, b.sub(b.mul(x, 1 << 10), b.cast(mean, to=I32)), multiplier, shift, "double")
        affine = plus_bias(b, b.mul(standard, b.cast(weights.value, to=I32)), bias)
        return saturated(b, scaled(b, halved(b, affine, 10), float(weights.scale) * 2**12), 16)

    def _remember(self, forget: Value, let_in: Value | None, candidate: Value) -> None:
        b = self._b
        kept = halved(b, b.mul(b.cast(self._memory, to=I32), forget), 15)
        added = halved(b, b.mul(candidate, let_in or b.sub(I16.range[1], forget)), 30 + self._power)
        bound = int(min(self._settings.cell_clip / self._layer.memory.scale, I16.range[1]))
        self._memory = b.cast(
            clipped(b, b.add(kept, added), *((-bound, bound) if bound > 0 else I16.range)), to=I16
        )

    def _emitted(self, gate: Value) -> Value:
        b, layer = self._b, self._layer
        product = b.mul(gate, self._curved("tanh", self._memory, 15 + self._power))
        hidden = requantised(b, product, 2.0**-30 / self._hidden.scale, self._hidden)
        if layer.projection is None:
            return hidden
        sums = plus_bias(
            b, integer_sums(b, self._hidden.holding(hidden), layer.projection), layer.projection_bias
        )
        y = requantised(
            b, sums, layer.projection.scale * self._hidden.scale / layer.output.scale, layer.output
        )
        bound = int(min(self._settings.projection_clip / b.out.scale, I8.range[1]))
        return clipped(b, y, -bound, bound) if bound > 0 else y
