"""Against transformers: small random models of each family that it has, and a real one."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import npusim
from npusim.quant import parse_scheme, quantise
from tests.llm.checkpoints import SIZES, TOKENS, assert_close, config_of, forward, random_weights, save
from tests.llm.test_families import in_pieces

pytestmark = pytest.mark.models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = {"original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.3, 2], "long_factor": [1.5, 2, 4, 8]}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


def long_phi3(switch):
    settings = {"original_max_position_embeddings": switch, "max_position_embeddings": 64}
    return "phi3", {**settings, "rope_parameters": {**LONGROPE, "partial_rotary_factor": 0.5}}


EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GRANITE = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 5,
}
GEMMA3 = {
    "head_dim": 8, "sliding_window": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 12,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}  # fmt: skip
DEEPSEEK = {
    "num_key_value_heads": 4, "n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2,
    "moe_intermediate_size": 32, "first_k_dense_replace": 1, "n_shared_experts": 2, "kv_lora_rank": 24,
    "q_lora_rank": 40, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10,
}  # fmt: skip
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
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 6}),
    "qwen2_moe": ("qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 48, "mlp_only_layers": [0]}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True, "head_dim": 32}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", {**GRANITE, "num_local_experts": 6, "num_experts_per_tok": 3}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "head_dim": 16, "sliding_window": 6, "swiglu_limit": 1.5},
    ),
    "gemma3_text": ("gemma3_text", GEMMA3),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6}),
    "gpt2": ("gpt2", {"n_inner": 80, "scale_attn_by_inverse_layer_idx": True}),
    "deepseek_v3": (
        "deepseek_v3",
        {**DEEPSEEK, **rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.8, **SHORT)},
    ),
    "deepseek_v3, plainer": (
        "deepseek_v3",
        {**DEEPSEEK, "q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "topk_group": 4},
    ),
}


def their_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def random_model(family, settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    unknown = ("intermediate_size", "num_key_value_heads", "rms_norm_eps") if family == "gpt2" else ()
    sizes = {key: value for key, value in SIZES.items() if key not in unknown}
    config = AutoConfig.for_model(family, **sizes | deepcopy(settings), pad_token_id=0, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    return randomised(model)


def randomised(model):
    import torch

    biases = [buffer for name, buffer in model.named_buffers() if "correction" in name]
    for parameter in (*model.parameters(), *biases):
        torch.nn.init.normal_(parameter, *((0, 0.15) if parameter.ndim >= 2 else (1, 0.25)))
    return model


@pytest.mark.parametrize("case", CASES)
def test_family(case, tmp_path):
    model = random_model(*CASES[case])
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    llm, expected = npusim.llm.load(tmp_path), their_logits(model, TOKENS)
    assert_close(llm.logits(TOKENS), expected)
    if case not in (
        "longrope, long",
        "dynamic, past its length",
    ):  # their frequencies change with the context
        assert_close(in_pieces(llm, [1] * len(TOKENS)), expected)
    assert tuple(sorted(llm.config.ignored)) == (
        ("mup_denominator", "partial_rotary_factor") if case == "ignored keys" else ()
    )
    assert (
        npusim.llm.estimate(tmp_path, new_tokens=2).decode.weight_bytes
        == llm.estimate(128, 2).decode.weight_bytes
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_that_are_saved_as_one_tensor(family, tmp_path):
    model = random_model(*CASES[family])
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_close(npusim.llm.load(tmp_path).logits(TOKENS), their_logits(model, TOKENS))


def test_the_mxfp4_experts_of_gpt_oss(tmp_path):
    import torch
    from safetensors.torch import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = random_model(*CASES["gpt_oss"])
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, k, n = tensors[name].shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    llm = npusim.llm.load(tmp_path)
    assert_close(llm.logits(TOKENS), their_logits(model, TOKENS))
    assert (
        npusim.llm.estimate(tmp_path, new_tokens=2).decode.weight_bytes
        == llm.estimate(128, 2).decode.weight_bytes
    )


@pytest.mark.parametrize("original", [True, False])
def test_the_text_part_of_a_multimodal_checkpoint(original, tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    eye = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=SIZES | GEMMA3, vision_config=eye | {"image_size": 32}, mm_tokens_per_image=4
    )
    model = randomised(Gemma3ForConditionalGeneration(config).eval())
    model.save_pretrained(tmp_path, save_original_format=original)
    assert_close(npusim.llm.load(tmp_path).logits(TOKENS), their_logits(model, TOKENS))


def test_a_reply_reports_the_routing_of_transformers(tmp_path):
    import torch

    model = random_model(*CASES["mixtral"])
    model.save_pretrained(tmp_path)
    reply = npusim.llm.load(tmp_path).generate(TOKENS, 4)
    read = torch.tensor([TOKENS + reply.token_ids[:-1]])
    routers = model(read, output_router_logits=True).router_logits
    expected = [torch.bincount(logits.topk(2).indices.ravel(), minlength=5).tolist() for logits in routers]
    assert list(reply.routing.counts.values()) == expected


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
