"""Recurrent layers: their directions, layouts and lengths. The steps themselves are composites."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, Literal, TypedDict, Unpack, get_args

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import plus
from npusim.frontends.onnx.registry import Floats, Strings, converts
from npusim.ir import I64, Value, require
from npusim.ops.elements import gathered, places, reversed_prefixes
from npusim.ops.idioms import reshaped
from npusim.ops.layout import along, broadcast, flipped, joined, padded, split, transposed, unsqueezed
from npusim.ops.recurrent import Activation, projected


class Layer(TypedDict, total=False):
    direction: Literal["forward", "reverse", "bidirectional"]
    layout: bool
    hidden_size: int
    clip: float
    activations: Strings
    activation_alpha: Floats
    activation_beta: Floats


_ACTIVATIONS = {kind.replace("_", ""): kind for kind in get_args(Activation)}
# The alpha and beta of the functions that have them, where the node lists too few.
_DEFAULTS = {"leaky_relu": (0.01,), "elu": (1.0,), "thresholded_relu": (1.0,), "hard_sigmoid": (0.2, 0.5)}
_DEFAULTS |= {"affine": (1.0, 0.0), "scaled_tanh": (1.0, 1.0)}

_Own = Callable[[Value], Value]  # picks one direction's part of an operand
# Runs one direction from the input, the initial states and the attributes, and gives the composite's results.
_Run = Callable[[_Own, Value, list[Value], dict[str, Any]], Sequence[Value]]


def _attributes(layer: Layer, roles: Sequence[str], directions: int) -> list[dict[str, Any]]:
    """Those of each direction's composite, whose activation functions have these `roles`."""
    names, given = (
        layer.get("activations", ()),
        (layer.get("activation_alpha", ()), layer.get("activation_beta", ())),
    )
    require(
        not names or len(names) >= len(roles) * directions,
        f"expected {len(roles)} activations for each direction",
    )
    attributes: list[dict[str, Any]] = [{"clip": layer.get("clip", 0.0)} for _ in range(directions)]
    unused = list(map(iter, given))
    for name, (direction, role) in zip(names, product(range(directions), roles)):
        require(name.lower() in _ACTIVATIONS, f"its activation {name!r} is not supported")
        kind = attributes[direction][role] = _ACTIVATIONS[name.lower()]
        attributes[direction][f"{role}_parameters"] = tuple(map(next, unused, _DEFAULTS.get(kind, ())))
    return attributes


def _layer(
    b: NodeBuilder,
    run: _Run,
    roles: Sequence[str],
    x: Value,
    hidden: int,
    lengths: Value | None,
    initial: Sequence[Value | None],
    layer: Layer,
) -> list[Value]:
    """Every output, then the last states."""
    require(layer.get("hidden_size", hidden) == hidden, f"its weights are for a hidden_size of {hidden}")
    backwards = {"forward": [False], "reverse": [True]}.get(layer.get("direction", "forward"), [False, True])
    swap = (1, 0, 2) if layer.get("layout") else (0, 1, 2)
    x, given = transposed(b, x, swap), [state and transposed(b, state, swap) for state in initial]
    steps, batch, _ = x.shape
    if lengths and (known := lengths.small()) is not None and (known == steps).all():
        lengths = None

    def turned(x: Value, backward: bool) -> Value:
        if not backward:
            return x
        return reversed_prefixes(b, x, lengths, 0, 1) if lengths else flipped(b, x, 0)

    results = []
    for index, (backward, attributes) in enumerate(zip(backwards, _attributes(layer, roles, len(backwards)))):

        def own(operand: Value, index: int = index) -> Value:
            require(
                operand.shape[0] == len(backwards), f"{operand.type} must have an entry for each direction"
            )
            return gathered(b, operand, b.scalar(index, I64), 0)

        zeros = broadcast(b, b.scalar(0, x.dtype), (batch, hidden))
        found = run(own, turned(x, backward), [own(state) if state else zeros for state in given], attributes)
        last, every = found[: len(given)], found[len(given) :]
        y = turned(every[0], backward)
        if lengths:  # the steps past a sequence's end have run, and count for nothing
            ends = along(b, b.convert(lengths, I64), 1, 3)
            y = b.select(b.lt(places(b, y.shape, 0), ends), y, 0)
            at = broadcast(b, b.sub(ends, 1), (1, batch, hidden))
            last = [b.select(b.lt(0, ends), b.gather_elements(states, at), 0) for states in every]
        results.append([unsqueezed(b, y, [1]), *(reshaped(b, state, (1, batch, hidden)) for state in last)])
    y, *final = (joined(b, parts, -3) for parts in zip(*results))
    return [
        transposed(b, y, (2, 0, 1, 3)) if layer.get("layout") else y,
        *(transposed(b, x, swap) for x in final),
    ]


def _both(b: NodeBuilder, biases: Value) -> Value:
    """The input's bias and the recurrent one, as one."""
    return b.add(*split(b, biases, 0, [biases.shape[0] // 2] * 2))


@converts("RNN")
def rnn(
    b: NodeBuilder,
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **layer: Unpack[Layer],
) -> list[Value]:
    def run(own: _Own, x: Value, states: list[Value], attributes: dict[str, Any]) -> Sequence[Value]:
        x = plus(b, projected(b, x, own(w)), biases and _both(b, own(biases)))
        return b.emit("rnn", [x, *states, own(r)], attributes).results

    return _layer(b, run, ["activation"], x, r.shape[2], lengths, [h], layer)


@converts("GRU")
def gru(
    b: NodeBuilder,
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: bool = False,
    **layer: Unpack[Layer],
) -> list[Value]:
    hidden = r.shape[2]

    def run(own: _Own, x: Value, states: list[Value], attributes: dict[str, Any]) -> Sequence[Value]:
        bias, late = biases and own(biases), [b.scalar(0, x.dtype)] * linear_before_reset
        if bias and late:
            bias, *late = split(b, bias, 0, (5 * hidden, hidden))
            bias = padded(b, bias, 0, 0, hidden)
        x = plus(b, projected(b, x, own(w)), bias and _both(b, bias))
        return b.emit("gru", [x, *states, own(r), *late], attributes).results

    return _layer(b, run, ["gate", "candidate"], x, hidden, lengths, [h], layer)


@converts("LSTM", "com.microsoft.DynamicQuantizeLSTM")
def lstm(
    b: NodeBuilder,
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *quantisation: Value,
    input_forget: bool = False,
    **layer: Unpack[Layer],
) -> list[Value]:
    require(
        len(quantisation) == 4 * (not w.type.is_float),
        "integer weights, and only those, need scales and zero points",
    )

    def run(own: _Own, x: Value, states: list[Value], attributes: dict[str, Any]) -> Sequence[Value]:
        x = plus(b, projected(b, x, *map(own, (w, *quantisation[:2]))), biases and _both(b, own(biases)))
        fixed = map(own, filter(None, (r, *quantisation[2:], peepholes)))
        return b.emit("lstm", [x, *states, *fixed], {**attributes, "coupled": input_forget}).results

    hidden = r.shape[1 if quantisation else 2]
    return _layer(b, run, ["gate", "candidate", "output"], x, hidden, lengths, [h, c], layer)
