import struct

import flatbuffers
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from npusim import NpusimError
from tests.frontends.tosa.graphs import Function, Spelled, saved
from tests.frontends.tosa.networks import SAMPLES

DATA = {name: (SAMPLES / f"{name}.tosa").read_bytes() for name in ("classifier", "recurrence")}
TEXT = (SAMPLES / "classifier-arm.mlir").read_text()
ROW = "tensor<1x4xf32>"


def refusal(path, data=None, **options):
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(NpusimError, match=f"cannot load .*{path.name}: ") as raised:
        npusim.load(path, **options)
    return str(raised.value)


def table(data, *steps):
    """Follows fields by their slots, or by a slot and an index into its vector."""
    at = flatbuffers.Table(data, struct.unpack_from("<I", data)[0])
    for slot, *index in steps:
        offset = at.Offset(4 + 2 * slot)
        at = flatbuffers.Table(
            data, at.Indirect(at.Vector(offset) + 4 * index[0] if index else at.Pos + offset)
        )
    return at


def patched(data, steps, slot, number):
    changed, at = bytearray(data), table(data, *steps)
    struct.pack_into("<I", changed, at.Pos + at.Offset(4 + 2 * slot), number)
    return changed


def test_a_truncated_file_is_refused(tmp_path):
    data = DATA["classifier"]
    for length in (0, 5, 8, 100, *range(997, len(data) - 64, 997)):
        assert "again" in refusal(tmp_path / "x.tosa", data[:length])


def test_an_older_version_is_named(tmp_path):
    data = patched(patched(DATA["classifier"], [(0,)], 0, 0), [(0,)], 1, 80)
    assert "it is TOSA 0.80; export it again as TOSA 1.0" in refusal(tmp_path / "x.tosa", data)


def test_one_refusal_lists_every_problem_of_a_flatbuffer(tmp_path):
    block = [(1, 0), (1, 0)]
    data = patched(DATA["classifier"], [*block, (1, 0)], 0, 69)
    data = patched(patched(data, [*block, (1, 1)], 0, 250), [*block, (2, 0)], 2, 11)
    message = refusal(tmp_path / "x.tosa", data)
    assert "3 problems" in message
    assert "CUSTOM op 'layer_0': this op is not supported" in message
    assert "number 250 op 'layer_1'" in message
    assert "input 'TosaInput_0': the element type FP8E4M3 is not supported" in message


def test_ops_behind_a_refused_one_are_still_listed_and_a_cut_is_proposed(tmp_path):
    f = Function()
    y = f.op("exp", [f.input("x", ROW)], ROW)
    z = f.op("novel", [f.op("custom", [y], ROW)], ROW)
    wrong = f.op("abs", [y], "tensor<1x5xf32>")
    message = refusal(saved(tmp_path, f, z=z, wrong=wrong))
    assert all(part in message for part in ("3 problems", "CUSTOM op", "NOVEL op", "declared as f32[1, 5]"))
    assert f"--cut-output {y.name}" in message
    assert list(npusim.load(tmp_path / "graph.mlir", outputs=[y.name]).outputs) == [y.name]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stride = array<i64: 2, 2>", "stride = array<i64: 3, 2>", "stride of 3 does not divide"),
        ("stride = array<i64: 2, 2>", "stride = 2", "its stride cannot be 2"),
        ("acc_type = i32", "acc_type = f32", "its acc_type cannot be FP32"),
        ("scale32 = true", "scale32 = false", "its multiplier must be i32 with scale32"),
        ("scale32 = true", "scale32 = true, double_round = true", "no attribute 'double_round'"),
        ("<DOUBLE_ROUND>", "<TRIPLE_ROUND>", "its rounding_mode cannot be"),
        ("min_val = -20", "min_val = 120", "its min_val, 120, is not at most"),
        ("axis = 3 : i32", "", "it has no axis"),
        ("axis = 3", "axis = 4", "4 is not an axis"),
        ("dense<0> : tensor<1xi32>", "dense<1> : tensor<1xi32>", "the zero point of i32 must be 0"),
        ("tensor<1x16x16x3xi8>", "tensor<?x16x16x3xi8>", "its shape is open; give it with --shape"),
    ],
)
def test_an_illegal_operator_is_refused(tmp_path, old, new, message):
    assert old in TEXT
    assert message in refusal(tmp_path / "x.mlir", TEXT.replace(old, new).encode())


def test_a_loop_whose_length_is_an_input_needs_that_fixed(tmp_path):
    f, count = Function(), "tensor<i32>"
    types, start = [count, ROW], [f.input("n", count), f.input("x", ROW)]
    goes_on = f.region(types, lambda n, x: [f.op("greater", [n, f.const(0, "i32")], "tensor<i1>")])
    body = f.region(
        types, lambda n, x: [f.op("sub", [n, f.const(1, "i32")], count), f.op("add", [x, x], ROW)]
    )
    path = saved(tmp_path, f, y=f.op("while_loop", start, *types, regions=[goes_on, body])[1])
    assert "depends on the values of 'n'; fix those with --constant" in refusal(path)
    outputs = (
        npusim.compile(npusim.load(path, constants={"n": 3})).run({"x": np.ones((1, 4), np.float32)}).outputs
    )
    assert outputs["y"].tolist() == [[8] * 4]


def test_a_block_that_calls_itself_is_refused(tmp_path):
    data = bytearray(DATA["recurrence"])
    block = table(data, (1, 0), (1, 0))
    for place in range(block.VectorLen(block.Offset(6))):
        operator = table(data, (1, 0), (1, 0), (1, place))
        if data[operator.Pos + operator.Offset(4)] == 70:  # COND_IF
            attributes = table(data, (1, 0), (1, 0), (1, place), (2,))
            struct.pack_into(
                "<I4s", data, attributes.Indirect(attributes.Pos + attributes.Offset(4)), 4, b"main"
            )
    assert "COND_IF op" in refusal(tmp_path / "x.tosa", data)


def test_a_variable_needs_a_first_value(tmp_path):
    f = Function()
    f.globals.append('"tosa.variable"() <{name = "v", type = f32}> : () -> ()')
    y = f.op("variable_read", [], ROW, name=Spelled('"v"'))
    assert "its variable has no value yet" in refusal(saved(tmp_path, f, y=y))


@settings(max_examples=60)
@given(
    st.sampled_from(sorted(DATA)), st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=4)
)
def test_a_damaged_file_loads_or_is_refused(tmp_path_factory, name, edits):
    data, path = bytearray(DATA[name]), tmp_path_factory.getbasetemp() / "damaged.tosa"
    for place, byte in edits:
        data[int(place * len(data))] = byte
    path.write_bytes(data)
    try:
        graph = npusim.load(path)
    except NpusimError as error:
        assert str(error).startswith("cannot load")
    else:
        assert graph.outputs
