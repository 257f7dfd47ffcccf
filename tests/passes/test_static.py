"""Static quantisation, against the float network in NumPy."""

import numpy as np
import pytest

import npusim
from npusim.errors import NpusimError
from npusim.ir import F16, I32, I64, Builder
from npusim.ir.traits import primitives
from npusim.ops import evaluate
from npusim.passes.fusion.regions import within_regions

SLIDE = {"strides": (1, 1), "dilations": (1, 1)}
FORMATS = {"int8:static": 0.06, "int16:static": 0.015}  # with the error that int8 weights and they allow


class Net(Builder):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def weights(self, *shape, size=1.0, name="w"):
        return self.constant((self.rng.standard_normal(shape) * size).astype(np.float32), name)

    def layer(self, x, filters, window=3, name="conv"):
        w = self.weights(filters, x.shape[1], window, window, size=(x.shape[1] * window**2) ** -0.5)
        with self.at(name):
            y = self.conv(x, w, pads=[window // 2] * 4, **SLIDE)
        return self.add(y, self.weights(filters, 1, 1, size=0.3))

    def dense(self, x, outputs):
        y = self.matmul(x, self.weights(x.shape[-1], outputs, size=x.shape[-1] ** -0.5))
        return self.add(y, self.weights(outputs, size=0.3))


def residual(b, x):
    x = b.relu(b.layer(x, 8, name="stem"))
    y = b.layer(b.clip(b.layer(x, 8), 0, 6), 8)
    y = b.batch_norm(y, *(b.abs(b.weights(8, 1, 1)) for _ in range(3)), b.constant(np.float32(2)))
    return b.dense(b.reshape(b.mean(b.relu(b.add(y, x)), axes=(2, 3)), shape=(1, 8)), 5)


def gated(b, x):
    x = b.silu(b.layer(x, 8))
    return b.mul(x, b.hard_sigmoid(b.layer(b.mean(x, axes=(2, 3)), 8, 1)))


def branches(b, x):
    place = {"window": (3, 3), "pads": (1, 1, 1, 1), **SLIDE}
    y = b.concat(b.pool(b.relu(b.layer(x, 4)), kind="max", **place), b.average_pool(x, **place), axis=1)
    y = b.resize(b.prelu(y, b.weights(7, 1, 1, size=0.2)), axes=(2, 3), sizes=(12, 12), mode="linear")
    return b.resize(b.layer(y, 4), axes=(2, 3), sizes=(24, 24))


def upsampling(b, x):
    y = b.conv_transpose(x, b.weights(3, 4, 4, 4, size=0.3), strides=(2, 2), pads=(1,) * 4, dilations=(1, 1))
    return b.leaky_relu(b.add(y, b.weights(4, 1, 1)), slope=0.1)


def encoder(b, x):
    q, k, v = (b.dense(x, 6) for _ in range(3))
    x = b.layer_norm(b.add(x, b.attention(q, k, v, scale=0.4, causal=True)), b.weights(6), b.weights(6))
    return b.rms_norm(b.add(x, b.dense(b.gelu(b.dense(x, 12)), 6)), b.weights(6))


def quotient(b, x):
    return b.div(x, b.sqrt(b.reduce(b.mul(x, x), kind="sum", axis=-1)))


def classifier(b, x):
    return b.log_softmax(b.dense(x, 10))


def network(body, shape=(1, 3, 6, 6)):
    b = Net()
    return b.build({"y": body(b, b.input("x", shape))})


def samples(graph, count=16, seed=1):
    rng = np.random.default_rng(seed)
    shape = graph.inputs["x"].shape
    return [{"x": rng.standard_normal(shape).astype(np.float32)} for _ in range(count)]


def error(program, graph, feeds):
    wanted = np.array([evaluate(graph, each)["y"] for each in feeds])
    actual = np.array([program.run(each).outputs["y"] for each in feeds])
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)


def quantised(graph, feeds, activations="int8:static", **options):
    return npusim.compile(graph, activations=activations, calibration=feeds, **options)


def float_steps(program):
    steps = [step for op in program.graph.ops for step in within_regions(op)]
    return [op.kind for op in steps if any(x.type.is_float for x in (*op.operands, *op.results))]


@pytest.mark.parametrize("activations", FORMATS)
@pytest.mark.parametrize("body", [residual, gated, branches, upsampling, encoder, quotient, classifier])
def test_a_network_is_integer_between_its_ends_and_close_to_float(body, activations):
    graph = network(body)
    feeds = samples(graph)
    program = quantised(graph, feeds, activations)
    assert error(program, graph, feeds) < FORMATS[activations]
    assert float_steps(program) == ["quantize_linear", "dequantize_linear"]


@pytest.mark.parametrize("activations", FORMATS)
@pytest.mark.parametrize("body", [residual, gated, upsampling, encoder])
def test_an_estimate_needs_no_samples(body, activations):
    graph = network(body)
    with_samples, without = (quantised(graph, feeds, activations) for feeds in (samples(graph, 2), None))
    assert with_samples.estimate().cycles == without.estimate().cycles


def test_a_convolution_with_its_bias_residual_and_clip_is_one_op():
    program = npusim.compile(network(residual), activations="int8:static")
    labels = [op.label for op in program.graph.ops if "conv" in op.label]
    assert labels[:2] == ["conv+add+requantize"] * 2 and len(labels) == 3
    assert labels[2].count("apply_scale") == 2 and labels[2].endswith("requantize")
    assert all(op.results[0].dtype is not I32 for op in program.graph.ops)


@pytest.mark.parametrize("rounding", ["single", "double", "float"])
def test_the_target_says_how_to_round_and_strict_mode_agrees(rounding):
    graph = network(residual)
    feeds = samples(graph, 4)
    program = quantised(graph, feeds, set={"types.requantise": rounding})
    assert {op.attrs["rounding"] for op in primitives(program.graph.ops) if op.kind == "apply_scale"} == {
        rounding
    }
    fast, strict = (program.run(feeds[0], strict=strict).outputs["y"] for strict in (False, True))
    assert np.array_equal(fast, strict)
    assert np.array_equal(fast, evaluate(program.graph, feeds[0], rounded=True)["y"])


def test_a_run_does_not_guess_ranges():
    graph = network(gated)
    with pytest.raises(NpusimError, match="--calibration"):
        npusim.compile(graph, activations="int8:static").run(samples(graph)[0])
    with pytest.raises(NpusimError, match="int8:static"):
        npusim.compile(graph, calibration=samples(graph))


def test_weights_by_layer():
    graph = network(residual)
    feeds = samples(graph)
    programs = [
        quantised(graph, feeds, weights=w) for w in ("int8:asym", {"*": "int4", "stem": "int8"}, "int4")
    ]
    errors, sizes = zip(*((error(each, graph, feeds), each.estimate().weight_bytes) for each in programs))
    assert errors[0] < errors[2] < 0.3 and sizes[0] > sizes[1] == sizes[2] + 8 * 27 // 2
    with pytest.raises(NpusimError, match="one scale.*int4:asym"):
        quantised(graph, feeds, weights="int4:g32")


def test_percentiles_resist_an_outlier():
    graph = network(lambda b, x: b.tanh(b.layer(x, 4, 1)), (1, 3, 64, 64))
    feeds = samples(graph)
    spoilt = [*feeds, {"x": np.where(np.arange(3 * 64 * 64).reshape(1, 3, 64, 64), feeds[0]["x"], 500)}]
    plain, robust = (
        error(quantised(graph, spoilt, f"int8:static:{m}"), graph, feeds) for m in ("minmax", "percentile")
    )
    assert robust < 0.04 and plain > 0.3


def test_a_channel_of_tiny_weights_keeps_its_bias():
    def body(b, x):
        w = b.constant(np.array([[1e-9, 1]] * 4, np.float32))
        return b.add(b.matmul(x, w), b.constant(np.array([3, 0], np.float32)))

    graph = network(body, (1, 4))
    feeds = samples(graph)
    assert quantised(graph, feeds).run(feeds[0]).outputs["y"][0, 0] == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("activations", FORMATS)
@pytest.mark.parametrize("padded_samples", [False, True])
@pytest.mark.parametrize("subtracted", [False, True])
def test_a_mask_hides_keys_whether_or_not_the_samples_had_padding(activations, padded_samples, subtracted):
    b = Net()
    x, mask = b.input("x", (1, 1, 8, 6)), b.input("mask", (1, 8), I64)
    added = b.mul(b.sub(1, b.cast(mask, to=x.dtype)), float(np.finfo(np.float32).min))
    q, k = b.dense(x, 6), b.dense(x, 6)
    if subtracted:
        scores = b.sub(b.mul(b.matmul(q, k, transpose_b=True), 0.4), b.neg(added))
        graph = b.build({"y": b.matmul(b.softmax(scores, axis=-1), x)})
    else:
        graph = b.build({"y": b.attention(q, k, x, added, scale=0.4)})
    whole, half = (
        [{**each, "mask": (np.arange(8) < n)[None] * 1} for each in samples(graph)] for n in (8, 3)
    )
    program = quantised(graph, half + whole if padded_samples else whole, activations)
    assert error(program, graph, half) < 0.1


CAUSAL = np.tri(6, dtype=bool)


def hiding(b, value):
    return b.constant(np.where(CAUSAL, 0, value).astype(np.float32))


def filled(b, scores, value):
    return b.select(b.constant(CAUSAL), scores, value)


MASKINGS = {
    "added": lambda b, x, scores: b.add(b.mul(scores, 0.4), hiding(b, -1e9)),
    "added to the sums": lambda b, x, scores: b.add(scores, hiding(b, -np.inf)),
    "added before a view": lambda b, x, scores: b.reshape(
        b.add(b.reshape(scores, shape=(3, 6, 6)), hiding(b, -1000)), shape=scores.shape
    ),
    "multiplied": lambda b, x, scores: b.add(b.mul(scores, b.add(hiding(b, -1), 1)), hiding(b, -1e4)),
    "filled and then scaled": lambda b, x, scores: b.div(filled(b, scores, -1e9), 2.5),
    "less their maximum": lambda b, x, scores: b.sub(
        masked := b.add(scores, hiding(b, -1e9)), b.reduce(masked, kind="max", axis=-1)
    ),
    "inside a learned bias": lambda b, x, scores: b.add(
        scores, b.max(filled(b, b.dense(x, 6), -1e38), -1e30)
    ),
}


@pytest.mark.parametrize("activations", FORMATS)
@pytest.mark.parametrize("masking", MASKINGS)
def test_hidden_scores_leave_the_codes_to_the_visible_ones(masking, activations):
    def body(b, x):
        scores = b.matmul(b.dense(x, 6), b.dense(x, 6), transpose_b=True)
        return b.matmul(b.softmax(MASKINGS[masking](b, x, scores), axis=-1), x)

    graph = network(body)
    feeds = samples(graph)
    assert error(quantised(graph, feeds, activations), graph, feeds) < FORMATS[activations]


def test_scores_that_share_their_codes_with_another_result_keep_their_range():
    def body(b, x):
        y = b.add(b.dense(x, 6), hiding(b, -200))
        return b.add(b.softmax(b.transpose(y, perm=(0, 1, 3, 2)), axis=-1), b.mul(y, 0.01))

    graph = network(body)
    feeds = samples(graph)
    assert error(quantised(graph, feeds, "int16:static"), graph, feeds) < 0.01


def test_sampling_at_computed_points_keeps_the_precision_of_its_codes():
    graph = network(
        lambda b, x: b.grid_sample(x, b.tanh(b.reshape(b.mul(x, 0.7), shape=(1, 32, 32, 2)))), (1, 2, 32, 32)
    )
    feeds = samples(graph, 4)
    assert error(quantised(graph, feeds, "int16:static:minmax"), graph, feeds) < 0.005


def test_a_query_that_sees_no_key_does_not_spoil_the_calibration():
    graph = network(lambda b, x: b.attention(b.dense(x, 6), x, x, scale=0.4, causal=True, shift=-1))
    feeds = samples(graph)
    actual, wanted = quantised(graph, feeds).run(feeds[0]).outputs["y"], evaluate(graph, feeds[0])["y"]
    assert np.abs(actual - wanted)[:, :, 1:].max() < 0.15


def test_outputs_of_different_sizes_are_joined_in_float():
    graph = network(lambda b, x: b.concat(b.mul(b.layer(x, 2), 300), b.sigmoid(b.layer(x, 2)), axis=1))
    feeds = samples(graph)
    scores = quantised(graph, feeds).run(feeds[0]).outputs["y"][:, 2:]
    assert np.abs(scores - evaluate(graph, feeds[0])["y"][:, 2:]).max() < 0.03


def test_a_half_model_keeps_its_interface():
    b = Net()
    x = b.input("x", (4, 8), F16)
    graph = b.build({"y": b.tanh(b.matmul(x, b.constant(np.eye(8, dtype=np.float16))))})
    feeds = samples(graph)
    program = quantised(graph, feeds)
    assert program.graph.outputs["y"].dtype is F16 and error(program, graph, feeds) < 0.03


@pytest.mark.parametrize("shape", [(6, 2, 4), (12, 4), (11, 4)])
def test_samples_may_be_stacked_or_joined_along_the_batch(shape, tmp_path):
    graph = network(lambda b, x: b.neg(x), (2, 4))
    values = np.linspace(0, 255, np.prod(shape)).reshape(shape)
    np.savez(tmp_path / "samples.npz", values)
    program = quantised(graph, tmp_path / "samples.npz")
    assert program.run({"x": [[0, 1, 200, 255], [7, 8, 9, 300]]}).outputs["y"].min() == -255


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ([], "no sample"),
        ([{"x": np.zeros((5, 5))}], r"\[5, 5\].*\[N, 4\]"),
        ([{"x": np.full((2, 4), np.nan)}], "NaN"),
    ],
)
def test_bad_samples_are_refused(feeds, message):
    with pytest.raises(NpusimError, match=message):
        quantised(network(lambda b, x: b.neg(x), (2, 4)), feeds)


def test_the_default_range_gives_up_a_long_tail_for_finer_steps():
    graph = network(lambda b, x: b.tanh(x), (1, 1 << 16))
    feeds = [{"x": np.random.default_rng(seed).standard_t(5, (1, 1 << 16))} for seed in range(4)]
    default, whole = (
        error(quantised(graph, feeds, f"int8:static{m}"), graph, feeds) for m in ("", ":minmax")
    )
    assert default < 0.9 * whole


@pytest.mark.parametrize(("activations", "kind"), [(None, "f32"), ("int8", "i8")])
@pytest.mark.parametrize(("weights", "most"), [("int8", 0.03), ("int4:asym", 0.2)])
def test_weights_apply_to_convolutions_without_calibration(weights, most, activations, kind):
    graph = network(lambda b, x: b.relu(b.layer(x, 64)), (1, 32, 6, 6))
    program = npusim.compile(graph, weights=weights, activations=activations)
    assert error(program, graph, samples(graph, 2)) < most
    assert {op.operands[0].dtype for op in primitives(program.graph.ops) if op.kind == "conv"} == {kind}
    codes = 64 * 32 * 9 * int(weights[3]) // 8
    assert codes <= program.estimate().weight_bytes < 1.15 * codes
    assert sum(op.dram_bytes for op in program.estimate().ops) < 64 * 32 * 9 * 4
    fast, strict = (program.run(samples(graph)[0], strict=strict).outputs["y"] for strict in (False, True))
    assert np.array_equal(fast, strict)


def test_convolutions_say_that_they_take_no_groups():
    changes = npusim.compile(network(residual), weights="int4:g32").lowered.changes
    assert any("convolutions keep their weights" in change for change in changes)
