"""Ports, lazy weights, and files that are damaged or not supported."""

import os
import subprocess
import sys
import tracemalloc

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from npusim.frontends.tflite import schema as our_schema
from npusim.frontends.tflite.registry import CONVERTERS
from tests.frontends.tflite.models import (
    Model,
    Tensor,
    assert_same,
    check,
    constant,
    evaluated,
    layer,
    litert,
    packed,
    saved,
)
from tests.frontends.tflite.networks import classifier


def refusal(model, folder, **options):
    with pytest.raises(npusim.NpusimError) as raised:
        npusim.load(saved(model, folder), **options)
    return str(raised.value)


def difference():
    m = Model()
    x, y = (Tensor(shape=(1, 4), name=name, more={"shapeSignature": [-1, 4]}) for name in ("b:0", "a:0"))
    m.inputs, m.outputs = (
        [y, x],
        [m.op("SUB", [x, y], Tensor(name="z")), m.op("LESS", [x, y], Tensor("bool", name=""))],
    )
    return m


def test_the_names_of_ops_and_types_have_the_schemas_numbers():
    assert {name: getattr(schema.BuiltinOperator, name) for name in our_schema.OPERATORS} == {
        name: number for number, name in enumerate(our_schema.OPERATORS)
    }
    assert [getattr(schema.TensorType, name) for name in our_schema.TENSOR_TYPES] == [
        *range(len(our_schema.TENSOR_TYPES))
    ]
    assert set(CONVERTERS) <= set(our_schema.OPERATORS)


def test_ports_keep_their_names_and_order(tmp_path):
    graph = check(difference(), tmp_path)
    assert ([*graph.inputs], [*graph.outputs]) == (["a:0", "b:0"], ["z", "output_1"])


def test_an_open_axis_takes_another_size(tmp_path):
    graph = npusim.load(saved(difference(), tmp_path), {"a:0": (5, 4)}, constants={"b:0": [[1, 2, 3, 4]]})
    assert evaluated(graph, [np.ones((5, 4), np.float32)])[0].tolist() == [[0, 1, 2, 3]] * 5
    assert "does not fit input 'a:0'" in refusal(difference(), tmp_path, shapes={"a:0": (1, 5)})
    assert "did you mean 'a:0'" in refusal(difference(), tmp_path, constants={"a:1": 0})


def test_a_refusal_proposes_a_cut_that_loads(tmp_path):
    m, x = Model(), Tensor(shape=(4,), name="x")
    scores = m.op("SQUARE", [m.op("NEG", [x], Tensor(shape=(4,), name="negated"))], Tensor(name="all scores"))
    m.op("ABS", [m.op("Decode", [scores], Tensor(shape=(2,), name="boxes"))], Tensor(name="y"))
    assert refusal(m, tmp_path).endswith("add --cut-output 'all scores'")
    for cuts, kinds, inputs in (
        ({"outputs": ["all scores"]}, ["neg", "mul"], ["x"]),
        ({"inputs": ["negated"], "outputs": ["all scores"]}, ["mul"], ["negated"]),
        ({"inputs": ["boxes"]}, ["abs"], ["boxes"]),
    ):
        graph = npusim.load(saved(m, tmp_path), **cuts)
        assert ([op.kind for op in graph.ops], [*graph.inputs]) == (kinds, inputs)
    assert "did you mean 'boxes'" in refusal(m, tmp_path, outputs=["boxe"])


def test_the_contents_decide_the_format(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(packed(difference()))
    assert [*npusim.load(path).inputs] == ["a:0", "b:0"]


def test_loading_needs_neither_litert_nor_the_heavy_libraries(tmp_path):
    script = "import npusim, sys; npusim.load(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", script, saved(classifier("int8"), tmp_path)]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "flatbuffers" in loaded and not {"ai_edge_litert", "numba", "onnx", "scipy"}.intersection(loaded)


def large(folder):
    m = Model()
    *inputs, y = layer(m, "int8 per tensor", (1, 3000), (2000, 3000))
    m.op("FULLY_CONNECTED", inputs, y)
    return saved(m, folder)


def test_an_estimate_reads_no_weights(tmp_path):
    path = large(tmp_path)
    npusim.compile(npusim.load(path)).estimate()  # so that imports are not counted
    tracemalloc.start()
    report = npusim.compile(npusim.load(path)).estimate()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000 < 6_000_000 <= report.to_dict()["weight_bytes"]


def test_a_file_that_changes_under_its_mapping_is_refused(tmp_path):
    path = large(tmp_path)
    graph = npusim.load(path)
    os.truncate(path, 1000)
    with pytest.raises(npusim.NpusimError, match="has changed since it was loaded"):
        evaluated(graph, [np.zeros((1, 3000), np.int8)])


def test_weights_may_lie_behind_the_flatbuffer(tmp_path):
    m = Model()
    m.op("ADD", [Tensor(shape=(2000,)), m.weights("float32", (2000,))], Tensor())
    model = m.unpacked()
    data, model.buffers[1] = model.buffers[1].data.tobytes(), schema.BufferT(offset=4096, size=8000)
    contents, feeds = packed(model).ljust(4096, b"\0") + data, m.feeds()
    path = saved(contents, tmp_path)
    assert_same(evaluated(npusim.load(path), feeds), litert(path)(feeds))
    assert "tensor 't1': its data lies past the end of the file" in refusal(contents[:-1], tmp_path)


def test_tensors_that_share_a_buffer_are_one_constant(tmp_path):
    m = Model()
    for _ in range(2):
        m.op("ADD", [Tensor(shape=(9,)), constant(np.ones(9), "float32")], Tensor())
    model = m.unpacked()
    model.subgraphs[0].tensors[4].buffer = 1
    assert len(npusim.load(saved(model, tmp_path)).constants) == 1


def test_a_bias_may_name_an_axis_that_it_lacks(tmp_path):
    """TFLite Micro runs such a model, and LiteRT only its mended twin."""
    m = Model()
    x, w, bias, y = layer(m, "int8", (1, 5, 5, 4), (1, 3, 3, 4), axis=3)
    m.op("DEPTHWISE_CONV_2D", [x, w, bias], y, strideH=1, strideW=1)
    feeds, mended = m.feeds(), saved(m, tmp_path)
    bias.axis = 3
    assert_same(evaluated(npusim.load(saved(m, tmp_path)), feeds), litert(mended)(feeds))


def test_sparse_weights_in_blocks(tmp_path):
    def indices(values):
        return schema.SparseIndexVector.Uint8Vector, schema.Uint8VectorT(values)

    rows, columns = (
        schema.DimensionMetadataT(0, 3),
        schema.DimensionMetadataT(1, 0, *indices([0, 2, 2, 3]), *indices([0, 2, 1])),
    )
    sparsity = schema.SparsityParametersT([0, 1, 2], [1], [rows, columns, schema.DimensionMetadataT(0, 2)])
    m = Model()
    stored = Tensor(shape=(3, 6), data=np.arange(1, 7, dtype=np.float32), more={"sparsity": sparsity})
    m.op("ADD", [Tensor(shape=(3, 6)), m.op("DENSIFY", [stored], Tensor())], Tensor())
    check(m, tmp_path)
    columns.arrayIndices.values = [0, 3, 1]
    assert "sparse indices do not fit" in refusal(m, tmp_path)


def test_one_refusal_lists_every_problem(tmp_path):
    m, x = Model(), Tensor(shape=(4,))
    found = m.op("WHERE", [x], Tensor("int64", name="found"))
    m.op("UNIQUE", [m.op("NEG", [found], Tensor("int64"))], Tensor(name="distinct"))
    m.op("Decode", [x], Tensor(name="boxes"))
    m.op("ADD", [x, Tensor(shape=(4,), data=np.ones(3, np.float32), name="short")], Tensor())
    m.op("MUL", [x, x], Tensor(name="squares"), fusedActivationFunction=5)
    m.op("FLOOR", [m.codes("int8", (4,))], Tensor("int8", name="floors"))
    m.op("NEG", [Tensor("string", (4,), name="words")], Tensor())
    m.op("RESHAPE", [x, Tensor("int32", (2,), name="sizes")], Tensor(name="square"))
    m.op("RELU", [Tensor("int8", (4,), scale=np.nan, name="unscaled")], m.codes("int8"))
    lines = refusal(m, tmp_path).splitlines()
    expected = [
        "9 problems",
        "tensor 'words': the element type STRING is not supported",
        "tensor 'unscaled': its scales must be finite",
        "WHERE op 'found': this op is not supported",
        "UNIQUE op 'distinct': this op is not supported",
        "Decode op 'boxes': custom ops are not supported",
        "tensor 'short': it has 12 bytes of data, but f32[4] takes 16",
        "MUL op 'squares': its fused_activation_function is number 5",
        "FLOOR op 'floors': it is not supported for i8",
        "RESHAPE op 'square': its input 'shape' must be known at import, but depends on the values of 'sizes'",
    ]
    assert [part for part, line in zip(expected, lines, strict=True) if part not in line] == []


WHOLE = packed(classifier("int8"))


@pytest.mark.parametrize("kept", [0, 7, 30, 2000, len(WHOLE) // 2, len(WHOLE) - 20])
def test_a_truncated_file_is_refused(tmp_path, kept):
    assert "cut short" in refusal(WHOLE[:kept], tmp_path)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.integers(0, 6000), st.sampled_from([0, 1, 3, 127, 128, 255]), min_size=1, max_size=3)
)
def test_a_damaged_file_gives_a_sound_graph_or_a_refusal(tmp_path_factory, changes):
    contents = bytearray(WHOLE)
    for place, value in changes.items():
        contents[place] = value
    path = saved(bytes(contents), tmp_path_factory.mktemp("damaged"))
    try:
        graph = npusim.load(path)
    except npusim.NpusimError as error:
        assert str(error).startswith(f"cannot load {path}: ")
    else:
        npusim.ir.verify_graph(graph)


def test_a_small_file_cannot_stand_for_an_enormous_one(tmp_path):
    builder = flatbuffers.Builder()

    def holding_many(start, add, table):
        builder.StartVector(4, 3000, 4)
        for _ in range(3000):
            builder.PrependUOffsetTRelative(table)
        vector = builder.EndVector()
        start(builder)
        add(builder, vector)
        return builder.EndObject()

    subgraph = holding_many(schema.SubGraphStart, schema.SubGraphAddTensors, schema.TensorT().Pack(builder))
    builder.Finish(holding_many(schema.ModelStart, schema.ModelAddSubgraphs, subgraph), b"TFL3")
    assert "repeat far more data than it holds" in refusal(bytes(builder.Output()), tmp_path)


def test_a_subgraph_that_calls_itself_is_refused(tmp_path):
    m = Model()
    m.op("STABLEHLO_COMPOSITE", [Tensor(shape=(2,))], Tensor(), decompositionSubgraphIndex=0)
    assert "nest deeper than the limit" in refusal(m, tmp_path)
