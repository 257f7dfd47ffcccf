import numpy as np
import pytest

from npusim import NpusimError
from tests.passes.helpers import compiled, graph_of, labels, run, weights


def block(b, x):
    hidden = b.relu(b.add(b.matmul(x, weights(b, 8, 8)), weights(b, 8)))
    return b.softmax(b.layer_norm(b.sub(hidden, x), weights(b, 8, name="gamma")))


def precisions(amp="fp16", lists=None):
    """The dtypes of matmul, add, relu, sub, layer_norm and softmax."""
    program = compiled(graph_of(block, x=(2, 8)), amp=amp, amp_lists=lists, passes=["amp"])
    return " ".join(op.result.dtype for op in program.graph.ops if op.kind != "cast")


@pytest.mark.parametrize(
    ("amp", "lists", "expected"),
    [
        ("fp16", None, "f16 f16 f16 f32 f32 f32"),
        ("BF16:o1", None, "bf16 bf16 bf16 f32 f32 f32"),
        ("fp16:O2", None, "f16 f16 f16 f16 f16 f16"),
        ("fp16:OD", None, "f16 f32 f32 f32 f32 f32"),
        ("fp16", {"white": ["LayerNormalization"]}, "f16 f16 f16 f32 f16 f32"),
        ("fp16", {"white": ["sub"], "gray": ["layer_norm"]}, "f16 f16 f16 f16 f16 f32"),
        ("fp16", {"inherit": False, "white": ["relu"]}, "f32 f32 f16 f32 f32 f32"),
        ("fp16:O2", {"black": ["softmax"]}, "f16 f16 f16 f16 f16 f32"),
        ("fp16", {"bf16": {"black": ["matmul"]}}, "f16 f16 f16 f32 f32 f32"),
        ("bf16", {"bf16": {"black": ["matmul"]}}, "f32 f32 f32 f32 f32 f32"),
    ],
)
def test_levels_and_lists(amp, lists, expected):
    assert precisions(amp, lists) == expected


def test_a_node_goes_before_its_kind():
    graph = graph_of(lambda b, x: b.matmul(b.matmul(x, x), x), x=(4, 4))
    program = compiled(
        graph, amp="fp16", amp_lists={"white": ["matmul"], "black": ["matmul.1"]}, passes=["amp"]
    )
    assert [op.result.dtype for op in program.graph.ops if op.kind == "matmul"] == ["f16", "f32"]


def test_casts_cancel_between_low_ops_and_are_shared():
    graph = graph_of(lambda b, x: b.matmul(b.matmul(x, x), x), x=(4, 4))
    program = compiled(graph, amp="fp16", passes=["amp"])
    assert labels(program) == ["cast", "matmul", "matmul", "cast"]
    assert [op.cycles > 0 for op in program.estimate().ops] == [True] * 4
    assert program.lowered.changes == ("mixed precision runs f32 ops in f16 ('matmul' and 1 more)",)


def test_a_models_own_widening_is_respected_and_a_black_op_is_widened():
    graph = graph_of(lambda b, x: (b.neg(b.cast(x, to="f32")), b.exp(x)), x=((4,), "f16"))
    program = compiled(graph, amp="fp16", passes=["amp"])
    assert [op.result.dtype for op in program.graph.ops if op.kind != "cast"] == ["f32", "f32"]


@pytest.mark.parametrize("options", [{"amp": "fp16:O2"}, {"amp": "bf16:O2"}, {"target": "intel-npu3720"}])
def test_a_mask_constant_saturates(options):
    graph = graph_of(lambda b, keep: b.mul(b.sub(1, keep), float(np.finfo("f4").min)), keep=(2,))
    kept, masked = run(compiled(graph, **options), keep=[1, 0])
    assert kept == 0
    assert -np.inf < masked <= -65504


def test_a_computed_value_overflows_in_the_add():
    graph = graph_of(lambda b, scores, mask: b.softmax(b.add(scores, mask)), scores=(2,), mask=(2,))
    inputs = {"scores": [-16, -16], "mask": [-65504, -65504]}
    assert np.isnan(run(compiled(graph, amp="fp16:O2"), **inputs)).all()
    assert (
        run(compiled(graph, amp="fp16:O2", amp_lists={"black": ["add", "softmax"]}), **inputs).tolist()
        == [0.5] * 2
    )


def test_a_file_as_an_editor_on_windows_saves_it(tmp_path):
    path = tmp_path / "lists.toml"
    path.write_bytes(b'\xef\xbb\xbf# mine\r\nwhite = ["Layer_Norm"]\r\n')
    assert precisions(lists=path) == "f16 f16 f16 f32 f16 f32"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('white = ["softmax"]\nblack = ["Softmax"]', "'Softmax' is both white and black"),
        ('white = ["sofmax"]', "neither a kind of op nor a node of the model; did you mean 'softmax'"),
        ('whte = ["softmax"]', "unknown field `whte`.*with the keys white"),
        ('white = "softmax"', "Expected `array`"),
        ("white = [softmax]", "line 1"),
        ("", "moves nothing"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "lists.toml").write_text(text)
    with pytest.raises(NpusimError, match=f"lists.toml.*{message}"):
        precisions(lists=tmp_path / "lists.toml")


@pytest.mark.parametrize(
    ("amp", "message"), [("fp8", "fp16 or bf16"), ("fp16:O3", ":OD"), (None, "add --amp")]
)
def test_bad_options(amp, message):
    with pytest.raises(NpusimError, match=message):
        precisions(amp, {"white": []})
