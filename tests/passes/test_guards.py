"""Tiny constants that keep a divisor from zero still do so in fp16."""

import numpy as np
import pytest

import npusim
from npusim.ir.text import save
from npusim.testing import assert_verified
from tests.frontends.onnx import models
from tests.passes.helpers import compiled, graph_of, run, weights

HALVES = [
    {"amp": "fp16"},
    {"amp": "fp16:O2"},
    {"target": "intel-npu3720"},
    {"target": "rk3588", "amp": "fp16"},
]
NORM = "n = ReduceL2(h, last)"
SQUARES = "s = ReduceSumSquare(h, last)"
GUARDS = {
    "clip": f"{NORM} d = Clip(n, tiny) shape = Shape(h) e = Expand(d, shape) y = Div(h, e)",
    "sum": f"{SQUARES} t = Add(s, tiny) d = Sqrt(t) y = Div(h, d)",
    "inverse root": f"{SQUARES} t = Max(s, tiny) d = Sqrt(t) r = Reciprocal(d) y = Mul(h, r)",
    "negative": f"{NORM} m = Neg(n) d = Sub(m, tiny) y = Div(h, d)",
    "compared": f"{NORM} small = Less(n, tiny) d = Where(small, one, n) y = Div(h, d)",
    "selected": f"{NORM} empty = Equal(n, zero) d = Where(empty, tiny, n) y = Div(h, d)",
    "filled": "a = Abs(h) shape = Shape(h) e = Expand(tiny, shape) d = Max(a, e) y = Div(h, d)",
    "in two precisions": f"a = Abs(h) d = Max(a, tiny) u = Div(h, d) {NORM} e = Max(n, tiny) y = Div(u, e)",
    "mean pooling": """kept = Greater(h, zero) mask = Cast<to = 1>(kept) t = Mul(h, mask) s = ReduceSum(t, last)
        count = ReduceSum(mask, last) d = Clip(count, tiny) y = Div(s, d)""",
}


def guarded(name):
    """A model, and inputs whose first row is zero."""
    numbers = {"tiny": np.float32(1e-12), "zero": np.float32(0), "one": np.float32(1)}
    text = f"g (float[3, 16] x) => (y) {{ h = MatMul(x, w) {GUARDS[name]} }}"
    x = models.normal(3, 16)
    x[0] = 0
    return models.parsed(text, w=models.normal(16, 16), last=[-1], **numbers), {"x": x}


@pytest.mark.parametrize("options", HALVES, ids=str)
@pytest.mark.parametrize("name", GUARDS)
def test_a_zero_row_stays_zero(name, options):
    model, feeds = guarded(name)
    got = models.run(model, feeds, **options)
    models.assert_close(got, models.onnx_runtime(model, feeds), 4e-3)
    assert not got[0][0].any()


@pytest.mark.parametrize("options", HALVES, ids=str)
@pytest.mark.parametrize("name", GUARDS)
def test_verify_finds_no_fault(name, options):
    model, _ = guarded(name)
    assert_verified(npusim.load(model), **options)


@pytest.mark.parametrize("name", GUARDS)
def test_verify_finds_no_fault_in_the_saved_lowering(tmp_path, name):
    graph = npusim.load(guarded(name)[0])
    save(npusim.compile(graph, "intel-npu3720").graph, tmp_path / "lowered.mlir")
    assert_verified(graph, npusim.load(tmp_path / "lowered.mlir"))


@pytest.mark.parametrize("values", [1e-12, 0.1, np.linspace(0.1, 0.9, 16)], ids=["tiny", "scalar", "vector"])
def test_verify_accepts_a_constant_that_two_passes_narrow(values):
    def build(b, x):
        floor = b.constant(np.float32(values))
        return b.max(b.abs(b.matmul(x, weights(b, 16, 16))), floor), b.max(b.abs(x), floor)

    assert_verified(graph_of(build, x=(4, 16)), amp="fp16", target="rk3588")


def test_only_what_would_be_zero_changes_however_large_the_constant():
    values = np.tile(np.float32([1e-12, -1e-30, 0, -0.0, 4e-8, 1e-7, 0.1, -np.inf]), 512)
    expected = values.astype(np.float16)
    expected[0::8], expected[1::8] = 2.0**-24, -(2.0**-24)
    graph = graph_of(lambda b, x: b.add(x, b.constant(values)), x=(1,))
    got = run(compiled(graph, amp="fp16:O2"), x=[-0.0])
    assert got.tobytes() == expected.astype(np.float32).tobytes()


def test_a_factor_rounds_to_the_nearest():
    graph = graph_of(lambda b, x: b.mul(x, 1e-12), x=(1,))
    assert run(compiled(graph, amp="fp16:O2"), x=[60000]) == 60000 * np.float16(1e-12)
