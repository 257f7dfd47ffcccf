from functools import partial
from math import inf, pi, sqrt

import numpy as np
import pytest

from npusim.ops.idioms import sliced
from tests.passes.helpers import assert_close, compiled, graph_of, labels, misses, run, weights


def recognised(graph):
    program = compiled(graph, passes=["simplify", "recognise"])
    assert_close(graph, program.graph)
    return program


def mean(b, x, axis=-1):
    return b.mean(x, axes=[axis])


def total(b, x, axis=-1):
    return b.reduce(x, kind="sum", axis=axis)


def layer_norm(b, x, axes=(-1, -1), epsilon=1e-5):
    centred = b.sub(x, mean(b, x, axes[0]))
    return b.div(centred, b.sqrt(b.add(mean(b, b.pow(centred, 2), axes[1]), epsilon)))


def affine(b, x):
    return b.add(weights(b, 8, name="beta"), b.mul(weights(b, 8, name="gamma"), x))


def tensorflow_layer_norm(b, x):
    centre = mean(b, x)
    centred = b.sub(x, centre)
    factor = b.mul(b.div(1, b.sqrt(b.add(mean(b, b.mul(centred, centred)), 1e-3))), weights(b, 8))
    return b.add(b.mul(x, factor), b.sub(weights(b, 8, name="beta"), b.mul(centre, factor)))


def rms_norm(b, x, count=8):
    return b.mul(x, b.pow(b.add(b.div(total(b, b.mul(x, x)), count), 1e-6), -0.5))


def shifted(b, x, axis=-1):
    return b.sub(x, b.reduce(x, kind="max", axis=axis))


def normalised(b, x, axis=-1):
    return b.div(x, total(b, x, axis))


def tanh_gelu(b, x, cubic=0.044715):
    curve = b.tanh(b.mul(sqrt(2 / pi), b.add(x, b.mul(cubic, b.pow(x, 3)))))
    return b.mul(b.mul(0.5, x), b.add(1, curve))


def factored_gelu(b, x):
    curve = b.tanh(b.mul(b.mul(x, 0.7978845608), b.add(1, b.mul(b.mul(0.044715, x), x))))
    return b.mul(x, b.div(b.add(curve, 1), 2))


FORMS = {
    "layer norm": (lambda b, x: affine(b, layer_norm(b, x)), "layer_norm"),
    "layer norm down the columns": (lambda b, x: layer_norm(b, x, (0, 0)), "layer_norm"),
    "layer norm of TensorFlow": (tensorflow_layer_norm, "layer_norm"),
    "RMS norm by a sum and a power": (lambda b, x: b.mul(rms_norm(b, x), weights(b, 8)), "rms_norm"),
    "softmax": (lambda b, x: normalised(b, b.exp(shifted(b, x, 0)), 0), "softmax"),
    "softmax without its maximum": (lambda b, x: normalised(b, b.exp(x)), "softmax"),
    "log softmax": (lambda b, x: b.sub(s := shifted(b, x), b.log(total(b, b.exp(s)))), "log_softmax"),
    "GELU": (lambda b, x: b.mul(b.mul(x, b.add(b.erf(b.div(x, sqrt(2))), 1)), 0.5), "gelu"),
    "GELU by tanh": (tanh_gelu, "gelu"),
    "GELU with a factored cubic": (factored_gelu, "gelu"),
    "SiLU": (lambda b, x: b.mul(x, b.div(1, b.add(1, b.exp(b.neg(x))))), "silu"),
    "SwiGLU": (lambda b, x: b.mul(weights(b, 8, 8), b.mul(b.sigmoid(x), x)), "swiglu"),
    "leaky ReLU by max": (lambda b, x: b.max(x, b.mul(x, 0.2)), "leaky_relu"),
    "a steep leaky ReLU": (lambda b, x: b.select(b.lt(x, 0), b.mul(x, 3), x), "leaky_relu"),
}


@pytest.mark.parametrize(("build", "kind"), FORMS.values(), ids=FORMS)
def test_a_spelled_out_form_becomes_one_op(build, kind):
    graph = graph_of(build, x=(8, 8))
    (op,) = recognised(graph).graph.ops
    assert op.kind == kind
    assert set(op.sources) == {source.name for source in graph.ops}


LOOKALIKES = {
    "other axes": (lambda b, x: layer_norm(b, x, (0, 1)), "layer_norm", "mean is over the axes [0]"),
    "n - 1": (lambda b, x: rms_norm(b, x, 7), "mean", "not a division by the length, 8"),
    "gamma by row": (lambda b, x: b.mul(layer_norm(b, x), weights(b, 8, 1)), "norm_gamma", "not normalised"),
    "maximum of columns": (lambda b, x: normalised(b, b.exp(shifted(b, x, 0))), "softmax", ""),
    "max with a steep slope": (lambda b, x: b.max(x, b.mul(x, 3)), "leaky_relu", "a slope of 3"),
    "sigmoid is an output": (lambda b, x: (b.mul(x, s := b.sigmoid(x)), s), "silu", "also used elsewhere"),
    "another cubic": (lambda b, x: tanh_gelu(b, x, 0.045), "tanh_gelu", ""),
}


@pytest.mark.parametrize(("build", "rule", "reason"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_keeps_its_values_and_says_why_it_stays(build, rule, reason):
    program = recognised(graph_of(build, x=(8, 8)))
    assert len(program.graph.ops) > 1
    assert reason in misses(program, rule)


def test_layer_norm_keeps_its_axes():
    program = compiled(graph_of(lambda b, x: layer_norm(b, x, (0, 0), 0), x=(2, 2)))
    assert labels(program) == ["layer_norm"]
    np.testing.assert_allclose(run(program, x=[[1, 2], [3, 6]]), [[-1, -1], [1, 1]])


def test_a_broadcasting_mul_is_no_gamma():
    program = compiled(graph_of(lambda b, x: b.mul(layer_norm(b, x), b.constant(np.ones(2, "f4"))), x=(1, 1)))
    assert run(program, x=[[3]]).tolist() == [[0, 0]]
    assert "broadcasts [1, 1] to [1, 2]" in misses(program, "norm_gamma")


def test_a_tiny_epsilon_is_kept():
    (op,) = recognised(graph_of(lambda b, x: layer_norm(b, x, epsilon=1e-12), x=(2, 8))).graph.ops
    assert op.attrs["epsilon"] == np.float32(1e-12)


def test_the_casts_around_a_half_precision_norm_are_absorbed():
    def build(b, x):
        return b.mul(weights(b, 8, dtype="f2"), b.cast(rms_norm(b, b.cast(x, to="f32")), to="f16"))

    assert labels(recognised(graph_of(build, x=((2, 8), "f16")))) == ["rms_norm"]


def rotate_half(b, x, cos, sin, low=0, high=4):
    turned = b.concat(b.neg(sliced(b, x, -1, high, 4)), sliced(b, x, -1, low, 4), axis=-1)
    return b.add(b.mul(x, cos), b.mul(turned, sin))


def doubled_tables(b, angles):
    both = b.concat(angles, angles, axis=-1)
    return [b.reshape(b.op(kind, both), shape=(1, 3, 8)) for kind in ("cos", "sin")]


def rope_by_halves(b, x, angles):
    low, high, cos, sin = sliced(b, x, -1, 2, 4), sliced(b, x, -1, 6, 4), b.cos(angles), b.sin(angles)
    return b.concat(
        b.sub(b.mul(low, cos), b.mul(high, sin)), b.add(b.mul(low, sin), b.mul(high, cos)), axis=-1
    )


@pytest.mark.parametrize(
    "build",
    [rope_by_halves, lambda b, x, angles: rotate_half(b, sliced(b, x, -1, 2, 8), *doubled_tables(b, angles))],
)
def test_rope(build):
    assert sorted(labels(recognised(graph_of(build, x=(2, 3, 12), angles=(3, 4))))) == ["cos", "rope", "sin"]


def test_a_rotation_that_does_not_swap_the_halves_is_no_rope():
    graph = graph_of(
        lambda b, x, a: rotate_half(b, x, *doubled_tables(b, a), low=4, high=0), x=(2, 3, 8), a=(3, 4)
    )
    assert "does not swap" in misses(recognised(graph), "rotate_half")


def test_a_rotation_with_any_tables_is_still_one_op():
    graph = graph_of(rotate_half, x=(2, 3, 8), cos=(3, 8), sin=(3, 8))
    program = compiled(graph)
    assert [op.kind for op in program.graph.ops] == ["fused"]
    assert "not known to repeat" in misses(program, "rotate_half")
    assert_close(graph, program.graph)


def scores(b, q, k):
    return b.matmul(q, b.transpose(k, perm=(0, 1, 3, 2)))


def causal(b):
    return b.constant(np.tri(5, dtype=bool))


def guarded(b, q, k, v, mask):
    p = b.softmax(b.add(b.matmul(b.mul(q, 0.7), b.mul(b.transpose(k, perm=(0, 1, 3, 2)), 0.7)), mask))
    return b.matmul(b.select(b.op("not", b.eq(p, p)), 0, p), v)


def heads_in_the_batch(b, q, k, v, mask):
    q, k, v = (b.reshape(x, shape=(8, 5, 6)) for x in (q, k, v))
    masked = b.add(b.reshape(b.matmul(q, k, transpose_b=True), shape=(2, 4, 5, 5)), mask)
    return b.matmul(b.softmax(b.reshape(masked, shape=(8, 5, 5))), v)


def biased_before_unfolding(b, q, k, v, mask, bias=(8, 1, 5)):
    q, k, v = (b.reshape(x, shape=(8, 5, 6)) for x in (q, k, v))
    biased = b.add(weights(b, *bias), b.mul(b.matmul(q, k, transpose_b=True), 0.4))
    masked = b.add(b.reshape(biased, shape=(2, 4, 5, 5)), mask)
    return b.matmul(b.reshape(b.softmax(masked), shape=(8, 5, 5)), v)


def around(logits):
    return lambda b, q, k, v, mask: b.matmul(b.softmax(logits(b, scores(b, q, k), mask)), v)


ATTENTIONS = {
    "BERT": around(lambda b, s, mask: b.add(b.div(s, 2.5), mask)),
    "GPT-2": around(lambda b, s, mask: b.add(b.select(causal(b), b.mul(s, 0.4), -3e38), mask)),
    "masked_fill": around(lambda b, s, mask: b.select(b.op("not", causal(b)), -inf, s)),
    "T5": around(lambda b, s, mask: b.add(b.add(s, weights(b, 4, 5, 5)), mask)),
    "Gemma": around(lambda b, s, mask: b.add(b.mul(b.tanh(b.div(b.mul(s, 0.4), 3)), 3), mask)),
    "scaled dot product": guarded,
    "Whisper": heads_in_the_batch,
    "Bloom": biased_before_unfolding,
    "one bias for all folded heads": partial(biased_before_unfolding, bias=(1, 5, 5)),
    "MPT": around(lambda b, s, mask: b.select(causal(b), b.add(s, mask), -3e38)),
}
HEADS = {"q": (2, 4, 5, 6), "k": (2, 4, 5, 6), "v": (2, 4, 5, 6), "mask": (2, 1, 1, 5)}


@pytest.mark.parametrize("build", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention(build):
    found = labels(recognised(graph_of(build, **HEADS)))
    assert found in (["attention"], ["add", "attention"], ["select", "attention"])  # to join two masks


def regrouped_between_masks(b, s, mask):
    other = b.add(b.reshape(b.add(s, mask), shape=(4, 2, 5, 5)), weights(b, 2, 5, 5))
    return b.reshape(other, shape=s.shape)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda b, q, k, v, mask: b.matmul(b.softmax(scores(b, q, k), axis=2), v), "not along the keys"),
        (lambda b, q, k, v, mask: (b.matmul(p := b.softmax(scores(b, q, k)), v), p), "used elsewhere"),
        (around(lambda b, s, mask: b.select(causal(b), s, -5)), "masked scores become -5"),
        (around(regrouped_between_masks), "group the heads in different ways"),
    ],
)
def test_what_is_not_attention(build, reason):
    program = recognised(graph_of(build, **HEADS))
    assert "attention" not in labels(program)
    assert reason in misses(program, "attention")


def test_a_softmax_between_two_linear_layers_leaves_them_to_be_quantised():
    def build(b, x):
        return b.matmul(b.softmax(b.matmul(x, weights(b, 8, 6))), weights(b, 6, 8))

    program = compiled(graph_of(build, x=(4, 8)), weights="int4")
    assert [w.type.quantised for w in program.graph.constants] == [True, True]


@pytest.mark.parametrize(
    ("spread", "key_heads"), [((2, 2, 1, 5, 6), 2), ((2, 1, 2, 5, 6), 4)], ids=["repeated", "tiled"]
)
def test_only_heads_that_repeat_in_runs_are_shared(spread, key_heads):
    def build(b, q, k, v, mask):
        wide = (b.broadcast(b.reshape(x, shape=spread), shape=(2, 2, 2, 5, 6)) for x in (k, v))
        return ATTENTIONS["BERT"](b, q, *(b.reshape(x, shape=q.shape) for x in wide), mask)

    program = recognised(graph_of(build, **HEADS | {"k": (2, 2, 5, 6), "v": (2, 2, 5, 6)}))
    assert program.graph.ops[-1].operands[1].shape[1] == key_heads


def test_a_fully_masked_row_is_nan_as_written_and_zero_when_fused():
    graph = graph_of(ATTENTIONS["BERT"], q=(1, 1, 1, 2), k=(1, 1, 2, 2), v=(1, 1, 2, 2), mask=(2,))
    inputs = {name: np.ones(x.shape) for name, x in graph.inputs.items()} | {"mask": [-inf, -inf]}
    assert np.isnan(run(compiled(graph, disable=["attention"]), **inputs)).all()
    assert not run(compiled(graph), **inputs).any()
