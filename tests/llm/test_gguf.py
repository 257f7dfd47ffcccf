"""GGUF files that the `gguf` package has written."""

import io
import json

import gguf
import numpy as np
import pytest
import sentencepiece
from gguf import GGMLQuantizationType as Kind
from safetensors.numpy import load_file

import npusim
from npusim.frontends.checkpoint import open_checkpoint
from tests.llm.checkpoints import TOKENS, assert_close, config_of, forward, random_weights
from tests.llm.ggufs import add_byte_pairs, random_blocks, write_gguf
from tests.llm.test_transformers import CASES, SMOL, random_model, their_logits
from tests.matrix.cases import run

KINDS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL MXFP4"


@pytest.mark.parametrize("kind", KINDS.split())
def test_blocks_decode_as_in_the_library_and_keep_their_bytes(kind, tmp_path):
    config = config_of(hidden_size=512, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
    weights = {name: x for name, x in random_weights(config).items() if name != "lm_head.weight"}
    blocks = random_blocks(Kind[kind], 9, 512, np.random.default_rng(0))

    def add_head(writer):
        writer.add_tensor("output.weight", blocks, raw_dtype=Kind[kind])

    write_gguf(tmp_path / "m.gguf", "llama", config, weights, extra=add_head)
    head, expected = (
        open_checkpoint(tmp_path / "m.gguf").modules["lm_head"].weight,
        gguf.dequantize(blocks, Kind[kind]),
    )
    assert head.type.nbytes == blocks.nbytes
    np.testing.assert_array_equal(run("dequantize", head.read()), expected)
    np.testing.assert_array_equal(
        head.read(slice(7, 2, -2), slice(256, 512)).dequantise().astype(np.float32), expected[7:2:-2, 256:]
    )


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "Q4_0"), ("llama", "BF16"), ("qwen2", "Q5_1"), ("qwen3", "Q8_0")]
)
def test_a_file_gives_the_logits_of_its_dequantised_weights(family, kind, tmp_path, cli):
    config = config_of(family, rope_theta=5e5, **{"head_dim": 32} if family == "qwen3" else {})
    held = write_gguf(tmp_path / "m.gguf", family, config, random_weights(config), Kind[kind])
    assert_close(npusim.llm.load(tmp_path / "m.gguf").logits(TOKENS), forward(config, held, TOKENS))
    stored = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors)
    data = json.loads(
        cli("estimate", tmp_path / "m.gguf", "--prompt-tokens", 2, "--new-tokens", 1, "--json").out
    )
    assert data["prefill"]["weight_bytes"] == pytest.approx(stored, rel=0.01)


def test_text_takes_the_files_tokenizer_and_template(talker, tmp_path):
    def add_text(writer):
        add_byte_pairs(writer, talker / "tokenizer.json", "llama-bpe")
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)
        writer.add_chat_template("{{ messages[0].content + eos_token }}")

    config = json.loads((talker / "config.json").read_text())
    write_gguf(tmp_path / "m.gguf", "llama", config, load_file(talker / "model.safetensors"), extra=add_text)
    ours, theirs = npusim.llm.load(tmp_path / "m.gguf"), npusim.llm.load(talker)
    plain = theirs.text.encode("héllo 123")
    assert ours.text.encode("héllo 123") == plain
    assert ours.text.encode("héllo 123", chat=True) == [*plain[1:], 1]
    assert ours.generate("hi", 8, chat=False).text == theirs.generate("hi", 8, chat=False).text


def test_a_sentencepiece_vocabulary(tiny, tmp_path):
    model, lines = io.BytesIO(), ["the cat sat on the mat", "a dog ran in the park"]
    settings = {
        "model_type": "bpe",
        "byte_fallback": True,
        "remove_extra_whitespaces": False,
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=290, **settings
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    def add_text(writer):
        ids = range(len(pieces))
        writer.add_tokenizer_model("llama")
        writer.add_token_list(list(map(pieces.id_to_piece, ids)))
        writer.add_token_scores(list(map(pieces.get_score, ids)))
        writer.add_token_types([2, 3, 3, *(6 if pieces.is_byte(index) else 1 for index in ids[3:])])
        writer.add_bos_token_id(1)

    write_gguf(tmp_path / "m.gguf", "llama", *tiny[1:], extra=add_text)
    text, message = npusim.llm.load(tmp_path / "m.gguf").text, "the  cat ran in the 日本"
    assert text.encode(message) == [1, *pieces.encode(message)]
    assert text.vocabulary.decode(text.encode(message)) == message


def test_what_cannot_be_read_is_named(tiny, tmp_path):
    path = tmp_path / "m.gguf"
    ternary = np.zeros((1, 66), np.uint8)
    write_gguf(
        path, "llama", *tiny[1:], extra=lambda writer: writer.add_tensor("t", ternary, raw_dtype=Kind.TQ2_0)
    )
    with pytest.raises(npusim.NpusimError, match="'t' is TQ2_0; use a file in"):
        npusim.load(path)
    write_gguf(path, "mamba", tiny[1], {})
    with pytest.raises(npusim.NpusimError, match="the architecture 'mamba' is not implemented"):
        npusim.load(path)
    write_gguf(path, "llama", *tiny[1:])
    whole = path.read_bytes()
    for keep in (0, 6, 100, 1000, -100):
        path.write_bytes(whole[:keep])
        with pytest.raises(npusim.NpusimError, match=r"m\.gguf is not a whole GGUF file"):
            npusim.load(path)


def _experts(writer, config):
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)


def _qwen_experts(writer, config):
    _experts(writer, config)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def _granite(writer, config):
    _experts(writer, config)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _gemma(writer, config):
    writer.add_sliding_window(config.sliding_window)


def _gpt_oss(writer, config):
    _experts(writer, config)
    _gemma(writer, config)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32)
    writer.add_rope_scaling_orig_ctx_len(4096)


@pytest.mark.models
@pytest.mark.parametrize(
    ("architecture", "family", "settings", "extra"),
    [
        ("llama", "mixtral", {"num_local_experts": 4}, _experts),
        ("qwen3moe", *CASES["qwen3_moe"], _qwen_experts),
        ("granitemoe", *CASES["granitemoe"], _granite),
        ("gpt-oss", "gpt_oss", {"num_local_experts": 6, "head_dim": 16, "sliding_window": 6}, _gpt_oss),
        ("gemma3", "gemma3_text", {"head_dim": 256, "sliding_window": 6, "num_hidden_layers": 6}, _gemma),
        ("phi3", "phi3", {}, lambda writer, config: None),
    ],
)
def test_an_architecture_against_transformers(architecture, family, settings, extra, tmp_path):
    model, weights = random_model(family, settings), {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if ".experts." not in name:
            name = name.replace("block_sparse_moe.router", "mlp.gate") + ".weight" * name.endswith("sinks")
            weights[name] = values + (family == "gemma3_text" and values.ndim == 1)
            continue
        values = values.swapaxes(1, 2) if family == "gpt_oss" and values.ndim == 3 else values
        halves = (values[:, ::2], values[:, 1::2]) if family == "gpt_oss" else np.split(values, 2, axis=1)
        for role, part in {"down": values}.items() if "down" in name else zip(("gate", "up"), halves):
            kind = "bias" if name.endswith("bias") else "weight"
            weights[f"blk.{name.split('.')[2]}.ffn_{role}_exps.{kind}"] = np.ascontiguousarray(part)
    rope = model.config.rope_parameters
    config = model.config.to_dict() | {"rope_theta": rope.get("full_attention", rope)["rope_theta"]}
    write_gguf(
        tmp_path / "m.gguf", architecture, config, weights, extra=lambda writer: extra(writer, model.config)
    )
    assert_close(npusim.llm.load(tmp_path / "m.gguf").logits(TOKENS), their_logits(model, TOKENS))


def write_smollm2(path, kind):
    """Gives the model with the weights of the file, and its tokenizer."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)

    def add_text(writer):
        add_byte_pairs(writer, open_checkpoint(SMOL).folder / "tokenizer.json", "smollm")
        writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_eos_token_id(tokenizer.eos_token_id)
        writer.add_chat_template(tokenizer.chat_template)

    config = model.config.to_dict() | model.config.rope_parameters
    weights = {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}
    for name, values in write_gguf(path, "llama", config, weights, kind, add_text).items():
        model.get_parameter(name).data = torch.tensor(values)
    return model, tokenizer


@pytest.mark.models
def test_smollm2_in_q4_0(tmp_path):
    model, tokenizer = write_smollm2(tmp_path / "m.gguf", Kind.Q4_0)
    question = "What's the capital of France?  It had 2,102,650 people in 2023.\n"
    reply = (llm := npusim.llm.load(tmp_path / "m.gguf")).generate(question, 16)
    chat = [{"role": "user", "content": question}]
    assert reply.prompt_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert "Paris" in reply.text
    assert_close(llm.logits(reply.prompt_ids), their_logits(model, reply.prompt_ids))
