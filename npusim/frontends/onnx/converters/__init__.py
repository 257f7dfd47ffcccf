"""One converter for each ONNX op. Importing this package declares them."""

from npusim.frontends.onnx.converters import (  # noqa: F401
    activations,
    block_quantisation,
    constants,
    elementwise,
    indexing,
    linear_quantisation,
    products,
    reductions,
    shapes,
)
