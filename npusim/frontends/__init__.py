"""Other formats to graphs."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from npusim.errors import NpusimError
from npusim.ir import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

Shapes = Mapping[str, int | Sequence[int]]


def load(model: "str | PathLike[str] | ModelProto", shapes: Shapes | None = None) -> Graph:
    """Reads an ONNX model (a path or a `ModelProto`) or IR text (`.mlir`) without reading its weights.

    `shapes` binds what the model leaves open, by input (`{"input_ids": (1, 128)}`) or by the name of a
    dimension (`{"sequence_length": 128}`).
    """
    if isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".mlir":
        from npusim.ir.text import load_text

        if shapes:
            raise NpusimError(f"{model} states all its shapes; leave out --shape")
        return load_text(Path(model))
    from npusim.frontends.onnx import load_onnx

    return load_onnx(model, shapes)
