"""Weights as plain integer codes, with a scale for each output channel."""

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import F32, I4, I8, Array, Box, Builder, Op, Source, Value, definition
from npusim.ir.recipes import as_slices
from npusim.passes.integer.lazy import Lazy
from npusim.quant import Scheme
from npusim.quant.fixed_point import scale_of, zero_point_of

# The codes of each scheme, their range, and whether they have a zero point. Symmetric int8 leaves out -128, as
# TFLite and TOSA require.
BY_CHANNEL = {
    "int8": (I8, (-127, 127), False),
    "int8:asym": (I8, I8.range, True),
    "int4": (I4, I4.range, False),
    "int4:asym": (I4, I4.range, True),
}


def is_float_product(op: Op) -> bool:
    whole = not (op.attrs.get("raw") or op.attrs.get("resume"))
    return definition(op.kind).family == "matrix" and whole and op.result.type.is_float


def has_weights(op: Op) -> bool:
    return is_float_product(op) and op.operands[1].recipe is not None and op.operands[1].type.size > 0


def weight_decoding(weights: Value) -> list[Op]:
    """The ops that make float weights of stored codes, from the last backwards."""
    made = weights.producer
    if made and made.kind == "cast":
        return [made, *earlier] if (earlier := weight_decoding(made.operands[0])) else []
    return (
        [made] if made and made.kind == "dequantize_linear" and all(x.recipe for x in made.operands) else []
    )


def channel_shape(product: Op) -> tuple[int, ...]:
    """The shape that holds one value for each output, and broadcasts to the weights."""
    w = product.operands[1]
    outputs = w.rank - 1 - product.attrs["transpose_b"] if "transpose_b" in product.attrs else 0
    return tuple(size if axis == outputs else 1 for axis, size in enumerate(w.shape))


def channel_codes(b: Builder, product: Op, scheme: Scheme, least_scale: Lazy | None = None) -> list[Value]:
    """The operands of the `dequantize_linear` that stands for a product's weights."""
    w, shape, (codes, span, asymmetric) = product.operands[1], channel_shape(product), BY_CHANNEL[str(scheme)]
    assert w.recipe is not None
    floats = w.recipe.dequantise() if w.type.quantised else w.recipe

    def parameters(least: Array) -> Array:
        values, others = np.asarray(floats.array(), np.float32), tuple(np.flatnonzero(np.equal(shape, 1)))
        low, high = values.min(others, keepdims=True), values.max(others, keepdims=True)
        if not np.isfinite([low, high]).all():
            raise NpusimError(f"the weights '{w.name}' hold inf or NaN and cannot be quantised")
        scale = np.maximum(scale_of(low, high, span, not asymmetric), least.astype(np.float32))
        return np.stack([scale, zero_point_of(low, scale, span) * asymmetric])

    both = Lazy(parameters, least_scale or Lazy.of(0), shape=(2, *shape))

    def fetch(box: Box) -> Array:
        scale, zero = (np.broadcast_to(x, w.shape)[as_slices(box)] for x in both.values.astype(np.float32))
        steps = np.rint(np.asarray(floats.make(box), np.float32) / scale)
        return np.asarray(np.clip(steps + zero, *span), codes.numpy)

    return [
        b.constant(Source(w.type.with_element(codes), fetch), w.name),
        Lazy(lambda both: both[0], both, shape=shape).constant(b, F32, f"{w.name}.scale"),
        *[Lazy(lambda both: both[1], both, shape=shape).constant(b, codes, f"{w.name}.zero")] * asymmetric,
    ]
