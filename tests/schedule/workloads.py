"""Small graphs with ragged sizes that between them reach every way of cutting an op."""

import numpy as np
from hypothesis import strategies as st

from npusim.ir import F16, F32, I8, I32, Builder, Extent
from npusim.quant import INT4, INT8, Format, quantise
from tests.timing.toy import weights

RANDOM = np.random.default_rng


def floats(*shape):
    return RANDOM(sum(shape)).standard_normal(shape, np.float32)


def fuse(b, operands, build):
    """Adds what `build(builder, *operands)` makes as one fused op."""
    inner = Builder()
    inputs = [inner.input(f"x{index}", x.shape, x.type.element) for index, x in enumerate(operands)]
    results = build(inner, *inputs)
    results = results if isinstance(results, tuple) else (results,)
    body = inner.build({f"y{index}": result for index, result in enumerate(results)})
    return b.emit("fused", operands, {"body": body}).results


def matmul(b, size):
    m, n, k = size(70), size(70), size(150)
    return [b.matmul(b.input("a", (m, k)), b.constant(floats(k, n)))]


def batched_matmul(b, size):
    m, n, k, batch = size(30), size(30), size(60), size(3)
    return [b.matmul(b.input("a", (2, 1, m, k), F16), b.input("b", (batch, n, k), F16), transpose_b=True)]


def integer_matmul(b, size):
    m, n, k = size(40), size(40), size(200)
    zeros = b.input("row_zero", (m, 1), I8), b.input("column_zero", (n,), I8)
    return [b.matmul_integer(b.input("a", (m, k), I8), b.input("b", (k, n), I8), *zeros)]


def quantised_linear(b, size):
    m, n, k = size(30), size(60), size(400)
    group, zero = [None, 6, 32][size(3) - 1], ["none", "point", "offset"][size(3) - 1]
    weights = b.constant(quantise(floats(n, k), Format(INT4, zero == "none", group, zero=zero)))
    dynamic = size(2) == 2

    def linear(b, x, weights, bias, skip):
        x = b.quantize(x, format=Format(INT8, group=group, scale="f32")) if dynamic else x
        return b.add(b.gelu(b.add(b.matmul(x, weights, transpose_b=True), bias)), skip)

    return fuse(b, [b.input("x", (m, k)), weights, b.constant(floats(n)), b.input("skip", (m, n))], linear)


def gated_linear(b, size):
    m, n, k = size(20), size(50), size(90)
    operands = [b.input("x", (m, k)), b.constant(floats(k, n)), b.constant(floats(k, n) / 2)]
    return fuse(b, operands, lambda b, x, gate, up: b.swiglu(b.matmul(x, gate), b.matmul(x, up)))


def add_norm(b, size):
    shape = size(3), size(20), size(900)
    operands = [b.input("x", shape), b.input("skip", shape), b.constant(floats(shape[-1]))]
    return fuse(b, operands, lambda b, x, skip, gamma: (total := b.add(x, skip), b.layer_norm(total, gamma)))


def long_rows(b, size):
    x = b.input("x", (size(3), size(4000)))
    return [b.softmax(x), b.mean(x, axes=(0,)), b.cumsum(x, axis=1)]


def convolution(b, size):
    groups, taps, stride, gap, pad = size(3), size(3), size(2), size(2), size(4) - 1
    channels, filters = groups * size(40 if groups == 1 else 3), groups * size(8)
    x = b.input("x", (size(2), channels, size(12) + 4, size(12) + 4))
    operands = [
        x,
        b.constant(floats(filters, channels // groups, taps, 2)),
        b.constant(floats(filters, 1, 1)),
    ]
    place = {"strides": (stride, 1), "pads": (pad, 1, 0, pad), "dilations": (gap, 1)}
    (y,) = fuse(b, operands, lambda b, x, w, bias: b.relu(b.add(b.conv(x, w, groups=groups, **place), bias)))
    return [y, b.pool(x, kind="max", window=(taps, 2), **place | {"pads": (0, 1, 0, 1)})]


def strided_convolution(b, size):
    """Its windows may leave the last rows and columns of the image unread."""
    taps, strides, channels = size(3), (size(3), size(3)), size(48)
    x = b.input("x", (1, channels, size(14) + 2, size(14) + 2))
    place = {"strides": strides, "pads": (size(2) - 1,) * 4, "dilations": (1, 1)}
    return [b.conv(x, b.constant(floats(size(32), channels, taps, taps)), **place)]


def network(b, size):
    """Blocks of an image network on a tall image: convolutions, residuals, pools, splits and concats."""
    x = b.input("x", (1, 4, 14 + size(14), 4 + size(4)))

    def conv(x, filters, taps, stride=1, groups=1, skip=()):
        place = {"strides": (stride, 1), "pads": (taps // 2,) * 4, "dilations": (1, 1), "groups": groups}
        w = b.constant(floats(filters, x.shape[1] // groups, taps, taps) / 4)

        def body(b, x, w, bias, *skip):
            y = b.add(b.conv(x, w, **place), bias)
            return b.relu(b.add(y, *skip)) if skip else b.gelu(y)

        return fuse(b, [x, w, b.constant(floats(filters, 1, 1)), *skip], body)[0]

    def split(x):
        sizes = (1, x.shape[1] // 2, *x.shape[2:])
        halves = [b.slice(x, starts=(0, start, 0, 0), sizes=sizes, steps=(1,) * 4) for start in (0, sizes[1])]
        return b.concat(*halves, conv(halves[1], 4, 3), axis=1)

    blocks = [
        lambda x: conv(x, 4 * size(4), 2 * size(2) - 1, size(2)),
        lambda x: conv(conv(conv(x, 16, 1), 16, 3, groups=16), x.shape[1], 1, skip=[x]),
        lambda x: b.pool(
            x, kind="max", window=(3, 2), strides=(size(2), 1), pads=(1, 0, 1, 1), dilations=(1, 1)
        ),
        lambda x: b.concat(x, conv(x, 4, 3), axis=1),
        split,
    ]
    x = conv(x, 8, 3)
    for _ in range(1 + size(3)):
        x = blocks[len(blocks) - size(len(blocks))](x)
    return [conv(x, 2, 1)]


def attention(b, size):
    shared, heads, queries, keys = size(3), size(2), size(40), size(120)
    q = b.input("q", (1, heads * shared, queries, 8))
    k, v = (b.input(name, (1, heads, keys, 8)) for name in "kv")
    mask = [b.input("mask", (queries, keys))] * (size(2) - 1)
    band = {"causal": size(2) == 2, "window": 20 * (size(2) - 1)}
    return [b.attention(q, k, v, *mask, scale=0.3, key_block=16, **band)]


def decoder(b, size):
    """Extents, a cache, views, and several ops that hand tensors to each other."""
    tokens, context = Extent(size(12), "tokens"), Extent(12 + size(50), "context")
    ids, cache = b.input("ids", (tokens,), I32), b.input("cache", (1, 2, context, 8))
    x = b.rms_norm(b.gather(b.constant(floats(9, 32)), ids))

    def heads(count):
        projected = b.matmul(x, b.constant(floats(32, 8 * count) / 4))
        return b.transpose(b.reshape(projected, shape=(1, tokens, count, 8)), perm=(0, 2, 1, 3))

    angles = b.constant(floats(4))
    cache = b.update(cache, heads(2), axis=2)
    seen = b.attention(b.rope(heads(4), angles, angles), cache, cache, scale=0.3, causal=True, key_block=8)
    merged = b.reshape(b.transpose(seen, perm=(0, 2, 1, 3)), shape=(tokens, 32))
    return [cache, b.add(x, b.matmul(merged, b.constant(floats(32, 32) / 4)))]


def movement(b, size):
    rows, columns = size(40), size(40)
    x = b.input("x", (rows, columns))
    joined = b.concat(b.neg(x), b.broadcast(b.cast(b.iota(size=columns), to=F32), shape=(2, columns)), axis=0)
    backwards = b.slice(joined, starts=(rows, 0), sizes=(rows, columns), steps=(-1, 1))
    return [b.transpose(b.mul(backwards, x), perm=(1, 0)), *b.emit("sort", [joined], {}).results]


def perceptron(b, size):
    """A model of some size, for timing alone."""
    x = b.input("x", (8 * size(32), 16 * size(64)), F16)
    for _ in range(1 + size(4)):
        y = b.matmul(x, weights(b, (x.shape[1], 16 * size(64))))
        y = [b.relu, b.gelu, b.softmax, b.layer_norm][size(4) - 1](y)
        x = b.add(x, b.matmul(y, weights(b, (y.shape[1], x.shape[1])))) if size(2) == 1 else y
    return [x]


def classifier(b, size):
    """Likewise, of convolutions."""
    x = b.input("x", (1, 8, *[8 * size(10)] * 2), F16)

    def conv(x, filters, taps, stride=1, groups=1):
        place = {"strides": (stride,) * 2, "pads": (taps // 2,) * 4, "dilations": (1, 1), "groups": groups}
        w = weights(b, (filters, x.shape[1] // groups, taps, taps))
        return fuse(b, [x, w], lambda b, x, w: b.relu(b.conv(x, w, **place)))[0]

    blocks = [
        lambda x, filters: conv(x, filters, 3, size(2)),
        lambda x, filters: conv(x, filters, 1),
        lambda x, filters: b.add(x, conv(conv(x, filters, 3), x.shape[1], 1)),
        lambda x, filters: conv(x, x.shape[1], 3, groups=x.shape[1]),
    ]
    for _ in range(1 + size(4)):
        x = blocks[size(4) - 1](x, 8 * size(16))
    return [x]


ONE_OP = (matmul, batched_matmul, integer_matmul, quantised_linear, gated_linear, add_norm, attention)
ALL = (*ONE_OP, long_rows, convolution, strided_convolution, network, decoder, movement)


def build(kind, size):
    b = Builder()
    outputs = {f"y{index}": result for index, result in enumerate(kind(b, size))}
    return b.build(outputs, {"cache": "y0"} if "cache" in b.inputs else None)


@st.composite
def workloads(draw, kinds=ALL):
    # Sizes shrink towards their largest, since small ones are never cut.
    return build(draw(st.sampled_from(kinds)), lambda most: most - draw(st.integers(0, most - 1)))


def inputs_for(graph):
    def values(value):
        shape = value.type.capacity
        data = floats(*shape) if value.dtype.is_float else RANDOM(0).integers(-9, 9, shape)
        return (data + len(value.name) * value.dtype.is_float / 8).astype(value.dtype.numpy)

    return {name: values(value) for name, value in graph.inputs.items()}


def short_extents(graph):
    """A value for each extent that leaves part of its capacity unused."""
    return {
        name: max(1, int(extent) * 2 // 3) if name == "tokens" else int(extent) - 3
        for name, extent in graph.extents.items()
    }
