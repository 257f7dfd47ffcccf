"""Recurrent layers, in one direction.

Each takes `x`, of `[steps, batch, gates * hidden]`, with the input weights and the biases applied already: that is
one large product, which no step has to wait for. It gives its last states, and then those of every step.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from npusim.ir import I8, U8, Builder, Value, require
from npusim.ir.attributes import Floats
from npusim.ops.declare import composite_with
from npusim.ops.layout import split

Activation = Literal[
    "sigmoid", "tanh", "relu", "softsign", "softplus", "leaky_relu", "elu", "thresholded_relu", "hard_sigmoid",
    "affine", "scaled_tanh",
]  # fmt: skip


def _activated(b: Builder, x: Value, kind: Activation, parameters: Floats, clip: float) -> Value:
    """`parameters` are the function's alpha and beta, as in ONNX."""
    if clip:
        x = b.clip(x, -clip, clip)
    match kind, parameters:
        case "leaky_relu", (alpha,):
            return b.leaky_relu(x, slope=alpha)
        case "thresholded_relu", (alpha,):
            return b.select(b.lt(alpha, x), x, 0)
        case "affine", (alpha, beta):
            return b.add(b.mul(x, alpha), beta)
        case "scaled_tanh", (alpha, beta):
            return b.mul(b.tanh(b.mul(x, beta)), alpha)
    return b.op(kind, x, **dict(zip(("alpha", "beta"), parameters)))


def projected(b: Builder, x: Value, w: Value, *quantisation: Value) -> Value:
    """`x` times weights of `[outputs, inputs]`. Integer weights are `[inputs, outputs]`, with their scales and zero
    points, and `x` is then quantised as a whole."""
    if not quantisation:
        return b.matmul(x, w, transpose_b=True)
    (w_scale, w_zero), (codes, scale, zero) = quantisation, b.emit("dynamic_quantize_linear", [x], {}).results
    return b.rescale(b.matmul_integer(codes, w, zero, w_zero), scale, w_scale, to=x.dtype)


def _recurrence(
    b: Builder,
    step: Callable[..., Sequence[Value]],
    x: Value,
    states: Sequence[Value],
    fixed: Sequence[Value],
) -> tuple[Value, ...]:
    """`step` takes a builder, the states, a row of `x` and the fixed operands, and gives the new states."""
    require(x.rank == 3 and x.type.is_float, "expected floats of [steps, batch, gates * hidden]")
    cell, operands = Builder(), [*states, x, *fixed]
    shapes = [*(state.shape for state in states), x.shape[1:], *(operand.shape for operand in fixed)]
    inputs = [cell.input(f"in{at}", shape, operands[at].type.element) for at, shape in enumerate(shapes)]
    body = cell.build({f"out{at}": state for at, state in enumerate(2 * [*step(cell, *inputs)])})
    return b.emit(
        "loop", operands, {"body": body, "trips": x.shape[0], "states": len(states), "scanned": 1}
    ).results


@composite_with(expands="always")
def rnn(
    b: Builder,
    x: Value,
    h: Value,
    r: Value,
    *,
    activation: Activation = "tanh",
    activation_parameters: Floats = (),
    clip: float = 0.0,
) -> tuple[Value, ...]:
    """`h = activation(x[t] + h @ r')` at each step, with its argument held within `clip` unless that is 0. Gives the
    last `h` and every `h`."""

    def step(b: Builder, h: Value, x: Value, r: Value) -> list[Value]:
        return [_activated(b, b.add(projected(b, h, r), x), activation, activation_parameters, clip)]

    return _recurrence(b, step, x, [h], [r])


@composite_with(expands="always")
def gru(
    b: Builder,
    x: Value,
    h: Value,
    r: Value,
    bias: Value | None = None,
    *,
    gate: Activation = "sigmoid",
    gate_parameters: Floats = (),
    candidate: Activation = "tanh",
    candidate_parameters: Floats = (),
    clip: float = 0.0,
) -> tuple[Value, ...]:
    """As `rnn`, for a GRU with the gates update, reset and candidate. With a `bias` of the candidate's recurrent
    product, the reset gate scales the sum of the two, as in PyTorch. Without, it scales `h` before that product."""
    hidden = h.shape[-1]

    def step(b: Builder, h: Value, x: Value, r: Value, *bias: Value) -> list[Value]:
        sizes = (2 * hidden, hidden)
        (x_gates, x_new), (r_gates, r_new) = split(b, x, 1, sizes), split(b, r, 0, sizes)
        h_gates, *h_new = split(b, projected(b, h, r), 1, sizes) if bias else [projected(b, h, r_gates)]
        gates = _activated(b, b.add(h_gates, x_gates), gate, gate_parameters, clip)
        update, reset = split(b, gates, 1, (hidden, hidden))
        recalled = b.mul(reset, b.add(*h_new, *bias)) if bias else projected(b, b.mul(reset, h), r_new)
        new = _activated(b, b.add(recalled, x_new), candidate, candidate_parameters, clip)
        return [b.add(b.mul(b.sub(1, update), new), b.mul(update, h))]

    return _recurrence(b, step, x, [h], [r, *filter(None, [bias])])


@composite_with(expands="always")
def lstm(
    b: Builder,
    x: Value,
    h: Value,
    c: Value,
    r: Value,
    *rest: Value,
    gate: Activation = "sigmoid",
    gate_parameters: Floats = (),
    candidate: Activation = "tanh",
    candidate_parameters: Floats = (),
    output: Activation = "tanh",
    output_parameters: Floats = (),
    clip: float = 0.0,
    coupled: bool = False,
    cell_clip: float = 0.0,
) -> tuple[Value, ...]:
    """As `rnn`, for an LSTM with the gates input, output, forget and candidate. An integer `r` is transposed, and its
    scales and zero points follow it. Peepholes for the first three gates may come last. If `coupled`, the forget
    gate is 1 less the input gate. `c` is held within `cell_clip` unless that is 0. Gives the last `h` and `c`, then
    every `h` and every `c`."""
    hidden, weights = h.shape[-1], 3 if r.type.element in (I8, U8) else 1
    require(
        len(rest) - weights in (-1, 0),
        "expected scales and zero points after integer weights, then any peepholes",
    )

    def step(b: Builder, h: Value, c: Value, x: Value, *fixed: Value) -> list[Value]:
        *gates, new = split(b, b.add(projected(b, h, *fixed[:weights]), x), 1, [hidden] * 4)
        peepholes = split(b, fixed[-1], 0, [hidden] * 3) if fixed[weights:] else None

        def opened(index: int, cell: Value) -> Value:
            total = b.add(gates[index], b.mul(peepholes[index], cell)) if peepholes else gates[index]
            return _activated(b, total, gate, gate_parameters, clip)

        taken, new = opened(0, c), _activated(b, new, candidate, candidate_parameters, clip)
        c = b.add(b.mul(b.sub(1, taken) if coupled else opened(2, c), c), b.mul(taken, new))
        c = b.clip(c, -cell_clip, cell_clip) if cell_clip else c
        return [b.mul(opened(1, c), _activated(b, c, output, output_parameters, 0)), c]

    return _recurrence(b, step, x, [h, c], [r, *rest])
