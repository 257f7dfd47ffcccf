import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from npusim.ops.matmul import activation_format
from npusim.quant import quantise
from tests.matrix.cases import assert_same_bits, draw, formats, run, seeds


@given(
    seeds,
    st.sampled_from([None, 2, 20, 32, 128]),
    st.integers(1, 300),
    st.sampled_from(["f32", "f16", "bf16"]),
)
def test_quantize_gives_the_codes_and_scales_of_the_reference(rng, group, length, dtype):
    x, format = draw(rng, (2, 3, length), dtype), activation_format(group)
    x[0, 0], x[0, 1], x[1, 0, 0] = 0, 1e-39, np.inf
    for got, expected in zip(
        run("quantize", x, format=format).arrays, quantise(x, format).arrays, strict=True
    ):
        assert_same_bits(got, expected)


def test_ties_round_to_even_and_a_nan_spoils_only_its_group():
    x = np.array([[127, 0.5, 1.5, -2.5, 1, np.nan, 3, 4]], np.float32)
    got = run("quantize", x, format=activation_format(4)).dequantise()[0]
    assert got[:4].tolist() == [127, 0, 2, -2]
    assert np.isnan(got[4:]).all()


@given(seeds, formats, st.integers(1, 300))
def test_dequantize_rounds_the_true_value_once(rng, format, length):
    x = draw(rng, (2, 3, length), format)
    np.testing.assert_array_equal(run("dequantize", x), x.dequantise().astype(np.float32))


@given(
    seeds, formats, st.integers(1, 300), st.sampled_from([np.int32, np.int64]), st.sampled_from([(), (0,)])
)
def test_gather_reads_rows_of_a_packed_table(rng, format, length, dtype, constant):
    table, indices = draw(rng, (150, length), format), rng.integers(-150, 150, (2, 5)).astype(dtype)
    got = run("gather", table, indices, constant=constant)
    np.testing.assert_array_equal(got, table.dequantise()[indices].astype(np.float32))
