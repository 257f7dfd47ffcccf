"""How an op may be divided into tiles that give the same bits as the whole."""

from npusim.ops.tiling.analysis import SUMMED, Dim, Ranges, Tiling, valid_size, visible_keys
from npusim.ops.tiling.rules import Window
from npusim.ops.tiling.tiles import tile_graph

__all__ = ["SUMMED", "Dim", "Ranges", "Tiling", "Window", "tile_graph", "valid_size", "visible_keys"]
