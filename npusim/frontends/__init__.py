"""Other formats to graphs."""

import re
from collections.abc import Mapping, Sequence
from inspect import signature
from os import PathLike, fspath
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from npusim.errors import NpusimError
from npusim.files import note_input
from npusim.frontends.formats import Kind, format_of, require_readable
from npusim.ir import Graph

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

Shapes = Mapping[str, int | Sequence[int]]

# By name, so that only the one in use is imported. Its parameters are the options that it takes.
_READERS: dict[Kind, str] = {
    "onnx": "npusim.frontends.onnx:load_onnx",
    "tflite": "npusim.frontends.tflite:load_tflite",
    "tosa": "npusim.frontends.tosa:load_tosa",
    "pytorch": "npusim.frontends.pytorch:load_program",
    "checkpoint": "npusim.frontends.checkpoint:load_graph",
    "network": "npusim.frontends.networks:load_network",
    "topology": "npusim.frontends.scalesim:load_topology",
    "ir": "npusim.frontends.mlir:load_mlir",
}
_OBJECTS: dict[str, Kind] = {"ModelProto": "onnx", "ExportedProgram": "pytorch"}
_FLAGS = {
    "shapes": "--shape",
    "constants": "--constant",
    "fuse_functions": "--fuse-functions",
    "states": "--states",
    "inputs": "--cut-input",
    "outputs": "--cut-output",
}


def load(
    model: "str | PathLike[str] | ModelProto | ExportedProgram",
    shapes: Shapes | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    fuse_functions: bool = False,
    states: bool = False,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> Graph:
    """Reads a model's file, an `onnx.ModelProto`, a `torch.export.ExportedProgram` or a decoder checkpoint.
    The name of a network, such as `resnet50`, gives its shapes.

    No weights are read until a run needs them.
    `shapes` binds what the model leaves open, by input (`{"input_ids": (1, 128)}`) or by the name of a
    dimension (`{"sequence_length": 128}`). `constants` fixes the values of inputs.
    `fuse_functions` keeps each call of an ONNX model's local function as one fused op. `states` makes what a
    TFLite, TOSA or PyTorch model updates inputs and outputs, where otherwise each run starts from its initial value.
    `inputs` and `outputs` cut an ONNX, TFLite or TOSA model at the tensors of those names.
    """
    kind: Kind | None
    if isinstance(model, str | PathLike):
        model = fspath(model)
        note_input(model)
        require_readable(Path(model))
        kind = model_kind(model)
    elif (kind := _OBJECTS.get(type(model).__name__)) is None:
        hint = "it is loaded already" if isinstance(model, Graph) else "give the path of a model's file"
        hint = "export it with torch.export.export" if hasattr(model, "forward") else hint
        raise NpusimError(f"cannot load an object of the type {type(model).__name__}; {hint}")
    reader = resolve_name(_READERS[kind])
    options = zip(_FLAGS, (shapes, constants, fuse_functions, states, inputs, outputs))
    given = {name: value for name, value in options if value}
    if unknown := [_FLAGS[name] for name in given if name not in signature(reader).parameters]:
        where = model if isinstance(model, str) else "this model"
        raise NpusimError(f"{where} does not take every option given; leave out {' and '.join(unknown)}")
    graph: Graph = reader(model, **given)
    return graph


def model_kind(model: str | PathLike[str]) -> Kind:
    if not Path(model).is_dir() and (known := format_of(Path(model))) and known.kind:
        return known.kind
    from npusim.frontends.checkpoint import is_checkpoint
    from npusim.frontends.networks import is_network

    if is_network(fspath(model)) and not Path(model).exists():
        return "network"
    return "checkpoint" if is_checkpoint(fspath(model)) else "onnx"


def parse_sizes(text: str) -> int | tuple[int, ...]:
    """A size such as `128`, or a shape such as `1x128`."""
    if not re.fullmatch(r"\d{1,18}( *[x,] *\d{1,18})*", text.strip(), re.IGNORECASE):
        raise NpusimError(f"'{text}' is not a size or a shape; write 128 or 1x128")
    sizes = tuple(map(int, re.findall(r"\d+", text)))
    return sizes if len(sizes) > 1 else sizes[0]
