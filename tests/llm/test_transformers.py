"""Against transformers: small random models of each family that it has, and a real one."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import npusim
from npusim.quant import parse_scheme, quantise
from tests.llm.checkpoints import SIZES, TOKENS, assert_close, config_of, forward, random_weights, save

pytestmark = pytest.mark.models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = {"original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.3, 2], "long_factor": [1.5, 2, 4, 8]}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


def long_phi3(switch):
    settings = {"original_max_position_embeddings": switch, "max_position_embeddings": 64}
    return "phi3", {**settings, "rope_parameters": {**LONGROPE, "partial_rotary_factor": 0.5}}


CASES = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama tied, with gelu": ("llama", {"tie_word_embeddings": True, "hidden_act": "gelu"}),
    "linear": ("llama", rope("linear", factor=3.0)),
    "dynamic": ("llama", rope("dynamic", factor=3.0)),
    "dynamic, past its length": ("llama", {"max_position_embeddings": 8, **rope("dynamic", factor=3.0)}),
    "yarn with mscale": ("llama", rope("yarn", factor=4.0, mscale=0.7, mscale_all_dim=1.3, **SHORT)),
    "ignored keys": ("llama", {"partial_rotary_factor": 0.5, "mup_denominator": 32}),
    "mistral with layer types": (
        "ministral",
        {"sliding_window": 6, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "llama3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "yarn": ("qwen2", rope("yarn", factor=4.0, **SHORT)),
    "yarn untruncated": ("qwen2", rope("yarn", factor=4.0, beta_fast=2.0, truncate=False, **SHORT)),
    "mistral": ("mistral", {"sliding_window": 6}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True}),
    "phi3": ("phi3", {"sliding_window": 6}),
    "longrope, short": long_phi3(32),
    "longrope, long": long_phi3(16),
    "gemma2": ("gemma2", {"head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 0.5}),
}


def their_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def random_model(family, settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | settings, pad_token_id=0, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, *((0, 0.15) if parameter.ndim == 2 else (1, 0.25)))
    return model


@pytest.mark.parametrize("case", CASES)
def test_family(case, tmp_path):
    model = random_model(*CASES[case])
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_close(npusim.llm.load(tmp_path).logits(TOKENS), their_logits(model, TOKENS))


def test_generating_past_the_switch_of_longrope(tmp_path):
    model = random_model(*long_phi3(16))
    model.save_pretrained(tmp_path)
    session = npusim.llm.load(tmp_path).session(len(TOKENS))
    for count, token in enumerate(TOKENS, 1):
        assert_close(session.feed([token]), their_logits(model, TOKENS[:count])[-1:])


def test_generating_past_the_length_of_dynamic_rope(tmp_path):
    import torch

    model = random_model(*CASES["dynamic, past its length"])
    model.save_pretrained(tmp_path)
    prompt, options = torch.tensor([TOKENS[:5]]), {"output_logits": True, "return_dict_in_generate": True}
    theirs = model.generate(prompt, max_new_tokens=12, do_sample=False, **options)
    session, ids = npusim.llm.load(tmp_path).session(17), theirs.sequences[0].tolist()
    for piece, logits in zip([ids[:5], *([token] for token in ids[5:])], theirs.logits):
        assert_close(session.feed(piece), logits.numpy())


@pytest.mark.parametrize("archive", [True, False])
def test_pickled_weights(archive, tmp_path):
    import torch

    config = config_of("baichuan", num_key_value_heads=4)
    tensors = {name: torch.tensor(x).bfloat16() for name, x in random_weights(config).items()}
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    tensors["model.norm.weight"] = torch.nn.Parameter(tensors["model.embed_tokens.weight"][5])
    path = save(tmp_path, config) / "pytorch_model.bin"
    torch.save(tensors, path, _use_new_zipfile_serialization=archive)
    weights = {name: x.detach().float().numpy() for name, x in tensors.items()}
    assert_close(npusim.llm.load(tmp_path).logits(TOKENS), forward(config, weights, TOKENS))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(npusim.NpusimError, match=r"pytorch_model\.bin cannot be read"):
        npusim.llm.load(tmp_path)


@pytest.fixture
def smol():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


def test_smollm2_in_float(smol):
    from transformers import AutoTokenizer

    question, tokenizer = "Why is the sky blue?", AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    expected = smol.generate(**prompt, max_new_tokens=24, do_sample=False)[0].tolist()
    llm = npusim.llm.load(SMOL)
    reply = llm.generate(question, max_new_tokens=24)
    assert reply.prompt_ids + reply.token_ids == expected
    assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
    assert_close(llm.logits(expected), their_logits(smol, expected))


def test_smollm2_in_int4(smol):
    import torch

    format = parse_scheme("int4:g32").format
    for parameter in smol.parameters():
        if parameter.ndim == 2:
            parameter.data = torch.tensor(quantise(parameter.data.numpy(), format).dequantise()).float()
    text = (Path(__file__).parents[2] / "examples" / "prose.txt").read_text(encoding="utf-8")
    models = [npusim.llm.load(SMOL, weights="int4:g32", activations=kind) for kind in (None, "int8")]
    ids = models[0].text.encode(text)[:512]

    def perplexity(logits):
        return np.exp(-log_softmax(logits, axis=1)[np.arange(len(ids) - 1), ids[1:]].mean())

    expected = perplexity(their_logits(smol, ids))
    for llm in models:
        assert perplexity(llm.logits(ids)) == pytest.approx(expected, rel=0.01)
        assert "Paris" in llm.generate("What is the capital of France?").text
