import numpy as np
import pytest

from npusim.ops.samples import sample_inputs
from tests.passes.helpers import compiled, graph_of, labels, misses, weights


def linear(b, x, name="w"):
    return b.add(b.matmul(x, weights(b, 16, 16, name=name)), weights(b, 16, name=f"{name}.bias"))


def conv(b, x, name):
    product = b.conv(x, weights(b, 4, 4, 3, name=name), strides=[1], pads=[1, 1], dilations=[1])
    return b.add(product, weights(b, 4, 1, name=f"{name}.bias"))


CASES = {
    "bias, activation, residual": (lambda b, x: b.add(b.gelu(linear(b, x)), x), ["matmul+add+gelu+add"]),
    "a value read twice inside": (lambda b, x: b.mul(y := linear(b, x), b.tanh(y)), ["matmul+add+tanh+mul"]),
    "SwiGLU": (lambda b, x: b.swiglu(linear(b, x), linear(b, x, "up")), ["matmul+add", "matmul+add+swiglu"]),
    "two branches": (lambda b, x: b.relu(b.add(conv(b, x, "a"), conv(b, x, "b"))), ["conv+add", "conv+add+add+relu"]),
    "add and norm": (lambda b, x: b.rms_norm(b.add(x, weights(b, 16))), ["add+rms_norm"]),
    "add, norm, activation": (lambda b, x: b.relu(b.layer_norm(b.add(x, x))), ["add+layer_norm+relu"]),
    "a residual": (lambda b, x: b.layer_norm(b.add(linear(b, x), x)), ["matmul+add+add", "layer_norm"]),
    "the sum is an output": (lambda b, x: (b.layer_norm(y := b.add(b.neg(x), x)), y), ["neg+add+layer_norm"]),
    "pre-norm": (lambda b, x: b.add(linear(b, b.rms_norm(y := b.add(x, x))), y), ["add+rms_norm", "matmul+add+add"]),
    "the sum joins the epilogue": (lambda b, x: b.mul(b.rms_norm(y := b.add(x, x)), y), ["add+rms_norm+mul"]),
    "two norms": (lambda b, x: (b.rms_norm(y := b.add(x, x)), b.layer_norm(y)), ["add+rms_norm", "layer_norm"]),
    "a chain": (lambda b, x: b.exp(b.neg(b.abs(x))), ["abs+neg+exp"]),
    "an output ends a chain": (lambda b, x: (b.exp(y := b.neg(b.abs(x))), y), ["abs+neg", "exp"]),
    "no cycle through another op": (lambda b, x: b.add(y := b.neg(x), b.softmax(y)), ["neg", "softmax", "add"]),
    "an operand is no epilogue": (lambda b, x: b.matmul(b.neg(x), weights(b, 16, 4)), ["neg", "matmul"]),
}  # fmt: skip


@pytest.mark.parametrize(("build", "expected"), CASES.values(), ids=CASES)
def test_fusion_changes_no_bit(build, expected):
    graph = graph_of(build, x=(2, 4, 16))
    program, inputs = compiled(graph), sample_inputs(graph)
    assert labels(program) == expected
    assert {name for op in program.graph.ops for name in op.sources} == {op.name for op in graph.ops}
    np.testing.assert_equal(program.run(inputs).outputs, compiled(graph, passes=[]).run(inputs).outputs)


@pytest.mark.parametrize(
    ("build", "rule", "reason"),
    [
        (lambda b, x: (b.relu(y := b.matmul(x, x)), y), "matmul_epilogue", "also used elsewhere"),
        (lambda b, x: b.add(b.matmul(x, x), weights(b, 2, 4, 4)), "matmul_epilogue", "larger shape"),
        (lambda b, x: b.layer_norm(y := b.add(x, x), b.softmax(y)), "add_norm", "also needed before"),
    ],
)
def test_near_misses(build, rule, reason):
    program = compiled(graph_of(build, x=(4, 4)))
    assert "fused" not in {op.kind for op in program.graph.ops}
    assert reason in misses(program, rule)


@pytest.mark.parametrize(
    "options", [{"disable": ["matmul_epilogue"]}, {"set": {"ops.fusions": ["elementwise"]}}]
)
def test_without_one_fusion_the_others_still_hold(options):
    graph = graph_of(lambda b, x: b.relu(linear(b, x)), x=(4, 16))
    assert labels(compiled(graph, **options)) == ["matmul", "add+relu"]


@pytest.mark.parametrize(
    ("shape", "axes", "count"), [((4, 832), [1], 1), ((4, 833), [1], 2), ((4, 2, 417), [1, 2], 2)]
)
def test_the_target_limits_the_row_of_a_norm_with_an_activation(shape, axes, count):
    graph = graph_of(lambda b, x: b.leaky_relu(b.layer_norm(x, axes=axes), slope=2.0), x=shape)
    assert len(compiled(graph, "kunlun-r200").graph.ops) == count
    assert len(compiled(graph).graph.ops) == 1


def test_a_fused_op_saves_the_traffic_of_its_inner_value():
    graph = graph_of(lambda b, x: b.leaky_relu(b.layer_norm(x)), x=(8192, 512))
    apart, fused = (compiled(graph, passes=passes).estimate().dram_bytes for passes in ([], None))
    assert (apart, fused) == (4 * 8192 * 512 * 4, 2 * 8192 * 512 * 4)


def test_a_sum_that_lives_on_is_not_read_back_for_its_norm():
    graph = graph_of(lambda b, x, skip: (b.rms_norm(y := b.add(x, skip)), y), x=(8192, 512), skip=(8192, 512))
    apart, fused = (compiled(graph, passes=passes).estimate().dram_bytes for passes in ([], None))
    assert (apart, fused) == (5 * 8192 * 512 * 4, 4 * 8192 * 512 * 4)


@pytest.mark.parametrize("options", [{"target": "intel-npu3720"}, {"amp": "fp16:O2"}], ids=str)
def test_a_lowered_graph_can_be_lowered_again(options):
    graph = graph_of(lambda b, x: (b.gelu(linear(b, b.neg(x))), b.op("not", b.lt(x, 0))), x=(4, 16))
    once, inputs = compiled(graph, **options), sample_inputs(graph)
    np.testing.assert_equal(compiled(once.graph, **options).run(inputs).outputs, once.run(inputs).outputs)
