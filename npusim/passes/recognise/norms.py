"""Means, norms and softmax."""

from math import inf

from npusim.ir import F32, Builder, Extent, Op, Value
from npusim.ir.rewrite import Match, Operand, Pattern, either, op, rule, scalar, stands_for
from npusim.passes.kinds import kinds_where
from npusim.passes.recognise.common import like_x, over, square


def _total(x: Operand) -> Pattern:
    return op("reduce", x, kind="sum", raw=False).named("sum")


def _divides_by_length(m: Match) -> str | None:
    length = m["x"].shape[m.op("sum").attrs["axis"]]
    if (
        not m["x"].type.is_float
        or isinstance(length, Extent)
        or not length
        or m.root.result.shape != m["sum"].shape
    ):
        return "it is not a float sum over a fixed length"
    if not stands_for(m["factor"], length if m.root.kind == "div" else 1 / length):
        return f"{m.root.kind} by {m.number('factor'):g} is not a division by the length, {length}"
    return None


@rule(op(("div", "mul"), _total("x"), scalar("factor")), _divides_by_length)
def mean(b: Builder, m: Match) -> Value:
    """A sum over its length."""
    attrs = m.op("sum").attrs
    return b.mean(m["x"], axes=[attrs["axis"]], acc=attrs["acc"])


def _variance(x: Operand) -> Pattern:
    mean_square = op("mean", square(x)).named("mean_square")
    return either(op("add", mean_square, scalar("epsilon")), mean_square)


def _inverse_spread(x: Operand) -> Pattern:
    return either(op("div", 1, op("sqrt", _variance(x))), op("pow", _variance(x), -0.5))


def _is_norm(m: Match) -> str | None:
    if not 0 <= m.number("epsilon") < inf:
        return f"its epsilon is {m.number('epsilon'):g}"
    if "mean" in m:
        axes = [
            list(m.op(name).attrs["axes"])
            for name in ("mean", "mean_square" if "mean_square" in m else "norm")
        ]
        if sorted(axes[0]) != sorted(axes[1]):
            return f"the mean is over the axes {axes[0]}, but the variance over {axes[1]}"
    return like_x(m)


def _norm(b: Builder, kind: str, m: Match) -> Value:
    norm = b.op(kind, m["x"], epsilon=m.number("epsilon"), **m.op("mean_square").attrs)
    return b.mul(norm, m["gamma"]) if "gamma" in m else norm


_SCALED = either("x", op("mul", "x", "gamma"))


@rule(
    either(op("div", _SCALED, op("sqrt", _variance("x"))), op("mul", _SCALED, _inverse_spread("x"))), _is_norm
)
def rms_norm(b: Builder, m: Match) -> Value:
    """`x / sqrt(mean(x * x) + epsilon)`, also by a reciprocal or a power of -0.5."""
    return _norm(b, "rms_norm", m)


_MEAN = op("mean", "x").named("mean")
_CENTRED = op("sub", "x", _MEAN)


@rule(op("rms_norm", _CENTRED).named("norm"), _is_norm)
def layer_norm(b: Builder, m: Match) -> Value:
    """The RMS norm of `x - mean(x)`."""
    return b.layer_norm(m["x"], **m.root.attrs)


_FACTOR = op("mul", _inverse_spread(_CENTRED.named("centred")), "gamma").named("factor")


@rule(op("add", op("mul", "x", _FACTOR), op("sub", "beta", op("mul", "mean", "factor"))), _is_norm)
def folded_layer_norm(b: Builder, m: Match) -> Value:
    """`x * factor + (beta - mean * factor)`, as TensorFlow writes a layer norm."""
    return b.add(_norm(b, "layer_norm", m), m["beta"])


def _is_parameter(m: Match) -> bool:
    return m["parameter"].producer is None


def _fits_the_axes(m: Match) -> str | None:
    x, shape = m["x"], m["parameter"].shape
    varying = {axis for axis, size in enumerate(shape, x.rank - len(shape)) if size != 1}
    beyond = not varying <= set(m.op("norm").attrs["axes"])
    return like_x(m) or (f"{list(shape)} varies along an axis that is not normalised" if beyond else None)


@rule(
    op("mul", op(kinds_where(lambda x: x.norm), "x").named("norm"), "parameter").given(_is_parameter),
    _fits_the_axes,
)
def norm_gamma(b: Builder, m: Match) -> Value:
    """A norm absorbs its scale."""
    norm = m.op("norm")
    return b.op(norm.kind, m["x"], m["parameter"], **norm.attrs)


@rule(
    op("add", op("layer_norm", "x", "gamma").named("norm"), "parameter").given(_is_parameter), _fits_the_axes
)
def norm_beta(b: Builder, m: Match) -> Value:
    """A layer norm absorbs its shift."""
    return b.layer_norm(m["x"], m["gamma"], m["parameter"], **m.op("norm").attrs)


_SHIFTED = op("sub", "x", op("reduce", "x", kind="max", raw=False).named("max"))
_WEIGHTS = op("exp", either(_SHIFTED, "x")).named("weights")


def _one_axis(m: Match) -> str | None:
    axes = [m.op(name).attrs["axis"] for name in ("sum", "max") if name in m]
    return (
        f"the sum is along axis {axes[0]}, but the maximum along {axes[1]}"
        if len(set(axes)) > 1
        else like_x(m)
    )


def _along_the_sum(b: Builder, kind: str, m: Match) -> Value:
    attrs = m.op("sum").attrs
    return b.op(kind, m["x"], axis=attrs["axis"], acc=attrs["acc"])


@rule(over(_WEIGHTS, _total("weights")), _one_axis)
def softmax(b: Builder, m: Match) -> Value:
    """`exp(x)` over its sum, with or without the maximum taken off first."""
    return _along_the_sum(b, "softmax", m)


@rule(op("sub", _SHIFTED.named("shifted"), op("log", _total(op("exp", "shifted")))), _one_axis)
def log_softmax(b: Builder, m: Match) -> Value:
    """`s - log(sum(exp(s)))`, where `s` is `x` less its maximum."""
    return _along_the_sum(b, "log_softmax", m)


def _half_input(composite: Op) -> Value | None:
    cast = composite.operands[0].producer
    if cast and cast.kind == "cast" and cast.result.dtype is F32 and composite.attrs.get("acc", F32) is F32:
        return cast.operands[0] if cast.operands[0].type.is_float else None
    return None


_WIDE = op(kinds_where(lambda x: x.widens)).named("wide")
_WIDENED = op("cast", _WIDE).deriving("x", lambda m: _half_input(m.op("wide")))


@rule(_WIDENED.given(lambda m: m["x"].type == m.root.result.type))
def absorb_casts(b: Builder, m: Match) -> Value:
    """Casts to f32 and back around a composite, which widens and narrows by itself."""
    wide = m.op("wide")
    return b.op(wide.kind, m["x"], *wide.operands[1:], **wide.attrs)
