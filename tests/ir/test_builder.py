import pickle

import pytest

from npusim import NpusimError
from npusim.ir import F16, F32, I32, Builder, Extent, Graph, TensorType, resolve_extents, verify_graph

TOKENS = Extent(8, "tokens")


def test_attributes_are_completed_and_axes_counted_from_zero():
    b = Builder()
    op = b.softmax(b.input("x", (2, 3, 4)), axis=-2).producer
    assert op.attrs == {"axis": 1, "acc": F32}


def test_ops_get_unique_names_and_keep_their_source():
    b = Builder()
    x = b.input("x", (2,))
    b.exp(x)
    with b.at("layer"):
        y = b.add(b.mul(x, 2), 1)
    assert [(op.name, op.sources) for op in b.build({"y": y}).ops] == [
        ("layer", ("layer",)),
        ("layer.1", ("layer",)),
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.sofmax(x), "did you mean 'softmax'"),
        (lambda b, x: b.softmax(x, axes=0), "did you mean 'axis'"),
        (lambda b, x: b.softmax(x, axis=2), "not an axis"),
        (lambda b, x: b.add(x), r"operands \(x, y\)"),
        (lambda b, x: b.add(x, b.cast(x, to=F16)), "one dtype"),
        (lambda b, x: b.exp(b.cast(x, to=I32)), "float operands"),
        (lambda b, x: b.matmul(x, x), "rows of a have 3"),
        (lambda b, x: b.reshape(x, shape=[24]), "extent must stay"),
        (lambda b, x: b.add(x, b.input("y", (8, 3))), "do not broadcast"),
        (lambda b, x: b.reduce(x, kind="mean", axis=0), "one of sum"),
        (lambda b, x: b.broadcast(x, shape=[2**30, 2**30, TOKENS, 3]), "past the limit"),
    ],
)
def test_mistakes_are_named(build, message):
    b = Builder()
    with pytest.raises(NpusimError, match=message):
        build(b, b.input("x", (TOKENS, 3)))


def test_extents_pass_through_views_and_products():
    b = Builder()
    x = b.reshape(b.input("x", (1, TOKENS, 6)), shape=(TOKENS, 2, 3))
    heads = b.transpose(x, perm=(1, 0, 2))
    assert b.matmul(heads, heads, transpose_b=True).shape == (2, TOKENS, TOKENS)
    assert pickle.loads(pickle.dumps(TOKENS)) == TOKENS != 8


def test_extents_default_to_capacity_and_cannot_pass_it():
    b = Builder()
    graph = b.build({"y": b.iota(size=TOKENS)})
    assert resolve_extents(graph, None) == {"tokens": 8}
    with pytest.raises(NpusimError, match="from 1 to 8"):
        resolve_extents(graph, {"tokens": 9})


def test_the_verifier_catches_graphs_made_by_hand():
    b = Builder()
    x = b.input("x", (2,))
    graph = b.build({"y": b.exp(b.neg(x)), "z": b.cast(x, to=F16)})
    verify_graph(graph)
    with pytest.raises(NpusimError, match="before anything computes it"):
        verify_graph(Graph(graph.inputs, graph.ops[::-1], graph.outputs))
    with pytest.raises(NpusimError, match="its update 'z'"):
        verify_graph(Graph(graph.inputs, graph.ops, graph.outputs, {"x": "z"}))
    graph.outputs["y"].type = TensorType((3,), F32)
    with pytest.raises(NpusimError, match=r"op 'exp': its result should be f32\[2\]"):
        verify_graph(graph)
