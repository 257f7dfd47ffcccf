"""Ultralytics' YOLOv5 and YOLOv8 for COCO. With `heads` a network ends at its heads' convolutions, as the
exports for Rockchip's chips do."""

from dataclasses import dataclass
from math import ceil

from npusim.frontends.networks.layers import Layers
from npusim.ir import Value

_CLASSES, _BINS = 80, 16
# The share of the full depth and of the full width, and YOLOv8's limit on channels before that share.
_SIZES = {"n": (0.33, 0.25, 1024), "s": (0.33, 0.5, 1024), "m": (0.67, 0.75, 768), "l": (1, 1, 512)}


@dataclass
class _Yolo:
    n: Layers
    version: int
    size: str
    activation: str = "silu"

    def width(self, channels: int) -> int:
        _, share, limit = _SIZES[self.size]
        return ceil((min(channels, limit) if self.version == 8 else channels) * share / 8) * 8

    def conv(self, x: Value, filters: int, kernel: int = 1, stride: int = 1) -> Value:
        return self.n.conv(x, filters, kernel, stride, self.activation)

    def block(self, x: Value, channels: int, depth: int = 3, residual: bool = False) -> Value:
        """C3 in YOLOv5, and C2f in YOLOv8."""
        n, half, splits = self.n, self.width(channels) // 2, self.version == 8
        parts = n.split(self.conv(x, 2 * half)) if splits else [self.conv(x, half), self.conv(x, half)]
        for _ in range(round(depth * _SIZES[self.size][0])):
            y = self.conv(self.conv(parts[-1], half, 3 if splits else 1), half, 3)
            parts.append(n.b.add(parts[-1], y) if residual else y)
        return self.conv(n.concat(*(parts if splits else (parts[-1], parts[0]))), 2 * half)

    def backbone(self, x: Value) -> list[Value]:
        x, levels = self.conv(x, self.width(64), 3 if self.version == 8 else 6, 2), []
        for channels, depth in ((128, 3), (256, 6), (512, 6 if self.version == 8 else 9), (1024, 3)):
            x = self.block(self.conv(x, self.width(channels), 3, 2), channels, depth, residual=True)
            levels.append(x)
        pools = [self.conv(x, x.shape[1] // 2)]
        for _ in range(3):
            pools.append(self.n.max_pool(pools[-1], 5, 1, 2))
        return [*levels[1:3], self.conv(self.n.concat(*pools), x.shape[1])]

    def pyramid(self, image: Value) -> list[Value]:
        n, (fine, middle, x), laterals = self.n, self.backbone(image), []
        for level, channels in ((middle, 512), (fine, 256)):
            laterals.append(x if self.version == 8 else self.conv(x, self.width(channels)))
            nearest = {"coordinates": "asymmetric", "rounding": "floor"}
            larger = n.b.resize(laterals[-1], axes=(2, 3), sizes=level.shape[2:], **nearest)
            x = self.block(n.concat(larger, level), channels)
        levels = [x]
        for lateral, channels in zip(reversed(laterals), (512, 1024)):
            levels.append(
                self.block(n.concat(self.conv(levels[-1], levels[-1].shape[1], 3, 2), lateral), channels)
            )
        return levels


def yolov5_heads(n: Layers, x: Value, size: str, activation: str = "silu") -> list[Value]:
    levels = _Yolo(n, 5, size, activation).pyramid(x)
    return [n.conv(level, 3 * (5 + _CLASSES), 1, 1, "sigmoid") for level in levels]


def yolov8(n: Layers, x: Value, size: str, heads: bool = False) -> list[Value]:
    yolo, b = _Yolo(n, 8, size), n.b
    levels = yolo.pyramid(x)

    def head(width: int, filters: int) -> list[Value]:
        return [n.conv(yolo.conv(yolo.conv(level, width, 3), width, 3), filters) for level in levels]

    def anchors(parts: list[Value]) -> Value:
        rows = (b.reshape(part, shape=(*part.shape[:2], part.shape[2] * part.shape[3])) for part in parts)
        return b.concat(*rows, axis=2)

    boxes, scores = head(4 * _BINS, 4 * _BINS), head(max(levels[0].shape[1], _CLASSES), _CLASSES)
    if heads:
        scores = list(map(b.sigmoid, scores))
        return [*boxes, *scores, *(b.clip(b.reduce(each, kind="sum", axis=1), 0, 1) for each in scores)]
    batch, _, count = (bins := anchors(boxes)).shape
    bins = b.softmax(b.transpose(b.reshape(bins, shape=(batch, 4, _BINS, count)), perm=(0, 2, 1, 3)), axis=1)
    before, after = n.split(b.reshape(n.conv(bins, 1, bias=False), shape=(batch, 4, count)))
    low, high = b.sub(n.weights(1, 2, count), before), b.add(n.weights(1, 2, count), after)
    centred = n.concat(b.mul(b.add(low, high), 0.5), b.sub(high, low))
    return [n.concat(b.mul(centred, n.weights(1, count)), b.sigmoid(anchors(scores)))]
