"""Simple recurrent layers, and the unrolling over time that LSTMs share with them."""

from collections.abc import Callable

from npusim.errors import NpusimError
from npusim.frontends.flatbuffer import Bool, Int32
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.converters.products import float_sums, integer_sums, plus_bias
from npusim.frontends.tflite.hybrid import weight_codes
from npusim.frontends.tflite.registry import converts
from npusim.frontends.tflite.scaling import curved, ratio, requantised
from npusim.frontends.tflite.schema import Fused
from npusim.frontends.tflite.tensors import Tensor
from npusim.ir import F32, I8, I32, Value, require
from npusim.limits import MAX_LOOP_STEPS
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import joined, squeezed, unsqueezed


def unrolled(
    b: OperatorBuilder, x: Value, step: Callable[[Value], Value], time_major: bool, backward: bool = False
) -> Value:
    """The output of each step of a sequence. A matrix is one step."""
    if x.rank == 2:
        return step(x)
    require(x.rank == 3, "its input must be a batch of sequences")
    axis = 0 if time_major else 1
    require(x.shape[axis] <= MAX_LOOP_STEPS, f"it is past the limit of {MAX_LOOP_STEPS:,} steps")
    order = -1 if backward else 1
    outputs = [step(squeezed(b, sliced(b, x, axis, at, 1), [axis])) for at in range(x.shape[axis])[::order]]
    return joined(b, [unsqueezed(b, y, [axis]) for y in outputs[::order]], axis)


def keep(b: OperatorBuilder, state: Tensor, value: Value) -> None:
    if state.number is None:
        raise NpusimError(f"its state {state.name!r} must be a variable")
    b.variables.write(state.number, reshaped(b, value, state.shape))


def as_floats(b: OperatorBuilder, w: Tensor) -> Value:
    """Weights that a dynamic-range kernel uses outside its products."""
    return (
        w.value
        if w.dtype.is_float
        else b.dequantize_linear(weight_codes(b, w), b.scalar(float(w.scale), F32))
    )


@converts("UNIDIRECTIONAL_SEQUENCE_RNN", takes=(F32,), options=31)
def sequence_rnn(
    b: OperatorBuilder,
    x: Tensor,
    weights: Tensor,
    recurrent_weights: Tensor,
    bias: Tensor,
    state: Tensor,
    *,
    time_major: Bool,
    fused_activation_function: Fused,
    asymmetric_quantize_inputs: Bool,
) -> Value:
    hidden = state.value

    def step(fed: Value) -> Value:
        nonlocal hidden
        sums = b.add(fed, float_sums(b, hidden, recurrent_weights, asymmetric_quantize_inputs))
        hidden = curved(b, sums, fused_activation_function)
        return hidden

    y = unrolled(
        b, plus_bias(b, float_sums(b, x.value, weights, asymmetric_quantize_inputs), bias), step, time_major
    )
    keep(b, state, hidden)
    return y


@converts("RNN", takes=(F32,), options=7)
def rnn(
    b: OperatorBuilder, *inputs: Tensor, fused_activation_function: Fused, asymmetric_quantize_inputs: Bool
) -> Value:
    require(len(inputs) == 5 and inputs[0].rank == 2, "it takes a matrix, two weights, a bias and a state")
    return sequence_rnn(
        b,
        *inputs,
        time_major=True,
        fused_activation_function=fused_activation_function,
        asymmetric_quantize_inputs=asymmetric_quantize_inputs,
    )


@converts("SVDF", takes=(F32, I8), options=6)
def svdf(
    b: OperatorBuilder,
    x: Tensor,
    feature_weights: Tensor,
    time_weights: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    rank: Int32,
    fused_activation_function: Fused,
    asymmetric_quantize_inputs: Bool,
) -> Value:
    """As in the reference kernel, an integer one applies no activation."""
    (batch, _), (filters, memory) = x.shape, time_weights.shape
    if x.dtype is F32:
        features, taps = (
            float_sums(b, x.value, feature_weights, asymmetric_quantize_inputs),
            as_floats(b, time_weights),
        )
    else:
        real = ratio(state, x, feature_weights)
        features, taps = (
            requantised(b, integer_sums(b, x, feature_weights), real, state),
            b.cast(time_weights.value, to=I32),
        )
    earlier = sliced(b, reshaped(b, state.value, (batch, filters, memory)), 2, 1, memory - 1)
    history = joined(b, [earlier, unsqueezed(b, features, [2])], 2)
    keep(b, state, history)
    wide = b.convert(history, taps.dtype)
    terms = reshaped(
        b,
        b.mul(b.sub(wide, state.zero) if state.zero else wide, taps),
        (batch, filters // rank, rank * memory),
    )
    sums = plus_bias(b, squeezed(b, b.reduce(terms, kind="sum", axis=2), [2]), bias)
    if x.dtype is F32:
        return curved(b, sums, fused_activation_function)
    return requantised(b, sums, ratio(b.out, state, time_weights), b.out)
