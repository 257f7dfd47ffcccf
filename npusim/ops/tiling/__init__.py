"""Where an op may be cut into tiles that give the same bits as the whole."""

from npusim.ops.tiling.analysis import SUMMED, Dim, Ranges, Tiling, valid_size, visible_keys
from npusim.ops.tiling.rules import MATRIX_KINDS, Window
from npusim.ops.tiling.tiles import tile_graph

__all__ = [
    "MATRIX_KINDS",
    "SUMMED",
    "Dim",
    "Ranges",
    "Tiling",
    "Window",
    "tile_graph",
    "valid_size",
    "visible_keys",
]
