"""Elementwise composites, and the op that wraps a fused region."""

from math import pi, sqrt

from npusim.ir import Builder, Graph, Value, require
from npusim.ops.declare import composite, composite_with
from npusim.ops.idioms import widened


@composite
def fused(b: Builder, *operands: Value, body: Graph) -> tuple[Value, ...]:
    """Runs the function `body` as one op, so that the values inside it stay on chip."""
    return b.inline(body, operands)


@composite
def relu(b: Builder, x: Value) -> Value:
    """`max(x, 0)`."""
    return b.max(x, 0)


@composite_with(widens=True)
def leaky_relu(b: Builder, x: Value, *, slope: float = 0.01) -> Value:
    """`x`, times `slope` where it is negative."""
    wide = widened(b, x)
    return b.convert(b.select(b.lt(wide, 0), b.mul(wide, slope), wide), x.dtype)


@composite_with(widens=True)
def sigmoid(b: Builder, x: Value) -> Value:
    """`1 / (1 + exp(-x))`."""
    return b.convert(b.div(1, b.add(b.exp(b.neg(widened(b, x))), 1)), x.dtype)


@composite_with(widens=True)
def silu(b: Builder, x: Value) -> Value:
    """`x / (1 + exp(-x))`."""
    wide = widened(b, x)
    return b.convert(b.div(wide, b.add(b.exp(b.neg(wide)), 1)), x.dtype)


@composite
def swiglu(b: Builder, gate: Value, up: Value) -> Value:
    """`silu(gate) * up`."""
    require(gate.dtype is up.dtype, "expected operands of one dtype; add a cast")
    return b.convert(b.mul(b.silu(widened(b, gate)), widened(b, up)), gate.dtype)


@composite_with(widens=True)
def gelu(b: Builder, x: Value, *, approximate: bool = False) -> Value:
    """`x` times the normal distribution function of `x`: by `erf`, or if `approximate` by `tanh`."""
    wide = widened(b, x)
    if approximate:
        cubic = b.add(wide, b.mul(b.mul(b.mul(wide, wide), wide), 0.044715))
        curve = b.tanh(b.mul(cubic, sqrt(2 / pi)))
    else:
        curve = b.erf(b.mul(wide, sqrt(0.5)))
    return b.convert(b.mul(b.mul(wide, 0.5), b.add(curve, 1)), x.dtype)
