"""How to draw the ops of fixed-point arithmetic."""

from functools import partial
from typing import get_args

import numpy as np

from npusim.ir import I8, I16, I32, I64, U8, DType, Shape, Value
from npusim.ops.fixed_point import KNOTS, Rounding
from npusim.quant.fixed_point import multiplier_and_shift
from npusim.testing.drawing import Drawing, integer
from npusim.testing.moves import MOVES, move

_CODES = (I8, U8, I16)


def _is_code(dtype: DType) -> bool:
    return dtype in _CODES


def _shift(kind: str, d: Drawing) -> Value:
    x = d.operand(integer)
    places = d.rng.integers(0, x.dtype.bits, d.choice([(), x.shape[-1:]]))
    return d.b.op(kind, x, d.b.constant(np.asarray(places, x.dtype.numpy)))


MOVES |= {kind: partial(_shift, kind) for kind in ("shift_left", "shift_right")}


def _scale(d: Drawing, shape: Shape, low: int, high: int, bits: int = 32) -> list[Value]:
    """A multiplier and a shift for a number between two powers of two."""
    return list(map(d.b.constant, multiplier_and_shift(2 ** d.rng.uniform(low, high, shape), bits)))


def _scaled(d: Drawing) -> list[Value]:
    x = d.operand(integer)
    return [x, *_scale(d, d.choice([(), x.shape[-1:]]), -12, 2, 16 if x.dtype is I64 else 32)]


def _rounding(d: Drawing) -> str:
    rounding: str = d.choice(get_args(Rounding))
    return rounding


@move
def _apply_scale(d: Drawing) -> Value:
    return d.b.apply_scale(*_scaled(d), rounding=_rounding(d))


@move
def _requantize(d: Drawing) -> Value:
    return d.b.requantize(*_scaled(d), d.constant((), d.choice(_CODES)), rounding=_rounding(d))


@move
def _table(d: Drawing) -> Value:
    x = d.operand(_is_code)
    count, held = (len(KNOTS), I16) if x.dtype is I16 else (256, d.choice([*_CODES, I32]))
    entries = d.rng.integers(*held.range, count, endpoint=True)
    return d.b.table(x, entries=entries, to=I32 if x.dtype is I16 else held)


@move
def _softmax_integer(d: Drawing) -> Value:
    x = d.operand(_is_code, 1)
    scales = *_scale(d, (), 0, 9), *_scale(d, (), 6, 8)
    return d.b.softmax_integer(x, *scales, d.constant((), x.dtype), axis=d.axis(x), rounding=_rounding(d))


@move
def _norm_integer(d: Drawing) -> Value:
    x = d.operand(_is_code, 1)
    parameters = d.constant((), I32), *_scale(d, x.shape[-1:], -6, -2), d.constant(x.shape[-1:], I32)
    zeros = [d.constant((), x.dtype) for _ in range(d.integer(1, 2))]
    return d.b.norm_integer(x, *parameters, *zeros, rounding=_rounding(d))
