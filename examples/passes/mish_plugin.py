"""A plugin with a composite op, and a rule that finds it: npusim lower MODEL --plugin mish_plugin.py"""

from npusim.passes import composite, op, rule


@composite
def mish(b, x):
    """`x * tanh(softplus(x))`."""
    return b.mul(x, b.tanh(b.log(b.add(b.exp(x), 1))))


def keeps_shape(m):
    return None if m.root.result.shape == m["x"].shape else "the 1 broadcasts x to more axes"


@rule(op("mul", "x", op("tanh", op("log", op("add", op("exp", "x"), 1)))), check=keeps_shape)
def find_mish(b, m):
    return b.mish(m["x"])
