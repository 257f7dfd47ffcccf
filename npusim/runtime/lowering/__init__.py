"""Turns each op into kernel calls. Importing this fills the registry."""

from npusim.runtime.lowering import (
    attention,
    blends,
    callbacks,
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
    "blends",
    "callbacks",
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
