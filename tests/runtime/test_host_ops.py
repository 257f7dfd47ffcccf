"""Groups of ops that the host runs as one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npusim
from benchmarks.ops import make_model
from npusim.ir import Builder
from npusim.ops import evaluate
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


@given(SHAPES, st.sampled_from(["float16", "int32", "int64"]), st.booleans(), st.booleans(), st.data())
def test_exclusive_and_reversed_running_sums(shape, dtype, exclusive, reverse, data):
    x, axis = np.random.default_rng(0).integers(-3, 4, shape), data.draw(st.integers(0, len(shape) - 1))
    sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    found, _ = run("CumSum", [x.astype(dtype)], [axis], exclusive=exclusive, reverse=reverse)
    np.testing.assert_array_equal(found, sums - x * exclusive)


@pytest.mark.parametrize("columns", [40, 2000])
def test_an_exclusive_sum_does_not_copy_its_input(columns):
    x = np.ones((30, columns), np.float32)
    _, kernels = run("CumSum", [x], [0], exclusive=True, reverse=True)
    assert kernels.count("elementwise") == 1  # It writes the row of zeros.


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("zero", [0, 77])
def test_unsigned_activations_and_weights_that_are_inputs(rows, zero):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (rows, 75), np.uint8), rng.integers(-128, 128, (75, 91), np.int8)
    found, kernels = run("MatMulInteger", [a, b], [np.uint8(zero)])
    np.testing.assert_array_equal(found, (a.astype(np.int64) - zero) @ b)
    assert ("reduce_columns(sum, i8)" in kernels) == (zero != 0)


@given(SHAPES, st.sampled_from([2, 7, 8, 50]), st.sampled_from(["linear", "cubic"]), st.booleans(), st.data())
def test_a_resize_has_the_bits_of_its_steps(shape, count, mode, transposed, data):
    b, axis = Builder(), data.draw(st.integers(0, len(shape) - 1))
    x = b.input("x", shape[::-1] if transposed else shape)
    inputs = {"x": np.random.default_rng(0).standard_normal(x.shape, np.float32)}
    x = b.transpose(x, perm=range(x.rank)[::-1]) if transposed else x
    graph = b.build({"y": b.resize(x, axes=[axis], sizes=[count + (count == shape[axis])], mode=mode)})
    executable, steps = Executable(graph), evaluate(graph, inputs, rounded=True)["y"]
    assert executable.run(inputs)["y"].tobytes() == steps.astype(np.float32).tobytes()
    assert any("blend" in step[1] for step in executable.profile(inputs, runs=1))


@pytest.mark.parametrize("shapes", [[(37, 50), (50, 70)], [(2, 1, 9, 40), (3, 40, 2)], [(90, 33), (33,)]])
def test_a_product_of_int32_wraps_as_numpy_does(shapes):
    x, w = (np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32) for shape in shapes)
    found, kernels = run("MatMul", [x, w])
    np.testing.assert_array_equal(found, x @ w)
    assert "matmul(i32" in kernels


@pytest.mark.parametrize("special", [0.0, -0.0, np.nan])
def test_both_extremes_in_one_pass_have_the_bits_of_each_alone(special):
    b, data = Builder(), np.abs(np.random.default_rng(0).standard_normal(3 * 8208 + 29, np.float32))
    data[[5, 8200, -3]] = -special, special, special
    x = b.input("x", data.shape)
    extremes = {kind: b.reduce(x, kind=kind, axis=0) for kind in ("min", "max")}
    together = Executable(b.build(extremes))
    for kind, found in together.run({"x": data}).items():
        alone = Executable(b.build({kind: extremes[kind]})).run({"x": data})[kind]
        assert found.tobytes() == alone.tobytes() or (np.isnan(found) and np.isnan(alone))
        np.testing.assert_array_equal(found, getattr(np, kind)(data))
    assert [step.kernel for step in together.profile({"x": data}, runs=1)].count("both_extremes") == 1


@given(
    st.sampled_from([1, 7, 9, 20, 75]),
    st.sampled_from(["linear", "cubic"]),
    st.sampled_from(["zeros", "border"]),
    st.integers(1, 2),
)
def test_sampling_a_grid_has_the_bits_of_its_steps(channels, mode, padding, axes):
    b, rng = Builder(), np.random.default_rng(0)
    x, grid = b.input("x", (2, channels, *(5, 6)[:axes])), b.input("grid", (2, *(4, 9)[:axes], axes))
    inputs = {
        name: rng.standard_normal(value.shape, np.float32) for name, value in (("x", x), ("grid", grid))
    }
    inputs["x"][0, 0] = -0.0
    graph = b.build({"y": b.grid_sample(x, grid, mode=mode, padding=padding)})
    executable, steps = Executable(graph), evaluate(graph, inputs, rounded=True)["y"]
    assert executable.run(inputs)["y"].tobytes() == steps.astype(np.float32).tobytes()
    kernels = [step.kernel for step in executable.profile(inputs, runs=1)]
    assert kernels.count("blend_rows") == 1 and not any("gather" in kernel for kernel in kernels)


def test_many_short_rows_are_tiled():
    x = np.random.default_rng(0).standard_normal((3, 2001, 5), np.float32)
    np.testing.assert_array_equal(run("Tile", [x], [[1, 1, 4]])[0], np.tile(x, (1, 1, 4)))


@pytest.mark.parametrize("filters", [16, 200])
def test_groups_of_many_blocks_keep_their_columns(filters):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (2, 24, 17, 19), np.uint8), rng.integers(-50, 50, (3, filters, 8), np.int8)
    found, _ = run("ConvInteger", [x], [w.reshape(-1, 8, 1, 1)], group=3)
    wanted = np.einsum("ngchw,gfc->ngfhw", x.reshape(2, 3, 8, 17, 19).astype(np.int64), w)
    np.testing.assert_array_equal(found, wanted.reshape(found.shape))
