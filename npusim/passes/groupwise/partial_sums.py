"""A product split along K: its slices are one batched product, whose results are then summed in order."""

from collections.abc import Callable

from npusim.ir import Builder, Op, Value
from npusim.ops.idioms import sliced


def stacked(b: Builder, x: Value, axis: int, start: int, count: int, width: int) -> Value:
    """`count` slices of the last or the second last axis, as matrices along a new third last axis."""
    axis += x.rank
    if count * width < x.shape[axis]:
        x = sliced(b, x, axis, start, count * width)
    x = b.reshape(x, shape=(*x.shape[:axis], count, width, *x.shape[axis + 1 :]))
    return x if axis == x.rank - 3 else b.transpose(x, perm=(*range(x.rank - 3), -2, -3, -1))


def sum_of_slices(b: Builder, matmul: Op, width: int, products: Callable[[int, int, int], Value]) -> Value:
    """The result of a matmul from `products(start, count, width)`. A shorter last slice comes by itself."""
    count, rest = divmod(matmul.operands[0].shape[-1], width)
    total = products(0, count, width)
    if count > 1:
        total = b.reduce(total, kind="sum", axis=-3, acc=matmul.attrs["acc"])
    if rest:
        total = b.add(total, products(count * width, 1, rest))
    return b.convert(b.reshape(total, shape=matmul.result.shape), matmul.result.dtype)
