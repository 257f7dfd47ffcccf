"""The bounds hold for arithmetic done independently in NumPy's own float types, and they are tight."""

import numpy as np
import pytest
from hypothesis import given, settings

from npusim.ir import F16, F32, Builder
from npusim.ops import evaluate
from npusim.ops.bounds import ALGEBRA, Bound, enclose, real
from npusim.ops.matmul import activation_format
from npusim.ops.samples import sample_inputs
from npusim.testing import assert_within_bound
from npusim.testing.strategies import graphs


def one_op(kind, /, *arrays, **attrs):
    b = Builder()
    inputs = [b.input(f"x{i}", x.shape, F16 if x.dtype == np.float16 else F32) for i, x in enumerate(arrays)]
    return b.build({"y": b.op(kind, *inputs, **attrs)})


def holds(bound, values):
    return not bound.misses(Bound.exactly(real(np.asarray(values)))).any()


@settings(max_examples=150)
@given(graphs())
def test_the_rounded_reference_is_within_the_bound(graph):
    inputs = sample_inputs(graph)
    assert_within_bound(graph, inputs, evaluate(graph, inputs, rounded=True))


@settings(max_examples=100)
@given(graphs(dtypes=["f32"]))
def test_a_bound_on_the_inputs_covers_every_input_inside_it(graph):
    inputs, rng = {name: real(x) for name, x in sample_inputs(graph).items()}, np.random.default_rng(0)
    floats = {name for name, x in inputs.items() if x.dtype.kind == "f"}
    boxes = [Bound.around(x, 0.05) if name in floats else x for name, x in inputs.items()]
    moved = {
        name: x + rng.uniform(-0.05, 0.05, x.shape) if name in floats else x for name, x in inputs.items()
    }
    for bound, got in zip(enclose(graph, boxes, ALGEBRA), evaluate(graph, moved).values()):
        assert holds(bound, real(got))


@pytest.mark.parametrize("acc", [np.float32, np.float16])
def test_a_sequential_dot_product_is_within_the_bound_and_a_lost_term_is_not(acc):
    rng = np.random.default_rng(1)
    a, w = (rng.uniform(1, 2, shape).astype(acc) for shape in ((3, 24), (24, 5)))
    (bound,) = enclose(one_op("matmul", a, w, acc=F32 if acc is np.float32 else F16), [a, w])
    terms = a[:, :, None].astype(np.float64) * w
    total = np.zeros((3, 5), acc)
    for k in range(24):
        total = (total + terms[:, k]).astype(acc)
    assert holds(bound, total)
    assert bound.misses(Bound.exactly(total - terms[:, 0])).all()


def test_an_f16_sum_is_outside_the_bound_of_an_f32_one():
    x = np.full((1, 4096), 0.1, np.float32)
    (bound,) = enclose(one_op("reduce", x, kind="sum", axis=1), [x])
    assert holds(bound, x.sum(keepdims=True))
    assert not holds(bound, np.cumsum(x.astype(np.float16), dtype=np.float16)[-1:])


def test_a_correctly_rounded_op_has_one_right_answer():
    x, y = np.float32([1, 3]), np.float32([3, 7])
    (bound,) = enclose(one_op("div", x, y), [x, y])
    assert holds(bound, x / y)
    assert bound.misses(Bound.exactly(real(np.nextafter(x / y, np.float32(1))))).all()


def test_an_overflow_inside_a_composite_leaves_the_bound_tight():
    x = np.float32([-200, 200])
    (bound,) = enclose(one_op("sigmoid", x), [x])
    np.testing.assert_allclose([bound.low, bound.high], [[0, 1], [0, 1]], atol=1e-7)


def test_a_code_may_differ_only_at_a_tie():
    x = np.float32([[127, 2.5, 2.501]])
    (bound,) = enclose(one_op("quantize", x, format=activation_format(None)), [x])
    assert holds(bound, np.float32([[127, 2, 3]])) and holds(bound, np.float32([[127, 3, 3]]))
    assert not holds(bound, np.float32([[127, 2, 2]]))


def test_an_online_softmax_is_within_the_bound_of_attention():
    rng = np.random.default_rng(2)
    q, k, v = (rng.standard_normal((1, 1, n, 8), np.float32) * 3 for n in (5, 96, 96))
    peak, total, summed = np.float32(-np.inf), np.float32(0), np.float32(0)
    for first in range(0, 96, 16):
        scores = q @ k[:, :, first : first + 16].swapaxes(2, 3) * np.float32(0.3)
        level = np.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay, peak = np.exp(scores - level), np.exp(peak - level), level
        total = total * decay + weights.sum(-1, keepdims=True)
        summed = summed * decay + weights @ v[:, :, first : first + 16]
    (bound,) = enclose(one_op("attention", q, k, v, scale=0.3, key_block=16), [q, k, v])
    assert holds(bound, summed / total)
    assert bound.radius.max() < 1e-3 * np.abs(v).max()
