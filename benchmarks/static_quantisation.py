"""How close static quantisation stays to float, beside ONNX Runtime's from the same samples.

    python -m benchmarks.static_quantisation FOLDER [PHOTOS]

FOLDER keeps the exported models. PHOTOS is a folder of pictures, of which random crops are the samples of
ResNet-18; without it they are blocks of colour. Needs torch, transformers, onnxruntime, and Pillow for photos.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from tokenizers import Tokenizer

import npusim
from benchmarks.onnx_exports import Inputs, exported, images

TOKENS = 48
MINILM = "Xenova/all-MiniLM-L6-v2"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def crops(folder: Path) -> Iterator[Inputs]:
    from PIL import Image

    rng, files = np.random.default_rng(0), sorted(folder.iterdir())
    while True:
        photo = Image.open(files[rng.integers(len(files))]).convert("RGB")
        side = min(photo.size) * rng.uniform(0.5, 1)
        left, top = (rng.uniform(0, size - side) for size in photo.size)
        pixels = np.float32(photo.resize((224, 224), box=(left, top, left + side, top + side))) / 255
        yield {"pixel_values": np.ascontiguousarray(((pixels - MEAN) / DEVIATION).transpose(2, 0, 1))[None]}


def passages() -> Iterator[Inputs]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.no_padding()
    words = (Path(__file__).parents[1] / "examples" / "prose.txt").read_text("utf-8").split()
    for start in range(0, len(words), 15):
        ids = np.array([tokenizer.encode(" ".join(words[start:])).ids])
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def on_onnx_runtime(model: Path, feeds: list[Inputs]) -> np.ndarray:
    session = onnxruntime.InferenceSession(model)
    return np.array([session.run(None, each)[0] for each in feeds])


def theirs(model: Path, samples: list[Inputs], feeds: list[Inputs], bits: int) -> np.ndarray:
    class Reader(quantization.CalibrationDataReader):
        batches = iter(samples)

        def get_next(self) -> Inputs | None:
            return next(self.batches, None)

    codes = quantization.QuantType[f"QInt{bits}"]
    with TemporaryDirectory() as folder:
        path, extra = Path(folder, "model.onnx"), {"UseQDQContribOps": bits == 16}
        quantization.quantize_static(
            model, path, Reader(), per_channel=True, activation_type=codes, extra_options=extra
        )
        return on_onnx_runtime(path, feeds)


def ours(model: Path, samples: list[Inputs], feeds: list[Inputs], activations: str) -> np.ndarray:
    graph = npusim.load(model, {name: array.shape for name, array in feeds[0].items()})
    program = npusim.compile(graph, activations=activations, calibration=samples)
    return np.array([next(iter(program.run(each).outputs.values())) for each in feeds])


def errors(model: Path, inputs: Iterator[Inputs], formats: list[str], count: int = 32) -> dict[str, float]:
    """The error of each quantiser on samples that it has not seen, over the size of the float result."""
    samples, feeds = ([next(inputs) for _ in range(count)] for _ in range(2))
    widths = dict.fromkeys(int(name.split(":")[0].removeprefix("int")) for name in formats)
    results = {f"ONNX Runtime int{bits}": theirs(model, samples, feeds, bits) for bits in widths}
    results |= {name: ours(model, samples, feeds, name) for name in formats}
    wanted = on_onnx_runtime(model, feeds)
    return {name: float(np.linalg.norm(y - wanted) / np.linalg.norm(wanted)) for name, y in results.items()}


def models(folder: Path, photos: Path | None = None) -> Iterator[tuple[str, Path, Iterator[Inputs]]]:
    yield (
        "ResNet-18",
        exported(folder, "resnet18.script"),
        crops(photos) if photos else map(images, range(999)),
    )
    if not (minilm := folder / "minilm.onnx").exists():  # ONNX has scales by channel from opset 13
        published = onnx.load(hf_hub_download(MINILM, "onnx/model.onnx"))
        onnx.save(onnx.version_converter.convert_version(published, 17), minilm)
    yield "MiniLM", minilm, passages()


if __name__ == "__main__":
    for title, model, inputs in models(*map(Path, sys.argv[1:])):
        found = errors(
            model, inputs, ["int8:static", "int8:static:minmax", "int8:static:percentile", "int16:static"]
        )
        print(title, *(f"{name} {error:.2%}" for name, error in found.items()), sep="\n  ", flush=True)
