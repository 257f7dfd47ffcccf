"""The orders in which another tool may hold a tensor's elements."""

from collections.abc import Iterator
from itertools import permutations
from math import prod

import numpy as np

from npusim.ir import Array, Shape

_MAX_RANK = 5  # past this, axes have too many orders to try


def channel_orders(rank: int) -> list[Shape]:
    """Channels last for channels first, and the other way round."""
    return [(0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))] if rank > 2 else []


def order_for(shape: Shape, wanted: Shape) -> Shape | None:
    """The transposition that turns one shape into another. Moving the channels goes before any other."""
    rank = len(shape)
    orders = (
        tuple(range(rank)),
        *channel_orders(rank),
        *(permutations(range(rank)) if rank <= _MAX_RANK else ()),
    )
    return next((order for order in orders if tuple(shape[axis] for axis in order) == wanted), None)


def readings(array: Array, shape: Shape) -> Iterator[tuple[str, Array]]:
    """Each way in which an array could hold a tensor of this shape, with its name. The likeliest comes first."""
    rank, fits = len(shape), array.size == prod(shape)
    if array.ndim == rank - 1 and shape[0] == 1:
        array = array[None]
    # A square matrix that is turned round is more likely a fault than a layout.
    known = [tuple(range(rank)), *channel_orders(rank)][: None if rank > 3 or array.shape != shape else 1]
    others = [order for order in permutations(range(rank)) if order not in known] if rank <= _MAX_RANK else []
    for order in (*known, *(others if array.shape != shape else ())):
        turned = tuple(shape[axis] for axis in order)
        padded = (
            array.ndim == rank and not fits and order in known and np.all(np.array(array.shape) >= turned)
        )
        if array.shape == turned or padded:
            yield f"axes {order}", array[tuple(map(slice, turned))].transpose(np.argsort(order))
    if fits and (array.ndim != rank or order_for(array.shape, shape) is None):
        for order in known:
            yield f"axes {order}", array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    if rank > 2 and array.ndim == rank + 1 and (array.shape[0], *array.shape[2:-1]) == (shape[0], *shape[2:]):
        planes = np.moveaxis(array, -1, 2).reshape(shape[0], -1, *shape[2:])
        if planes.shape[1] >= shape[1]:
            yield "blocks of channels", planes[:, : shape[1]]
