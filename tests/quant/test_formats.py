import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim import NpusimError
from npusim.quant import INT4, Format, Quantised, pack, parse_scheme, quantise, unpack

SCHEMES = ["int4", "int8", "int4:asym", "int8:asym", "int4:ipex", "int8:ipex", "int4:asym:ipex"]


def quantised(values, scheme):
    scheme = parse_scheme(scheme)
    return quantise(np.array(values, np.float32), scheme.format, scheme.quantiser)


def test_nibbles_go_low_first_and_rows_pad_to_a_byte():
    packed = pack(np.array([[1, 2, 3], [-1, -2, -8]]), 4)
    assert packed.tolist() == [[0x21, 0x03], [0xEF, 0x08]]
    assert unpack(packed, 4, True, 3).tolist() == [[1, 2, 3], [-1, -2, -8]]
    assert unpack(packed, 4, False, 3).tolist() == [[1, 2, 3], [15, 14, 8]]


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("int4", 192 + 2),
        ("int4:g32", 192 + 12 * 2),
        ("int8:g100", 384 + 4 * 2),
        ("int4:g128:asym", 192 + 3 * 2 + 2),
        ("int4:g128:asym:ipex", 192 + 3 * 2 + 3 * 2),
    ],
)
def test_row_bytes_are_the_sum_on_paper(scheme, expected):
    assert parse_scheme(scheme).format.row_bytes(384) == expected
    assert sum(array.nbytes for array in quantised(np.ones(384), scheme).arrays) == expected


def test_int4_puts_the_signed_extreme_on_minus_eight_and_ties_on_even():
    q = quantised([[4, -2, 0.25, 0.75], [-4, 3.9, 0, 1.25]], "int4")
    assert q.scales.tolist() == [[-0.5], [0.5]]
    assert q.unpacked_codes().tolist() == [[-8, 4, 0, -2], [-8, 7, 0, 2]]


def test_asymmetric_ranges_include_zero():
    q = quantised([[1, 7.5], [-3, 12]], "int4:asym")
    assert q.scales.tolist() == [[0.5], [1]]
    assert q.unpacked_zeros().tolist() == [[0], [3]]
    assert q.dequantise().tolist() == [[1, 7.5], [-3, 12]]


def test_codes_are_chosen_with_the_stored_scale():
    stored = float(np.float16(1 / 127))
    assert stored < 1 / 127
    assert quantised([1, 100.501 * stored], "int8").unpacked_codes().tolist() == [127, 101]


def test_ipex_vectors():
    q = quantised([8, -8, 0.5, 2.5, -2.5, 3], "int4:ipex")
    assert (q.scales.tolist(), q.unpacked_codes().tolist()) == ([-1], [-8, 7, -1, -3, 3, -3])
    q = quantised([127, -0.5, 2.5, 0], "int8:ipex")
    assert (q.scales.tolist(), q.unpacked_codes().tolist()) == ([1], [127, -1, 3, 0])
    q = quantised([[1, 16, 3.5, 9], [3, 3, 3, 3]], "int4:asym:ipex")
    assert q.unpacked_codes().tolist() == [[-8, 7, -5, 0], [-8] * 4]
    assert (q.scales.tolist(), q.zeros.tolist()) == ([[1], [0]], [[9], [3]])


@pytest.mark.parametrize("scheme", SCHEMES[:4])
def test_scales_neither_vanish_nor_overflow(scheme):
    q = quantised([[0, 0, 0, 0], [1e-6, 0, -1e-6, 0], [1e-12, 0, 0, 0], [1e9, 0, 0, 0]], scheme)
    assert np.isfinite(q.scales).all()
    assert (q.scales != 0).all()
    assert (q.dequantise()[:, 1] == 0).all()
    assert q.dequantise()[1, 0] == pytest.approx(1e-6, rel=0.2)


@given(st.sampled_from(SCHEMES), st.integers(1, 70), st.integers(1, 20), st.integers(0, 99))
def test_every_value_comes_back_within_a_step(scheme, length, half_group, seed):
    values = np.random.default_rng(seed).standard_normal((3, length))
    q = quantised(values, f"{scheme}:g{2 * half_group}")
    steps = np.abs(np.repeat(q.scales.astype(float), 2 * half_group, axis=1)[:, :length])
    assert (np.abs(q.dequantise() - values) <= steps + np.abs(values).max() * 2**-9).all()


def test_slices_and_joins_keep_values():
    q = quantised(np.random.default_rng(0).standard_normal((5, 23)), "int4:g6:asym")
    np.testing.assert_array_equal(q[1:4, 6:20].dequantise(), q.dequantise()[1:4, 6:20])
    np.testing.assert_array_equal(Quantised.concatenate([q[:2,], q[2:,]]).dequantise(), q.dequantise())
    with pytest.raises(NpusimError, match="start at a group"):
        q[:, 4:]


def test_schemes_ignore_case_and_order():
    assert parse_scheme(" INT4:asym:G128").format == Format(INT4, False, 128, "f16", "point")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("int7", "one of .*int4"),
        ("nf4:asym", "no zero point"),
        ("mxfp4:g16", "groups of 32"),
        ("q4_k:asym", "no zero point"),
        ("nf4:ipex", "only int4 and int8"),
        ("int4:g33", "even"),
        ("int4:g0", "even"),
        ("int8:asym:ipex", "no asymmetric"),
    ],
)
def test_bad_schemes_are_refused(text, message):
    with pytest.raises(NpusimError, match=message):
        parse_scheme(text)
