"""Groups of ops that the host runs as one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npusim
from benchmarks.ops import make_model
from npusim.ir import F16, I32, Builder
from npusim.runtime import Executable

SHAPES = st.lists(st.sampled_from([1, 3, 5, 17, 40]), min_size=1, max_size=3) | st.just([2, 5000])


def run(op, arrays, constants=(), **attributes):
    """The output, and the names of the kernels that made it."""
    inputs = {f"x{index}": array for index, array in enumerate(arrays)}
    program = npusim.compile(npusim.load(make_model(op, inputs, constants, attributes)))
    (output,) = program.run(inputs).outputs.values()
    return output, " ".join(step[1] for step in program.executable.profile(inputs, runs=1))


@given(SHAPES, st.sampled_from(["float32", "float16", "uint8", "int64"]), st.booleans(), st.data())
def test_the_first_extreme_among_ties_and_nans(shape, dtype, greatest, data):
    rng, axis = np.random.default_rng(0), data.draw(st.integers(0, len(shape) - 1))
    x = rng.integers(-9, 9, shape).astype(dtype)
    if "float" in dtype:
        x = np.where(rng.random(shape) < 0.05, rng.choice([np.nan, np.inf, -np.inf, -0.0], shape), x).astype(
            dtype
        )
    found, kernels = run("ArgMax" if greatest else "ArgMin", [x], axis=axis)
    np.testing.assert_array_equal(found, (np.argmax if greatest else np.argmin)(x, axis, keepdims=True))
    assert "first_extreme" in kernels or min(shape) == 1


@pytest.mark.parametrize(("places", "none"), [([0, 1, 2], 3), ([2, 1, 0], 3), ([0, 1, 2], 1)])
def test_a_search_that_only_looks_like_one_for_the_first_extreme(agrees, places, none):
    b = Builder()
    x = b.input("x", (50, 3), I32)
    found = b.eq(x, b.reduce(x, kind="max", axis=1))
    agrees(b.build({"y": b.reduce(b.select(found, b.constant(np.int32(places)), none), kind="min", axis=1)}))


def test_a_search_for_an_extreme_that_was_rounded_may_find_nothing():
    b = Builder()
    x = b.input("x", (2, 3))
    found = b.op("or", b.eq(x, b.reduce(x, kind="max", axis=1, acc=F16)), b.op("not", b.eq(x, x)))
    graph = b.build({"y": b.reduce(b.select(found, b.iota(size=3), 3), kind="min", axis=1)})
    values = np.float32([[0, 0.1, 0], [0, 0.5, 0]])  # No half is 0.1.
    assert Executable(graph).run({"x": values})["y"].tolist() == [[3], [1]]


@given(SHAPES, st.sampled_from(["float16", "int32", "int64"]), st.booleans(), st.booleans(), st.data())
def test_exclusive_and_reversed_running_sums(shape, dtype, exclusive, reverse, data):
    x, axis = np.random.default_rng(0).integers(-3, 4, shape), data.draw(st.integers(0, len(shape) - 1))
    sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    found, _ = run("CumSum", [x.astype(dtype)], [axis], exclusive=exclusive, reverse=reverse)
    np.testing.assert_array_equal(found, sums - x * exclusive)


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("zero", [0, 77])
def test_unsigned_activations_and_weights_that_are_inputs(rows, zero):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (rows, 75), np.uint8), rng.integers(-128, 128, (75, 91), np.int8)
    found, kernels = run("MatMulInteger", [a, b], [np.uint8(zero)])
    np.testing.assert_array_equal(found, (a.astype(np.int64) - zero) @ b)
    assert ("reduce_columns(sum, i8)" in kernels) == (zero != 0)


@given(SHAPES, st.sampled_from([1, 7, 8, 50]), st.integers(0, 40), st.booleans(), st.data())
def test_a_blend_of_two_gathers_has_the_bits_of_its_steps(shape, count, spread, transposed, data):
    b, rng, axis = Builder(), np.random.default_rng(0), data.draw(st.integers(0, len(shape) - 1))
    values, x = rng.standard_normal(shape, np.float32), b.input("x", shape[::-1] if transposed else shape)
    x = b.transpose(x, perm=range(x.rank)[::-1]) if transposed else x
    places = (np.arange(count) + rng.integers(0, spread + 1, (2, count))) % shape[axis]
    weights = rng.standard_normal((2, count, *[1] * (len(shape) - 1 - axis)), np.float32)
    taps = [b.mul(b.gather(x, b.constant(i), axis=axis), b.constant(w)) for i, w in zip(places, weights)]
    executable, inputs = Executable(b.build({"y": b.add(*taps)})), {"x": values.T if transposed else values}
    first, second = (values.take(i, axis) * w for i, w in zip(places, weights))
    assert executable.run(inputs)["y"].tobytes() == (first + second).tobytes()
    assert any("blend" in step[1] for step in executable.profile(inputs, runs=1))
