"""Channels-last networks: what is left of their transposes, and their bits through the passes and the kernels."""

import pytest

import npusim
from tests.frontends.tflite.models import (
    RELU6,
    SAME,
    VALID,
    Model,
    Tensor,
    assert_same,
    check,
    litert,
    saved,
)
from tests.frontends.tflite.networks import STEP, classifier, convolved


def transposes(graph):
    return [op.operands[0] for op in graph.ops if op.kind == "transpose"]


@pytest.mark.parametrize("scheme", ["float", "int8", "uint8", "int16", "dynamic"])
def test_only_the_input_is_transposed(tmp_path, scheme):
    graph = check(classifier(scheme), tmp_path)
    assert [x.shape for x in transposes(graph)] == [graph.inputs["t0"].shape]


def test_sequences_stay_channels_first_between_convolutions(tmp_path):
    """Converters write a convolution over time as one over an image of one row."""
    m, x = Model(), Tensor(shape=(2, 20, 4))
    for _ in range(3):
        y = convolved(m, "float", m.op("EXPAND_DIMS", [x, 1], Tensor()), 4, 4, 3, padding=SAME)
        x = m.op("ADD", [m.op("RESHAPE", [y, [2, 20, 4]], Tensor()), m.weights("float32", (4,))], Tensor())
    assert len(transposes(check(m, tmp_path))) == 2


def test_a_transformer_after_its_patches_keeps_the_layout_of_the_file(tmp_path):
    m = Model()
    patches = convolved(m, "float", Tensor(shape=(1, 4, 4, 1)), 1, 8)
    x = m.op("RESHAPE", [patches, [1, 16, 8]], Tensor())
    for _ in range(4):
        scores = m.op("BATCH_MATMUL", [x, x], Tensor(), adjY=True)
        mixed = m.op("BATCH_MATMUL", [m.op("SOFTMAX", [scores], Tensor(), beta=0.01), x], Tensor())
        x = m.op("ADD", [x, mixed], Tensor())
    assert len(transposes(check(m, tmp_path))) == 1


def test_a_model_that_takes_channels_first_needs_no_transpose(tmp_path):
    m = Model()
    image = m.op("TRANSPOSE", [Tensor(shape=(1, 3, 6, 6)), [0, 2, 3, 1]], Tensor())
    scaled = m.op("MUL", [image, m.weights("float32", (3,))], Tensor())
    stored = m.op("DEQUANTIZE", [m.weights("int8", (40, 3, 3, 3), scale=m.rng.random(40) / 99)], Tensor())
    y = m.op("CONV_2D", [scaled, stored, m.weights("float32", (40,))], Tensor(), **STEP)
    m.op("TRANSPOSE", [y, [0, 3, 1, 2]], Tensor())
    assert [op.kind for op in check(m, tmp_path).ops] == ["mul", "dequantize_linear", "conv", "add"]


def test_a_convolution_with_its_padding_bias_and_activation_is_one_op(tmp_path):
    m = Model()
    x = m.codes("int8", (1, 8, 8, 1))
    padded = m.op("PAD", [x, [[0, 0], [1, 1], [1, 1], [0, 0]]], x.like())
    convolved(m, "int8", padded, 1, 16, 3, padding=VALID, fusedActivationFunction=RELU6).name = "stem"
    ops = npusim.compile(npusim.load(saved(m, tmp_path))).estimate().to_dict()["ops"]
    (work,) = [op for op in ops if op["op"] not in ("reshape", "transpose")]
    assert (work["name"], work["sources"], work["macs"]) == ("stem", ["stem"], 8 * 8 * 16 * 9)
    assert work["op"].startswith("conv+add+requantize+max")


def test_an_image_is_stored_channels_last_without_a_copy(tmp_path):
    m = Model()
    image = convolved(m, "int8", m.codes("int8", (1, 20, 20, 3)), 3, 16, 3)
    m.outputs = [image, convolved(m, "int8", image, 16, 8, 3)]
    path, feeds = saved(m, tmp_path), m.feeds()
    program = npusim.compile(npusim.load(path), set={"scratchpad.bytes": 8192})
    assert [op.cycles for op in program.estimate().ops if op.op == "transpose"] == [0, 0, 0]
    assert_same(program.run({"t0": feeds[0]}, strict=True).outputs.values(), litert(path)(feeds))


@pytest.mark.parametrize("scheme", ["float", "int8", "uint8", "int16", "dynamic"])
def test_kernels_agree_in_fast_and_strict_mode(tmp_path, scheme):
    m = classifier(scheme)
    path, feeds = saved(m, tmp_path), m.feeds()
    program, expected = npusim.compile(npusim.load(path)), litert(path)(feeds)
    for strict in (False, True):
        assert_same(program.run({"t0": feeds[0]}, strict=strict).outputs.values(), expected)
