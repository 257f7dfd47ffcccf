"""Makes the model whose file name is given, in the way that each runtime's own documentation does."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

MINILM = "Xenova/all-MiniLM-L6-v2"
EXPORTED = {
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "resnet50": "microsoft/resnet-50",
}
CHECKPOINTS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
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
    if name in CHECKPOINTS:
        model = AutoModelForCausalLM.from_pretrained(CHECKPOINTS[name], dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16)
    model.save_pretrained(path)
    # The genai builder wants a tokenizer even for drawn weights.
    AutoTokenizer.from_pretrained(CHECKPOINTS.get(name, CHECKPOINTS["smollm2"])).save_pretrained(path)


def gguf_tensors(checkpoint: Path, config: Any) -> Iterator[tuple[str, Any]]:
    """The weights under llama.cpp's names."""
    import gguf
    from safetensors.torch import load_file

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.model_type)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        weight = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves.
            size = config.hidden_size // config.num_attention_heads
            weight = weight.reshape(-1, 2, size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        if name.endswith("input_linear.weight"):  # Granite joins the two matrices of each expert.
            for part, half in zip(("gate", "up"), np.split(weight, 2, axis=1)):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half
        else:
            yield names.get_name(name, try_suffixes=(".weight",)), weight


def export_gguf(checkpoint: Path, path: Path, kind: str = "Q4_0") -> None:
    """One type throughout, a tied head included. Q4_0 has the codes and scales of `int4:g32`."""
    import gguf
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(checkpoint)
    writer = gguf.GGUFWriter(path, config.model_type)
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
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    for name, weight in gguf_tensors(checkpoint, config):
        stored = gguf.GGMLQuantizationType[kind if weight.ndim > 1 and "gate_inp" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(weight), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def export_q4_k_m(checkpoint: Path, path: Path) -> None:
    """llama.cpp's own mix of types."""
    import llama_cpp

    export_gguf(checkpoint, whole := path.with_name("whole.gguf"), "F16")
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), settings):
        raise SystemExit(f"llama.cpp could not quantise {checkpoint}")


def export_genai(checkpoint: Path, path: Path) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    places = ["-i", str(checkpoint), "-o", str(path), "-c", str(path.parent / "cache")]
    subprocess.run([*builder, *places, "--extra_options", "prune_lm_head=true"], check=True)


def make(path: Path, source: Path | None = None) -> Path:
    """`NAME.onnx`, `NAME.int8.onnx`, a checkpoint `NAME`, `NAME.gguf`, `NAME.q4_k_m.gguf` or `NAME.genai`."""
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
            exporters = {"gguf": export_gguf, "q4_k_m.gguf": export_q4_k_m, "genai": export_genai}
            exporters[form](make(path.with_name(name)), draft)
        return draft.rename(path)


if __name__ == "__main__":
    make(*map(Path, sys.argv[1:]))
