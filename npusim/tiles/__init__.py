"""The tile program and its text form."""

from npusim.tiles.parser import from_text
from npusim.tiles.printer import to_text
from npusim.tiles.program import (
    QUEUES,
    Buffer,
    Command,
    Loop,
    Place,
    Routine,
    Step,
    TileProgram,
    allocated_bytes,
)
from npusim.tiles.unroll import Instruction, TensorBox, Tile, unroll

__all__ = [
    "QUEUES",
    "Buffer",
    "Command",
    "Instruction",
    "Loop",
    "Place",
    "Routine",
    "Step",
    "TensorBox",
    "Tile",
    "TileProgram",
    "allocated_bytes",
    "from_text",
    "to_text",
    "unroll",
]
