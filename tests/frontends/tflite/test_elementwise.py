"""Elementwise ops against LiteRT's reference kernels. One of a single input meets every code."""

import numpy as np
import pytest

from tests.frontends.tflite.models import RELU, RELU6, Model, Tensor, check, constant

FLOAT, BYTES = ("float32",), ("int8", "uint8")
SIGNED, CODES, INDICES = ("int8", "int16"), (*BYTES, "int16"), ("int32", "int64")

UNARY = {
    "ABS": (*FLOAT, *SIGNED, "int32"),
    "CEIL": FLOAT,
    "COS": FLOAT,
    "ELU": (*FLOAT, "int8"),
    "EXP": (*FLOAT, *SIGNED),
    "FLOOR": FLOAT,
    "GELU": (*FLOAT, *CODES),
    "HARD_SWISH": (*FLOAT, *BYTES),
    "LOG": (*FLOAT, *SIGNED),
    "LOGICAL_NOT": ("bool",),
    "NEG": (*FLOAT, *SIGNED, *INDICES),
    "RELU": (*FLOAT, *CODES),
    "RELU6": (*FLOAT, *CODES),
    "RELU_0_TO_1": (*FLOAT, *BYTES),
    "RELU_N1_TO_1": (*FLOAT, *BYTES),
    "ROUND": FLOAT,
    "RSQRT": (*FLOAT, *SIGNED),
    "SIGN": (*FLOAT, "int32"),
    "SIN": FLOAT,
    "SQRT": (*FLOAT, *SIGNED),
    "SQUARE": FLOAT,
    "ZEROS_LIKE": (*FLOAT, "int32"),
}
BINARY = {
    "ADD": (*FLOAT, *CODES, *INDICES),
    "SUB": (*FLOAT, *CODES, *INDICES),
    "MUL": (*FLOAT, *CODES, *INDICES),
    "DIV": (*FLOAT, *CODES, "int32"),
    "FLOOR_DIV": (*FLOAT, "int32"),
    "FLOOR_MOD": (*FLOAT, *INDICES),
    "SQUARED_DIFFERENCE": (*FLOAT, "int8", "int32"),
    "PRELU": (*FLOAT, *BYTES),
    "MAXIMUM": (*FLOAT, *CODES, *INDICES),
    "MINIMUM": (*FLOAT, "int8"),
    "LOGICAL_AND": ("bool",),
    "LOGICAL_OR": ("bool",),
    "BITWISE_XOR": ("int32",),
    "RIGHT_SHIFT": ("int32",),
}


def cases(table):
    return [(kind, dtype) for kind, dtypes in table.items() for dtype in dtypes]


def every_code(m, dtype, span=8.0, positive=False):
    x = m.codes(dtype, (500,), span)
    if dtype in CODES:
        x.values = np.arange(x.zero if positive else np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
        x.shape = x.values.shape
    return x


@pytest.mark.parametrize(("kind", "dtype"), cases(UNARY))
def test_function_of_one_input(tmp_path, kind, dtype):
    m = Model()
    for span in (3, 14):
        m.op(kind, [every_code(m, dtype, span, positive=kind.endswith("SQRT"))], m.codes(dtype, span=span))
    check(m, tmp_path)


@pytest.mark.parametrize("dtype", [*FLOAT, *CODES])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("LEAKY_RELU", {"alpha": 0.2}), ("LEAKY_RELU", {"alpha": -1.5}), ("GELU", {"approximate": True})],
)
def test_function_with_an_option(tmp_path, dtype, kind, options):
    m = Model()
    m.op(kind, [every_code(m, dtype)], m.codes(dtype), **options)
    check(m, tmp_path)


@pytest.mark.parametrize("dtype", [*FLOAT, *CODES])
@pytest.mark.parametrize("kind", ["LOGISTIC", "TANH"])
def test_sigmoids(tmp_path, kind, dtype):
    m = Model()
    y = Tensor(dtype)
    if dtype == "int16":
        y.scale = 2**-15
    elif dtype in BYTES:
        y.scale, y.zero = (
            (1 / 256, np.iinfo(dtype).min) if kind == "LOGISTIC" else (1 / 128, np.iinfo(dtype).min + 128)
        )
    inputs = [every_code(m, dtype, span) for span in (0.3, 9, 60, 1, 1)]
    if dtype == "int16":
        inputs[3].scale, inputs[4].scale = 2**-12, 2**-11 * 1.0003
    for x in inputs:
        m.op(kind, [x], y.like())
    check(m, tmp_path)


def test_hard_swish_in_floats_between_codes(tmp_path):
    m = Model()
    floats = m.op("DEQUANTIZE", [every_code(m, "int16")], Tensor())
    m.op("QUANTIZE", [m.op("HARD_SWISH", [floats], Tensor())], m.codes("int16"))
    check(m, tmp_path)


def test_hard_swish_over_wide_and_narrow_ranges(tmp_path):
    m = Model()
    for span in (0.5, 2, 6, 12, 40, 300):
        m.op("HARD_SWISH", [every_code(m, "int8", span)], m.codes("int8", span=span / 2))
    check(m, tmp_path)


@pytest.mark.parametrize(("kind", "dtype"), cases(BINARY))
def test_function_of_two_inputs(tmp_path, kind, dtype):
    m = Model()
    for shape in ((2, 9, 40, 16), (9, 1, 16)):
        x, y = m.codes(dtype, (2, 9, 40, 16)), m.codes(dtype, shape, span=3)
        m.op(kind, [x, y], m.codes(dtype, span=12))
        if "DIV" in kind or "MOD" in kind:
            values = m.weights(dtype, shape).data
            y.values = np.where(values == y.zero, y.zero + 1, values)
    check(m, tmp_path)


@pytest.mark.parametrize("kind", ["ADD", "SUB", "MUL"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16", "int32"])
def test_fused_activation(tmp_path, kind, dtype):
    m = Model()
    m.op(
        kind,
        [m.codes(dtype, (300,)), m.codes(dtype, (300,))],
        m.codes(dtype, span=30),
        fusedActivationFunction=RELU6,
    )
    check(m, tmp_path)


@pytest.mark.parametrize("kind", ["ADD", "SUB"])
@pytest.mark.parametrize("special", [True, False])
def test_sum_of_codes_whose_scales_are_powers_of_two(tmp_path, kind, special):
    m = Model()
    x, y = (Tensor("int16", (2000,), scale) for scale in (2**-11, 2**-13))
    m.op(kind, [x, y], x.like(), potScaleInt16=special)
    m.op(kind, [y, x], x.like(), potScaleInt16=special, fusedActivationFunction=RELU)
    check(m, tmp_path)


def test_sixteen_bits_meet_other_widths(tmp_path):
    m = Model()
    m.op("PRELU", [m.codes("int16", (2000,)), m.codes("int8", (2000,))], m.codes("int16"))
    m.op("QUANTIZE", [every_code(m, "int16")], Tensor("int32", scale=1e-6, zero=-7))
    m.op("QUANTIZE", [Tensor("int32", (500,), 0.013, 3)], m.codes("int16"))
    m.op("CAST", [Tensor("uint16", (500,))], Tensor())
    check(m, tmp_path)


def test_product_of_fractions_in_eight_bits(tmp_path):
    m = Model()
    m.op("MUL", [Tensor("int16", (2000,), 2**-15) for _ in "xy"], Tensor("int8", scale=2**-7, zero=3))
    check(m, tmp_path)


@pytest.mark.parametrize("kind", ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16", "int32"])
def test_comparison(tmp_path, kind, dtype):
    m = Model()
    m.op(kind, [m.codes(dtype, (300, 1)), m.codes(dtype, (300,))], Tensor("bool"))
    check(m, tmp_path)


@pytest.mark.parametrize("kind", ["EQUAL", "LESS"])
def test_comparison_of_wide_codes_that_nearly_tie(tmp_path, kind):
    m, codes = Model(), np.arange(-20000, 20000)
    x = Tensor("int16", codes.shape, 3e-4, values=codes)
    y = Tensor("int16", codes.shape, 7e-4, values=np.rint(codes * 3 / 7))
    m.op(kind, [x, y], Tensor("bool"))
    check(m, tmp_path)


def test_selections_sums_and_powers(tmp_path):
    m = Model()
    x, y, z = (Tensor(shape=(3, 3)) for _ in "xyz")
    m.op("SELECT", [Tensor("bool", (3,), values=[1, 0, 1]), x, y], Tensor())
    m.op("SELECT_V2", [Tensor("bool", (3,), values=[1, 0, 1]), x, y], Tensor())
    m.op("ADD_N", [x, y, z], Tensor())
    m.op("POW", [m.op("ABS", [x], Tensor()), y], Tensor())
    m.op("FAKE_QUANT", [Tensor(shape=(500,))], Tensor(), min=-1.3, max=2.0, numBits=6)
    check(m, tmp_path)


@pytest.mark.parametrize("dtype", CODES)
def test_quantising_rounds_ties_away_from_zero(tmp_path, dtype):
    m = Model()
    ties = np.arange(-300, 300, dtype=np.float32) / 8
    values = np.stack([ties, np.nextafter(ties, 0), ties * 1000], axis=1)
    x = Tensor(shape=values.shape, values=values)
    m.op("QUANTIZE", [x], Tensor(dtype, scale=0.25, zero=5 * (dtype != "int16")))
    m.op("QUANTIZE", [x], Tensor(dtype, scale=[0.25, 0.3, 7], zero=[0, 1, 2], axis=1))
    check(m, tmp_path)


@pytest.mark.parametrize(
    ("source", "to"),
    [(source, to) for source in CODES for to in (*CODES, "float32") if (source, to) != ("int16", "uint8")],
)
def test_other_codes_for_the_same_numbers(tmp_path, source, to):
    m = Model()
    m.op("DEQUANTIZE" if to == "float32" else "QUANTIZE", [every_code(m, source)], m.codes(to))
    check(m, tmp_path)


def test_stored_weights_become_floats(tmp_path):
    m = Model()
    for w in (
        m.weights("float16", (40, 50)),
        m.weights("int8", (40, 50), scale=m.rng.random(40), zero=np.arange(40)),
        m.weights("int4", (41, 51), scale=0.5),
    ):
        m.op("ADD", [Tensor(shape=w.shape), m.op("DEQUANTIZE", [w], Tensor())], Tensor())
    check(m, tmp_path)


@pytest.mark.parametrize(
    ("source", "to"), [("float32", "int32"), ("int64", "float32"), ("bool", "float32"), ("int32", "bool")]
)
def test_cast(tmp_path, source, to):
    m = Model()
    m.op("CAST", [Tensor(source, (200,))], Tensor(to))
    m.op("CAST", [constant([0, 1, 1], source)], Tensor(to))
    check(m, tmp_path)
