"""Plugins that give an op its bits, or only import one."""

import numba
import numpy as np
import onnx
import pytest

import npusim
from npusim.ir import Builder, Extent
from npusim.passes import load_plugins
from npusim.verify import verify
from tests.guides import follow

PLUGIN = """
import numpy as np
from npusim.passes import op, rule, with_arithmetic

def coarse(x, *, bits):
    return {body}

@with_arithmetic(coarse, error={error})
def chip_op(b, x, *, bits: int = 8):
    return b.{kind}(x)

@rule(op("{kind}", "x"))
def swap(b, m):
    return b.chip_op(m["x"], bits=4)
"""
BODIES = {
    "tanh": "np.rint(np.tanh(x.astype(float)) * 2**bits) / 2**bits",
    "softmax": "np.rint((e := np.exp(x.astype(float) - x.max(-1, keepdims=True))) "
    " / e.sum(-1, keepdims=True) * 2**bits) / 2**bits",
}
RNG = np.random.default_rng(0)
X, W = (
    RNG.integers(-4, 5, (300, 24)).astype(np.float32),
    RNG.integers(-4, 5, (24, 24)).astype(np.float32) / 16,
)


@pytest.fixture
def plugin(tmp_path):
    def write(kind="tanh", body=None, error=2**-5):
        (tmp_path / "chip.py").write_text(PLUGIN.format(kind=kind, body=body or BODIES[kind], error=error))
        return tmp_path / "chip.py"

    return write


def model(kind="tanh", rows=300):
    b = Builder()
    return b.build({"y": b.mul(b.op(kind, b.matmul(b.input("x", (rows, 24)), b.constant(W))), 2)})


def expected(kind):
    return 2 * eval(BODIES[kind], {"np": np, "x": X @ W, "bits": 4})


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("options", [{"set": {"scratchpad.bytes": 16384}}, {"target": "intel-npu3720"}])
@pytest.mark.parametrize("kind", BODIES)
def test_the_function_gives_the_bits(plugin, kind, options, strict):
    program = npusim.compile(model(kind), plugin=plugin(kind), **options)
    np.testing.assert_array_equal(
        program.run({"x": X}, threads=2, strict=strict).outputs["y"], expected(kind)
    )


def test_the_decomposition_gives_the_cycles(plugin):
    assert (
        npusim.compile(model(), plugin=plugin()).estimate().cycles
        == npusim.compile(model()).estimate().cycles
    )


def test_it_sees_only_the_valid_entries(plugin):
    program = npusim.compile(model(rows=Extent(300, "rows")), plugin=plugin())
    np.testing.assert_array_equal(
        program.run({"x": X[:7]}, extents={"rows": 7}).outputs["y"], expected("tanh")[:7]
    )


def test_a_numba_function_serves_too():
    @numba.njit
    def halved(x):
        return x >> 1

    with load_plugins([]).scope():

        @npusim.passes.with_arithmetic(halved, error=1)
        def halve(b, x):
            return b.div(x, 2)

        b = Builder()
        graph = b.build({"y": b.halve(b.input("x", (4,), "i32"))})
    assert npusim.compile(graph).run({"x": np.int32([-3, -2, 3, 4])}).outputs["y"].tolist() == [-2, -1, 1, 2]


@pytest.mark.parametrize(("error", "ok"), [(2**-5, True), (2**-6, False)])
def test_verify_holds_it_to_its_error(plugin, error, ok):
    verdict = verify(model(), plugin=plugin(error=error))
    assert verdict.ok == ok and (ok or verdict.fault.stage == "kernel")


def test_a_dump_is_held_to_its_bits(plugin):
    dump = {"x": X, "matmul": X @ W}
    assert verify(model(), plugin=plugin(), dump=dump | {"y": expected("tanh")}).ok
    assert not verify(model(), plugin=plugin(), dump=dump | {"y": 2 * np.tanh(X @ W)}).ok


@pytest.mark.parametrize(
    ("body", "message"),
    [("1 // 0", "fails: ZeroDivisionError"), ("x[0]", r"gives float32\[24\], and must give f32")],
)
def test_a_function_that_fails_is_a_refusal(plugin, body, message):
    with pytest.raises(npusim.NpusimError, match=message):
        npusim.compile(model(), plugin=plugin(body=body)).run({"x": X})


def test_an_importer_leaves_no_trace(tmp_path):
    (tmp_path / "importer.py").write_text(
        "from npusim.frontends.onnx import converts\n"
        "@converts('acme.Gain')\n"
        "def gain(b, x, *, factor=1.0):\n    return b.mul(x, factor)"
    )
    head = '<ir_version: 9, opset_import: ["" : 17, "acme" : 1]> g (float[2] x) => (float[2] y)'
    custom = onnx.parser.parse_model(head + "{y = acme.Gain<factor = 3.0>(x)}")
    with load_plugins([tmp_path / "importer.py"]).scope():
        graph = npusim.load(custom)
    assert npusim.compile(graph).run({"x": np.float32([1, 2])}).outputs["y"].tolist() == [3, 6]
    with pytest.raises(npusim.NpusimError, match="not supported"):
        npusim.load(custom)


def test_the_guide_imports_an_op_and_gives_another_its_bits(tmp_path):
    assert follow("docs/guides/own-arithmetic.md", tmp_path) == [0, 0, 0, 0]
    steps = np.log(1 / np.load(tmp_path / "y.npz")["y"].astype(float) - 1) * 255 / 16 + 0.5
    np.testing.assert_allclose(steps, np.rint(steps), atol=0.01)
