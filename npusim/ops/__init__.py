"""Each op, once. Importing this package declares the built-in ones."""

from npusim.ops import (  # noqa: F401
    activations,
    attention,
    conv_transpose,
    elementary,
    elements,
    elementwise,
    experts,
    extremes,
    fixed_norms,
    fixed_point,
    fourier,
    integer,
    loops,
    matmul,
    movement,
    norms,
    pooling,
    recurrent,
    reductions,
    resize,
    sampling,
    views,
    windows,
)
from npusim.ops.declare import composite
from npusim.ops.reference import evaluate, evaluate_op

__all__ = ["composite", "evaluate", "evaluate_op"]
