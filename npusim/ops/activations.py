"""Elementwise composites, and the op that wraps a fused region."""

from math import pi, sqrt

from npusim.ir import Builder, Graph, Value, require
from npusim.ops.declare import composite, composite_with, stepwise
from npusim.ops.idioms import expm1, log1p, times, widened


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


@stepwise
def clip(b: Builder, x: Value, low: Value, high: Value) -> Value:
    """`min(max(x, low), high)`, for floats or integers."""
    return b.min(b.max(x, low), high)


@stepwise
def sign(b: Builder, x: Value) -> Value:
    """1 above zero and -1 below, for floats or integers. Zeros and NaN stay as they are."""
    return b.select(b.lt(0, x), 1, b.select(b.lt(x, 0), -1, x))


@stepwise
def prelu(b: Builder, x: Value, slope: Value) -> Value:
    """`x`, times `slope` where it is negative, for floats or integers."""
    scaled = b.mul(x, slope)
    require(scaled.shape == x.shape, "the slope must broadcast to the shape of x")
    return b.select(b.lt(x, 0), scaled, x)


@stepwise
def swish(b: Builder, x: Value, *, alpha: float) -> Value:
    """`x * sigmoid(alpha * x)`."""
    wide = widened(b, x)
    return b.convert(b.mul(wide, b.sigmoid(b.mul(wide, alpha))), x.dtype)


@stepwise
def elu(b: Builder, x: Value, *, alpha: float = 1.0, gamma: float = 1.0) -> Value:
    """`gamma` times: `x`, or `alpha * (exp(x) - 1)` where it is negative. SELU is this with its own constants."""
    wide = widened(b, x)
    below = times(b, expm1(b, b.min(wide, 0)), alpha)
    return b.convert(times(b, b.select(b.lt(wide, 0), below, wide), gamma), x.dtype)


@stepwise
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    """`x`, or `alpha * (exp(x / alpha) - 1)` where it is negative."""
    wide = widened(b, x)
    scaled = b.min(wide, 0) if alpha == 1 else b.div(b.min(wide, 0), alpha)
    below = expm1(b, scaled) if alpha > 0 else b.sub(b.exp(scaled), 1)
    return b.convert(b.select(b.lt(wide, 0), times(b, below, alpha), wide), x.dtype)


@stepwise
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    """`alpha * x + beta`, clipped to lie between 0 and 1."""
    return b.convert(b.min(b.max(b.add(b.mul(widened(b, x), alpha), beta), 0), 1), x.dtype)


@stepwise
def hard_swish(b: Builder, x: Value) -> Value:
    """`x * hard_sigmoid(x)`."""
    wide = widened(b, x)
    return b.convert(b.mul(wide, b.hard_sigmoid(wide)), x.dtype)


@stepwise
def softplus(b: Builder, x: Value) -> Value:
    """`log(1 + exp(x))`, without its overflow."""
    wide = widened(b, x)
    return b.convert(b.add(b.max(wide, 0), log1p(b, b.exp(b.neg(b.abs(wide))))), x.dtype)


@stepwise
def mish(b: Builder, x: Value) -> Value:
    """`x * tanh(softplus(x))`."""
    wide = widened(b, x)
    return b.convert(b.mul(wide, b.tanh(b.softplus(wide))), x.dtype)
