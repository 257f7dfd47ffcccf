"""A target runs only what its file lists."""

import numpy as np
import pytest

import npusim
from npusim import NpusimError
from npusim.explore.calibration import Work
from npusim.explore.calibration.operators import one_op_model
from npusim.target import load_target
from tests.passes.helpers import graph_of, weights
from tests.timing.toy import linear

FLOAT_OPS = {
    "gelu": lambda b, x: b.gelu(x),
    "layer_norm": lambda b, x: b.layer_norm(x),
    "matmul": lambda b, x: b.relu(b.matmul(x, weights(b, 8, 8))),
}
INTEGER_CONV = Work("conv", "1x16x8x8", "i8", 16, "3")


@pytest.mark.parametrize("build", FLOAT_OPS.values(), ids=FLOAT_OPS)
@pytest.mark.parametrize("fused", [False, True])
def test_a_chip_without_floats_leaves_them_to_the_host(build, fused):
    graph = graph_of(build, x=(4, 8))
    graph = npusim.compile(graph).graph if fused else graph
    with pytest.raises(NpusimError, match=r"it lacks f32 \(types.native\)"):
        npusim.compile(graph, "gemmini", no_host=True)
    x = {"x": np.linspace(-2, 2, 32, dtype=np.float32).reshape(4, 8)}
    hosted = npusim.compile(graph, "gemmini").run(x)
    assert not hosted.report.complete
    np.testing.assert_equal(hosted.outputs, npusim.compile(graph).run(x).outputs)


@pytest.mark.parametrize(("name", "part"), [("gelu", "erf"), ("layer_norm", "sqrt")])
def test_a_composite_needs_its_parts_unless_it_is_listed_by_name(name, part):
    graph, chip = graph_of(FLOAT_OPS[name], x=(4, 8)), {"ops.missing": [part]}
    with pytest.raises(NpusimError, match=f"it lacks {part}"):
        npusim.compile(graph, set=chip, no_host=True)
    (op,) = npusim.compile(graph, set=chip | {"ops.composites": [name]}, no_host=True).graph.ops
    assert op.kind == name


def test_primitives_are_listed_by_family_or_by_name():
    graph = graph_of(lambda b, x: b.exp(b.neg(b.reduce(x, kind="sum", axis=0))), x=(4, 8))
    program = npusim.compile(graph, set={"ops.primitives": ["reduction", "neg"]})
    assert [op.kind for op in program.graph.ops if op.host] == ["exp"]


def test_an_integer_chip_requantises_without_the_host():
    graph = npusim.load(one_op_model(INTEGER_CONV))
    lowered = npusim.compile(graph, "gemmini", no_host=True).graph
    assert npusim.compile(lowered, "gemmini", no_host=True).estimate().complete


@pytest.mark.parametrize("work", [INTEGER_CONV, Work("matmul", "8x16x8", "i8")], ids=["conv", "matmul"])
def test_integer_products_need_a_weight_format(work):
    with pytest.raises(NpusimError, match="It takes no quantised weights"):
        npusim.compile(npusim.load(one_op_model(work)), "tpu-v3")


def test_a_rate_that_is_not_stated_is_refused(tmp_path):
    (file := tmp_path / "chip.toml").write_text(
        'format = 2\nextends = "rk3588"\ntypes.native = ["f32", "f16"]'
    )
    assert npusim.compile(linear(), file).estimate().cycles
    with pytest.raises(NpusimError, match=r"cannot run on chip: .* no matrix.rate.f32"):
        npusim.compile(graph_of(FLOAT_OPS["matmul"], x=(4, 8)), file)


def test_a_decomposed_attention_runs_at_the_rate_of_the_chips_float():
    graph = graph_of(lambda b, x: b.attention(x, x, x, scale=1.0), x=((1, 1, 8, 8), "f16"))
    report = npusim.compile(graph, "rk3588", set={"ops.composites": []}).estimate()
    assert {op.mac_type for op in report.ops if op.macs} == {"f16"}


STACKS = """format = 2
extends = "generic"
policy.split_k = 64
[stacks.vision]
policy.key_block = 16
[stacks.language]
serves = "decoders"
policy.key_block = 32
"""


@pytest.mark.parametrize(
    ("causal", "settings", "stack", "key_block"),
    [
        (False, {}, "vision", 16),
        (True, {}, "language", 32),
        (True, {"stack.name": "vision"}, "vision", 16),
        (True, {"policy.key_block": 8}, "language", 8),
        (True, {"stacks.vision.policy.key_block": 8}, "language", 32),
    ],
)
def test_a_model_gets_the_stack_that_serves_it(tmp_path, causal, settings, stack, key_block):
    (file := tmp_path / "chip.toml").write_text(STACKS)
    graph = graph_of(lambda b, x: b.attention(x, x, x, scale=1.0, causal=causal), x=(1, 1, 4, 4))
    program = npusim.compile(graph, load_target(file), set=settings)
    assert (program.target.stack.name, program.target.policy.split_k) == (stack, 64)
    assert program.graph.ops[0].attrs["key_block"] == key_block


def test_an_unknown_stack_is_refused(tmp_path):
    (file := tmp_path / "chip.toml").write_text(STACKS)
    with pytest.raises(NpusimError, match="no stack 'visoin'; did you mean 'vision'"):
        npusim.compile(linear(), file, set={"stack.name": "visoin"})
