"""Runs of elementwise ops that are common enough to be one instruction, which saves passes over the block.

A chain does just what its ops do one at a time, so it changes no bit.
"""

import math
from collections.abc import Iterator
from functools import partial

from npusim.kernels.elementwise import fixed_point, operations  # noqa: F401
from npusim.kernels.elementwise.terms import Term, apply, operand

a, b, c, d, e, A, B, C, D, E, Z = (operand(name, "f32") for name in "abcdeABCDEZ")
i, j, J, L, H, P = (operand(name, "i32") for name in "ijJLHP")
exp, neg, maximum, minimum = (partial(apply, kind) for kind in ("exp", "neg", "max", "min"))


def rebiased(source: str, to: str) -> Term:
    """Integers with a number added, as another dtype."""
    return (operand("x", source).to("i32") + j).to(to)


def _floats() -> Iterator[Term]:
    yield from ((a + B) / (exp(neg(a + B)) + 1), maximum(a * b + c, 0))
    yield a * 0.5 * (apply("erf", a * math.sqrt(0.5)) + 1)
    yield a * 0.5 * (apply("tanh", (a + a * a * a * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    yield from (a / (exp(neg(a)) + 1) * b, a / (exp(neg(a)) + 1), apply("div", 1, exp(neg(a)) + 1))
    yield from (exp(a - b), apply("pow", a, 3), apply("select", apply("lt", a, 0), a * b, a))
    yield from (minimum(maximum(x, d), e) for x in (a * b + c, a + b, a))
    yield from (maximum(a + b + c, 0), maximum(a + b, 0))
    yield from (a * b + c * d, a * b - c * d, (a - b) * c + d, a * b + c, a + b + c)


def _linear_codes(dtype: str) -> Iterator[Term]:
    """To and from codes that have a float scale."""
    x, y = (
        (operand(name, dtype).to("f32") - zero) * scale for name, zero, scale in (("x", A, B), ("y", C, D))
    )
    for steps in (
        ((i + J).to("f32") * A + B) / C,
        (i + J).to("f32") * A,
        (x + y) / E,
        (x + c) / D,
        a / B,
        a,
    ):
        yield (apply("round", steps) + Z).to(dtype)
    yield from (x + c, x)


def _fixed_point(rounding: str) -> Iterator[Term]:
    def scaled(x: Term) -> Term:
        return apply("apply_scale", x, operand("M", "i32"), operand("S", "i8"), rounding=rounding)

    for dtype in ("i8", "u8"):
        yield from ((minimum(maximum(scaled(x), L), H) + P).to(dtype) for x in (i + J, i + j, i))
    centred = operand("x", "i8").to("i32") - J
    yield from map(scaled, (i + J, centred * L, centred, i))


def _upper_halves() -> Iterator[Term]:
    """What a layer's bias and scale become where they are known to allow it."""
    upper = apply("host.upper_half", i, operand("M", "i32"), operand("R", "i64"))
    steps = apply("shift_right", upper, operand("S", "i32"))
    inside = minimum(maximum(steps, L), H)
    yield from (inside.to("u8"), inside.to("i8"), steps)


def _sums() -> Iterator[Term]:
    """From the sums of an integer product to floats."""
    for sums in (i - j, i + j, i):
        scaled = sums.to("f32") * a
        yield from (scaled + b + c, scaled + b, scaled)


CHAINS = (
    (apply("round", a / B) + C).to("i8").to("u8") + operand("Y", "u8"),
    *_linear_codes("u8"),
    *_linear_codes("i8"),
    *(chain for rounding in fixed_point.ROUNDINGS for chain in _fixed_point(rounding)),
    *_upper_halves(),
    *_sums(),
    *_floats(),
    operand("x", "i8").to("u8") + operand("y", "u8"),
    *(rebiased(source, to) for source, to in (("i8", "u8"), ("u8", "i8"), ("u8", "i16"))),
    (operand("x", "u8").to("i32") - j).to("i8"),
)
"""Of two that fit, the first is used."""
