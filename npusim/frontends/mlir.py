"""MLIR text, which holds either the IR's own ops or TOSA's."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from npusim.files import read_text
from npusim.frontends import Shapes
from npusim.frontends.problems import refusing
from npusim.ir import Graph, require
from npusim.ir.text.reader import from_module
from npusim.ir.text.syntax import Parser


def load_mlir(
    path: str,
    shapes: Shapes | None = None,
    *,
    constants: Mapping[str, ArrayLike] | None = None,
    states: bool = False,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> Graph:
    """The options are for TOSA, and mean what they do for its flatbuffer."""
    parser = Parser(read_text(path), path)
    module = parser.file()
    dialects = {op.kind.partition(".")[0] for function in module.body for op in function.body}
    if "npusim.version" in module.attrs or "tosa" not in dialects:
        require(
            not (shapes or constants or states or inputs or outputs),
            f"{path} states all its shapes and ports; leave out --shape, --constant, --states and the cuts",
        )
        return from_module(parser, module, Path(path).with_suffix(".safetensors"))
    from npusim.frontends.tosa.importer import Importer
    from npusim.frontends.tosa.mlir import read_module

    with refusing(path):
        return Importer(read_module(module), states).graph(shapes, constants, inputs, outputs)
