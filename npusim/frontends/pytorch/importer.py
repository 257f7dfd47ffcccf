"""An exported program as a graph with the user's names, shapes and source lines."""

import ast
import re
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from onnx import ModelProto
from torch.export import ExportedProgram

from npusim.errors import NpusimError, suggest
from npusim.frontends import Shapes
from npusim.frontends.inputs import Dims, given_shapes
from npusim.frontends.onnx.importer import import_model
from npusim.frontends.problems import refusing
from npusim.frontends.pytorch.archive import read_archive
from npusim.frontends.pytorch.exporting import quiet, to_onnx
from npusim.frontends.pytorch.signature import FlatProgram, flattened
from npusim.frontends.pytorch.tensors import Weights
from npusim.ir import Graph, Shape, require
from npusim.ir.names import Names

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_CALL = re.compile(r"call_function\[target=(?:torch\.ops\.\w+\.)?([\w]+)")
_AS_PYTHON = re.compile(r"^L\['\w+'\]\.?|_modules\['|'\]")  # how torch.compile spells a module's path


def load_program(
    source: ExportedProgram | str | PathLike[str],
    shapes: Shapes | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    states: bool = False,
) -> Graph:
    """The graph of a program or a `.pt2` file, with the options of `npusim.load`."""
    with refusing("the program" if isinstance(source, ExportedProgram) else str(source)):
        with quiet():
            program, file = (
                (source, None) if isinstance(source, ExportedProgram) else read_archive(Path(source))
            )
            flat = flattened(program)
        constants, kept, weights = constants or {}, flat.updated if states else [], Weights(file)
        for name in constants:
            require(name in flat.examples, f"it has no input named {name!r}; {suggest(name, flat.examples)}")
        fixed = {
            name: weights.recipe(name, x) if isinstance(x, torch.Tensor) else x
            for name, x in {**flat.weights, **constants}.items()
            if name not in kept
        }
        sizes = {name: shape for name, shape in _shapes(flat, shapes or {}).items() if name not in fixed}
        model = to_onnx(flat.program)
        lines = _name_parts(model, flat)
        graph = import_model(model, sizes, fixed)

    for op in graph.ops:
        op.sources = tuple(lines.get(name, name) for name in op.sources)
    names = [*flat.outputs, *(f"{name}.next" for name in kept)]
    outputs = dict(zip(names, graph.outputs.values()))
    return replace(graph, outputs=outputs, states={name: f"{name}.next" for name in kept})


def _shapes(flat: FlatProgram, shapes: Shapes) -> dict[str, Shape]:
    """The shape of each input. A dynamic size that the user leaves open is the example's."""
    declared: dict[str, Dims | None] = {
        name: [size if isinstance(size, int) else str(size) for size in x.shape]
        for name, x in flat.examples.items()
    }
    whole, chosen = given_shapes(declared, shapes)
    dynamic = [
        size.node for x in flat.examples.values() for size in x.shape if isinstance(size, torch.SymInt)
    ]
    values = {size.expr: chosen.get(str(size.expr), size.hint) for size in dynamic if size.expr.is_Symbol}
    for symbol, bounds in flat.program.range_constraints.items():
        # Export takes a size to be at least 2, and its program to hold for 0 and 1 too.
        if symbol in values and not (
            values[symbol] <= bounds.upper and max(values[symbol], 2) >= bounds.lower
        ):
            raise NpusimError(f"it was exported for sizes in {bounds}, and not for {values[symbol]}")

    def resolved(size: int | torch.SymInt) -> int:
        if isinstance(size, int):
            return size
        value = size.node.expr.subs(values)
        return int(value if value.is_number else size.node.hint)

    return {name: whole.get(name, tuple(map(resolved, x.shape))) for name, x in flat.examples.items()}


def _name_parts(model: ModelProto, flat: FlatProgram) -> dict[str, str]:
    """Names inputs as the user does, and nodes by their module and op. Gives each node's name with its line."""
    graph, names, lines = model.graph, Names(), {}
    renamed = {info.name: name for info, name in zip(graph.input, flat.names, strict=True)}

    def rename(part: Any) -> None:
        for info in (*part.input, *part.output):
            info.name = renamed.get(info.name) or f"%{info.name}"  # which no name of the user's can be
        for node in part.node:
            for side in (node.input, node.output):
                side[:] = [name and (renamed.get(name) or f"%{name}") for name in side]
            for inner in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
                rename(inner)
        for tensor in part.initializer:
            tensor.name = f"%{tensor.name}"

    rename(graph)
    for node in graph.node:
        notes = {entry.key.rpartition(".")[2]: entry.value for entry in node.metadata_props}
        *modules, _ = ast.literal_eval(notes.get("name_scopes", "['']"))
        call = _CALL.search(notes.get("fx_node", ""))
        parts = _AS_PYTHON.sub("", modules[-1] if modules else ""), call[1] if call else node.op_type.lower()
        node.name = names.claim("/".join(filter(None, parts)))
        frames = [
            (PureWindowsPath(file), line) for file, line in _FRAME.findall(notes.get("stack_trace", ""))
        ]
        if own := [f"{file.name}:{line}" for file, line in frames if "torch" not in file.parts[:-1]]:
            lines[node.name] = f"{node.name} ({own[-1]})"
    return lines
