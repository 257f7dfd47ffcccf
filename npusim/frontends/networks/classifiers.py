"""Convolutional ImageNet classifiers, in torchvision's sizes."""

from collections.abc import Iterator, Sequence
from math import ceil

from npusim.frontends.networks.layers import Layers, multiple_of_8
from npusim.ir import Value

CLASSES = 1000


def _stem(n: Layers, x: Value) -> Value:
    return n.max_pool(n.conv(x, 64, 7, 2, "relu"), 3, 2, 1)


def _residual_blocks(depths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each block's base width and stride."""
    for stage, depth in enumerate(depths):
        for index in range(depth):
            yield 64 << stage, 2 if stage and not index else 1


def resnet(n: Layers, x: Value, depths: Sequence[int], widening: int = 0, groups: int = 1) -> Value:
    """Without `widening` the blocks are plain. With it they are bottlenecks, that much wider inside."""
    x = _stem(n, x)
    for width, stride in _residual_blocks(depths):
        if widening:
            y = n.conv(
                n.conv(x, width * widening, 1, 1, "relu"), width * widening, 3, stride, "relu", groups=groups
            )
            filters, kernel = 4 * width, 1
        else:
            y, filters, kernel = n.conv(x, width, 3, stride, "relu"), width, 3
        skip = n.conv(x, filters, 1, stride) if stride > 1 or x.shape[1] != filters else x
        x = n.b.relu(n.b.add(n.conv(y, filters, kernel), skip))
    return n.linear(n.features(x), CLASSES)


def resnet_v2(n: Layers, x: Value, depths: Sequence[int]) -> Value:
    """With the norm before each block, as in the ONNX model zoo."""
    x = _stem(n, n.batch_norm(x, None))
    for width, stride in _residual_blocks(depths):
        y = n.batch_norm(x)
        skip = n.conv(y, 4 * width, 1, stride, bias=False) if x.shape[1] != 4 * width else x
        y = n.conv(n.conv(y, width, 1, 1, "relu"), width, 3, stride, "relu")
        x = n.b.add(n.conv(y, 4 * width, bias=False), skip)
    return n.linear(n.features(n.batch_norm(x)), CLASSES)


def densenet(n: Layers, x: Value, depths: Sequence[int]) -> Value:
    x = _stem(n, x)
    for stage, depth in enumerate(depths):
        if stage:
            x = n.average_pool(n.conv(n.batch_norm(x), x.shape[1] // 2, bias=False), 2)
        grown = [x]
        for _ in range(depth):
            grown.append(n.conv(n.conv(n.batch_norm(x), 128, 1, 1, "relu"), 32, 3, bias=False))
            x = n.concat(*grown)
    return n.linear(n.features(n.batch_norm(x)), CLASSES)


# For each stage: the pool before it, and the filters of each module's six convolutions.
_INCEPTION = (
    (3, ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64))),
    (
        3,
        (
            (192, 96, 208, 16, 48, 64),
            (160, 112, 224, 24, 64, 64),
            (128, 128, 256, 24, 64, 64),
            (112, 144, 288, 32, 64, 64),
            (256, 160, 320, 32, 128, 128),
        ),
    ),
    (2, ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128))),
)


def googlenet(n: Layers, x: Value) -> Value:
    def conv(x: Value, filters: int, kernel: int = 1, stride: int = 1) -> Value:
        return n.conv(x, filters, kernel, stride, "relu")

    x = conv(conv(n.max_pool(conv(x, 64, 7, 2), 3, 2, ceil=True), 64), 192, 3)
    for window, modules in _INCEPTION:
        x = n.max_pool(x, window, 2, ceil=True)
        for direct, narrow, wide, narrower, wider, pooled in modules:
            branches = conv(x, direct), conv(conv(x, narrow), wide, 3), conv(conv(x, narrower), wider, 3)
            x = n.concat(*branches, conv(n.max_pool(x, 3, 1, 1), pooled))
    return n.linear(n.features(x), CLASSES)


def squeezenet(n: Layers, x: Value) -> Value:
    x = n.conv(x, 64, 3, 2, "relu", pad=0)
    for widths in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = n.max_pool(x, 3, 2, ceil=True)
        for width in widths:
            squeezed = n.conv(x, width, 1, 1, "relu")
            x = n.concat(*(n.conv(squeezed, 4 * width, kernel, 1, "relu") for kernel in (1, 3)))
    return n.features(n.conv(x, CLASSES, 1, 1, "relu"))


def shufflenet(n: Layers, x: Value, widths: Sequence[int]) -> Value:
    x = n.max_pool(n.conv(x, 24, 3, 2, "relu"), 3, 2, 1)
    for width, depth in zip(widths, (4, 8, 4)):
        half = width // 2
        for index in range(depth):
            kept, y = n.split(x) if index else (n.conv(n.depthwise(x, 3, 2), half, 1, 1, "relu"), x)
            y = n.depthwise(n.conv(y, half, 1, 1, "relu"), 3, 1 if index else 2)
            x = n.concat(kept, n.conv(y, half, 1, 1, "relu"))
            pairs = n.b.reshape(x, shape=(x.shape[0], 2, half, *x.shape[2:]))
            x = n.b.reshape(n.b.transpose(pairs, perm=(0, 2, 1, 3, 4)), shape=x.shape)
    return n.linear(n.features(n.conv(x, 1024, 1, 1, "relu")), CLASSES)


def _inverted_residual(
    n: Layers,
    x: Value,
    inner: int,
    filters: int,
    kernel: int,
    stride: int,
    activation: str,
    gate: tuple[int, str, str] | None = None,
) -> Value:
    """`gate` is the width and the two activations of a squeeze and excitation."""
    y = n.depthwise(
        x if inner == x.shape[1] else n.conv(x, inner, 1, 1, activation), kernel, stride, activation
    )
    if gate:
        y = n.b.mul(n.conv(n.conv(n.global_pool(y), gate[0], 1, 1, gate[1]), inner, 1, 1, gate[2]), y)
    y = n.conv(y, filters)
    return n.b.add(x, y) if y.shape == x.shape else y


# Expansion, filters and stride of each stage, in MobileNetV2. EfficientNet has other filters and kernels.
_STAGES = ((1, 16, 1), (6, 24, 2), (6, 32, 2), (6, 64, 2), (6, 96, 1), (6, 160, 2), (6, 320, 1))


def mobilenet_v2(n: Layers, x: Value) -> Value:
    x = n.conv(x, 32, 3, 2, "relu6")
    for (expansion, filters, stride), depth in zip(_STAGES, (1, 2, 3, 4, 3, 3, 1)):
        for index in range(depth):
            x = _inverted_residual(n, x, expansion * x.shape[1], filters, 3, 1 if index else stride, "relu6")
    return n.linear(n.features(n.conv(x, 1280, 1, 1, "relu6")), CLASSES)


def efficientnet(n: Layers, x: Value, widening: float, deepening: float) -> Value:
    x = n.conv(x, multiple_of_8(32 * widening), 3, 2, "silu")
    sizes = zip((16, 24, 40, 80, 112, 192, 320), (3, 3, 5, 3, 5, 5, 3), (1, 2, 2, 3, 3, 4, 1))
    for (expansion, _, stride), (width, kernel, depth) in zip(_STAGES, sizes):
        for index in range(ceil(depth * deepening)):
            filters, gate = multiple_of_8(width * widening), (x.shape[1] // 4, "silu", "sigmoid")
            x = _inverted_residual(
                n, x, expansion * x.shape[1], filters, kernel, 1 if index else stride, "silu", gate
            )
    return n.linear(n.features(n.conv(x, 4 * x.shape[1], 1, 1, "silu")), CLASSES)


# Inner width, filters, kernel and stride of each block.
_V3_SMALL = (
    *((16, 16, 3, 2), (72, 24, 3, 2), (88, 24, 3, 1), (96, 40, 5, 2), (240, 40, 5, 1), (240, 40, 5, 1)),
    *((120, 48, 5, 1), (144, 48, 5, 1), (288, 96, 5, 2), (576, 96, 5, 1), (576, 96, 5, 1)),
)


def mobilenet_v3_small(n: Layers, x: Value) -> Value:
    x = n.conv(x, 16, 3, 2, "hard_swish")
    for inner, filters, kernel, stride in _V3_SMALL:
        gate = None if filters == 24 else (multiple_of_8(inner // 4), "relu", "hard_sigmoid")
        x = _inverted_residual(
            n, x, inner, filters, kernel, stride, "relu" if kernel == 3 else "hard_swish", gate
        )
    return n.linear(n.linear(n.features(n.conv(x, 576, 1, 1, "hard_swish")), 1024, "hard_swish"), CLASSES)


def convnext(n: Layers, x: Value, width: int, depths: Sequence[int]) -> Value:
    def normed(x: Value) -> Value:
        return n.layer_norm(n.b.transpose(x, perm=(0, 2, 3, 1)))

    def planes(x: Value) -> Value:
        return n.b.transpose(x, perm=(0, 3, 1, 2))

    x = planes(normed(n.conv(x, width, 4, 4, pad=0)))
    for stage, depth in enumerate(depths):
        if stage:
            x = n.conv(planes(normed(x)), width << stage, 2, 2)
        for _ in range(depth):
            y = n.linear(n.linear(normed(n.depthwise(x, 7)), 4 * x.shape[1], "gelu"), x.shape[1])
            x = n.b.add(n.b.mul(n.weights(x.shape[1], 1, 1), planes(y)), x)
    return n.linear(n.layer_norm(n.features(x)), CLASSES)
