"""The IR: types, constants, graphs and the builder."""

from npusim.ir.attributes import Axes, Axis, require
from npusim.ir.builder import Builder, decomposition
from npusim.ir.extents import Extents, bind_extents, resolve_extents
from npusim.ir.graph import Graph, Op, Value
from npusim.ir.recipes import Box, Held, Recipe, Source, Stacked
from npusim.ir.registry import OpDef, definition, definitions
from npusim.ir.types import (
    BF16,
    BOOL,
    F16,
    F32,
    I4,
    I8,
    I16,
    I32,
    I64,
    U4,
    U8,
    U16,
    Array,
    Data,
    DType,
    Extent,
    Shape,
    TensorType,
)
from npusim.ir.verifier import verify_graph
from npusim.ir.walk import inline, interpret

__all__ = [
    "BF16", "BOOL", "F16", "F32", "I4", "I8", "I16", "I32", "I64", "U4", "U8", "U16",
    "Array", "Axes", "Axis", "Box", "Builder", "DType", "Data", "Extent", "Extents", "Graph", "Held", "Op", "OpDef",
    "Recipe", "Shape", "Source", "Stacked", "TensorType", "Value",
    "bind_extents", "decomposition", "definition", "definitions", "inline", "interpret", "require",
    "resolve_extents", "verify_graph",
]  # fmt: skip
