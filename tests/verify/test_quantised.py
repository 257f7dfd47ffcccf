"""Static quantisation by ONNX Runtime and by our own passes: right ones pass, and planted faults are named."""

import gc
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import npusim
from benchmarks import quantised
from benchmarks.quantised import SCHEMES, Network, changed, error, outputs, samples_for, small_cnn
from benchmarks.verify_quantised import OWN, drawn_verdicts, with_wrong_integer
from npusim.ir import Builder
from npusim.testing import assert_same_values, assert_verified
from npusim.verify import verify
from npusim.verify.integer.shadow import Anchor

MODEL = small_cnn()
UNSEEN, *SAMPLES = samples_for(MODEL, np.random.default_rng(0), 9)
SOURCE = npusim.load(MODEL)


@cache
def theirs(scheme="qdq-channel"):
    return quantised.quantised(MODEL, SAMPLES, scheme)


@cache
def ours(index=0):
    return npusim.compile(SOURCE, calibration=SAMPLES, **OWN[index]).graph


def checked(model, source=SOURCE, **options):
    return verify(source, npusim.load(model), with_cycles=False, **options)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_onnx_runtimes_quantiser_raises_no_alarm(scheme):
    verdict = checked(theirs(scheme))
    assert verdict.ok and verdict.losses
    assert 0 < verdict.outputs["gemm12_out"] < 0.05


@pytest.mark.parametrize("index", range(len(OWN)))
def test_our_own_integer_network_passes_as_a_second_model(index):
    assert_verified(SOURCE, ours(index))


def test_no_tensor_waits_for_the_garbage_collector():
    """The command seldom collects, so a cycle would keep every layer's tensors."""
    lowered = npusim.load(theirs())
    gc.collect()
    gc.disable()
    try:
        assert verify(SOURCE, lowered, inputs=UNSEEN, with_cycles=False).ok
        assert not any(type(x) is Anchor for x in gc.get_objects())
    finally:
        gc.enable()


def test_our_own_passes_are_checked_on_the_first_sample():
    verdict = assert_verified(SOURCE, calibration=SAMPLES, **OWN[0])
    assert {"static", "fixed_point", "kernel"} <= {stage.name for stage in verdict.stages}
    assert len(verdict.layers) >= 6 and max(layer.accumulated for layer in verdict.layers) < 0.1


def test_three_taps_of_a_cubic_resize_are_not_taken_for_the_result():
    b = Builder()
    graph = b.build({"y": b.resize(b.input("x", (1, 4, 6, 6)), axes=(2, 3), sizes=(12, 12), mode="cubic")})
    samples = [{"x": x} for x in np.random.default_rng(0).normal(size=(8, 1, 4, 6, 6)).astype(np.float32)]
    assert_verified(graph, activations="int8:static", calibration=samples)


@pytest.mark.parametrize("scheme", ["qdq", "operators"])
@pytest.mark.parametrize(
    "layers",
    [
        lambda net: net.relu6(net.node("Mul", net.dense("x", 24), net.constant(5))),
        lambda net: net.node("Sigmoid", net.node("Mul", "x", net.constant(12))),
        lambda net: net.node("Softmax", net.dense("x", 500)),
        lambda net: net.node(
            "LayerNormalization", net.dense("x", 24), net.weights(24, mean=1), net.weights(24)
        ),
    ],
    ids=["ReLU6 in the range", "saturated sigmoid", "flat softmax", "bias and gamma"],
)
def test_what_a_quantiser_absorbs_is_no_fault(layers, scheme):
    net = Network(rng := np.random.default_rng(0), (4, 32))
    model = net.model(layers(net))
    assert checked(quantised.quantised(model, samples_for(model, rng, 8), scheme), npusim.load(model)).ok


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(636, id="a scale that is fitted through inner roundings"),
        pytest.param(1035, id="a scale that is fitted through uncertain weights"),
        pytest.param(837, id="a table that is nearly a line, with too few codes to fit"),
        pytest.param(1416, id="int4 weights with two to a channel"),
        pytest.param(4347, id="one tensor of codes for a value and for its double"),
        pytest.param(1999, id="a ReLU in the range of a concatenated input"),
    ],
)
def test_a_drawn_model_with_a_rare_trait_raises_no_alarm(seed):
    assert [verdict.fault for _, verdict in drawn_verdicts(seed) if not verdict.ok] == []


def test_a_clip_that_onnx_runtime_leaves_out_is_a_fault_although_the_output_is_near():
    net = Network(rng := np.random.default_rng(0), (4, 32))
    shifted = net.node("Add", "x", net.constant(2))
    model = net.model(net.node("Add", net.relu6(shifted), shifted))
    samples = samples_for(model, rng, 8)
    lowered = quantised.quantised(model, samples, "operators")
    (last,) = [node for node in lowered.graph.node if node.name == "add2_quant"]
    if last.input[0] != last.input[3]:
        pytest.skip("this ONNX Runtime keeps the clip")
    lowest = min(samples, key=lambda feeds: feeds["x"].min())
    assert error(outputs(lowered, lowest), outputs(model, lowest)) < 0.05
    assert "clip1" in checked(lowered, npusim.load(model), inputs=lowest).fault.sources


@pytest.mark.parametrize("inputs", [None, UNSEEN], ids=["drawn", "given"])
@pytest.mark.parametrize(
    ("name", "change", "source", "harm"),
    [
        ("x_scale", lambda x: x * 100, "x", "leaves its tensor only"),
        ("x_scale", lambda x: x / 100, "x", "clips"),
        ("conv4_out_scale", lambda x: x * 256, "conv4", "leaves its tensor only"),
        ("gemm12_out_scale", lambda x: x / 16, "gemm12", "clips"),
        ("gemm12_out_zero_point", lambda x: 127, "gemm12", "clips"),
    ],
)
def test_a_bad_range_is_named_with_one_that_would_do(name, change, source, harm, inputs):
    fault = checked(changed(theirs(), name, change), inputs=inputs).fault
    assert (fault.cause, fault.sources[0]) == ("range", source)
    assert fault.op == name.removesuffix("_scale").removesuffix("_zero_point") + "_QuantizeLinear"
    assert harm in fault.reason and "would do" in fault.reason


def test_a_destroyed_input_is_a_fault_although_the_output_hides_it():
    net = Network(rng := np.random.default_rng(0), (1, 3, 16, 16))
    model = net.model(net.node("Add", net.conv(net.conv("x", 8), 8), net.constant(np.full(16, 500))))
    right = quantised.quantised(model, samples_for(model, rng, 8), "qdq")
    verdict = checked(changed(right, "x_scale", lambda x: x * 100), npusim.load(model))
    assert verdict.fault.op == "x_QuantizeLinear" and max(verdict.outputs.values()) < 0.02


def residual_network():
    """Two blocks whose tensors all have one shape. The first adds little to the output."""
    net = Network(np.random.default_rng(0), (1, 8, 8, 8))
    x = net.node("Relu", net.conv("x", 8))
    for gain in (0.003, 0.5):
        branch = net.conv(net.node("Relu", net.conv(x, 8)), 8)
        x = net.node("Relu", net.node("Add", net.node("Mul", branch, net.constant(gain)), x))
    return net.model(net.conv(x, 8))


@pytest.mark.parametrize("node", ["relu3", "mul5", "relu9", "mul11"])
def test_an_erased_tensor_is_the_only_fault_although_what_follows_equals_its_operands(node):
    model = residual_network()
    unseen, *samples = samples_for(model, np.random.default_rng(0), 9)
    wrong = changed(quantised.quantised(model, samples, "qdq"), f"{node}_out_scale", lambda x: x * 1024)
    (fault,) = checked(wrong, npusim.load(model), inputs=unseen).faults
    assert fault.cause == "range" and node in fault.sources


def test_a_zero_point_that_clips_only_the_winning_logit_is_a_fault():
    net = Network(rng := np.random.default_rng(0), (1, 16))
    bias = np.where(np.arange(4000) == 7, 3, -8)
    model = net.model(net.node("Add", net.dense("x", 4000), net.constant(bias)))
    unseen, *samples = samples_for(model, rng, 9)
    right, source = quantised.quantised(model, samples, "qdq"), npusim.load(model)
    wrong = changed(right, "add1_out_zero_point", lambda x: 127)
    assert checked(right, source, inputs=unseen).ok
    assert "add1" in checked(wrong, source, inputs=unseen).fault.sources


def test_the_range_that_is_proposed_does_do():
    fault = checked(changed(theirs(), "gemm12_out_scale", lambda x: x / 16), inputs=UNSEEN).fault
    scale = float(fault.reason.split("for which the scale ")[1].split()[0])
    zero = int(fault.reason.split(" would do")[0].split()[-1])
    mended = changed(
        changed(theirs(), "gemm12_out_scale", lambda x: scale), "gemm12_out_zero_point", lambda x: zero
    )
    assert error(outputs(mended, UNSEEN), outputs(MODEL, UNSEEN)) < 0.03


def test_inputs_are_drawn_to_suit_a_model_of_pixels():
    pixels = [{"x": np.clip(128 + 50 * sample["x"], 0, 255)} for sample in SAMPLES]
    model = quantised.quantised(MODEL, pixels, "qdq")
    assert checked(model).ok and checked(model).outputs["gemm12_out"] < 0.1
    assert checked(model, inputs=UNSEEN).fault.cause == "range"


@pytest.mark.parametrize("scheme", ["qdq-channel", "operators-channel"])
@pytest.mark.parametrize(
    ("name", "change", "node"),
    [
        ("c2_scale", lambda x: x * 1.1, "conv2"),
        ("c2_zero_point", lambda x: x + 7, "conv2"),
        ("c6_quantized", lambda x: x.transpose(1, 0, 2, 3), "conv4"),
        ("c9_quantized", lambda x: x * 0, "conv7"),
    ],
)
def test_wrong_weights_are_one_fault_of_their_node(scheme, name, change, node):
    (fault,) = checked(changed(theirs(scheme), name, change)).faults
    assert fault.cause == "values" and node in fault.sources and fault.op.startswith(node)


def test_weights_that_their_scale_erases_are_a_fault():
    model = changed(
        changed(theirs("qdq"), "c10_scale", lambda x: x * 32), "c10_quantized", lambda x: np.rint(x / 32)
    )
    (fault,) = checked(model).faults
    assert (fault.cause, fault.op) == ("range", "gemm12") and "'c10'" in fault.reason


def test_a_dequantiser_with_a_scale_of_its_own_is_named():
    model = changed(theirs(), "x_scale", lambda x: x)
    model.graph.initializer.append(numpy_helper.from_array(np.float32(0.05), "other"))
    next(node for node in model.graph.node if node.name == "x_DequantizeLinear").input[1] = "other"
    (fault,) = checked(model).faults
    assert fault.op == "x_DequantizeLinear" and "reads them with the scale 0.05" in fault.reason


def test_independent_faults_are_all_reported():
    model = changed(changed(theirs(), "c0_scale", lambda x: x * 0.8), "c8_scale", lambda x: x * 0.8)
    verdict = checked(changed(model, "gemm12_out_zero_point", lambda x: 127), inputs=UNSEEN)
    assert [fault.sources[0] for fault in verdict.faults] == ["conv0", "conv7", "gemm12"]


def test_a_wrong_multiplier_shift_zero_point_or_table_is_caught():
    def run(graph):
        return list(npusim.compile(graph, passes=[]).run(UNSEEN).outputs.values())

    clean, rng = run(ours()), np.random.default_rng(0)
    mutants = [with_wrong_integer(ours(), rng) for _ in range(10)]
    harmful = [
        each for each in mutants if error(run(each[1]), clean) > 3 * error(clean, outputs(MODEL, UNSEEN))
    ]
    assert len(harmful) >= 5
    assert not [what for what, wrong in harmful if verify(SOURCE, wrong, inputs=UNSEEN, with_cycles=False).ok]


def test_a_budget_in_codes_covers_a_short_multiplier():
    model = changed(theirs("operators"), "c8_scale", lambda x: x * 1.03)
    node, amount = checked(model).fault.allowance.split("=")
    assert (
        node == "conv7"
        and checked(model, allow={node: amount}).ok
        and checked(model, allow={"conv": amount}).ok
    )
    assert not checked(model, allow={"conv0": amount}).ok


def test_the_assertion_takes_a_quantised_rewrite_if_it_is_declared():
    assert_same_values(SOURCE, npusim.load(theirs()), lossy=True)
    with pytest.raises(AssertionError):
        assert_same_values(SOURCE, npusim.load(theirs()))


def deployed(scheme, channels_last):
    """Without the quantiser of its input and the dequantiser of its output, as a chip takes it."""
    model = changed(theirs(scheme), "x_scale", lambda x: x)
    first = next(node for node in model.graph.node if node.input[0] == "x")
    last, graph = model.graph.node[-1], model.graph
    dtype = next(x.data_type for x in graph.initializer if x.name == "x_zero_point")
    graph.input[0].CopyFrom(
        helper.make_tensor_value_info("image", dtype, [1, 16, 16, 3] if channels_last else [1, 3, 16, 16])
    )
    graph.output[0].CopyFrom(helper.make_tensor_value_info(last.input[0], dtype, [1, 40]))
    order = [0, 3, 1, 2] if channels_last else [0, 1, 2, 3]
    first.CopyFrom(helper.make_node("Transpose", ["image"], first.output, perm=order))
    graph.node.remove(last)
    return model


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("scheme", ["qdq", "operators"])
def test_a_lowering_may_take_and_give_codes_in_another_layout(scheme, channels_last):
    model = deployed(scheme, channels_last)
    verdict = checked(model)
    assert verdict.ok and verdict.outputs["gemm12_out"] < 0.05 and len(verdict.notes) == 2
    assert "conv0" in checked(changed(model, "c0_quantized", lambda x: x[:, ::-1])).fault.sources


def test_scales_that_no_file_states_come_from_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "float.onnx")
    onnx.save(deployed("operators", True), "chip.onnx")
    assert cli("lower", "chip.onnx", "--passes", "none", "-o", "chip.mlir").code == 0
    code, _, message = cli("verify", "float.onnx", "chip.mlir")
    assert code == 2 and "--scale image=SCALE,ZERO" in message
    stated = {x.name: numpy_helper.to_array(x) for x in theirs("operators").graph.initializer}
    ends = {"image": "x", "gemm12_out_quantized": "gemm12_out"}
    scales = [f"--scale={end}={stated[f'{x}_scale']},{stated[f'{x}_zero_point']}" for end, x in ends.items()]
    assert cli("verify", "float.onnx", "chip.mlir", *scales).code == 0


def test_a_fault_is_reduced_to_two_pieces_that_show_it_again(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "float.onnx")
    onnx.save(changed(theirs("operators"), "c6_scale", lambda x: x * 1.2), "wrong.onnx")
    assert cli("verify", "float.onnx", "wrong.onnx", "--reduce", "r.mlir", "--html", "page.html").code == 1
    assert [op.kind for op in npusim.load("r.mlir").ops] == ["conv", "add"]
    assert cli("verify", "r.mlir", "r.lowered.mlir", "--input", "r.npz").code == 1
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert '"the fault"' in page and "gemm12_quant" in page


def test_expect_can_allow_a_difference_in_codes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", **UNSEEN)
    onnx.save(theirs(), "q.onnx")
    onnx.save(MODEL, "float.onnx")
    (step,) = (numpy_helper.to_array(x) for x in theirs().graph.initializer if x.name == "gemm12_out_scale")
    cli("run", "q.onnx", "--input", "x.npz", "--output", "y.npz")
    np.savez("board.npz", gemm12_out=np.load("y.npz")["gemm12_out"] + 2 * step)
    arguments = ["--input", "x.npz", "--expect", "board.npz", "--codes"]
    assert [cli("run", "q.onnx", *arguments, codes).code for codes in (0, 1, 2)] == [1, 1, 0]
    assert cli("run", "float.onnx", *arguments, 1).code == 2
