"""The reference of the fixed-point ops, against sums on paper and Python's own integers."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim.errors import NpusimError
from npusim.ir import I8, I32, Builder
from npusim.ops import evaluate
from npusim.quant.fixed_point import multiplier_and_shift


def result(kind, *arrays, **attrs):
    b = Builder()
    return evaluate(b.build({"y": b.op(kind, *map(b.constant, arrays), **attrs)}), {})["y"].tolist()


def i32(*values):
    return np.array(values, np.int32)


def scaled(x, multiplier, shift, rounding):
    return result("apply_scale", x, np.int32(multiplier), np.int8(shift), rounding=rounding)


def test_the_three_roundings_differ_at_and_near_ties():
    quarter, x = (2**30, 32), i32(2, -2, 10, -10, 1, 5)
    assert scaled(x, *quarter, "single") == [1, 0, 3, -2, 0, 1]
    assert scaled(x, *quarter, "float") == [0, 0, 2, -2, 0, 1]
    # 1/4 is first halved to 1/2, which rounds to 1, and then halved and rounded again.
    assert scaled(x, *quarter, "double") == [1, -1, 3, -3, 1, 2]


@given(st.integers(-(2**31), 2**31 - 1), st.integers(-(2**31) + 1, 2**31 - 1), st.integers(31, 62))
def test_double_rounding_is_two_roundings(x, multiplier, shift):
    half = Fraction(1, 2)
    rest = Fraction(floor(Fraction(x * multiplier, 2**31) + half), 2 ** (shift - 31))
    wanted = floor(abs(rest) + half) * (1 if rest > 0 else -1)
    assert scaled(i32(x), multiplier, shift, "double") == [wanted]


def test_requantize_saturates_before_it_could_wrap():
    x = i32(2**31 - 1, -(2**31), 7)
    assert result("requantize", x, np.int32(2**30), np.int8(29), np.int8(5)) == [127, -128, 19]


def test_shifts_and_bits():
    x, places = np.array([-5, 5, 64, 1], np.int8), np.array([1, 1, 1, 9], np.int8)
    assert result("shift_right", x, places) == [-3, 2, 32, 0]
    assert result("shift_left", x, places) == [-10, 10, -128, 0]
    assert result("shift_right", np.uint8(200), np.uint8(3)) == 25
    assert result("clz", i32(0, 1, 2**30, -1)) == [32, 31, 1, 0]
    assert result("xor", x, places) == [-6, 4, 65, 8]
    assert result("not", np.uint8(1)) == 254


def test_tables():
    assert result("table", np.array([-128, 0, 127], np.int8), entries=range(256), to=I32) == [0, 128, 255]
    entries = [0, 100, 40, *[0] * 510]
    x = np.array([0, 64, 128, 160], np.int32).astype(np.int16) - np.int16(32767) - np.int16(1)
    assert result("table", x, entries=entries, to=I32) == [0, 50 * 128, 100 * 128, 85 * 128]
    with pytest.raises(NpusimError, match="entries must fit i8"):
        result("table", np.int8(0), entries=range(256), to=I8)


def test_wide_products_do_not_overflow():
    x, w = np.full((1, 1024), -32768, np.int16), np.full((1024, 1), 127, np.int8)
    assert result("matmul", x, w) == [[-32768 * 127 * 1024]]


@pytest.mark.parametrize(
    ("real", "wanted"),
    [
        (0.25, (2**30, 32)),
        (-3.0, (-3 * 2**29, 29)),
        (1 - 2**-40, (2**30, 30)),
        (2**-40, (0, 31)),
        (0, (0, 31)),
    ],
)
def test_multipliers_use_all_their_bits(real, wanted):
    assert tuple(map(int, multiplier_and_shift(real))) == wanted
