"""Recurrent layers, variables and subgraphs, over several runs, against LiteRT's reference kernels."""

import numpy as np
import pytest

import npusim
from tests.frontends.tflite.models import (
    RELU,
    TANH,
    Model,
    Tensor,
    assert_same,
    check,
    constant,
    evaluated,
    litert,
    saved,
)
from tests.guides import ROOT

BATCH, FEATURES, UNITS = 2, 12, 16


def variable(dtype, shape, scale=None, zero=0):
    return Tensor(dtype, shape, scale, zero, more={"isVariable": True})


def check_runs(m, folder, initial):
    """One run from the initial values, then three that pass their states on."""
    check(m, folder)
    path = saved(m, folder)
    theirs, graph = litert(path), npusim.load(path, states=True)
    states = [
        np.full(graph.inputs[name].shape, first, graph.inputs[name].dtype.numpy)
        for name, first in zip(graph.states, initial, strict=True)
    ]
    for feeds in [m.feeds() for _ in range(3)]:
        outputs = evaluated(graph, [*feeds, *states])
        assert_same(outputs[: -len(states)], theirs(feeds))
        states = outputs[-len(states) :]


def matrix(m, dtype, shape):
    if dtype == "float32":
        return constant(m.rng.normal(size=shape) / 3, dtype)
    return m.weights(dtype, shape, scale=m.rng.uniform(0.3, 0.7) / np.iinfo(dtype).max)


def lstm_inputs(m, scheme, features):
    """The weights, states and norms of one direction."""
    integer, weights = scheme == "int8", "float32" if scheme == "float" else "int8"
    width, first = 10 if "projection" in features else UNITS, "coupled" in features

    def gates(make, count=4, present=True):
        return [make() if present and gate >= first else None for gate in range(count)]

    def bias(size=UNITS):
        return (
            constant(m.rng.integers(-3000, 3000, size), scale=1e-4)
            if integer
            else matrix(m, "float32", (size,))
        )

    return [
        *gates(lambda: matrix(m, weights, (UNITS, FEATURES))),
        *gates(lambda: matrix(m, weights, (UNITS, width))),
        *gates(lambda: matrix(m, "int16" if integer else weights, (UNITS,)), 3, "peephole" in features),
        *gates(bias),
        *([matrix(m, weights, (width, UNITS)), bias(width)] if "projection" in features else [None, None]),
        variable("int8", (BATCH, width), 0.007, 4) if integer else variable("float32", (BATCH, width)),
        variable("int16", (BATCH, UNITS), 2**-11) if integer else variable("float32", (BATCH, UNITS)),
        *gates(lambda: matrix(m, "int16" if integer else "float32", (UNITS,)), 4, "norm" in features),
    ]


@pytest.mark.parametrize("scheme", ["float", "dynamic", "int8"])
@pytest.mark.parametrize(
    ("shape", "features", "options"),
    [
        ((BATCH, 3, FEATURES), "", {"cellClip": 0.7, "asymmetricQuantizeInputs": True}),
        ((3, BATCH, FEATURES), "coupled peephole", {"timeMajor": True}),
        ((BATCH, FEATURES), "peephole projection norm", {"projClip": 0.4}),
        ((BATCH, 2, FEATURES), "coupled projection norm", {}),
    ],
)
def test_lstm(tmp_path, scheme, shape, features, options):
    m, integer = Model(), scheme == "int8"
    inputs = lstm_inputs(m, scheme, features)
    inner = [
        *(Tensor("int16", (1,), 3e-4 + gate * 1e-5) for gate in range(4)),
        Tensor("int8", (1,), 0.003 if "projection" in features else 0.007, 4),
    ]
    x, kind = m.codes("int8" if integer else "float32", shape), "UNIDIRECTIONAL_SEQUENCE_LSTM"
    m.op(
        kind if len(shape) == 3 else "LSTM",
        [x, *inputs],
        inputs[17].like(),
        inner * integer,
        fusedActivationFunction=TANH,
        **options,
    )
    check_runs(m, tmp_path, [4 * integer, 0])


@pytest.mark.parametrize("merge", [False, True])
def test_bidirectional_lstm(tmp_path, merge):
    """LiteRT reads the wrong states where a batch comes first and outputs are merged."""
    m = Model()
    forward, backward = (lstm_inputs(m, "float", features) for features in ("peephole", ""))
    inputs = [
        Tensor(shape=(BATCH, BATCH, FEATURES)),
        *forward[:17],
        *backward[:17],
        *forward[17:19],
        *backward[17:19],
    ]
    outputs = [Tensor() for _ in range(2 - merge)]
    options = {"fusedActivationFunction": TANH, "mergeOutputs": merge, "timeMajor": merge}
    m.op("BIDIRECTIONAL_SEQUENCE_LSTM", [*inputs, *[None] * 9], outputs, **options)
    check_runs(m, tmp_path, [0] * 4)


@pytest.mark.parametrize("weights", ["float32", "int8"])
@pytest.mark.parametrize(
    ("kind", "shape"), [("RNN", (BATCH, FEATURES)), ("UNIDIRECTIONAL_SEQUENCE_RNN", (BATCH, 4, FEATURES))]
)
def test_rnn(tmp_path, weights, kind, shape):
    m = Model()
    inputs = [
        matrix(m, weights, (UNITS, FEATURES)),
        matrix(m, weights, (UNITS, UNITS)),
        matrix(m, "float32", (UNITS,)),
    ]
    m.op(
        kind,
        [Tensor(shape=shape), *inputs, variable("float32", (BATCH, UNITS))],
        Tensor(),
        fusedActivationFunction=TANH,
    )
    check_runs(m, tmp_path, [0])


@pytest.mark.parametrize(
    ("dtype", "weights"), [("float32", "float32"), ("float32", "int8"), ("int8", "int8")]
)
def test_svdf(tmp_path, dtype, weights):
    m, integer = Model(), dtype == "int8"
    inputs = [
        m.codes(dtype, (BATCH, FEATURES)),
        matrix(m, weights, (2 * UNITS, FEATURES)),
        matrix(m, "int16" if integer else weights, (2 * UNITS, 3)),
        m.weights("int32" if integer else dtype, (UNITS,)),
        variable("int16", (BATCH, 6 * UNITS), 1e-3) if integer else variable(dtype, (BATCH, 6 * UNITS)),
    ]
    m.op("SVDF", inputs, m.codes(dtype), rank=2, fusedActivationFunction=RELU)
    check_runs(m, tmp_path, [0])


def test_the_manuals_loop_carries_states_in_place(tmp_path):
    m = Model()
    inputs, x = lstm_inputs(m, "int8", ""), m.codes("int8", (BATCH, 2, FEATURES))
    y, inner = inputs[17].like(), [inputs[17].like() for _ in range(5)]
    x.name, y.name = "xy"
    m.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *inputs], y, inner, fusedActivationFunction=TANH)
    path, frames = saved(m, tmp_path), [m.feeds()[0] for _ in range(3)]
    code = (ROOT / "docs" / "tflite.md").read_text("utf-8").split("## Variables")[1].split("```")[1]
    names = {"npusim": npusim, "np": np, "frames": frames}
    exec(code.removeprefix("python").replace("model.tflite", path.as_posix()), names)
    theirs = litert(path)
    assert_same([names["y"]], [theirs([frame]) for frame in frames][-1])


def test_a_streaming_buffer(tmp_path):
    m, start = Model(), Model()
    handles = [graph.op("VAR_HANDLE", [], Tensor("resource"), sharedName="history") for graph in (m, start)]
    start.op("ASSIGN_VARIABLE", [handles[1], constant(np.full((3, 4), 2), "float32")], [])
    m.op("CALL_ONCE", [], [], initSubgraphIndex=m.calls(start))
    window = m.op(
        "CONCATENATION",
        [m.op("READ_VARIABLE", [handles[0]], Tensor(shape=(3, 4))), Tensor(shape=(1, 4))],
        Tensor(),
    )
    m.op("ASSIGN_VARIABLE", [handles[0], m.op("SLICE", [window, [1, 0], [3, 4]], Tensor())], [])
    m.op("SUM", [window, 0], Tensor())
    check_runs(m, tmp_path, [2])
    assert npusim.load(saved(m, tmp_path), states=True).states == {"history": "history.next"}


def squaring_loop(limit):
    m, condition, body = Model(), Model(), Model()
    for graph in (condition, body):
        graph.inputs = [Tensor("int32"), Tensor(shape=(5,))]
    condition.op("LESS", [condition.inputs[0], limit], Tensor("bool"))
    body.op("ADD", [body.inputs[0], 1], Tensor("int32"))
    body.op("SQUARE", [body.inputs[1]], Tensor(shape=(5,)))
    options = {"condSubgraphIndex": m.calls(condition), "bodySubgraphIndex": m.calls(body)}
    m.op("WHILE", [0, Tensor(shape=(5,))], [Tensor("int32"), Tensor(shape=(5,))], **options)
    return m


def test_a_counted_loop_is_unrolled(tmp_path):
    assert [op.kind for op in check(squaring_loop(3), tmp_path).ops] == ["mul"] * 3


def test_a_long_loop_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("npusim.frontends.control.MAX_LOOP_STEPS", 2)
    with pytest.raises(npusim.NpusimError, match="WHILE op .* past the limit of 2 steps"):
        npusim.load(saved(squaring_loop(3), tmp_path))


@pytest.mark.parametrize("holds", [True, False])
@pytest.mark.parametrize("known", [True, False])
def test_branches(tmp_path, holds, known):
    m, sides = Model(), [Model(), Model()]
    for side, kind in zip(sides, ("SQUARE", "NEG")):
        side.op(kind, [Tensor(shape=(5,))], Tensor(shape=(5,)))
    condition = constant([holds], "bool") if known else Tensor("bool", (1,), values=[holds])
    m.op(
        "IF",
        [condition, Tensor(shape=(5,))],
        Tensor(shape=(5,)),
        thenSubgraphIndex=m.calls(sides[0]),
        elseSubgraphIndex=m.calls(sides[1]),
    )
    assert len(check(m, tmp_path).ops) == (1 if known else 4)


def test_a_composite_is_its_decomposition(tmp_path):
    m, inner = Model(), Model()
    inner.op("SUB", [Tensor(shape=(5,)), Tensor(shape=(5,))], Tensor(shape=(5,)))
    options = {
        "name": "odml.difference",
        "decompositionSubgraphIndex": m.calls(inner),
        "compositeAttributes": [],
    }
    m.op("STABLEHLO_COMPOSITE", [Tensor(shape=(5,)), Tensor(shape=(5,))], Tensor(shape=(5,)), **options)
    check(m, tmp_path)
