"""Where an op may be cut into pieces that give the same bits as the whole."""

from npusim.ops.cuts.analysis import SUMMED, Cuts, Dim, Ranges, valid_size, visible_keys
from npusim.ops.cuts.pieces import piece_graph
from npusim.ops.cuts.rules import MATRIX_KINDS, Window

__all__ = [
    "MATRIX_KINDS",
    "SUMMED",
    "Cuts",
    "Dim",
    "Ranges",
    "Window",
    "piece_graph",
    "valid_size",
    "visible_keys",
]
