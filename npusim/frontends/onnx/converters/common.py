"""Steps that several converters share."""

from npusim.ir import F32, Builder, Value, require


def as_float(b: Builder, x: Value) -> Value:
    """`x` in f32, so that a formula of several ops rounds to a half type only once."""
    return b.convert(x, F32)


def plus(b: Builder, x: Value, addend: Value | None) -> Value:
    """Adds an optional operand that must not change the shape."""
    if addend is None:
        return x
    total = b.add(x, addend)
    require(total.shape == x.shape, f"{addend.type} does not broadcast to {x.type}")
    return total
