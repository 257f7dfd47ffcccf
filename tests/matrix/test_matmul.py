import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.ir import F16, F32, I8, Builder, DType, Extent, Source, TensorType
from npusim.ops.matmul import activation_format
from npusim.quant import INT4, INT8, Format, Quantised, quantise
from npusim.runtime import Executable
from tests.matrix.cases import (
    EPSILON,
    assert_same_bits,
    assert_within,
    draw,
    formats,
    magnitudes,
    reference,
    run,
    seeds,
)

rows, depths, columns = (
    st.sampled_from([1, 2, 3, 7, 13, 150]),
    st.integers(1, 600),
    st.integers(1, 300) | st.integers(1, 2),
)
weights = st.sampled_from([(), (1,)])
batches = st.sampled_from([((), ()), ((3,), ()), ((), (2,)), ((2, 3), (2, 3)), ((2, 1), (3,))])


def bound(a, b):
    """Each of the K steps rounds once, and so may the scales' product and a dequantised weight."""
    return (a.shape[-1] + 3) * EPSILON * (magnitudes(a) @ magnitudes(b).swapaxes(-1, -2))


@given(seeds, batches, rows, depths, columns, st.sampled_from(["f32", "f16", "bf16"]), weights, st.booleans())
def test_floats_agree_with_the_reference(rng, batch, m, k, n, dtype, constant, transposed):
    a, b = draw(rng, (*batch[0], m, k), dtype), draw(rng, (*batch[1], n, k), dtype)
    right = b if transposed else b.swapaxes(-1, -2).copy()
    got = run("matmul", a, right, constant=constant, transpose_b=transposed, to=F32)
    assert_within(got, reference("matmul", a, b, transpose_b=True), bound(a, b))


@given(
    seeds,
    batches,
    rows,
    depths,
    columns,
    st.lists(st.sampled_from(["i8", "u8"]), min_size=2, max_size=2),
    weights,
    st.booleans(),
)
def test_integers_are_exact(rng, batch, m, k, n, dtypes, constant, transposed):
    a, b = draw(rng, (*batch[0], m, k), dtypes[0]), draw(rng, (*batch[1], k, n), dtypes[1])
    right = b.swapaxes(-1, -2).copy() if transposed else b
    got = run("matmul", a, right, constant=constant, transpose_b=transposed)
    np.testing.assert_array_equal(got, a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize("left", [np.uint8(255), np.int8(-128)])
@pytest.mark.parametrize("right", [np.int8(127), np.int8(-128), np.int8(-64), np.int8(65), np.uint8(255)])
def test_pairs_of_extreme_bytes_do_not_saturate(left, right, constant):
    got = run("matmul", np.full((5, 64), left), np.full((64, 3), right), constant=constant)
    assert (got == 64 * int(left) * int(right)).all()


@settings(max_examples=60)
@given(seeds, batches, depths, columns, st.sampled_from([0, 1, 8, 20, 38]), st.sampled_from(["i8", "u8"]))
def test_small_weights_are_exact_on_the_activations_that_drive_their_sums_furthest(
    rng, batch, k, n, spread, dtype
):
    b = rng.normal(0, spread, (*batch[1], k, n))
    b[rng.random(b.shape) < 0.01] *= 100
    b, (low, high) = b.clip(-128, 127).astype(np.int8), DType(dtype).range
    signs = b.swapaxes(-1, -2)
    a = np.where(np.concatenate([signs > 0, signs < 0], axis=-2), high, low).astype(DType(dtype).numpy)
    np.testing.assert_array_equal(run("matmul", a, b, constant=(1,)), a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize("weight", [1, -1, 64, -128, 127])
def test_columns_after_small_ones_may_hold_any_weights(weight):
    b = np.zeros((1030, 70), np.int8)
    b[:, 40:] = weight
    got = run("matmul", np.full((7, 1030), 255, np.uint8), b, constant=(1,))
    np.testing.assert_array_equal(got, np.broadcast_to(255 * 1030 * b[0].astype(int), (7, 70)))


@given(seeds, formats, rows, depths, columns, weights)
def test_quantised_products_agree_with_the_reference(rng, format, m, k, n, constant):
    a, b = draw(rng, (m, k), activation_format(format.group)), draw(rng, (n, k), format)
    got = run("matmul", a, b, constant=constant, transpose_b=True)
    assert_within(got, a.dequantise() @ b.dequantise().T, bound(a, b))


@pytest.mark.parametrize("group", [32, 512, None])
def test_the_largest_nibble_products_do_not_overflow(group):
    def full(format, code):
        return Quantised.from_codes(format, np.full((5, 2048), code), np.ones((5, format.groups(2048))))

    a, b = full(activation_format(group), -128), full(Format(INT4, signed=False, group=group), 15)
    assert (run("matmul", a, b, transpose_b=True) == -128 * 15 * 2048).all()


@given(seeds, formats, rows, depths, columns, weights)
def test_float_rows_meet_exactly_the_dequantised_weights(rng, format, m, k, n, constant):
    a, b = draw(rng, (m, k)), draw(rng, (n, k), format)
    got = run("matmul", a, b, constant=constant, transpose_b=True)
    assert_within(got, a @ b.dequantise().T, bound(a, b))
    assert_same_bits(got, run("matmul", a, run("dequantize", b), transpose_b=True))


@given(seeds, formats, rows, depths, st.sampled_from(["f32", "f16"]))
def test_quantising_on_the_way_in_changes_no_bit(rng, format, m, k, dtype):
    x, w = draw(rng, (2, m, k), dtype), draw(rng, (20, k), format)
    b = Builder()
    codes = b.quantize(b.input("x", x.shape, dtype), format=activation_format(format.group))
    graph = b.build({"y": b.matmul(codes, b.constant(w), transpose_b=True)})
    apart = run("matmul", quantise(x, activation_format(format.group)), w, transpose_b=True)
    assert_same_bits(Executable(graph).run({"x": x}, 2)["y"], apart)


KINDS = {
    "float": ("f32", "f32"),
    "integer": ("u8", "i8"),
    "weight only": ("f32", Format(INT4, group=32)),
    "groups": (activation_format(32), Format(INT4, False, 32, zero="point")),
    "per channel": (activation_format(None), Format(INT8, False, zero="point")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_bits_depend_on_neither_rows_nor_threads_nor_cuts(kind):
    rng = np.random.default_rng(0)
    a, b = (draw(rng, (size, 416), element) for size, element in zip((131, 200), KINDS[kind]))
    whole = run("matmul", a, b, transpose_b=True)
    assert_same_bits(run("matmul", a, b, transpose_b=True, threads=1), whole)
    for count in (1, 2, 5):
        assert_same_bits(run("matmul", a[:count, :], b, transpose_b=True), whole[:count])
    start = run("matmul", a[:, :96], b[:, :96], transpose_b=True, raw=True)
    assert_same_bits(run("matmul", a[:, 96:], b[:, 96:], start, transpose_b=True, resume=True), whole)


def test_floats_are_summed_in_order_with_one_rounding_a_step():
    big, near_one = 2.0**24, 1 + 2.0**-12
    a = np.array([[big, 1, 1, -big], [1, 1, big, -big], [-1, 0, 0, near_one]], np.float32)
    b = np.array([[1, 1], [1, 0], [1, 0], [1, near_one]], np.float32)
    got = run("matmul", a, b)
    assert got[:2, 0].tolist() == [0, 2]
    assert got[2, 1] == 2.0**-11 + 2.0**-24  # A separate multiplication would lose the second term.


def test_a_half_precision_accumulator_stalls_at_2048():
    a, b = np.ones((1, 3000), np.float16), np.ones((3000, 1), np.float16)
    assert (run("matmul", a, b, acc=F16).item(), run("matmul", a, b).item()) == (2048, 3000)


@pytest.mark.parametrize("dtype", ["f32", "i8"])
@pytest.mark.parametrize("valid", [(1, 1, 1), (9, 33, 40), (20, 50, 70)])
def test_entries_past_an_extent_are_never_read(dtype, valid):
    rng, (m, k, n) = np.random.default_rng(1), valid
    left, right = draw(rng, (2, 20, 50), dtype), draw(rng, (2, 50, 70), dtype)
    expected = left[:, :m, :k].astype(np.float64) @ right[:, :k, :n]
    if dtype == "f32":
        left[:, m:], left[..., k:], right[:, k:], right[..., n:] = [np.nan] * 4
    b, depth = Builder(), Extent(50, "k")
    a, w = b.input("a", (2, Extent(20, "m"), depth), dtype), b.input("w", (2, depth, Extent(70, "n")), dtype)
    got = Executable(b.build({"y": b.matmul(a, w)})).run({"a": left, "w": right}, 2, dict(zip("mkn", valid)))
    np.testing.assert_allclose(got["y"][:, :m, :n], expected, atol=1e-4)


def test_strided_operands_and_an_epilogue():
    rng, b = np.random.default_rng(2), Builder()
    x, y, bias = draw(rng, (40, 3, 16)), draw(rng, (50, 3, 16)), draw(rng, (50,))
    left = b.transpose(b.input("x", x.shape), perm=(1, 0, 2))
    right = b.transpose(b.input("y", y.shape), perm=(1, 2, 0))
    graph = b.build({"z": b.relu(b.add(b.matmul(left, right), b.constant(bias)))})
    expected = np.maximum(np.einsum("mhk,nhk->hmn", x, y) + bias, 0)
    np.testing.assert_allclose(Executable(graph).run({"x": x, "y": y}, 2)["z"], expected, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize(("m", "k", "n"), [(0, 4, 5), (3, 0, 5), (3, 4, 0)])
def test_empty_operands_give_zeros_or_nothing(kind, constant, m, k, n):
    rng = np.random.default_rng(3)
    a, b = (draw(rng, (size, k), element) for size, element in zip((m, n), KINDS[kind]))
    np.testing.assert_array_equal(run("matmul", a, b, constant=constant, transpose_b=True), np.zeros((m, n)))


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize("left", ["f32", activation_format(None)])
def test_quantised_weights_may_have_a_batch_axis(left, constant):
    rng = np.random.default_rng(4)
    a, b = draw(rng, (2, 3, 5, 32), left), draw(rng, (3, 70, 32), Format(INT4))
    got = run("matmul", a, b, constant=constant, transpose_b=True)
    assert_within(got, reference("matmul", a, b, transpose_b=True), bound(a, b))


@pytest.mark.parametrize("left", [np.uint8(255), np.int8(127), np.int8(-128)])
@pytest.mark.parametrize(
    "pair", [(64, 64), (-64, -64), (127, 1), (127, 2), (-128, -1), (127, -128), (-128, -128)]
)
def test_narrow_weights_with_a_few_large_pairs_are_exact(left, pair):
    rng = np.random.default_rng(5)
    a, b = draw(rng, (7, 302), "u8").view(left.dtype), rng.integers(-64, 64, (302, 50), np.int8)
    a[0], b[10:12, 3], b[300:, 49] = left, pair, pair
    np.testing.assert_array_equal(run("matmul", a, b, constant=(1,)), a.astype(np.int64) @ b)


@pytest.mark.parametrize("constant", [(), (0,), (1,)])
def test_a_few_columns_get_the_bits_that_they_get_among_many(constant):
    rng = np.random.default_rng(6)
    a, b, start = draw(rng, (2, 90, 300)), draw(rng, (300, 40)), draw(rng, (2, 90, 40))
    few = run("matmul", a, b[:, :2], start[..., :2], constant=constant, resume=True)
    assert_same_bits(few, run("matmul", a, b, start, resume=True)[..., :2])


@given(seeds, depths | st.just(512), columns, st.sampled_from(["f32", "f16", "i8", "u8"]), st.booleans())
def test_a_vector_and_an_unpacked_matrix_give_the_bits_of_a_packed_one(rng, k, n, dtype, transposed):
    a, b = draw(rng, (2, k), dtype), draw(rng, (n, k) if transposed else (k, n), dtype)
    packed = run("matmul", a, b, constant=(1,), transpose_b=transposed)
    assert_same_bits(run("matmul", a, b, transpose_b=transposed), packed)


def test_a_signed_vector_meets_constant_weights_with_an_extent():
    b, rng = Builder(), np.random.default_rng(0)
    x, w = draw(rng, (1, 40), "i8"), draw(rng, (40, 32), "i8")
    weights = Source(TensorType((40, Extent(32, "n")), I8), lambda box: w[np.ix_(*box)])
    graph = b.build({"y": b.matmul(b.input("x", x.shape, I8), b.constant(weights))})
    found = Executable(graph).run({"x": x}, extents={"n": 20})["y"]
    np.testing.assert_array_equal(found, x.astype(np.int32) @ w[:, :20])


def test_products_of_a_state_before_and_after_its_update_in_place():
    b, rng = Builder(), np.random.default_rng(0)
    x, row, w = draw(rng, (3, 5), "i8"), draw(rng, (1, 5), "i8"), draw(rng, (5, 7), "i8")
    state, weights = b.input("state", x.shape, I8), b.constant(w)
    before = b.matmul(state, weights)
    updated = b.update(state, b.input("row", row.shape, I8), axis=0)
    outputs = {"before": before, "updated": updated, "after": b.matmul(updated, weights)}
    found = Executable(b.build(outputs, {"state": "updated"})).run({"state": x.copy(), "row": row})
    np.testing.assert_array_equal(found["before"], x.astype(np.int32) @ w)
    np.testing.assert_array_equal(found["after"], np.concatenate([x[:2], row]).astype(np.int32) @ w)
