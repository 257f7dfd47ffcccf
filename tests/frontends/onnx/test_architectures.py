"""Small random models of many architectures, as torch's two exporters write them."""

import numpy as np
import onnx
import pytest

from tests.frontends.onnx.models import assert_close, compiled, normal, onnx_runtime, run

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]

IDS = np.arange(3, 27).reshape(2, 12)
TEXT = {"input_ids": IDS, "attention_mask": (IDS < 24).astype(np.int64)}
IMAGE = {"pixel_values": normal(2, 3, 64, 64)}
BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1}
WORDS = {**BLOCKS, "vocab_size": 50}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4}

MODELS = {
    "Roberta": (WORDS, TEXT),
    "DebertaV2": (
        {**WORDS, "relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
        TEXT,
    ),
    "MPNet": (WORDS, TEXT),
    "Llama": ({**WORDS, "num_key_value_heads": 2}, TEXT),
    "T5Encoder": ({"vocab_size": 50, "d_model": 32, "d_ff": 48, "num_layers": 1}, TEXT),
    "CLIPText": (WORDS, TEXT),
    "Dinov2": (BLOCKS, IMAGE),
    "Swin": (
        {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "image_size": 64},
        IMAGE,
    ),
    "ConvNext": (STAGES, IMAGE),
    "MobileNetV2": ({"depth_multiplier": 0.25}, IMAGE),
    "Segformer": ({**STAGES, "num_attention_heads": [1, 2, 2, 4]}, IMAGE),
    "Wav2Vec2": ({**BLOCKS, "conv_dim": [8] * 7}, {"input_values": normal(2, 4000)}),
}


EXPORTS = [(name, False) for name in MODELS] + [(name, True) for name in ("Llama", "Dinov2", "Wav2Vec2")]


def export(name, path, dynamo=False, half=False, **options):
    import torch
    import transformers

    sizes, feeds = MODELS[name]
    torch.manual_seed(0)
    kind = getattr(transformers, f"{name}Model")
    inner = kind(kind.config_class(**sizes, use_cache=False, initializer_range=0.2))
    for key, bias in inner.named_parameters():
        if key.endswith("bias"):  # as after training; one exporter drops those that are all zeros
            torch.nn.init.normal_(bias, std=0.1)

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, *arguments):
            return self.inner(**dict(zip(feeds, arguments)))[0]

    arguments, model = tuple(map(torch.from_numpy, feeds.values())), FirstOutput().eval()
    axes = None if dynamo else {key: {0: "batch", x.ndim - 1: "length"} for key, x in feeds.items()}
    options |= {"input_names": [*feeds], "dynamic_axes": axes, "dynamo": dynamo}
    torch.onnx.export(model.half() if half else model, arguments, path, **options)
    return feeds


@pytest.mark.parametrize(("name", "dynamo"), EXPORTS)
def test_like_onnx_runtime(tmp_path, name, dynamo):
    feeds = export(name, path := tmp_path / "model.onnx", dynamo)
    result = compiled(path, feeds).run(feeds)
    assert_close(list(result.outputs.values()), onnx_runtime(path, feeds), 1e-4)
    assert result.report.complete


@pytest.mark.parametrize("name", ["Roberta", "Llama", "Dinov2", "MobileNetV2"])
def test_both_exporters_give_the_same_cycles(tmp_path, name):
    cycles = []
    for dynamo in (False, True):
        feeds = export(name, path := tmp_path / f"{dynamo}.onnx", dynamo)
        cycles.append(compiled(path, feeds).estimate().cycles)
    assert cycles[0] == pytest.approx(cycles[1], rel=0.02)


# They use float64 in the layer norms, in the test for inf, and in the scale of attention.
@pytest.mark.parametrize(
    ("name", "options"),
    [("Roberta", {"opset_version": 14}), ("T5Encoder", {}), ("Llama", {"do_constant_folding": False})],
)
def test_half_exports_that_use_float64(tmp_path, name, options):
    feeds = export(name, path := tmp_path / "model.onnx", half=True, **options)
    attributes = [each for node in onnx.load(path).graph.node for each in node.attribute]
    assert onnx.TensorProto.DOUBLE in [x.i if x.name == "to" else x.t.data_type for x in attributes]
    assert_close(run(path, feeds), onnx_runtime(path, feeds), 1e-2)
