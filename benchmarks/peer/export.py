"""Makes the model whose file name is given, in the way that each runtime's own documentation does."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

MINILM = "Xenova/all-MiniLM-L6-v2"
EXPORTED = {
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "resnet50": "microsoft/resnet-50",
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def export_float(name: str, path: Path) -> None:
    import torch
    from transformers import AutoModel, AutoModelForImageClassification

    class FirstOutput(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(*inputs)[0]

    loader = AutoModel if name == "bert" else AutoModelForImageClassification
    model = FirstOutput(loader.from_pretrained(EXPORTED[name], attn_implementation="eager")).eval()
    if name == "bert":
        inputs = {key: torch.ones((1, 16), dtype=torch.int64) for key in ("input_ids", "attention_mask")}
        axes = {key: {1: "sequence_length"} for key in inputs}
    else:
        inputs, axes = {"pixel_values": torch.zeros((1, 3, 224, 224))}, {}
    options = {"input_names": list(inputs), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(model, tuple(inputs.values()), str(path), **options)


def export_drawn(source: Path, path: Path) -> None:
    """A network with the weights that its file lacks drawn at random, at sizes that keep its values in range."""
    import onnx

    model, rng = onnx.load(source, load_external_data=False), np.random.default_rng(0)
    norms = [node.input for node in model.graph.node if node.op_type.endswith("Normalization")]
    near_one = {name for names in norms for name in (names[1], *names[4:])}  # gains and variances
    for tensor in model.graph.initializer:
        if tensor.data_location == tensor.EXTERNAL:
            spread = (1.5 / np.prod(tensor.dims[1:])) ** 0.5 if len(tensor.dims) > 1 else 0.1
            values = rng.normal(tensor.name in near_one, spread, tuple(tensor.dims)).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(model, path)


def export_int8(source: Path, path: Path) -> None:
    """Dynamic for text, and QDQ for images. Weights keep 7 bits, since ONNX Runtime saturates on AVX2 with 8."""
    import onnx
    from onnxruntime import quantization

    if source.stem == "bert":
        quantization.quantize_dynamic(source, path, reduce_range=True)
        return

    (port,) = onnx.load(source).graph.input
    shape = [axis.dim_value for axis in port.type.tensor_type.shape.dim]

    class Images(quantization.CalibrationDataReader):
        images = iter(np.random.default_rng(0).standard_normal((4, *shape), np.float32))

        def get_next(self) -> Any:
            image = next(self.images, None)
            return None if image is None else {port.name: image}

    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(source, path, Images(), **options)


def export_checkpoint(name: str, path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    torch.manual_seed(0)
    if name == "smollm2":
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16)
    model.save_pretrained(path)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(path)  # The genai builder wants one.


def export_gguf(checkpoint: Path, path: Path) -> None:
    """Q4_0 throughout, the tied head included: the same codes and scales as `int4:g32`."""
    import gguf
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = {"embed_tokens": "token_embd", "norm": "output_norm"}
    for layer in range(config.num_hidden_layers):
        names |= {f"layers.{layer}.{ours}": f"blk.{layer}.{theirs}" for ours, theirs in GGUF_NAMES.items()}
    for ours, theirs in names.items():
        weight = model.model.get_parameter(f"{ours}.weight").detach().float().numpy()
        if theirs.endswith(("attn_q", "attn_k")):  # llama.cpp rotates neighbours, not halves.
            halves = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        kind = gguf.GGMLQuantizationType.Q4_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(f"{theirs}.weight", gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def export_genai(checkpoint: Path, path: Path) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    places = ["-i", str(checkpoint), "-o", str(path), "-c", str(path.parent / "cache")]
    subprocess.run([*builder, *places, "--extra_options", "prune_lm_head=true"], check=True)


def make(path: Path, source: Path | None = None) -> Path:
    """`NAME.onnx`, `NAME.int8.onnx`, a checkpoint `NAME`, `NAME.gguf` or `NAME.genai`."""
    if path.exists():
        return path
    name, _, form = path.name.partition(".")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        if name == "minilm":
            from huggingface_hub import hf_hub_download

            shutil.copy(
                hf_hub_download(MINILM, f"onnx/model{'' if form == 'onnx' else '_quantized'}.onnx"), draft
            )
        elif source and form == "onnx":
            export_drawn(source, draft)
        elif form in ("", "onnx"):
            (export_float if form else export_checkpoint)(name, draft)
        elif form == "int8.onnx":
            export_int8(make(path.with_name(f"{name}.onnx"), source), draft)
        else:
            {"gguf": export_gguf, "genai": export_genai}[form](make(path.with_name(name)), draft)
        return draft.rename(path)


if __name__ == "__main__":
    make(*map(Path, sys.argv[1:]))
