"""Loop, Scan and sequences beside ONNX Runtime, and the timing of long loops."""

import pytest

import npusim
from npusim import NpusimError
from npusim.ir.text import from_text, to_text
from npusim.passes import lower
from npusim.target import load_target
from npusim.testing import assert_verified
from tests.frontends.onnx.models import assert_close, compiled, normal, onnx_runtime, parsed, run

X = normal(4, 6)
CONSTANTS = {
    "w": normal(6, 6) / 3,
    "yes": True,
    "zero": 0,
    "one": 1,
    "three": 3,
    "first": [0],
    "endless": 2**63 - 1,
}
HEAD = "body = b (int64 i, bool c, float[?, ?] s) => (bool d, float[?, ?] t, float[?, ?] row)"


def model_of(nodes, outputs="y, z", **constants):
    return parsed(f"g (float[4, 6] x) => ({outputs}) {{ {nodes} }}", **CONSTANTS | constants)


def repeating(trips, step="p = MatMul(s, w) t = Tanh(p)"):
    return model_of(f"[l] y, z = Loop<{HEAD} {{ d = Identity(c) {step} row = Neg(t) }}>(n, yes, x)", n=trips)


INNER = "Loop<body = k (int64 j, bool e, float[?, ?] u) => (bool f, float[?, ?] v) { f = Identity(e) v = Sin(u) }>"
ROLLED = {
    "a state": repeating(37),
    "the trip as an index": repeating(4, "r = Gather(x, i) t = Add(s, r)"),
    "a loop inside": repeating(5, f'q = {INNER}(three, "", s) t = MatMul(q, w)'),
    "scanned backwards": model_of(
        """y, z = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
        scan_output_directions = [1], body = b (float[4] s, float[4] r) => (float[4] t, float[4] o) {
        t = Add(s, r) o = Mul(t, r) }>(start, x)""",
        start=normal(4),
    ),
}
UNROLLED = {
    "a state that grows": model_of(
        f"y, z = Loop<{HEAD} {{ d = Identity(c) t = Concat<axis = 0>(s, x) row = Abs(x) }}>(three, yes, x)"
    ),
    "a condition on the trip": model_of(
        f"y, z = Loop<{HEAD} {{ d = Less(i, three) t = Sin(s) row = Abs(s) }}>(endless, yes, x)"
    ),
    "a trip count from the trip": repeating(4, f't = {INNER}(i, "", s)'),
    "a sequence": model_of(
        """e = SequenceEmpty() parts = SplitToSequence<keepdims = 0>(x) n = SequenceLength(parts)
        all = Loop<body = b (int64 i, bool c, seq(float[6]) s) => (bool d, seq(float[6]) t) {
            d = Identity(c) r = SequenceAt(parts, i) p = MatMul(r, w) t = SequenceInsert(s, p, zero) }>(n, yes, e)
        fewer = SequenceErase(all, one) y = ConcatFromSequence<axis = -1, new_axis = 1>(fewer)
        pair = SequenceConstruct(x, w)
        each = SequenceMap<body = m (float[?, 6] a) => (float[?, 6] o) { o = Relu(a) }>(pair)
        z = ConcatFromSequence<axis = 0>(each)"""
    ),
}


@pytest.mark.parametrize("name", ROLLED | UNROLLED)
def test_like_onnx_runtime(name):
    model = (ROLLED | UNROLLED)[name]
    expected, graph = onnx_runtime(model, {"x": X}), npusim.load(model)
    assert ("l" in [op.name for op in graph.ops] or name == "scanned backwards") == (name in ROLLED)
    for passes, strict in ((None, False), (None, True), ([], False)):
        assert_close(
            list(npusim.compile(graph, passes=passes).run({"x": X}, strict=strict).outputs.values()), expected
        )


def test_a_loop_of_no_trips_gives_its_states():
    y, z = run(repeating(0), {"x": X})
    assert (y.tolist(), z.shape) == (X.tolist(), (0, 4, 6))


def test_a_loop_verifies_and_survives_the_text_form():
    graph = npusim.load(ROLLED["a loop inside"])
    assert_verified(graph, weights="int8")
    assert to_text(from_text(to_text(graph))) == to_text(graph)


def test_a_report_names_the_trip_and_the_node():
    rows = {row.name: row for row in compiled(repeating(3), {"x": X}).estimate().ops}
    assert {"l", "l/p"} <= set(rows["l/2/p"].sources)


@pytest.mark.parametrize("step", ["p = MatMul(s, w) t = Tanh(p)", "t = Sin(s)"])
def test_a_folded_loop_costs_what_its_trips_do(step):
    graph, target = npusim.load(repeating(700, step)), load_target()
    folded, whole = npusim.compile(graph).estimate(), npusim.Program(lower(graph, target), target).estimate()
    assert len(folded.ops) < len(whole.ops) / 5
    assert sum(row.macs for row in folded.ops) == sum(row.macs for row in whole.ops)
    assert folded.cycles == pytest.approx(whole.cycles, rel=0.02)


def test_a_loop_too_long_to_run_can_be_timed():
    program = compiled(repeating(1_100_000), {"x": X})
    assert sum(row.macs for row in program.estimate().ops) == 1_100_000 * 4 * 6 * 6
    with pytest.raises(NpusimError, match="loop 'l' unrolled, the graph is past the limit"):
        program.run({"x": X})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (repeating(3, "t = Det(s)"), "Det node 'l/0/t': this op is not supported"),
        (
            model_of(
                f"y, z = Loop<{HEAD} {{ m = ReduceMax(s) d = IsNaN(m) t = Sin(s) row = Abs(s) }}>(three, yes, x)"
            ),
            "Loop node 'y': its condition must be known at import, but depends on the values of 'x'",
        ),
        (
            model_of(f'v = {INNER}(n, "", w) s = Cast<to = 7>(v) y = Tile(x, s)', "y", n=10**7),
            "Tile node 'y': working out its input 'repeats' is past the limit",
        ),
        (model_of("y = SequenceConstruct(x)", "y"), "output 'y': it is a sequence"),
        (model_of("s = SequenceConstruct(x) y = Abs(s)", "y"), "its input 'x' must be a tensor"),
        (model_of("s = SequenceConstruct(x) y = SequenceAt(s, one)", "y"), "outside a sequence of 1 tensors"),
    ],
)
def test_what_cannot_be_resolved_is_refused(model, message):
    with pytest.raises(NpusimError, match=message):
        npusim.load(model)
