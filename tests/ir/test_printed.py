"""The IR as MLIR's tools print it. The samples say how they were made."""

import io
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.context import Context
from xdsl.dialects import arith, builtin, func
from xdsl.parser import Parser
from xdsl.printer import Printer

import npusim
from npusim import NpusimError
from npusim.ir.text import from_text
from npusim.ops import evaluate

SAMPLES = Path(__file__).parents[1] / "samples" / "mlir"
PRINTED = ["llvm21", "llvm21-hex", "llvm24-hex"]
TEXT = (SAMPLES / "llvm21.mlir").read_text()
X = np.array([[1, 1, 7], [-9, 2, 3]], np.float32)


def assert_computes_the_source(graph):
    doubled = 2 * (X + np.array([[1.5, -2, 0], [4, 1e-3, -6]], np.float32))
    active = np.where(doubled < 0, doubled / 4, doubled)
    values = -np.sort(-active)
    expected = {
        "values": values,
        "order": np.argsort(-active),
        "swapped": values.T,
        "halves": np.array([[np.inf, -np.inf], [0.1, -0.0]], np.float16),
        "brains": np.array([0.9140625, 3e38, np.nan], ml_dtypes.bfloat16),
        "flags": np.array([[1, 0, 0, 1, 1], [0, 0, 0, 1, 0]], bool),
        "nibbles": np.array([-8, 7, -1], ml_dtypes.int4),
        "bytes": np.array([255, 1], np.uint8),
        "signless": np.array([-1, -128], np.int8),
        "nothing": np.zeros((0, 3), np.float32),
        "resource": np.array([1, -2], np.int32),
    }
    outputs = evaluate(graph, {"x": X}, rounded=True)
    assert list(outputs) == list(expected)
    for name, wanted in expected.items():
        assert (graph.outputs[name].dtype.numpy, outputs[name].shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_array_equal(outputs[name].astype(np.float64), wanted.astype(np.float64), name)


@pytest.mark.parametrize("name", PRINTED)
def test_what_mlir_opt_prints_loads(name):
    graph = npusim.load(SAMPLES / f"{name}.mlir")
    assert_computes_the_source(graph)
    assert [(op.name, op.sources) for op in graph.ops[:4]] == [
        ("bias", ("model.py:12:4",)),
        ("scale", ("scale", "shift")),
        ("inner", ("inner",)),
        ("model.py:20:2", ("model.py:20:2",)),
    ]


def reprinted(text):
    context, reprint = Context(allow_unregistered=True), io.StringIO()
    for dialect in (builtin.Builtin, func.Func, arith.Arith):
        context.load_dialect(dialect)
    printer = Printer(reprint, print_generic_format=True, print_debuginfo=True)
    printer.print_op(Parser(context, text).parse_module())
    printer.print_metadata(context.loaded_dialects)
    return reprint.getvalue()


def program(value, type, aliases=""):
    return f"""{aliases}
    "builtin.module"() ({{
      "func.func"() <{{sym_name = "main", function_type = () -> {type}}}> ({{
        %y = "npusim.constant"() {{value = {value}}} : () -> {type}
        "func.return"(%y) : ({type}) -> ()
      }}) : () -> ()
    }}) {{npusim.version = 1}} : () -> ()"""


def constant(text):
    (value,) = from_text(text).outputs.values()
    return value.recipe.array()


@pytest.mark.parametrize("size", [1, 7, 300])  # xDSL writes a splat, a list and bytes
@pytest.mark.parametrize("element", ["f32", "f16", "i1", "i8", "ui8", "i16", "i32", "i64"])
def test_the_constants_that_xdsl_prints_keep_their_values(element, size):
    dtype = np.dtype({"i1": "bool", "ui8": "u1"}.get(element) or f"{element[0]}{int(element[1:]) // 8}")
    values = np.random.default_rng(0).uniform(-100, 100, (2, size))
    values = values > 0 if element == "i1" else (np.abs(values) if element == "ui8" else values).astype(dtype)
    values = np.broadcast_to(values[:1], values.shape) if size == 1 else values
    type = f"tensor<2x{size}x{element}>"
    literal = str(values.tolist()).lower()
    np.testing.assert_array_equal(
        constant(reprinted(program(f"dense<{literal}> : {type}", type))), values, strict=True
    )


def test_a_constant_that_was_elided_is_costed_but_does_not_run():
    graph = from_text(TEXT.replace("dense_resource<blob>", "dense_resource<__elided__>"))
    assert npusim.compile(graph).estimate().cycles > 0
    with pytest.raises(NpusimError, match="'__elided__' are not in the file"):
        evaluate(graph, {"x": X})


@pytest.mark.parametrize(
    ("literal", "type", "message"),
    [
        ("[1, 2, 3]", "tensor<2xi8>", "expected 2 values"),
        ("[[1, 2, 3], [4, 5, 6]]", "tensor<3x2xi8>", "to nest as its axes"),
        ("[256, 0]", "tensor<2xi8>", "expected values of i8, found 256"),
        ("-1", "tensor<2xui8>", "expected values of ui8, found -1"),
        ("1.5", "tensor<2xi32>", "expected values of i32, found 1.5"),
        ("[1.0, one]", "tensor<2xf32>", "expected a number, found 'one'"),
        ('"0x000000"', "tensor<2xf32>", "expected 8 bytes"),
        ('"0xZZ"', "tensor<1xi8>", "expected the bytes of a constant"),
        ("", "tensor<2xi8>", "expected 2 values"),
    ],
)
def test_values_that_do_not_fit_their_type_are_refused(literal, type, message):
    with pytest.raises(NpusimError, match=f":4: .*{message}"):
        constant(program(f"dense<{literal}> : {type}", type))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("#1, ", "#2, ", r"%\d+#2 is not defined"),
        (":2 = ", ":3 = ", "a name and a type for each result"),
        (":2 = ", ":999999999 = ", "cannot stand for 999999999 results"),
        ("#map = ", "#mop = ", "the alias #map is not defined"),
        ("loc(#loc)", "loc(#map)", "expected #map to be a location"),
        ("acme.flag", "flag", "flag"),
        ("array<i64: 1, 0>", "#acme.order<1, 0>", "expected a list of integers, not '#acme.order"),
        ("dense<2.000000e+00> : tensor<2x3xf32>", "dense<2> : tensor<2x3xi32>", "expected the values of f32"),
        ("%arg0: tensor<2x3xf32>", "%arg0: tensor<?x3xf32>", "expected the size of each axis"),
        ('"npusim.mul"', "npusim.mul", "mlir-opt --mlir-print-op-generic"),
    ],
)
def test_errors_in_printed_forms_give_their_line(old, new, message):
    assert old in TEXT
    with pytest.raises(NpusimError, match=rf"<text>:\d+: .*{message}"):
        from_text(TEXT.replace(old, new, 1))


@pytest.mark.parametrize(
    ("entries", "message"), [("#a{0}, #a{0}", "repeat far more"), ("#a{0}", "nesting is past")]
)
def test_aliases_cannot_stand_for_an_endless_tree(entries, message):
    aliases = "\n".join(f"#a{level + 1} = [{entries.format(level)}]" for level in range(60))
    with pytest.raises(NpusimError, match=message):
        from_text(program("#a60", "tensor<f32>", f"#a0 = 1.0\n{aliases}"))


def test_a_deep_stack_of_callers_loads():
    stack = "".join(f'callsite("frame {depth}" at ' for depth in range(200)) + '"main"' + ")" * 200
    assert from_text(TEXT.replace('loc("inner")', f"loc({stack})")).ops[2].name == "frame 0"


PIECES = [
    *'(){}[]<>,=:"%@^-x09#! \n',
    "dense<",
    "loc(",
    "#loc1",
    "array<i8:",
    "{-#",
    "i0",
    "i99",
    "0x",
    "?x",
    "*x",
]


@settings(max_examples=300)
@given(st.sampled_from(PRINTED), st.floats(0, 1), st.integers(0, 6), st.sampled_from(PIECES))
def test_damaged_prints_load_or_are_refused_with_a_line(name, place, length, piece):
    text = (SAMPLES / f"{name}.mlir").read_text()
    start = int(place * len(text))
    try:
        graph = from_text(text[:start] + piece + text[start + length :])
    except NpusimError as error:
        assert str(error).split(":")[1].isdigit()
    else:
        assert len(graph.outputs) == 11
