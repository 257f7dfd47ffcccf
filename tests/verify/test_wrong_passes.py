"""Deliberately wrong passes. Each must be caught and blamed on its op, as a plugin and as a second model."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
import pytest

from npusim.ir import F16, F32, I8, I32, I64, U8, Builder
from npusim.ops.idioms import sliced
from npusim.passes import Plugin, Rule, op, rule_pass
from npusim.quant import Quantised, parse_scheme, quantise
from npusim.verify import verify

N = 32  # every axis that can be mistaken for another has this size
INT4 = parse_scheme("int4:g8")


def model(dtype=F32):
    """A block with one of everything. Each op has its own name, and each result is used further on."""
    b, rng = Builder(), np.random.default_rng(0)

    def weights(*shape, scale=N**-0.5):
        return b.constant((rng.standard_normal(shape) * scale).astype(dtype.numpy))

    def add(name, kind, *operands, **attrs):
        with b.at(name):
            return b.op(kind, *operands, **attrs)

    x, mask = b.input("x", (N, N), dtype), b.input("attention_mask", (1, N), I64)
    h = add("bias", "add", add("dense", "matmul", x, weights(N, N)), weights(N, scale=0.1))
    h = add("norm", "layer_norm", h, weights(N, scale=1), weights(N), epsilon=1e-12)
    heads = add("heads", "reshape", h, shape=(1, 2, N, N // 2))
    q = add("rope", "rope", heads, weights(N, N // 4, scale=1), weights(N, N // 4, scale=1))
    hidden = add("hide", "mul", b.sub(1, b.cast(mask, to=dtype)), -6e4)
    k, v = (sliced(b, b.concat(heads, y, axis=2), 2, N // 2, N) for y in (q, heads))
    h = add("attention", "attention", sliced(b, q, 2, 0, N // 2), k, v, hidden, scale=0.25, causal=True)
    h = add("residual", "add", b.reshape(b.concat(h, h, axis=2), shape=(N, N)), x)
    gate = add("rms", "rms_norm", add("gate", "matmul", h, weights(N, N)), weights(N, scale=1), epsilon=1e-6)
    h = add("swiglu", "swiglu", gate, add("gelu", "gelu", add("up", "matmul", h, weights(N, N))))
    h = add("leaky", "leaky_relu", add("down", "matmul", h, weights(N, N)), slope=1.5)
    h = add("softmax", "softmax", add("scores", "matmul", h, weights(N, N)))
    h = add("turn", "transpose", add("mix", "matmul", h, weights(N, N, scale=1)), perm=(1, 0))
    h = add("centre", "sub", h, add("mean", "mean", h, axes=[1]))
    return b.build({"y": add("head", "matmul", h, weights(N, 8))})


def integer_model():
    b, rng = Builder(), np.random.default_rng(0)
    zero, w = b.scalar(121, U8), b.constant(rng.integers(-128, 128, (N, N), np.int8))
    with b.at("codes"):
        codes = b.quantize_linear(b.input("x", (N, N)), b.scalar(0.02, F32), zero)
    with b.at("product"):
        product = b.matmul_integer(codes, w, zero, b.constant(rng.integers(-9, 9, N, np.int8)))
    return b.build({"y": b.mul(b.cast(product, to=F32), 1e-3)})


def conv_model():
    b, rng = Builder(), np.random.default_rng(0)
    place = {"strides": (1, 1), "pads": (1, 1, 1, 1), "dilations": (1, 1)}
    with b.at("conv"):
        h = b.conv(
            b.input("x", (1, 4, 8, 8)), b.constant(rng.standard_normal((4, 4, 3, 3), np.float32)), **place
        )
    with b.at("pool"):
        h = b.pool(h, kind="max", window=(3, 3), **place)
    return b.build({"y": b.tanh(b.mul(h, 0.1))})


@dataclass(frozen=True)
class Wrong:
    name: str
    node: str
    rewrite: Any  # takes a builder, the op's operands and its attributes
    graph: Any = model
    lossy: bool = False


WRONG: list[Wrong] = []


def wrong(node, **more):
    def declare(rewrite):
        WRONG.append(Wrong(rewrite.__name__, node, rewrite, **more))
        return rewrite

    return declare


def spelled_norm(b, x, gamma, beta, spread):
    centred = b.sub(x, b.mean(x, axes=[1]))
    return b.add(b.mul(b.div(centred, spread(b.mean(b.mul(centred, centred), axes=[1]))), gamma), beta)


@wrong("norm")
def epsilon_dropped(b, x, gamma, beta, **_):
    return spelled_norm(b, x, gamma, beta, b.sqrt)


@wrong("norm")
def epsilon_outside_the_root(b, x, gamma, beta, epsilon, **_):
    return spelled_norm(b, x, gamma, beta, lambda variance: b.add(b.sqrt(variance), epsilon))


@wrong("norm")
def variance_over_n_minus_one(b, x, gamma, beta, epsilon, **_):
    return spelled_norm(b, x, gamma, beta, lambda v: b.sqrt(b.add(b.mul(v, N / (N - 1)), epsilon)))


@wrong("norm")
def norm_over_the_wrong_axis(b, *operands, **attrs):
    return b.layer_norm(*operands, **attrs | {"axes": [0]})


@wrong("norm")
def gamma_along_the_wrong_axis(b, x, gamma, beta, **attrs):
    return b.layer_norm(x, b.reshape(gamma, shape=(N, 1)), beta, **attrs)


@wrong("norm")
def mean_not_taken_off(b, x, gamma, beta, **attrs):
    return b.add(b.rms_norm(x, gamma, **attrs), beta)


@wrong("rms")
def default_epsilon(b, *operands, **_):
    return b.rms_norm(*operands)


@wrong("rms", graph=lambda: model(F16))
def squares_not_widened(b, x, gamma, epsilon, **_):
    return b.mul(b.div(x, b.sqrt(b.add(b.mean(b.mul(x, x), axes=[1]), epsilon))), gamma)


@wrong("softmax", graph=lambda: model(F16))
def softmax_not_widened(b, x, **_):
    weights = b.exp(b.sub(x, b.reduce(x, kind="max", axis=1)))
    return b.div(weights, b.reduce(weights, kind="sum", axis=1))


@wrong("softmax")
def maximum_not_taken_off(b, x, **_):
    return b.div(b.exp(x), b.reduce(b.exp(x), kind="sum", axis=1))


@wrong("softmax")
def finite_sentinel_for_the_maximum(b, x, **_):
    weights = b.exp(b.sub(x, b.max(b.reduce(x, kind="max", axis=1), -5e4)))
    return b.div(weights, b.reduce(weights, kind="sum", axis=1))


@wrong("softmax")
def maximum_of_the_whole_tensor(b, x, **_):
    weights = b.exp(b.sub(x, b.reduce(b.reduce(x, kind="max", axis=1), kind="max", axis=0)))
    return b.div(weights, b.reduce(weights, kind="sum", axis=1))


@wrong("softmax")
def softmax_over_the_wrong_axis(b, x, **_):
    return b.softmax(x, axis=0)


@wrong("bias")
def bias_added_twice(b, x, bias):
    return b.add(b.add(x, bias), bias)


@wrong("bias")
def bias_by_row(b, x, bias):
    return b.add(x, b.reshape(bias, shape=(N, 1)))


@wrong("residual")
def residual_subtracted(b, x, y):
    return b.sub(x, y)


@wrong("gelu")
def gelu_by_tanh(b, x, **_):
    return b.gelu(x, approximate=True)


@wrong("gelu")
def root_of_two_to_four_digits(b, x, **_):
    return b.mul(b.mul(x, 0.5), b.add(b.erf(b.div(x, 1.414)), 1))


@wrong("gelu")
def activation_clipped(b, x, **_):
    return b.min(b.gelu(x), 60)


@wrong("leaky")
def leaky_relu_as_a_maximum(b, x, slope):
    return b.max(x, b.mul(x, slope))


@wrong("swiglu")
def gate_and_up_swapped(b, gate, up):
    return b.swiglu(up, gate)


@wrong("rope")
def neighbours_rotated(b, *operands, **_):
    return b.rope(*operands, interleaved=True)


@wrong("attention")
def mask_dropped(b, q, k, v, mask, **attrs):
    return b.attention(q, k, v, **attrs)


@wrong("attention")
def causal_mask_aligned_top_left(b, *operands, **attrs):
    return b.attention(*operands, **attrs | {"shift": -N // 2})


@wrong("attention")
def scale_off_by_a_thousandth(b, *operands, **attrs):
    return b.attention(*operands, **attrs | {"scale": 0.25025})


@wrong("hide")
def mask_of_zero_times_infinity(b, x, _):
    return b.mul(x, -inf)


@wrong("turn")
def transpose_as_a_reshape(b, x, **_):
    return b.reshape(x, shape=(N, N))


@wrong("mean")
def last_element_left_out(b, x, **_):
    return b.mean(sliced(b, x, 1, 0, N - 1), axes=[1])


@wrong("up")
def weights_transposed(b, x, w, **_):
    return b.matmul(x, w, transpose_b=True)


@wrong("up")
def one_weight_lost(b, x, w, **_):
    values = w.recipe.array().copy()
    values[N - 1, 3] = 0
    return b.matmul(x, b.constant(values))


def int4_product(b, x, w, spoil):
    right = quantise(w.recipe.array().T, INT4.format)
    codes, scales = spoil(right.unpacked_codes().copy(), right.scales)
    return b.matmul(x, b.constant(Quantised.from_codes(INT4.format, codes, scales)), transpose_b=True)


@wrong("down", lossy=True)
def groups_off_by_one(b, x, w, **_):
    return int4_product(b, x, w, lambda codes, scales: (codes, np.roll(scales, 1, axis=1)))


@wrong("down", lossy=True)
def nibbles_swapped(b, x, w, **_):
    return int4_product(b, x, w, lambda codes, scales: (codes[:, np.arange(N) ^ 1], scales))


@wrong("down", lossy=True)
def one_code_off_by_two(b, x, w, **_):
    def spoil(codes, scales):
        codes[5, 29] += 2 if codes[5, 29] < 0 else -2
        return codes, scales

    return int4_product(b, x, w, spoil)


@wrong("down", lossy=True)
def codes_rounded_down(b, x, w, **_):
    def spoil(codes, scales):
        return np.clip(np.floor(w.recipe.array().T / np.repeat(scales, 8, axis=1)), -8, 7).astype(
            np.int8
        ), scales

    return int4_product(b, x, w, spoil)


@wrong("down", lossy=True)
def small_fault_behind_a_quantiser(b, x, w, **_):
    return b.mul(int4_product(b, x, w, lambda codes, scales: (codes, scales)), 1.001)


@wrong("gelu", lossy=True)
def small_fault_behind_a_cast(b, x, **_):
    return b.cast(b.gelu(b.cast(x, to=F16), approximate=True), to=F32)


@wrong("product", graph=integer_model)
def shift_forgets_the_zero_point(b, x, w, x_zero, w_zero):
    signed = b.cast(b.sub(b.cast(x, to=I32), 128), to=I8)
    return b.matmul_integer(signed, w, b.cast(x_zero, to=I8), w_zero)


@wrong("product", graph=integer_model)
def zero_point_taken_off_in_eight_bits(b, x, w, x_zero, w_zero):
    return b.matmul_integer(x, b.sub(w, w_zero), x_zero, b.scalar(0, I8))


@wrong("codes", graph=integer_model)
def quantiser_truncates(b, x, scale, zero):
    return b.cast(b.add(b.div(x, scale), b.cast(zero, to=F32)), to=U8)


@wrong("codes", graph=integer_model)
def quantiser_wraps(b, x, scale, zero):
    return b.cast(b.add(b.cast(b.round(b.div(x, scale)), to=I32), b.cast(zero, to=I32)), to=U8)


@wrong("conv", graph=conv_model)
def padding_all_on_one_side(b, x, w, **attrs):
    return b.conv(x, w, **attrs | {"pads": (0, 0, 2, 2)})


@wrong("pool", graph=conv_model)
def pool_padded_with_zeros(b, x, **attrs):
    for axis in (2, 3):
        zeros = b.constant(np.zeros(x.type.with_axis(axis, 1).shape, np.float32))
        x = b.concat(zeros, x, zeros, axis=axis)
    return b.pool(x, **attrs | {"pads": (0, 0, 0, 0)})


def embedding_model():
    b, table = Builder(), np.random.default_rng(0).standard_normal((5000, 8), np.float32)
    with b.at("lookup"):
        rows = b.gather(b.constant(table), b.input("ids", (1, 4), I64))
    return b.build({"y": b.tanh(rows)})


@wrong("lookup", graph=embedding_model)
def last_row_of_the_table_lost(b, table, ids, **_):
    return b.gather(b.constant(table.recipe.array() * np.float32([[1]] * 4999 + [[0]])), ids)


def undeclared_cast(b, x, **_):
    return b.cast(b.gelu(b.cast(x, to=F16)), to=F32)


def undeclared_quantiser(b, x, w, **_):
    return b.matmul(
        x, b.constant(w.recipe.transpose((1, 0)).quantise(parse_scheme("int8"))), transpose_b=True
    )


def undeclared_f16_accumulator(b, x, w, **_):
    return b.matmul(x, w, acc=F16)


# Only a pass can keep quiet about a loss. A second model declares one by having it.
UNDECLARED = [
    Wrong("undeclared_cast", "gelu", undeclared_cast),
    Wrong("undeclared_quantiser", "up", undeclared_quantiser),
    Wrong("undeclared_f16_accumulator", "up", undeclared_f16_accumulator),
]


def as_plugin(case):
    def once(graph, context):
        (root,) = (each for each in graph.ops if each.name == case.node)
        first = iter([True])
        pattern = op(root.kind).where(lambda each: each.name == case.node and next(first, False))
        mistake = Rule("mistake", pattern, lambda b, m: case.rewrite(b, *m.root.operands, **m.root.attrs))
        return context.rewrite(graph, [mistake])

    return Plugin([replace(rule_pass(case.name, [], lossy=case.lossy, after="simplify"), run=once)])


def as_model(case, graph, names):
    """The wrong lowering as if another compiler had made it, with the source's names or with its own."""
    b = Builder()
    values = {x: b.input(name, x.shape, x.dtype) for name, x in graph.inputs.items()}
    values |= {x: b.constant(x.recipe.array().copy()) for x in graph.constants}
    for index, each in enumerate(graph.ops):
        operands = [values[x] for x in each.operands]
        with b.at(each.name if names else f"node{index}"):
            planted = each.name == case.node
            result = (
                case.rewrite(b, *operands, **each.attrs)
                if planted
                else b.op(each.kind, *operands, **each.attrs)
            )
        values[each.result] = result
        if planted:
            culprits = {made.name for made in b.ops if made.sources == b.ops[-1].sources}
    return b.build({name: values[x] for name, x in graph.outputs.items()}), culprits


@pytest.mark.parametrize("case", WRONG + UNDECLARED, ids=lambda case: case.name)
def test_a_wrong_pass_is_blamed_with_its_op(case):
    (fault,) = verify(case.graph(), plugin=[as_plugin(case)]).faults
    assert fault.stage == case.name
    assert fault.op.split(".")[0] == case.node
    assert fault.sources in ([case.node], ["cast", "sub", "hide", case.node])  # a mask goes with its reader
    assert fault.rules == ["mistake"]
    assert fault.isolated > 0


@pytest.mark.parametrize("names", [True, False], ids=["names kept", "names lost"])
@pytest.mark.parametrize("case", WRONG, ids=lambda case: case.name)
def test_a_wrong_model_is_blamed_with_its_op(case, names):
    graph = case.graph()
    lowered, culprits = as_model(case, graph, names)
    (fault,) = verify(graph, lowered, with_cycles=False).faults
    assert culprits & set(fault.ops)
    assert fault.op in culprits or case.node == "turn"  # a nameless view shows only in the op that reads it
    assert fault.sources in ([case.node], ["cast", "sub", "hide", case.node])  # a mask goes with its reader


@pytest.mark.parametrize("case", UNDECLARED, ids=lambda case: case.name)
def test_a_declared_loss_is_reported_and_is_no_fault(case):
    verdict = verify(case.graph(), plugin=[as_plugin(replace(case, lossy=True))], passes=[case.name])
    assert verdict.ok
    assert [(loss.stage, loss.sources) for loss in verdict.losses] == [(case.name, [case.node])]
    assert 1e-5 < verdict.losses[0].isolated < 1e-1
