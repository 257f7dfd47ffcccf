"""Turns each op into kernel calls. Importing this fills the registry."""

from npusim.runtime.lowering import (
    attention,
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
