import numpy as np
import pytest
from hypothesis import given, settings

from npusim.testing import assert_same_values
from npusim.testing.strategies import graphs
from tests.passes.helpers import assert_close, compiled, graph_of, labels, unreadable, weights


def cut(b, x, start, size, step):
    return b.slice(x, starts=(0, start), sizes=(4, size), steps=(1, step))


def flat_transpose(b, x):
    swapped = b.transpose(b.reshape(x, shape=(2, 2, 6)), perm=(0, 2, 1))
    return b.transpose(b.reshape(swapped, shape=(1, 2, 6, 2)), perm=(0, 1, 3, 2))


def softmax_as(b, x, shape):
    return b.reshape(b.softmax(b.reshape(x, shape=shape)), shape=x.shape)


CASES = {
    "reshapes cancel": (lambda b, x: b.reshape(b.reshape(x, shape=(24,)), shape=(4, 6)), []),
    "transposes cancel": (lambda b, x: b.transpose(b.transpose(x, perm=(1, 0)), perm=(1, 0)), []),
    "transposes cancel across a reshape": (flat_transpose, ["reshape"]),
    "slices merge": (lambda b, x: cut(b, cut(b, x, 5, 5, -1), 1, 2, 2), ["slice"]),
    "a reversal stays": (lambda b, x: cut(b, x, 5, 6, -1), ["slice"]),
    "a flattened softmax": (lambda b, x: softmax_as(b, x, (2, 2, 6)), ["softmax"]),
    "a softmax of other rows": (lambda b, x: softmax_as(b, x, (2, 12)), ["reshape", "softmax", "reshape"]),
    "times one": (lambda b, x: b.mul(1, x), []),
    "one over x stays": (lambda b, x: b.div(1, x), ["div"]),
    "a float zero is not neutral": (lambda b, x: b.add(x, 0), ["add"]),
    "a rounding stays": (lambda b, x: b.cast(b.cast(x, to="f16"), to="f32"), ["cast", "cast"]),
    "a widening goes": (lambda b, x: b.cast(b.cast(b.cast(x, to="f16"), to="f32"), to="f16"), ["cast"]),
    "a broadcast is implied": (lambda b, x: b.add(x, b.broadcast(cut(b, x, 0, 1, 1), shape=(4, 6))), ["slice", "add"]),
    "exact ops fold": (lambda b, x: b.mul(x, b.sqrt(b.abs(weights(b, 6)))), ["mul"]),
    "exp is left to the kernels": (lambda b, x: b.mul(x, b.exp(weights(b, 6))), ["exp", "mul"]),
    "twins merge": (lambda b, x: b.sub(b.tanh(x), b.neg(b.tanh(x))), ["tanh", "neg", "sub"]),
}  # fmt: skip


@pytest.mark.parametrize(("build", "expected"), CASES.values(), ids=CASES)
def test_simplifies(build, expected):
    graph = graph_of(build, x=(4, 6))
    result = compiled(graph, passes=["simplify"]).graph
    assert [op.kind for op in result.ops] == expected
    assert_close(graph, result)


def test_a_float_between_integers_keeps_its_saturation():
    graph = graph_of(lambda b, x: b.cast(b.cast(x, to="f32"), to="i8"), x=((2,), "i16"))
    assert_close(graph, compiled(graph).graph, inputs={"x": np.array([300, -300], np.int16)})


def test_the_reshapes_around_a_gemm_do_not_keep_its_epilogue_away():
    def build(b, x):
        product = b.add(b.matmul(b.reshape(x, shape=(6, 8)), weights(b, 8, 8)), weights(b, 8))
        return b.add(b.reshape(product, shape=(2, 3, 8)), x)

    graph = graph_of(build, x=(2, 3, 8))
    program = compiled(graph)
    assert [op.label for op in program.graph.ops] == ["matmul+add+add"]
    assert_close(graph, program.graph)


def test_lowering_and_estimating_never_read_a_large_constant():
    def build(b, x):
        w = unreadable(b, (128, 64), "f32")
        return b.matmul(x, b.transpose(b.mul(w, 2), perm=(1, 0)))

    program = compiled(graph_of(build, x=(4, 64)), "intel-npu3720", weights="int4:g32")
    assert labels(program).count("matmul") == 1
    assert program.estimate().macs == 4 * 64 * 128


@pytest.mark.parametrize("passes", [None, ["decompose", "simplify", "recognise", "fuse"]])
@settings(max_examples=25)
@given(graph=graphs(max_ops=3, max_size=12))
def test_exact_passes_keep_the_values_of_any_graph(passes, graph):
    assert_same_values(graph, compiled(graph, passes=passes).graph)
