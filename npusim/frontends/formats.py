"""Tells the format of a file by its first bytes, or else by its name."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from npusim.errors import NpusimError

Kind = Literal["onnx", "tflite", "tosa", "pytorch", "ir", "topology", "checkpoint", "network"]

_HEAD = 64  # bytes that a signature may cover
_EXPORT = "convert the model to ONNX or TFLite"
_SOURCE = "load the model that it was compiled from"


class Format(NamedTuple):
    what: str
    suffixes: tuple[str, ...]
    signature: bytes = b""  # a regular expression
    kind: Kind | None = None  # if npusim reads it
    remedy: str = _EXPORT
    vague: bool = False  # whether other formats begin in the same way


FORMATS = (
    Format("a TFLite model", (".tflite", ".lite"), rb"....TFL3", "tflite"),
    Format("a TOSA graph", (".tosa",), rb"....TOSA", "tosa"),
    Format("an ONNX model", (".onnx",), rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]", "onnx", vague=True),
    Format("IR text", (".mlir",), kind="ir"),
    Format("a SCALE-Sim topology", (".csv", ".tsv"), kind="topology"),
    Format(
        "a Git LFS pointer", (), rb"version https://git-lfs", remedy="fetch the model with `git lfs pull`"
    ),
    Format("a web page", (), rb"(?i)\s*<(!doctype )?html", remedy="download the model's raw file"),
    Format(
        "MLIR bytecode", (".mlirbc",), rb"ML\xefR", remedy="print it with mlir-opt --mlir-print-op-generic"
    ),
    Format("an ExecuTorch program", (".pte",), rb"....ET\d\d", remedy=_SOURCE),
    Format("an ONNX Runtime model", (".ort",), rb"....ORTM", remedy=_SOURCE),
    Format("a Circle model", (".circle",), rb"....CIR0", remedy=_SOURCE),
    Format("an RKNN model", (".rknn", ".rkllm"), rb"RKNN", remedy=_SOURCE),
    Format("a TensorRT engine", (".engine", ".plan", ".trt"), rb"[pf]trt", remedy=_SOURCE),
    Format("a Qualcomm DLC model", (".dlc",), remedy=_SOURCE),
    Format("a LiteRT-LM bundle", (".litertlm",), rb"LITERTLM", remedy="load a TFLite model from inside it"),
    Format("a MediaPipe bundle", (".task",), remedy="unzip it, and load a TFLite model from inside it"),
    Format("a GGUF model", (".gguf",), rb"GGUF", "checkpoint"),
    Format("a safetensors file", (".safetensors",), rb'....\0{4}\{"', remedy="load its checkpoint's folder"),
    Format("a PyTorch file", (".pt", ".pth", ".ckpt"), remedy="save a .pt2 file with torch.export.save"),
    Format("a Keras model", (".keras",)),
    Format("a Keras model in HDF5", (".h5", ".hdf5"), rb"\x89HDF"),
    Format("a TensorFlow graph", (".pb",), rb"\x08\x01\x12.{1,5}\n"),
    Format("a Core ML model", (".mlmodel",)),
    Format("a Caffe model", (".caffemodel", ".prototxt")),
    Format("an OpenVINO model", (".xml",)),
    Format(
        "NumPy data", (".npy", ".npz"), rb"\x93NUMPY", remedy="give the model, and this file as its --input"
    ),
    Format(
        "an archive",
        (),
        rb"PK\x03\x04|\x1f\x8b\x08",
        remedy="unpack it, and load the model inside",
        vague=True,
    ),
    Format("a PyTorch program", (".pt2",), rb"PK\x03\x04", "pytorch"),
)


def format_of(path: Path) -> Format | None:
    head = b""
    try:
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD)
    except OSError:
        pass  # the reader of the format reports it
    signed = next(
        (known for known in FORMATS if known.signature and re.match(known.signature, head, re.S)), None
    )
    named = next((known for known in FORMATS if path.suffix.lower() in known.suffixes), None)
    # Several formats are archives, and Core ML's first bytes are those of ONNX.
    if (
        named
        and signed
        and signed.vague
        and (re.match(named.signature, head) if named.signature else not named.kind)
    ):
        return named
    return signed or named


def require_readable(path: Path) -> None:
    if path.is_file() and (known := format_of(path)) and not known.kind:
        raise NpusimError(
            f"cannot load {path}: it is {known.what}, which npusim does not read; {known.remedy}"
        )
