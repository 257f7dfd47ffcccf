import io
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.context import Context
from xdsl.dialects import builtin, func
from xdsl.parser import Parser
from xdsl.printer import Printer

import npusim
from npusim import NpusimError
from npusim.ir import F16, F32, Builder, Extent, Held
from npusim.ir.text import from_text, save, to_text
from npusim.ops import evaluate
from npusim.ops.matmul import activation_format
from npusim.quant import parse_scheme

SAMPLE = Path(__file__).parents[1] / "samples" / "program-v1.mlir"
TEXT = SAMPLE.read_text()


def everything():
    """A graph with each thing that the text can say."""
    random, tokens = np.random.default_rng(0), Extent(4, "new tokens")
    body = Builder()
    inner = body.build({"y": body.leaky_relu(body.add(body.input("x", (tokens, 6)), 1e-7), slope=0.25)})
    b = Builder()
    x, cache = b.input('x "é"\n', (tokens, 20)), b.input("cache", (Extent(9, "context"), 6), F16)
    products = []
    for scheme in ("int4:g8", "int8:g8:asym", "int4:g8:asym:ipex"):
        w = b.constant(Held(random.standard_normal((6, 20), np.float32)).quantise(parse_scheme(scheme)), "w")
        products.append(b.matmul(b.quantize(x, format=activation_format(8)), w, transpose_b=True))
    with b.at("activation", ["add/1", "relu/1"]):
        y = b.max(b.fused(b.add(b.add(*products[:2]), products[2]), body=inner), -np.inf)
    _, order = b.emit("sort", [y], {"descending": True}, host=True).results
    outputs = {
        "order": order,
        "new cache": b.update(cache, b.cast(y, to=F16), axis=0),
        "count": b.extent(of=tokens),
        "brain": b.constant(np.arange(40).astype(ml_dtypes.bfloat16), "w.codes"),
        "nibbles": b.constant(np.arange(-8, 24).astype(ml_dtypes.int4)),
        "flags": b.constant(np.array([True, False])),
        "nothing": b.constant(np.zeros((0, 3), np.float32)),
    }
    inputs = {name: random.standard_normal(v.shape).astype(v.dtype.numpy) for name, v in b.inputs.items()}
    return b.build(outputs, {"cache": "new cache"}), inputs


def assert_same(graph, loaded, inputs):
    assert [(op.name, op.sources, op.host) for op in loaded.ops] == [
        (op.name, op.sources, op.host) for op in graph.ops
    ]
    assert loaded.states == graph.states
    np.testing.assert_equal(evaluate(loaded, inputs), evaluate(graph, inputs))


def test_text_and_weights_round_trip(tmp_path):
    graph, inputs = everything()
    save(graph, tmp_path / "x.mlir")
    loaded = npusim.load(tmp_path / "x.mlir")
    assert_same(graph, loaded, inputs)
    assert to_text(from_text(to_text(loaded), tmp_path / "x.safetensors")) == to_text(loaded)


def test_the_text_is_valid_mlir_and_its_reprint_loads(tmp_path):
    graph, inputs = everything()
    save(graph, tmp_path / "x.mlir")
    context, reprint = Context(allow_unregistered=True), io.StringIO()
    context.load_dialect(builtin.Builtin)
    context.load_dialect(func.Func)
    module = Parser(context, to_text(graph)).parse_module()
    module.verify()
    Printer(reprint, print_generic_format=True, print_debuginfo=True).print_op(module)
    assert_same(graph, from_text(reprint.getvalue(), tmp_path / "x.safetensors"), inputs)


def test_the_stored_sample_of_version_1_loads():
    y = evaluate(npusim.load(SAMPLE), {"x": np.array([[1, 2, 3, 4, 5, 6]], np.float32)})["y"]
    # Codes [1, 2, 3, 4, 5, 6] at scales 0.5 and 2, and their negatives at scale 1; then + 1 and relu.
    assert y.tolist() == [[0.5 * 30 + 2 * 61 + 1, 0]]


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "X.MLIR").write_bytes(b"\xef\xbb\xbf// a title\r\n\r\n" + TEXT.replace("\n", "\r\n").encode())
    assert to_text(npusim.load(tmp_path / "X.MLIR")) == to_text(from_text(TEXT))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("npusim.relu", "npusim.rellu", r":8: unknown op 'rellu'; did you mean 'relu'"),
        ("(%x, %w)", "(%x, %v)", ":5: %v is not defined"),
        ("(%x, %w)", "(%x %w)", r":5: expected ',' or '\)', found '%w'"),
        ("transpose_b = true", "transpose_b = 1", ":5: .*expected true or false"),
        ("%x: tensor<1x6xf32>", "%x: tensor<1x6xf64>", ":3: expected a size, or one of the element types"),
        ("%x: tensor<1x6xf32>", "%x: tensor<1x7xf32>", ":5: expected the type of %x to be tensor<1x7xf32>"),
        (
            '-> tensor<1x2xf32> loc("linear")',
            "-> tensor<2x1xf32>",
            ":5: expected this matmul to give tensor<1x2xf32>",
        ),
        ("group = 4", "group = 3", ":4: a group size is even"),
        ("group = 4", "group = 2", r":4: expected 'w.scales' in .* to be F16 \[2, 3\], found F16 \[2, 2\]"),
        ('weights = "w"', 'weights = "W"', ":4: .* has no tensor 'W.codes'"),
        ("npusim.version = 1", "npusim.version = 2", "version 2, and this npusim reads 1"),
        ("value = 1.0", "value = " + "[" * 99, "nesting is past the limit"),
        ('"npusim.relu"(%sum)', '"npusim.fused"(%sum) {body = @main}', "calls itself"),
    ],
)
def test_errors_give_the_line_and_what_was_expected(old, new, message):
    assert old in TEXT
    with pytest.raises(NpusimError, match=message):
        from_text(TEXT.replace(old, new), SAMPLE.with_suffix(".safetensors"))


def test_without_its_weights_a_program_loads_but_does_not_run(tmp_path):
    graph = from_text(TEXT, tmp_path / "absent.safetensors")
    with pytest.raises(NpusimError, match=r"needs the weights file .*absent"):
        evaluate(graph, {"x": np.ones((1, 6), np.float32)})


def test_nested_calls_cannot_stand_for_endless_ops():
    b = Builder()
    graph = b.build({"y": b.neg(b.input("x", (), F32))})
    for _ in range(25):
        b = Builder()
        graph = b.build({"y": b.emit("fused", [b.input("x", ())], {"body": graph}).result})
    doubled = [
        f"{text}\n{text.replace('%fused =', '%again =')}" if "npusim.fused" in text else text
        for text in to_text(graph).splitlines()
    ]
    with pytest.raises(NpusimError, match="past the limit of 1,000,000 ops"):
        from_text("\n".join(doubled))


FULL = to_text(everything()[0])
PIECES = [
    *'(){}[]<>,=:"%@^-x09 \n',
    "f32",
    "i4",
    "true",
    "1e999",
    "0xFF",
    "@main",
    "{a = 1}",
    "[]",
    '""',
    "-1",
]


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, len(FULL)), st.integers(0, 12), st.sampled_from(PIECES)), max_size=2)
)
def test_damaged_text_loads_or_is_refused_with_a_line(edits):
    text = FULL
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    try:
        graph = from_text(text)
    except NpusimError as error:
        assert str(error).split(":")[1].isdigit()
    else:
        assert len(from_text(to_text(graph)).ops) == len(graph.ops)


def _rewritten(path):
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


def saved_product(path, seed):
    b, w = Builder(), np.random.default_rng(seed).standard_normal((256, 256), np.float32)
    save(b.build({"y": b.matmul(b.input("x", (256, 256)), b.constant(w))}), path)
    return w


@pytest.mark.parametrize("change", [_rewritten, lambda path: os.truncate(path, 200)], ids=["bytes", "length"])
def test_weights_that_change_between_loading_and_the_first_run_are_refused(tmp_path, change):
    saved_product(tmp_path / "m.mlir", 0)
    program = npusim.compile(npusim.load(tmp_path / "m.mlir"))
    change(tmp_path / "m.safetensors")
    with pytest.raises(NpusimError, match="m.safetensors has changed since it was loaded"):
        program.run({"x": np.eye(256, dtype=np.float32)})


def test_a_loaded_graph_keeps_its_weights_when_another_is_saved_in_its_place(tmp_path):
    w = saved_product(tmp_path / "m.mlir", 0)
    program = npusim.compile(npusim.load(tmp_path / "m.mlir"))
    saved_product(tmp_path / "m.mlir", 1)
    np.testing.assert_array_equal(program.run({"x": np.eye(256, dtype=np.float32)}).outputs["y"], w)
