"""Exports well-known models to ONNX as their users do, for `onnx_models.py`.

    python -m benchmarks.onnx_exports FOLDER [NAME ...]

Needs torch, transformers, onnxscript, onnxruntime and onnxruntime-genai. A file that exists is kept.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

Inputs = dict[str, np.ndarray]
IMAGE, TOKENS = (1, 3, 224, 224), 64


def images(seed: int = 0) -> Inputs:
    """Coarse blocks of colour with noise on top, to which a classifier reacts more than to noise alone."""
    rng = np.random.default_rng(seed)
    blocks = np.kron(rng.normal(size=(1, 3, 7, 7)), np.ones((32, 32)))
    return {"pixel_values": (blocks + 0.3 * rng.normal(size=IMAGE)).astype(np.float32)}


def tokens(seed: int = 0) -> Inputs:
    ids = np.random.default_rng(seed).integers(1000, 20000, (1, TOKENS))
    return {"input_ids": ids, "attention_mask": (np.arange(TOKENS) < TOKENS - 5).astype(np.int64)[None]}


def audio(seed: int = 0) -> Inputs:
    return {"input_features": np.random.default_rng(seed).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)}


# For each model: its repository, its class in transformers and its inputs.
FLOAT_MODELS: dict[str, tuple[str, str, Callable[..., Inputs]]] = {
    "resnet18": ("microsoft/resnet-18", "AutoModelForImageClassification", images),
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification", images),
    "vit-base": ("google/vit-base-patch16-224", "AutoModelForImageClassification", images),
    "bert-base": ("google-bert/bert-base-uncased", "AutoModel", tokens),
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM", tokens),
    "whisper-tiny-encoder": ("openai/whisper-tiny", "WhisperModel", audio),
}


def export_float(name: str, dynamo: bool, path: Path) -> None:
    import torch
    import transformers

    repository, kind, make_inputs = FLOAT_MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)
    model.config.use_cache = False
    inputs = make_inputs()

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.encoder if name.endswith("encoder") else model

        def forward(self, *arguments: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(inputs, arguments)))[0]

    arguments = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(
        FirstOutput().eval(),
        arguments,
        path,
        input_names=list(inputs),
        output_names=["output"],
        dynamo=dynamo,
    )


def export_quantised(form: str, path: Path) -> None:
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = map(images, range(100, 108))

        def get_next(self) -> Inputs | None:
            return next(self.batches, None)

    source = exported(path.parent, "resnet18.script")
    quantization.quantize_static(
        source,
        path,
        Calibration(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8
        if form == "QOperator"
        else quantization.QuantType.QInt8,
        per_channel=form == "QDQ",
    )


def export_genai(accuracy_level: int, path: Path) -> None:
    from huggingface_hub import snapshot_download

    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    places = ["-i", source, "-o", str(path.parent), "-c", str(path.parent / "cache")]
    options = [
        "--extra_options",
        f"filename={path.name}",
        "hf_token=false",
        f"accuracy_level={accuracy_level}",
    ]
    subprocess.run([*builder, *places, *options], check=True)


# `.script` marks the TorchScript exporter; the others come from torch's default one.
EXPORTS: dict[str, Callable[[Path], None]] = {
    **{f"{name}.script": partial(export_float, name, False) for name in FLOAT_MODELS},
    "resnet18.qdq": partial(export_quantised, "QDQ"),
    "resnet18.qoperator": partial(export_quantised, "QOperator"),
    "smollm2.int4": partial(export_genai, 4),  # the default: int8 activations
    "smollm2.int4-float": partial(export_genai, 1),
    **{name: partial(export_float, name, True) for name in FLOAT_MODELS},
}


def exported(folder: Path, name: str) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        EXPORTS[name](path)
    return path


if __name__ == "__main__":
    for name in sys.argv[2:] or EXPORTS:
        print(exported(Path(sys.argv[1]), name))
