"""Other formats to graphs."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.errors import NpusimError
from npusim.files import note_input
from npusim.frontends.formats import Kind, format_of, require_readable
from npusim.ir import Graph, require

if TYPE_CHECKING:
    from onnx import ModelProto

Shapes = Mapping[str, int | Sequence[int]]


def load(
    model: "str | PathLike[str] | ModelProto",
    shapes: Shapes | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    fuse_functions: bool = False,
    states: bool = False,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> Graph:
    """Reads ONNX (a path or a `ModelProto`), TFLite, IR text, a SCALE-Sim topology or a decoder checkpoint.
    The name of a network, such as `resnet50`, gives its shapes.

    No weights are read until a run needs them.
    `shapes` binds what the model leaves open, by input (`{"input_ids": (1, 128)}`) or by the name of a
    dimension (`{"sequence_length": 128}`). For ONNX and TFLite, `constants` fixes the values of inputs.
    `fuse_functions` keeps each call of an ONNX model's local function as one fused op. `states` makes a TFLite
    model's variables inputs and outputs, where otherwise each run starts from their initial values.
    `inputs` and `outputs` cut an ONNX or TFLite model at the tensors of those names.
    """
    if isinstance(model, str | PathLike):
        note_input(fspath(model))
        require_readable(Path(model))
    elif type(model).__name__ != "ModelProto":  # by name, so that a refusal need not import onnx
        hint = "it is loaded already" if isinstance(model, Graph) else "give the path of a model's file"
        raise NpusimError(f"cannot load an object of the type {type(model).__name__}; {hint}")
    kind = model_kind(model) if isinstance(model, str | PathLike) else "onnx"
    require(kind == "tflite" or not states, "only a TFLite model has variables; leave out --states")
    if not isinstance(model, str | PathLike) or kind == "onnx":
        from npusim.frontends.onnx import load_onnx

        return load_onnx(
            model, shapes, constants=constants, fuse_functions=fuse_functions, inputs=inputs, outputs=outputs
        )
    require(not fuse_functions, f"{model} is not ONNX; leave out --fuse-functions")
    if kind == "tflite":
        from npusim.frontends.tflite import load_tflite

        return load_tflite(model, shapes, constants=constants, states=states, inputs=inputs, outputs=outputs)
    require(
        not (constants or inputs or outputs),
        f"{model} is not ONNX or TFLite; leave out --constant, --cut-input and --cut-output",
    )
    if kind == "checkpoint":
        from npusim.frontends.checkpoint import load_graph

        return load_graph(fspath(model), shapes)
    if kind == "network":
        from npusim.frontends.networks import load_network

        return load_network(fspath(model), shapes)
    require(not shapes, f"{model} states all its shapes; leave out --shape")
    if kind == "topology":
        from npusim.frontends.scalesim import load_topology

        return load_topology(Path(model))
    from npusim.ir.text import load_text

    return load_text(Path(model))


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
