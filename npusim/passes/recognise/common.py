"""Parts of patterns and checks that several recognisers share."""

from npusim.ir.rewrite import Match, Operand, Pattern, either, op


def square(x: Operand) -> Pattern:
    return either(op("pow", x, 2), op("mul", x, x))


def times(x: Operand, factor: float) -> Pattern:
    return either(op("mul", x, factor), op("div", x, 1 / factor))


def over(x: Operand, divisor: Operand) -> Pattern:
    return either(op("div", x, divisor), op("mul", x, op("div", 1, divisor)))


def like_x(m: Match) -> str | None:
    """A check that the result has the float type of `x`, as that of a composite of `x` would."""
    if not m["x"].type.is_float:
        return f"it works on {m['x'].type.element}, not on floats"
    if m.root.result.shape != m["x"].shape:
        return f"an operand broadcasts {list(m['x'].shape)} to {list(m.root.result.shape)}"
    return None
