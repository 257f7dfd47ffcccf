"""Graphs whose float type is left to the target."""

from collections.abc import Callable
from dataclasses import dataclass

from npusim.ir.graph import Graph
from npusim.ir.types import DType
from npusim.quant import Format


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DecoderGraph(Graph):
    """A checkpoint's graph. A checkpoint states the type of its weights alone, so lowering chooses the others."""

    retyped: Callable[[DType, DType | Format], "DecoderGraph"]
    """The same graph for computing in a float type, with keys and values kept in another."""
    notes: tuple[str, ...] = ()
    """What the report should say about the checkpoint."""
