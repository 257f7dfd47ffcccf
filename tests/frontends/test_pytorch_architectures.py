"""Small random models of many architectures through both PyTorch routes, and beside PyTorch's ONNX exporters."""

import numpy as np
import pytest

import npusim
from tests.frontends.onnx.models import normal
from tests.frontends.onnx.test_architectures import BLOCKS, IDS, IMAGE, MODELS, STAGES, TEXT, WORDS

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")

PAIR = {
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    "d_model": 32,
}
TOKENS = {
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
REPLY = {"decoder_input_ids": IDS[:, :5].copy()}
BACKBONE = {**STAGES, "model_type": "resnet", "embedding_size": 8, "out_features": ["stage4"]}

ARCHITECTURES = {
    **MODELS,
    "Bert": (WORDS, TEXT),
    "Albert": ({**WORDS, "embedding_size": 16}, TEXT),
    "GPT2": ({"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 4}, TEXT),
    "Gemma2": ({**WORDS, "num_key_value_heads": 2, "head_dim": 8}, TEXT),
    "Mamba": (
        {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
        {"input_ids": IDS[:, :4].copy()},
    ),
    "T5": (MODELS["T5Encoder"][0], {**TEXT, **REPLY}),
    "Bart": ({**PAIR, **TOKENS}, {**TEXT, **REPLY}),
    "Whisper": (
        {**PAIR, **TOKENS, "num_mel_bins": 8, "max_source_positions": 10},
        {"input_features": normal(2, 8, 20), **REPLY},
    ),
    "Detr": ({**PAIR, "num_queries": 5, "backbone_config": BACKBONE}, IMAGE),
    "ViT": ({**BLOCKS, "image_size": 64}, IMAGE),
    "ResNet": ({**STAGES, "embedding_size": 8}, IMAGE),
    "RegNet": ({**STAGES, "embedding_size": 8, "groups_width": 4}, IMAGE),
    "MobileNetV1": ({"depth_multiplier": 0.25}, IMAGE),
    "PoolFormer": (STAGES, IMAGE),
    "LSTM": ({}, {"input": normal(2, 6, 8)}),
}


def model(name):
    import transformers

    sizes, feeds = ARCHITECTURES[name]
    torch.manual_seed(0)
    if name == "LSTM":
        inner = torch.nn.LSTM(8, 12, 2, batch_first=True, bidirectional=True)
    else:
        kind = getattr(transformers, f"{name}Model")
        inner = kind(kind.config_class(**sizes, use_cache=False, initializer_range=0.2))
    return inner.eval(), {name: torch.from_numpy(x) for name, x in feeds.items()}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_both_routes_agree_with_eager(name):
    module, inputs = model(name)
    torch.compiler.reset()
    with (
        torch.no_grad(),
        torch._dynamo.config.patch(allow_rnn=True),
        npusim.torch_backend.record() as reports,
    ):
        wanted = module(**inputs)[0].numpy()
        graph = npusim.load(torch.export.export(module, (), inputs))
        exported = next(
            iter(npusim.compile(graph).run({k: x.numpy() for k, x in inputs.items()}).outputs.values())
        )
        compiled = torch.compile(module, backend="npusim")(**inputs)[0].numpy()
    assert reports
    for actual in (exported, compiled):
        assert np.abs(actual - wanted).max() <= 1e-4 * np.abs(wanted).max()


@pytest.mark.parametrize("name", ["Bert", "ResNet"])
def test_cycles_are_those_of_either_onnx_export(name, tmp_path):
    inner, inputs = model(name)

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, *arguments):
            return self.inner(**dict(zip(inputs, arguments)))[0]

    module, arguments = FirstOutput().eval(), tuple(inputs.values())
    sources = [torch.export.export(module, arguments), tmp_path / "dynamo.onnx", tmp_path / "script.onnx"]
    for path in sources[1:]:
        torch.onnx.export(module, arguments, path, dynamo=path.stem == "dynamo", verbose=False)
    cycles = [npusim.compile(npusim.load(source)).estimate().cycles for source in sources]
    assert max(cycles) <= 1.02 * min(cycles)
