"""Models that are cut at named tensors, as their refusal proposes."""

import re
import shlex

import numpy as np
import onnx
import pytest

import npusim
from npusim import NpusimError
from tests.frontends.onnx.models import assert_close, normal, onnx_runtime, parsed

X, W = normal(8, 4), normal(4, 4)
MODEL = parsed(
    """g (float[rows, 4] x, float[4] bias) => (y) {
        h = MatMul(x, w) score = ReduceSum<keepdims = 0>(h, last) keep = Greater(score, zero)
        found = NonZero(keep) chosen = Transpose(found) kept = GatherND(h, chosen)
        size = Shape(x) width = Gather(size, last) wide = Expand(bias, width) y = Add(kept, wide)
    }""",
    w=W,
    last=[-1],
    zero=np.float32(0),
)
FEEDS = {"x": X, "bias": normal(4)}


def proposed(model, shapes):
    """The tensors that the refusal names as outputs of the first part, and as inputs of the last."""
    with pytest.raises(NpusimError) as refusal:
        npusim.load(model, shapes)
    return [
        [shlex.split(name)[0] for name in re.findall(rf"--cut-{side} ('[^']*'|[^\s,]+)", str(refusal.value))]
        for side in ("output", "input")
    ]


def run_part(model, tensors, fixed=(), **cut):
    """Runs a part on the tensors that are at hand, and adds its outputs to them."""
    own = [info.name for info in (onnx.load(model) if isinstance(model, str) else model).graph.input]
    shapes = {name: tensors[name].shape for name in (*own, *cut.get("inputs", ())) if name not in fixed}
    graph = npusim.load(model, shapes, constants={name: tensors[name] for name in fixed}, **cut)
    result = npusim.compile(graph).run({name: tensors[name] for name in graph.inputs})
    assert result.report.complete
    tensors |= result.outputs
    return graph


def test_the_proposed_parts_compute_the_whole():
    (first, last), tensors = proposed(MODEL, {"rows": 8}), dict(FEEDS)
    assert (first, last) == (["h", "keep"], ["h", "found"])
    run_part(MODEL, tensors, outputs=first)
    tensors["found"] = np.argwhere(tensors["keep"]).T
    assert list(run_part(MODEL, tensors, inputs=last).inputs) == [*last, "bias"]
    assert_close([tensors["y"]], onnx_runtime(MODEL, FEEDS))


def test_a_part_needs_only_what_reaches_it():
    graph = npusim.load(MODEL, {"rows": 8, "kept": (3, 4)}, inputs=["kept"])
    assert {name: x.shape for name, x in graph.inputs.items()} == {"kept": (3, 4), "bias": (4,)}
    graph = npusim.load(MODEL, {"h": (5, 4)}, inputs=["h"], outputs=["keep"])
    assert (list(graph.inputs), graph.outputs["keep"].shape) == (["h"], (5,))
    assert npusim.load(MODEL, {"rows": 8}, inputs=["h"], outputs=["score"]).inputs["h"].shape == (8, 4)


def test_a_cut_tensor_may_be_fixed():
    tensors = {**FEEDS, "keep": (X @ W).sum(1) > 0}
    run_part(MODEL, tensors, fixed=["keep"], inputs=["keep"])
    assert_close([tensors["y"]], onnx_runtime(MODEL, FEEDS))


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ({"outputs": ["scores"]}, "no node or input gives a tensor 'scores'.*score"),
        ({"inputs": ["kept"]}, "input 'kept': its shape is not fixed; give it with --shape kept="),
        ({"outputs": ["kept"]}, "NonZero node 'found'"),
    ],
)
def test_a_cut_that_does_not_serve_is_refused(cut, message):
    with pytest.raises(NpusimError, match=message):
        npusim.load(MODEL, {"rows": 8}, **cut)


def test_the_command_line_cuts(cli, tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    part = ["--shape", "rows=8", "--cut-input", "h", "--cut-output", "keep"]
    assert "matmul" not in (text := cli("lower", path, *part).out)
    assert "npusim.reduce" in text
    assert cli("sweep", path, *part, "--vary", "cores=1,2", "-o", tmp_path / "rows.csv").code == 0


@pytest.mark.models
def test_piper_speaks_in_the_parts_that_its_refusal_proposes():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.random.default_rng(0).integers(10, 60, (1, 300))
    feeds = {"input": phonemes, "input_lengths": np.int64([300]), "scales": np.float32([0, 1, 0])}
    (first, last), tensors = proposed(path, {"input": phonemes.shape}), dict(feeds)
    run_part(path, tensors, outputs=first)
    run_part(path, tensors, [*first, *feeds], inputs=first, outputs=last)
    run_part(path, tensors, inputs=last)
    assert_close([tensors["output"]], onnx_runtime(path, feeds), 1e-3)
