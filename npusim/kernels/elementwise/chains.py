"""Runs of elementwise ops that are common enough to be one instruction, which saves passes over the block.

A chain does just what its ops do one at a time, so it changes no bit.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from npusim.kernels.elementwise import fixed_point, operations  # noqa: F401
from npusim.kernels.elementwise.elementary import exp_beside_one
from npusim.kernels.elementwise.terms import Term, apply, operand

a, b, c, d, e, B, C, D, L, H = (operand(name, "f32") for name in "abcdeBCDLH")
i, j = (operand(name, "i32") for name in "ij")
SUMS, _BIAS = i + operand("J", "i32", 0), operand("B", "f32", -0.0)
exp, neg, maximum, minimum = (partial(apply, kind) for kind in ("exp", "neg", "max", "min"))


def rebiased(source: str, to: str) -> Term:
    """Integers with a number added, as another dtype."""
    return (operand("x", source).to("i32") + j).to(to)


def _logistic_divisor(x: Term) -> Term:
    return replace(exp(neg(x)), compute=exp_beside_one) + 1


def _if_less(x: Term | float, y: Term | float, less: Term | float, otherwise: Term) -> Term:
    return apply("select", apply("lt", x, y), less, otherwise)


def _of_inverse_functions() -> Iterator[Term]:
    """The parts of `atan`, `asinh` and their kin: the sign, an odd polynomial, and ranges that are folded."""
    yield _if_less(0, a, 1, _if_less(a, 0, -1, a)) * b
    yield (((b * (a * a) + c) * (a * a) + d) * (a * a) + e) * (a * a) * a + a
    yield from (minimum(a, b) / maximum(a, b), (a - b) / (a + b), apply("sqrt", (b - a) * (a + b)))
    yield from (_if_less(a, b, c - d, d), _if_less(a, b, c, d), apply("select", apply("eq", a, b), c, d))


def _floats() -> Iterator[Term]:
    yield from ((a + B) / _logistic_divisor(a + B), maximum(a * b + c, 0))
    yield (a + _BIAS) * minimum(maximum((a + _BIAS) * C + D, L), H)
    yield a * 0.5 * (apply("erf", a * math.sqrt(0.5)) + 1)
    yield a * 0.5 * (apply("tanh", (a + a * a * a * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    yield from (a / _logistic_divisor(a) * b, a / _logistic_divisor(a), apply("div", 1, _logistic_divisor(a)))
    yield from (exp(a - b), apply("pow", a, 3), _if_less(a, 0, a * b, a))
    yield from _of_inverse_functions()
    yield from (minimum(maximum(x, d), e) for x in (a * b + c, a + b, a))
    yield from (maximum(a + b + c, 0), maximum(a + b, 0))
    yield from (a * b + c * d, a * b - c * d, (a - b) * c + d, a * b + c, a + b + c)


def _clamped(x: Term) -> Term:
    return minimum(maximum(x, operand("L", "f32", -math.inf)), operand("H", "f32", math.inf))


def _linear_codes(dtype: str, steps: Term) -> Iterator[Term]:
    """To codes that have a float scale. Signed ones are often made unsigned, for a product."""
    codes = (apply("round", _clamped(steps) / operand("Q", "f32", 1)) + operand("Z", "f32")).to(dtype)
    if dtype == "i8":
        yield codes.to("u8") + operand("Y", "u8")
    yield codes


def _decoded(name: str, dtype: str) -> Term:
    zero, scale = operand(f"Z{name}", "f32", 0), operand(f"S{name}", "f32")
    return (operand(name, dtype).to("f32") - zero) * scale


def _quantisers(dtype: str) -> Iterator[Term]:
    x, y, gain = _decoded("x", dtype), _decoded("y", dtype), operand("A", "f32", 1)
    for steps in (x + y, x * gain + _BIAS, x + c, a * gain + _BIAS):
        yield from _linear_codes(dtype, steps)
    yield from (x + c, x)


def _scaled(x: Term, rounding: str, name: str = "") -> Term:
    return apply("apply_scale", x, operand(f"M{name}", "i32"), operand(f"S{name}", "i8"), rounding=rounding)


def _fixed_codes(x: Term, rounding: str) -> Iterator[Term]:
    inside = minimum(maximum(_scaled(x, rounding), operand("L", "i32")), operand("H", "i32"))
    return ((inside + operand("Z", "i32", 0)).to(dtype) for dtype in ("i8", "u8"))


def _fixed_point(rounding: str) -> Iterator[Term]:
    """Sums of tensors whose scales differ."""
    x, y = (
        (operand(name, "i8").to("i32") - operand(f"Z{name}", "i32", 0)) * operand(f"G{name}", "i32", 1)
        for name in "xy"
    )
    for first in (x, SUMS):
        both = _scaled(first, rounding, "x") + _scaled(y, rounding, "y")
        yield from _fixed_codes(both + operand("B", "i32", 0), rounding)
    yield from (_scaled(x, rounding), _scaled(SUMS, rounding))


def _of_sums() -> Iterator[Term]:
    for dtype in ("u8", "i8"):
        yield from _linear_codes(dtype, SUMS.to("f32") * operand("A", "f32") + _BIAS)
    for rounding in fixed_point.ROUNDINGS:
        yield from _fixed_codes(SUMS, rounding)


def _sums() -> Iterator[Term]:
    """From the sums of an integer product to floats."""
    for sums in (i - j, i + j, i):
        scaled = sums.to("f32") * a
        yield from (scaled + b + c, scaled + b, scaled)


REQUANTISERS = tuple(_of_sums())
"""From `SUMS` to codes, with nothing but parameters."""

FINISHER = _clamped(a + _BIAS + operand("c", "f32", -0.0))
"""What a tile of floats does itself."""

CHAINS = (
    *(chain for rounding in fixed_point.ROUNDINGS for chain in _fixed_point(rounding)),
    *REQUANTISERS,
    *_quantisers("u8"),
    *_quantisers("i8"),
    *_sums(),
    *_floats(),
    operand("x", "i8").to("u8") + operand("y", "u8"),
    *(rebiased(source, to) for source, to in (("i8", "u8"), ("u8", "i8"), ("u8", "i16"))),
    (operand("x", "u8").to("i32") - j).to("i8"),
)
"""Of two that fit, the first is used."""
