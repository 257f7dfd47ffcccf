"""Small networks of many kinds of layer."""

from tests.frontends.tflite.models import RELU6, SAME, VALID, Model, layer

STEP = {"strideH": 1, "strideW": 1}


def convolved(m, scheme, x, channels, filters, taps=1, **options):
    _, w, bias, y = layer(m, scheme, x, (filters, taps, taps, channels))
    return m.op("CONV_2D", [x, w, bias], y, **STEP, **options)


def classifier(scheme):
    """A residual block with a gate, a second path at half the size, and a dense head on the flat image."""
    m, dtype = Model(), "float32" if scheme in ("float", "dynamic") else scheme
    x = m.codes(dtype, (1, 8, 8, 3))
    padded = m.op("PAD", [x, [[0, 0], [1, 1], [0, 2], [0, 0]]], x.like())
    stem = convolved(m, scheme, padded, 3, 16, 3, padding=VALID, fusedActivationFunction=RELU6)
    _, w, bias, y = layer(m, scheme, stem, (1, 3, 3, 16), axis=3)
    mixed = m.op("DEPTHWISE_CONV_2D", [stem, w, bias], y, padding=SAME, **STEP)
    squeezed = m.op("MEAN", [mixed, [1, 2]], m.codes(dtype), keepDims=True)
    gated = m.op("MUL", [mixed, convolved(m, scheme, squeezed, 16, 16)], m.codes(dtype, span=20))
    _, w, bias, y = layer(m, scheme, gated, (16, 16))
    pointwise = m.op("FULLY_CONNECTED", [gated, w, bias], y, keepNumDims=True)
    block = m.op("ADD", [stem, pointwise], m.codes(dtype, span=20))
    small = m.op("MAX_POOL_2D", [block], block.like(), strideH=2, strideW=2, filterHeight=2, filterWidth=2)
    both = m.op(
        "CONCATENATION",
        [block, m.op("RESIZE_NEAREST_NEIGHBOR", [small, [8, 8]], block.like())],
        block.like(),
        axis=-1,
    )
    flat = m.op(
        "RESHAPE", [m.op("SLICE", [both, [0, 1, 1, 4], [1, 6, 6, 20]], block.like()), [1, -1]], block.like()
    )
    _, w, bias, y = layer(m, scheme, flat, (10, 720))
    m.op("FULLY_CONNECTED", [flat, w, bias], y)
    return m
