"""Layers whose weights have shapes but no values. Batch norms that follow a convolution are folded into it."""

from npusim.ir import F32, Builder, Shape, TensorType, Value
from npusim.ir.recipes import absent
from npusim.ops.idioms import reshaped, sliced


class Layers:
    """An activation is the name of an op, `relu6`, or None."""

    def __init__(self) -> None:
        self.b = Builder()

    def weights(self, *shape: int) -> Value:
        reason = "a network that is given by name has shapes but no weights; use `estimate`, or name a file"
        return self.b.constant(absent(TensorType(shape, F32), reason), "weights")

    def activate(self, x: Value, activation: str | None) -> Value:
        if activation == "relu6":
            return self.b.clip(x, 0, 6)
        return self.b.op(activation, x) if activation else x

    def conv(
        self,
        x: Value,
        filters: int,
        kernel: int = 1,
        stride: int = 1,
        activation: str | None = None,
        *,
        groups: int = 1,
        pad: int | None = None,
        bias: bool = True,
    ) -> Value:
        w = self.weights(filters, x.shape[1] // groups, kernel, kernel)
        y = self.b.conv(x, w, groups=groups, **_placement(stride, (kernel - 1) // 2 if pad is None else pad))
        return self.activate(self.b.add(y, self.weights(filters, 1, 1)) if bias else y, activation)

    def depthwise(self, x: Value, kernel: int, stride: int = 1, activation: str | None = None) -> Value:
        return self.conv(x, x.shape[1], kernel, stride, activation, groups=x.shape[1])

    def linear(self, x: Value, width: int, activation: str | None = None) -> Value:
        y = self.b.matmul(x, self.weights(width, x.shape[-1]), transpose_b=True)
        return self.activate(self.b.add(y, self.weights(width)), activation)

    def batch_norm(self, x: Value, activation: str | None = "relu") -> Value:
        return self.activate(
            self.b.batch_norm(x, *(self.weights(x.shape[1], 1, 1) for _ in range(4))), activation
        )

    def layer_norm(self, x: Value) -> Value:
        return self.b.layer_norm(x, self.weights(x.shape[-1]), self.weights(x.shape[-1]))

    def max_pool(self, x: Value, kernel: int, stride: int, pad: int = 0, ceil: bool = False) -> Value:
        """With `ceil`, a last window may hang over the edge."""
        after = [pad + ceil * ((kernel - size - 2 * pad) % stride) for size in x.shape[2:]]
        placement = _placement(stride, pad) | {"pads": (pad, pad, *after)}
        return self.b.pool(x, kind="max", window=(kernel, kernel), **placement)

    def average_pool(self, x: Value, kernel: int) -> Value:
        return self.b.average_pool(x, window=(kernel, kernel), **_placement(kernel, 0))

    def global_pool(self, x: Value) -> Value:
        return self.b.mean(x, axes=(2, 3))

    def features(self, x: Value) -> Value:
        """A row of channel means for each image."""
        return reshaped(self.b, self.global_pool(x), x.shape[:2])

    def concat(self, *parts: Value) -> Value:
        return self.b.concat(*parts, axis=1)

    def split(self, x: Value, count: int = 2, axis: int = 1) -> list[Value]:
        size = x.shape[axis] // count
        return [sliced(self.b, x, axis, index * size, size) for index in range(count)]


def _placement(stride: int, pad: int) -> dict[str, Shape]:
    return {"strides": (stride, stride), "pads": (pad,) * 4, "dilations": (1, 1)}


def multiple_of_8(channels: float) -> int:
    """The nearest, unless that loses more than a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)
