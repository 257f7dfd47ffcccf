"""How to draw the composites of vision, signal and recurrent models."""

from functools import partial
from math import prod
from typing import get_args

import numpy as np

from npusim.ir import I32, Builder, Value
from npusim.ops.resize import Coordinates, Mode
from npusim.ops.sampling import Padding
from npusim.testing.drawing import Drawing, floating, numeric
from npusim.testing.moves import MOVES, move, placement


@move
def _clip(d: Drawing) -> Value:
    return d.b.clip(d.operand(numeric), d.choice([0, 1]), d.choice([1, 6]))


@move
def _prelu(d: Drawing) -> Value:
    x = d.operand(numeric)
    return d.b.prelu(x, d.partner(x))


@move
def _swish(d: Drawing) -> Value:
    return d.b.swish(d.operand(), alpha=d.choice([0.5, 1.702]))


@move
def _weighted_sum(d: Drawing) -> Value:
    x = d.operand()
    return d.b.weighted_sum(x, *(d.partner(x) for _ in range(d.choice([1, 3, 5]))))


@move
def _batch_norm(d: Drawing) -> Value:
    x = d.operand()
    variance = d.b.constant(np.asarray(d.rng.uniform(0.5, 2, x.shape[-1:]), x.dtype.numpy))
    return d.b.batch_norm(x, d.partner(x), d.partner(x), d.partner(x), variance)


@move
def _local_response_norm(d: Drawing) -> Value:
    x = d.operand(min_rank=1)
    return d.b.local_response_norm(x, size=d.integer(1, 5), scale=0.1, bias=1.0, power=0.75, axis=d.axis(x))


@move
def _lp_normalize(d: Drawing) -> Value:
    x = d.operand(min_rank=1)
    return d.b.lp_normalize(x, axis=d.axis(x), p=d.integer(1, 2))


@move
def _log_sum_exp(d: Drawing) -> Value:
    x = d.operand(min_rank=1)
    return d.b.log_sum_exp(x, axes=d.axes(x))


@move
def _arg_reduce(d: Drawing) -> Value:
    x = d.operand(numeric, 1)
    return d.b.arg_reduce(x, kind=d.choice(["max", "min"]), axis=d.axis(x), last=d.flip())


@move
def _one_hot(d: Drawing) -> Value:
    dtype, depth = d.dtype(numeric), d.size()
    ends = d.constant((), dtype), d.constant((), dtype)
    return d.b.one_hot(d.indices((2, d.size()), depth), *ends, depth=depth, axis=d.integer(-1, 2))


@move
def _average_pool(d: Drawing) -> Value:
    x = d.operand(numeric, 3, 5)
    window, place = placement(d, x)
    return d.b.average_pool(x, window=window, counted=place["pads"] if d.flip() else (), **place)


@move
def _lp_pool(d: Drawing) -> Value:
    x = d.operand(min_rank=3, max_rank=5)
    window, place = placement(d, x)
    return d.b.lp_pool(x, window=window, p=d.integer(1, 3), **place)


@move
def _conv_transpose(d: Drawing) -> Value:
    x = d.operand(min_rank=3)
    window, place = placement(d, x)
    place["pads"] = [pad // 2 for pad in place["pads"]]
    return d.b.conv_transpose(x, d.constant((x.shape[1], d.integer(1, 4), *window), x.dtype), **place)


@move
def _col2im(d: Drawing) -> Value:
    image = d.operand(min_rank=3)
    window, place = placement(d, image)
    positions = Builder().pool(image, kind="sum", window=window, **place).shape[2:]
    x = d.tensor((image.shape[0], image.shape[1] * prod(window), prod(positions)), image.dtype)
    return d.b.col2im(x, image=image.shape[2:], window=window, **place)


@move
def _resize(d: Drawing) -> Value:
    x = d.operand(numeric, 1)
    axes, mode, coordinates = d.axes(x), d.choice(get_args(Mode)), d.choice(get_args(Coordinates))
    sizes = [d.integer(1, 2 * x.shape[axis]) for axis in axes]
    return d.b.resize(x, axes=axes, sizes=sizes, mode=mode, coordinates=coordinates, antialias=d.flip())


@move
def _grid_sample(d: Drawing) -> Value:
    x = d.operand(min_rank=3)
    grid = d.constant((x.shape[0], *(d.integer(1, 5) for _ in x.shape[2:]), x.rank - 2), x.dtype)
    mode, padding = d.choice(get_args(Mode)), d.choice(get_args(Padding))
    return d.b.grid_sample(x, grid, mode=mode, padding=padding, align_corners=d.flip())


@move
def _roi_align(d: Drawing) -> Value:
    x = d.operand(min_rank=4)
    corners = np.sort(d.rng.uniform(-1, max(x.shape[2:]), (3, 2, 2)), axis=1).reshape(3, 4)
    regions, images = corners.astype(x.dtype.numpy), d.rng.integers(0, x.shape[0], 3, I32.numpy)
    return d.b.roi_align(x, d.b.constant(regions), d.b.constant(images), bins=(2, 3), ratio=d.integer(0, 2))


@move
def _dft(d: Drawing) -> Value:
    x = d.operand(min_rank=1, max_rank=3)
    real = d.b.reshape(x, shape=(*x.shape, 1))
    return d.b.dft(real, axis=d.axis(x) % x.rank, length=d.size(), inverse=d.flip(), onesided=d.flip())


@move
def _loop(d: Drawing) -> Value:
    x, body = d.operand(min_rank=1), Builder()
    state, row = (body.input(name, x.shape[1:], x.dtype) for name in ("state", "row"))
    steps = body.build({"state": body.max(state, row), "row": body.sub(row, state)})
    attrs = {"body": steps, "trips": x.shape[0], "states": 1, "scanned": 1}
    return d.choice(d.b.emit("loop", [d.tensor(state.shape, x.dtype), x], attrs).results)


def _recurrent(kind: str, gates: int, states: int, d: Drawing) -> Value:
    dtype, batch, hidden = d.dtype(floating), d.integer(1, 3), d.integer(1, 9)
    x = d.tensor((d.integer(1, 3), batch, gates * hidden), dtype)
    initial = [d.tensor((batch, hidden), dtype) for _ in range(states)]
    return d.choice(d.b.emit(kind, [x, *initial, d.constant((gates * hidden, hidden), dtype)], {}).results)


MOVES |= {"rnn": partial(_recurrent, "rnn", 1, 1), "gru": partial(_recurrent, "gru", 3, 1)}
MOVES |= {"lstm": partial(_recurrent, "lstm", 4, 2)}
