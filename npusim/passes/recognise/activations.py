"""Activation functions."""

from math import isfinite, pi, sqrt

from npusim.ir import Builder, Value
from npusim.ir.rewrite import Match, Pattern, either, op, rule, scalar
from npusim.passes.recognise.common import like_x, square, times

_LOGISTIC_DIVISOR = op("add", op("exp", either(op("neg", "x"), op("mul", "x", -1))), 1)


@rule(op("div", 1, _LOGISTIC_DIVISOR), like_x)
def sigmoid(b: Builder, m: Match) -> Value:
    """`1 / (1 + exp(-x))`."""
    return b.sigmoid(m["x"])


@rule(either(op("mul", op("sigmoid", "x"), "x"), op("div", "x", _LOGISTIC_DIVISOR)), like_x)
def silu(b: Builder, m: Match) -> Value:
    """`x * sigmoid(x)`, or `x / (1 + exp(-x))`."""
    return b.silu(m["x"])


@rule(op("mul", op("silu", "gate"), "up").given(lambda m: m["gate"].type == m["up"].type))
def swiglu(b: Builder, m: Match) -> Value:
    """`silu(gate) * up`."""
    return b.swiglu(m["gate"], m["up"])


def _gated(curve: Pattern) -> Pattern:
    """`x * (1 + curve) / 2`, with the half in any of its three places."""
    gate = op("add", curve, 1)
    return either(
        times(op("mul", gate, "x"), 0.5), op("mul", gate, times("x", 0.5)), op("mul", times(gate, 0.5), "x")
    )


@rule(_gated(op("erf", times("x", sqrt(0.5)))), like_x)
def gelu(b: Builder, m: Match) -> Value:
    """GELU by `erf`."""
    return b.gelu(m["x"])


_CUBIC, _SLOPE = 0.044715, sqrt(2 / pi)
_SQUARE_TERM = either(times(square("x"), _CUBIC), op("mul", times("x", _CUBIC), "x"))
_CUBE_TERM = either(
    times(either(op("pow", "x", 3), op("mul", square("x"), "x")), _CUBIC),
    op("mul", _SQUARE_TERM, "x"),
    op("mul", times("x", _CUBIC), square("x")),
)
_ARGUMENT = either(
    times(op("add", "x", _CUBE_TERM), _SLOPE), op("mul", times("x", _SLOPE), op("add", _SQUARE_TERM, 1))
)


@rule(_gated(op("tanh", _ARGUMENT)), like_x)
def tanh_gelu(b: Builder, m: Match) -> Value:
    """GELU by `tanh`, with its cubic expanded or factored."""
    return b.gelu(m["x"], approximate=True)


_LEAKED = op("mul", "x", scalar("slope"))


def _picks_by_sign(m: Match) -> str | None:
    slope = m.number("slope")
    if not isfinite(slope) or (m.root.kind == "max" and not 0 < slope <= 1):
        return f"with a slope of {slope:g}, {m.root.kind} is not a leaky ReLU"
    return like_x(m)


@rule(
    either(
        op("select", op("lt", "x", 0), _LEAKED, "x"),
        op("select", op(("lt", "le"), 0, "x"), "x", _LEAKED),
        op("max", _LEAKED, "x"),
    ),
    _picks_by_sign,
)
def leaky_relu(b: Builder, m: Match) -> Value:
    """`x` or `slope * x`, chosen by the sign of `x` or as the greater."""
    return b.leaky_relu(m["x"], slope=m.number("slope"))
