"""One converter for each ONNX op. Importing this package declares them."""

from npusim.frontends.onnx.converters import (  # noqa: F401
    activations,
    attention,
    block_quantisation,
    constants,
    contrib_attention,
    contrib_fused,
    einsum,
    elementwise,
    group_query_attention,
    indexing,
    linear_quantisation,
    norms,
    products,
    quantised_operators,
    reductions,
    resize,
    shapes,
    windows,
)
