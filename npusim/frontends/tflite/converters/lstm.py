"""LSTMs. The gates of a step share one product, and so do the inputs of all steps."""

from collections.abc import Sequence

from npusim.frontends.flatbuffer import Bool, Float32, Int8
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.converters.lstm_cells import Cell, FloatCell, IntegerCell, Layer, Settings
from npusim.frontends.tflite.converters.recurrent import over_time
from npusim.frontends.tflite.registry import converts
from npusim.frontends.tflite.schema import Fused
from npusim.frontends.tflite.tensors import Tensor
from npusim.ir import F32, I8, Value, require
from npusim.ops.layout import joined

_WEIGHTS = 17  # inputs that hold the weights and biases of one direction


def _run(
    b: OperatorBuilder,
    x: Tensor,
    inputs: Sequence[Tensor | None],
    settings: Settings,
    time_major: bool,
    backward: bool = False,
) -> Value:
    layer = Layer.of(inputs)
    cell: Cell = (FloatCell if x.dtype is F32 else IntegerCell)(b, layer, settings)
    return over_time(b, cell.fed(x), cell.run, [layer.output, layer.memory], time_major, backward)


@converts("LSTM", takes=(F32, I8), options=14)
def lstm(
    b: OperatorBuilder,
    x: Tensor,
    *inputs: Tensor | None,
    fused_activation_function: Fused,
    cell_clip: Float32,
    proj_clip: Float32,
    kernel_type: Int8,
    asymmetric_quantize_inputs: Bool,
) -> Value:
    """Only the full kernel. With int8, the gates must have 16 bits."""
    require(not kernel_type, "its basic kernel is not supported; convert the model with the full one")
    settings = Settings(fused_activation_function, cell_clip, proj_clip, asymmetric_quantize_inputs)
    return _run(b, x, inputs, settings, time_major=True)


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM", takes=(F32, I8), options=71)
def sequence_lstm(
    b: OperatorBuilder,
    x: Tensor,
    *inputs: Tensor | None,
    fused_activation_function: Fused,
    cell_clip: Float32,
    proj_clip: Float32,
    time_major: Bool,
    asymmetric_quantize_inputs: Bool,
    diagonal_recurrent_tensors: Bool,
) -> Value:
    require(not diagonal_recurrent_tensors, "diagonal recurrent weights are not supported")
    settings = Settings(fused_activation_function, cell_clip, proj_clip, asymmetric_quantize_inputs)
    return _run(b, x, inputs, settings, time_major)


@converts("BIDIRECTIONAL_SEQUENCE_LSTM", takes=(F32,), options=69)
def bidirectional_lstm(
    b: OperatorBuilder,
    x: Tensor,
    *inputs: Tensor | None,
    fused_activation_function: Fused,
    cell_clip: Float32,
    proj_clip: Float32,
    merge_outputs: Bool,
    time_major: Bool = True,
    asymmetric_quantize_inputs: Bool,
) -> list[Value]:
    """Without auxiliary weights."""
    settings = Settings(fused_activation_function, cell_clip, proj_clip, asymmetric_quantize_inputs)
    states, (auxiliary, *auxiliary_weights) = inputs[2 * _WEIGHTS :][:4], inputs[2 * _WEIGHTS + 4 :]
    require(not any(auxiliary_weights), "auxiliary weights are not supported")
    forward = _run(b, x, (*inputs[:_WEIGHTS], *states[:2]), settings, time_major)
    backward = _run(
        b, auxiliary or x, (*inputs[_WEIGHTS : 2 * _WEIGHTS], *states[2:]), settings, time_major, True
    )
    return [joined(b, [forward, backward], -1)] if merge_outputs else [forward, backward]
