"""Configs and weight files: the forms that load, and the faults that are named."""

import json
import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import npusim
from npusim import NpusimError
from npusim.frontends.checkpoint import is_checkpoint, open_checkpoint
from tests.llm.checkpoints import TOKENS, assert_close, config_of, forward, random_weights, save


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba"}, "'mamba' is not implemented"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}}, "8 entries"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(settings, named, tmp_path):
    with pytest.raises(NpusimError, match=f"config.json: .*{named}"):
        open_checkpoint(save(tmp_path, config_of(**settings)))


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"sliding_window": 4}, "sliding_window"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("minicpm", {"mup_denominator": 32}, "mup_denominator"),
        (
            "llama",
            {"rope_scaling": {"type": "yarn", "factor": 1, "attn_factor": 2}},
            "rope_scaling.attn_factor",
        ),
        (
            "qwen2",
            {"rope_scaling": {"type": "yarn", "factor": 1, "finetuned": True}},
            "rope_scaling.finetuned",
        ),
    ],
)
def test_a_key_that_the_family_does_not_read_changes_nothing_and_is_named(family, settings, named, tmp_path):
    config = config_of(family, **{"scale_depth": 1, "dim_model_base": 1} if family == "minicpm" else {})
    weights = random_weights(config)
    llm = npusim.llm.load(save(tmp_path, config | settings, weights))
    assert_close(llm.logits(TOKENS), forward(config, weights, TOKENS))
    for report in (llm.estimate(4, 2).decode, npusim.compile(npusim.load(tmp_path)).estimate()):
        assert [change for change in report.changes if "ignored" in change and named in change]


def test_a_misspelled_key_after_a_short_name_is_refused():
    with pytest.raises(NpusimError, match="did you mean 'num_hidden_layers'"):
        open_checkpoint("qwen3-8b:num_hiden_layers=2")


def test_gemma_has_four_key_heads_unless_it_says(tmp_path):
    config = config_of("gemma2", num_attention_heads=8)
    del config["num_key_value_heads"]
    assert open_checkpoint(save(tmp_path, config)).config.key_heads == 4


def test_old_and_new_spellings_mean_the_same(tmp_path):
    old = config_of(torch_dtype="bfloat16", rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2})
    new = config_of(dtype="bfloat16", rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 5e5})
    noise = {"_name_or_path": "x", "attention_dropout": 0.1, "rope_interleaved": False, "clip_qkv": None}
    configs = [open_checkpoint(save(tmp_path, config)).config for config in (old | noise, new, config_of())]
    assert configs[0] == configs[1] != configs[2]


def test_shards_of_mixed_dtypes(tmp_path):
    config, dtypes = config_of(), [np.float16, ml_dtypes.bfloat16, np.float32]
    weights = {name: x.astype(dtypes[i % 3]) for i, (name, x) in enumerate(random_weights(config).items())}
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: x for name, x in weights.items() if places[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_close(npusim.llm.load(save(tmp_path, config)).logits(TOKENS), forward(config, weights, TOKENS))

    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(NpusimError, match=r"model-1\.safetensors"):
        npusim.llm.load(tmp_path)
    assert npusim.llm.estimate(tmp_path).prefill.cycles > 0


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.norm.weight": None}, "lack 'model.norm.weight'"),
        ({"model.norm.weight": np.ones(63, np.float32)}, r"'model.norm.weight' is f32\[63\]"),
        ({"model.layers.2.mlp.up_proj.weight": np.ones(1, np.float32)}, "no use for 1 of the tensors"),
        ({"lm_head.bias": np.ones(97, np.float32)}, "'lm_head' has a bias"),
    ],
)
def test_weights_must_match_the_config(changes, named, tiny, tmp_path):
    _, config, weights = tiny
    save(tmp_path, config, {name: x for name, x in (weights | changes).items() if x is not None})
    with pytest.raises(NpusimError, match=named):
        npusim.llm.load(tmp_path)


def test_a_stored_head_is_tied_only_if_it_repeats_the_embedding(tiny, tmp_path):
    _, config, weights = tiny
    tied = config | {"tie_word_embeddings": True}
    assert "lm_head" in open_checkpoint(save(tmp_path, tied, weights)).modules
    repeated = weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}
    assert "lm_head" not in open_checkpoint(save(tmp_path, tied, repeated)).modules
    repeated["lm_head.weight"] = repeated["lm_head.weight"].copy()
    repeated["lm_head.weight"][-2, 7] += 1
    assert "lm_head" in open_checkpoint(save(tmp_path, tied, repeated)).modules


def test_a_tied_table_may_be_stored_as_the_head(tiny, tmp_path):
    _, config, weights = tiny
    stored = {name: x for name, x in weights.items() if "embed_tokens" not in name}
    logits = npusim.llm.load(save(tmp_path, config | {"tie_word_embeddings": True}, stored)).logits(TOKENS)
    assert_close(
        logits, forward(config, weights | {"model.embed_tokens.weight": stored["lm_head.weight"]}, TOKENS)
    )


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file_is_named(name, keep, tiny, tmp_path):
    path = save(tmp_path, *tiny[1:]) / name
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(NpusimError, match=name):
        npusim.llm.load(tmp_path)


def test_a_pickle_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with zipfile.ZipFile(save(tmp_path, config_of()) / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"lm_head.weight": Trap()}))
    with pytest.raises(NpusimError, match=r"asks to run .*mkdir"):
        npusim.llm.load(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(NpusimError, match=r"asks to run .*mkdir"):
        npusim.llm.load(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_names_that_stand_for_checkpoints(tiny):
    assert all(map(is_checkpoint, [str(tiny[0]), str(tiny[0] / "config.json"), "Qwen3-8B", "owner/model"]))
    assert not any(map(is_checkpoint, ["models/missing.onnx", "missing.mlir", "missing"]))
    with pytest.raises(NpusimError, match="did you mean 'qwen3-8b'"):
        open_checkpoint("qwen3-8")


@pytest.mark.parametrize("change", ["rewritten", "replaced", "truncated", "deleted"])
def test_weights_that_change_before_the_first_run_are_refused(change, tiny, tmp_path):
    path = save(tmp_path / "model", *tiny[1:]) / "model.safetensors"
    other = save(tmp_path / "other", tiny[1], random_weights(tiny[1], seed=1)) / "model.safetensors"
    llm = npusim.llm.load(path.parent)
    {
        "rewritten": lambda: path.write_bytes(other.read_bytes()),
        "replaced": lambda: other.replace(path),
        "truncated": lambda: os.truncate(path, 4096),
        "deleted": path.unlink,
    }[change]()
    with pytest.raises(NpusimError, match=r"model\.safetensors has changed since it was loaded"):
        llm.logits(TOKENS)
