"""Simple recurrent layers, and the loop over time that LSTMs share with them."""

from collections.abc import Callable, Sequence

from npusim.errors import NpusimError
from npusim.frontends.builder import outlined
from npusim.frontends.flatbuffer import Bool, Int32
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.converters.products import float_sums, integer_sums, plus_bias
from npusim.frontends.tflite.hybrid import weight_codes
from npusim.frontends.tflite.registry import converts
from npusim.frontends.tflite.scaling import curved, ratio, requantised
from npusim.frontends.tflite.schema import Fused
from npusim.frontends.tflite.tensors import Tensor
from npusim.ir import F32, I8, I32, Value, require
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import flipped, joined, squeezed, transposed, unsqueezed

# From what the input adds to each step, the output of each step and the last states.
Recurrence = Callable[[Value], tuple[Value, Sequence[Value]]]


def looped(b: OperatorBuilder, step: Callable[..., list[Value]], states: Sequence[Value]) -> Recurrence:
    """`step` takes the states and what the input adds, and gives the next states. The first is its output."""

    def run(fed: Value) -> tuple[Value, Sequence[Value]]:
        first_op = len(b.ops)
        given = [
            Value(type, "step") for type in (*(x.type for x in states), fed.type.with_shape(fed.shape[1:]))
        ]
        with b.at("step"):
            results = step(*given)
        body, operands = outlined(b.ops[first_op:], given, [*results, results[0]])
        del b.ops[first_op:]
        attrs = {"body": body, "trips": fed.shape[0], "states": len(states), "scanned": 1}
        *last, outputs = b.emit("loop", [*states, fed, *operands[len(given) :]], attrs).results
        return outputs, last

    return run


def over_time(
    b: OperatorBuilder,
    fed: Value,
    run: Recurrence,
    states: Sequence[Tensor],
    time_major: bool,
    backward: bool = False,
) -> Value:
    """Runs a recurrence and keeps its last states. A matrix is one step."""
    require(fed.rank in (2, 3), "its input must be a matrix or a batch of sequences")
    order = (0, 1, 2) if time_major or fed.rank == 2 else (1, 0, 2)
    steps = transposed(b, unsqueezed(b, fed, [0]) if fed.rank == 2 else fed, order)
    outputs, last = run(flipped(b, steps, 0) if backward else steps)
    for state, value in zip(states, last, strict=True):
        _keep(b, state, value)
    y = transposed(b, flipped(b, outputs, 0) if backward else outputs, order)
    return squeezed(b, y, [0]) if fed.rank == 2 else y


def _keep(b: OperatorBuilder, state: Tensor, value: Value) -> None:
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
    def step(hidden: Value, fed: Value) -> list[Value]:
        sums = b.add(fed, float_sums(b, hidden, recurrent_weights, asymmetric_quantize_inputs))
        return [curved(b, sums, fused_activation_function)]

    fed = plus_bias(b, float_sums(b, x.value, weights, asymmetric_quantize_inputs), bias)
    return over_time(b, fed, looped(b, step, [state.value]), [state], time_major)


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
    _keep(b, state, history)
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
