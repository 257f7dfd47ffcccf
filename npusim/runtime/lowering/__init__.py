"""Turns each op into kernel calls. Importing this fills the registry."""

from npusim.runtime.lowering import (
    attention,
    conv,
    experts,
    fixed_point,
    matmul,
    movement,
    norms,
    quantised,
    reductions,
    views,
)

__all__ = [
    "attention",
    "conv",
    "experts",
    "fixed_point",
    "matmul",
    "movement",
    "norms",
    "quantised",
    "reductions",
    "views",
]
