"""Moving transposes behind other ops changes no value."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.frontends.channels_last import ChannelsLastBuilder
from npusim.ir import I32, Builder
from npusim.ops import evaluate
from npusim.ops.layout import flipped, padded


def regrouped(shape, rng):
    """The prime factors of a shape in the same order, in other groups, and with some axes of size 1."""
    sizes = [1]
    for size in shape:
        for factor in range(2, size + 1):
            while size % factor == 0:
                size //= factor
                sizes[-1] *= factor
                sizes += [1] * (len(sizes) < 6 and rng.choice([0, 1, 1, 2]))
    return sizes


def drawn_graph(b, seed):
    rng = np.random.default_rng(seed)
    values = [b.input("x", (2, 3, 1, 4), I32)]

    def like(x):
        """An earlier value or a constant that broadcasts against `x`."""
        shape = [size if rng.random() < 0.6 else 1 for size in x.shape][rng.integers(x.rank) :]
        fitting = [
            y
            for y in values
            if y.rank <= x.rank and all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1]))
        ]
        return (
            fitting[rng.integers(len(fitting))]
            if rng.random() < 0.6
            else b.constant(rng.integers(9, size=shape, dtype=np.int32))
        )

    steps = [
        lambda x, axis: b.transpose(x, perm=rng.permutation(x.rank)),
        lambda x, axis: b.transpose(x, perm=rng.permutation(x.rank)),
        lambda x, axis: b.reshape(x, shape=regrouped(x.shape, rng)),
        lambda x, axis: b.sub(like(x), x),
        lambda x, axis: b.clip(x, like(x), 30),
        lambda x, axis: b.cumsum(x, axis=axis),
        lambda x, axis: b.sub(x, b.reduce(x, kind="max", axis=axis)),
        lambda x, axis: b.gather(
            x, b.constant(rng.integers(x.shape[axis], size=rng.choice([1, 3]))), axis=axis
        ),
        lambda x, axis: flipped(b, x, axis),
        lambda x, axis: b.broadcast(x, shape=x.type.with_axis(axis, max(x.shape[axis], 2)).shape),
        lambda x, axis: padded(b, x, axis, 1, 0, 7),
    ]
    for _ in range(10):
        values.append(steps[rng.integers(len(steps))](values[-1], int(rng.integers(values[-1].rank))))
    return b.build({str(at): x for at, x in enumerate(values)})


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_any_sequence_of_ops_keeps_its_values(seed):
    feeds = {"x": np.arange(24, dtype=np.int32).reshape(2, 3, 1, 4)}
    moved, plain = (evaluate(drawn_graph(b, seed), feeds) for b in (ChannelsLastBuilder(), Builder()))
    for name, expected in plain.items():
        np.testing.assert_array_equal(moved[name], expected, strict=True)
