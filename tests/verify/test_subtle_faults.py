"""Faults that need the right input, or a look at the outputs, to show; and approximations with budgets."""

import numpy as np
import pytest

import npusim
from npusim.ir import BF16, F16, F32, I32, I64, Builder
from npusim.passes import Plugin, op, rule, rule_pass
from npusim.quant import Quantised, parse_scheme, quantise
from npusim.report.pages.verify import verify_page
from npusim.report.verdicts import headline
from npusim.testing import assert_verified
from npusim.verify import verify

RNG = np.random.default_rng(0)
W, V = RNG.standard_normal((2, 64, 64), np.float32) / 8
TABLE = RNG.standard_normal((30000, 4), np.float32)


def around(node, shape=(8, 64), dtype=F32, before=lambda b, x: x, after=lambda b, x: x):
    b = Builder()
    with b.at("first"):
        x = before(b, b.input("x", shape, dtype))
    with b.at("node"):
        x = node(b, x)
    with b.at("last"):
        return b.build({"y": after(b, x)})


def dense(weights):
    return lambda b, x: b.matmul(x, b.constant(weights))


def between(node):
    return around(node, before=dense(W), after=dense(V))


def checked(source, lowered, **options):
    return verify(source, lowered, with_cycles=False, **options)


def blamed(source, lowered, **options):
    (fault,) = checked(source, lowered, **options).faults
    assert fault.op.startswith("node") and "node" in fault.sources
    return fault


def test_a_variance_in_one_pass_fails_where_it_cancels():
    def one_pass(b, x):
        mean = b.mean(x, axes=[1])
        variance = b.max(b.sub(b.mean(b.mul(x, x), axes=[1]), b.mul(mean, mean)), 0)
        return b.div(b.sub(x, mean), b.sqrt(b.add(variance, 1e-5)))

    source, lowered = (
        around(x, after=dense(V)) for x in (lambda b, x: b.layer_norm(x, epsilon=1e-5), one_pass)
    )
    x = RNG.standard_normal((8, 64), np.float32)
    assert "rounding" in blamed(source, lowered, inputs={"x": x + 3000}).reason


def lookup(index):
    return around(
        lambda b, x: b.gather(b.constant(TABLE), index(b, x)), (1, 6), I64, after=lambda b, x: b.tanh(x)
    )


@pytest.mark.parametrize("half", [F16, BF16])
def test_token_ids_do_not_survive_a_half_type(half):
    fault = blamed(lookup(lambda b, x: x), lookup(lambda b, x: b.cast(b.cast(x, to=half), to=I32)))
    assert fault.cause == "range" and "holds every integer only up to" in fault.reason
    assert_verified(lookup(lambda b, x: x), lookup(lambda b, x: b.cast(b.cast(x, to=F32), to=I32)))


@pytest.mark.parametrize(("last", "ok"), [(29999, True), (29998, False)])
def test_an_index_clamped_one_too_low(last, ok):
    verdict = checked(lookup(lambda b, x: x), lookup(lambda b, x: b.min(b.max(x, 0), last)))
    assert verdict.ok == ok and (
        ok or (verdict.fault.probe, verdict.fault.sources) == ("last indices", ["x", "node"])
    )


@pytest.mark.parametrize(("size", "harm"), [(1e6, "overflows f16"), (1e-9, "underflows f16")])
def test_a_cast_that_cannot_hold_its_tensor(size, harm):
    def model(node):
        return around(node, before=dense(W * np.float32(size)), after=dense(V))

    source = model(lambda b, x: b.abs(x))
    fault = blamed(source, model(lambda b, x: b.cast(b.abs(b.cast(x, to=F16)), to=F32)))
    assert fault.cause == "range" and harm in fault.reason
    assert_verified(source, model(lambda b, x: b.cast(b.abs(b.cast(x, to=BF16)), to=F32)))
    assert harm in verify(source, amp="fp16:O2").fault.reason


def test_a_source_that_overflows_by_itself_is_noted():
    source = around(lambda b, x: b.div(b.mul(b.mul(x, 300), 300), 1000), dtype=F16)
    verdict = assert_verified(source, passes=[])
    assert "the source's own" in verdict.notes[0] and "the source's own" in headline(verdict)


def test_a_ruinous_declared_loss_is_in_the_headline():
    weights = np.ones((64, 64), np.float32) * np.float32([[1]] * 63 + [[1000]])
    x = np.float32([[1] * 63 + [0]] * 8)
    assert "the declared loss gives" in headline(
        assert_verified(around(dense(weights)), weights="int4", inputs={"x": x})
    )


def test_the_sign_of_an_integer_remainder():
    def floored(b, x):
        return b.rem(b.add(b.rem(x, 5), 5), 5)

    assert (
        blamed(around(floored, dtype=I32), around(lambda b, x: b.rem(x, 5), dtype=I32)).probe
        == "negative integers"
    )


@pytest.mark.parametrize("limit", [1000, 20000])
def test_a_relu_that_is_clipped_far_out(limit):
    source, lowered = (
        around(x, (2, 8)) for x in (lambda b, x: b.relu(x), lambda b, x: b.min(b.relu(x), limit))
    )
    assert f"is {limit} and" in blamed(source, lowered).reason


def test_sigmoid_may_be_made_of_tanh():
    source = between(lambda b, x: b.sigmoid(x))
    assert_verified(source, between(lambda b, x: b.add(b.mul(b.tanh(b.mul(x, 0.5)), 0.5), 0.5)))
    blamed(source, between(lambda b, x: b.add(b.mul(b.tanh(x), 0.5), 0.5)))


def gptq(weights, inputs, format):
    """Each column's rounding error is spread over those that are still to be rounded."""
    scales = quantise(weights, format).scales.astype(np.float64)
    hessian = inputs.T @ inputs
    inverse = np.linalg.cholesky(np.linalg.inv(hessian + 0.01 * np.trace(hessian) / 64 * np.eye(64))).T
    left, codes = weights.astype(np.float64), np.zeros(weights.shape, np.int8)
    for column in range(64):
        scale = scales[:, column // format.group]
        codes[:, column] = np.clip(np.rint(left[:, column] / scale), -8, 7)
        loss = (left[:, column] - codes[:, column] * scale) / inverse[column, column]
        left[:, column:] -= np.outer(loss, inverse[column, column:])
    return codes, scales


@pytest.mark.parametrize("mixing", [0.02, 0.1, 1])
def test_weights_that_gptq_has_moved_are_a_loss(mixing):
    format, rng = parse_scheme("int4:g32").format, np.random.default_rng(1)
    codes, scales = gptq(
        W.T, rng.standard_normal((512, 64)) @ (np.eye(64) + mixing * rng.standard_normal((64, 64))), format
    )
    assert (codes != quantise(W.T, format).unpacked_codes()).mean() > 0.02

    def product(scales):
        packed = Quantised.from_codes(format, codes, scales)
        return around(lambda b, x: b.matmul(x, b.constant(packed), transpose_b=True), after=dense(V))

    source = around(dense(W), after=dense(V))
    assert assert_verified(source, product(scales)).losses
    blamed(source, product(scales[:, ::-1]))


@pytest.mark.parametrize(("error", "ok"), [(1, True), (1.02, False)])
def test_weights_that_were_dequantised_on_import_are_a_loss(error, ok):
    step = np.abs(W).max(0) / 127
    assert checked(around(dense(W)), around(dense(np.rint(W / step) * step * np.float32(error)))).ok == ok


def tabled(b, x):
    """Sigmoid from 1,024 entries and the straight lines between them."""
    knots = 1 / (1 + np.exp(-np.linspace(-12, 12, 1024)))
    place = b.min(b.max(b.mul(b.add(x, 12), 1023 / 24), 0), 1023)
    index = b.cast(b.floor(place), to=I32)
    low, slope = (
        b.gather(b.constant(np.float32(y)), index) for y in (knots, np.diff(knots, append=knots[-1]))
    )
    return b.add(low, b.mul(slope, b.sub(place, b.floor(place))))


def test_a_failure_says_which_budget_would_pass():
    source, lowered = between(lambda b, x: b.sigmoid(x)), between(tabled)
    node, amount = blamed(source, lowered).allowance.split("=")
    assert node == "node" and 5e-6 < float(amount) < 2e-5
    for pattern in ("node", "no*", "Sigmoid"):
        assert assert_verified(source, lowered, allow={pattern: amount}).losses
    assert not checked(source, lowered, allow={"sigmoid": float(amount) / 4}).ok
    assert not checked(source, lowered, allow={"last": amount}).ok


@pytest.mark.parametrize(
    ("allow", "message"), [({"sigmiod": 1}, "did you mean 'sigmoid'"), ({"node": "lots"}, "write 1e-4")]
)
def test_a_budget_that_means_nothing_is_refused(allow, message):
    with pytest.raises(npusim.NpusimError, match=message):
        checked(between(lambda b, x: b.sigmoid(x)), between(tabled), allow=allow)


@pytest.mark.parametrize(
    ("error", "ok"), [(None, False), (0.01, False), (0.021, True), ("0.5%,0.0205", True)]
)
def test_a_rule_is_held_to_the_error_that_it_declares(error, ok):
    @rule(op("gelu", "x"), error=error)
    def quick_gelu(b, m):
        return b.mul(m["x"], b.sigmoid(b.mul(m["x"], 1.702)))

    verdict = verify(between(lambda b, x: b.gelu(x)), plugin=[Plugin([rule_pass("quick", [quick_gelu])])])
    assert [fault.allowance for fault in verdict.faults] == ([] if ok else ["node=0.021"])


def stack(*activations):
    b = Builder()
    x = b.input("x", (8, 64))
    for index, kind in enumerate(activations):
        with b.at(f"dense{index}"):
            x = b.matmul(x, b.constant(np.roll(W, index, 0) * 2))
        with b.at(f"act{index}"):
            x = b.op(kind, x)
    return b.build({"y": x})


def test_every_independent_fault_is_reported_and_drawn():
    verdict = checked(stack(*["tanh"] * 5), stack("tanh", "erf", "tanh", "sin", "tanh"))
    assert [fault.op for fault in verdict.faults] == ["act1", "act3"]
    assert [layer.op for layer in verdict.layers] == [
        f"{x}{index}" for index in range(5) for x in ("dense", "act")
    ]
    assert verify_page(verdict, "model").count("FAILED: the lowering breaks") == 2


def test_the_faults_of_two_passes_are_both_reported():
    def swap(old, new):
        return rule_pass(f"no_{old}", [rule(op(old, "x"))(lambda b, m: b.op(new, m["x"]))])

    verdict = verify(stack("tanh", "sin"), plugin=[Plugin([swap("tanh", "erf"), swap("sin", "cos")])])
    assert [(fault.stage, fault.op) for fault in verdict.faults] == [("no_tanh", "act0"), ("no_sin", "act1")]


def test_a_fault_quotes_a_value_that_the_lowering_computes():
    source, lowered = around(lambda b, x: b.tanh(x), dtype=F16), around(lambda b, x: b.erf(x), dtype=F16)
    inputs = {"x": RNG.standard_normal((8, 64)).astype(np.float16)}
    quoted = np.float32(blamed(source, lowered, inputs=inputs).reason.split(" is ")[1].split()[0])
    assert quoted in npusim.compile(lowered).run(inputs).outputs["y"].astype(np.float32)
