"""QDQ graphs, beside ONNX Runtime running them as written."""

import ml_dtypes
import numpy as np
import pytest

from npusim.ir import I8
from tests.frontends.onnx.models import assert_close, codes, compiled, leaves, normal, onnx_runtime, parsed


def lowered(text, feeds, **initialisers):
    """The ops after the QDQ pass, once the whole pipeline has given ONNX Runtime's values."""
    model = parsed(text, **initialisers)
    assert_close(list(compiled(model, feeds).run(feeds).outputs.values()), onnx_runtime(model, feeds))
    return compiled(model, feeds, passes=["simplify", "qdq"]).graph.ops


def kinds(ops):
    return [op.kind for op in ops]


def steps(*shape):
    return np.abs(normal(*shape, seed=5)) / np.float32(100) + np.float32(0.001)


INPUT = {"xs": np.float32(0.05), "xz": np.uint8(100)}
IMAGE = {"x": codes(np.uint8, 1, 4, 6, 6)}
FILTERS = {"w": codes(np.int8, 4, 4, 3, 3), "ws": steps(4), "b": np.int32([-900, 5, 70, 4000])}
NORM = {"gamma": normal(4), "beta": normal(4, seed=1), "mean": normal(4, seed=2), "var": steps(4) * 50}
BATCH_NORM = "y = BatchNormalization(c, gamma, beta, mean, var)"


def conv_then(tail, outputs="y", axis=0):
    return f"""g (uint8[1, 4, 6, 6] x) => ({outputs}) {{
        xf = DequantizeLinear(x, xs, xz)
        wf = DequantizeLinear<axis = {axis}>(w, ws, wz)
        bf = DequantizeLinear<axis = 0>(b, ws)
        c = Conv<pads = [1, 1, 1, 1]>(xf, wf, bf)
        {tail}
    }}"""


@pytest.mark.parametrize("zeros", [[0, 0, 0, 0], [3, -7, 0, 100]])
def test_a_convolution_takes_codes_and_its_batch_norm_folds(zeros):
    ops = lowered(conv_then(BATCH_NORM), IMAGE, **INPUT, **FILTERS, **NORM, wz=np.int8(zeros))
    assert kinds(ops) == ["conv_integer", "rescale", "add"]
    assert len(ops[0].operands) == 3 + any(zeros)


def test_the_lowered_convolution_is_int8():
    model = parsed(conv_then("y = Relu(c)"), **INPUT, **FILTERS, wz=np.zeros(4, np.int8))
    (conv,) = (op for op in leaves(compiled(model, IMAGE).graph) if op.kind == "conv")
    assert conv.operands[0].dtype is conv.operands[1].dtype is I8


def test_a_batch_norm_stays_when_the_convolution_is_also_an_output():
    ops = lowered(conv_then(BATCH_NORM, "y, c"), IMAGE, **INPUT, **FILTERS, **NORM, wz=np.zeros(4, np.int8))
    assert kinds(ops) == ["conv_integer", "rescale", "add", "mul", "add"]


def test_a_scale_for_each_input_channel_stays_float():
    ops = lowered(conv_then("y = Relu(c)", axis=1), IMAGE, **INPUT, **FILTERS, wz=np.zeros(4, np.int8))
    assert "conv" in kinds(ops)


@pytest.mark.parametrize(
    ("shape", "expected"), [((4, 1, 1), ["conv", "add"]), ((4,), ["conv", "add", "mul"])]
)
def test_only_a_factor_for_each_channel_folds_into_float_filters(shape, expected):
    text = "g (float[1, 4, 6, 6] x) => (y) { c = Conv(x, w, b) y = Mul(c, s) }"
    ops = lowered(text, {"x": normal(1, 4, 6, 6)}, w=normal(4, 4, 3, 3), b=normal(4), s=normal(*shape))
    assert kinds(ops) == expected


@pytest.mark.parametrize(
    ("product", "axis", "integer"),
    [
        ("y = MatMul(xf, wf)", 1, True),
        ("y = MatMul(xf, wf)", 0, False),
        ("y = Gemm<transB = 1>(xf, wf)", 0, True),
        ("y = Gemm<transB = 1>(xf, wf)", 1, False),
        ("t = Transpose(wf) y = MatMul(xf, t)", 0, True),
    ],
)
def test_a_square_product_is_integer_only_with_a_scale_for_each_output(product, axis, integer):
    text = f"""g (uint8[3, 40] x) => (y) {{
        xf = DequantizeLinear(x, xs, xz)
        wf = DequantizeLinear<axis = {axis}>(w, ws, wz)
        {product}
    }}"""
    weights = {"w": codes(np.uint8, 40, 40), "ws": steps(40), "wz": codes(np.uint8, 40)}
    ops = lowered(text, {"x": codes(np.uint8, 3, 40)}, **INPUT, **weights)
    assert (kinds(ops) == ["matmul_integer", "rescale"]) == integer


def test_a_sum_that_could_overflow_stays_float():
    text = """g (uint8[1, 40000] x) => (y) {
        xf = DequantizeLinear(x, s)
        wf = DequantizeLinear(w, s)
        y = MatMul(xf, wf)
    }"""
    model = parsed(text, w=np.full((40000, 2), 255, np.uint8), s=np.float32(1))
    feeds = {"x": np.full((1, 40000), 255, np.uint8)}
    np.testing.assert_allclose(compiled(model, feeds).run(feeds).outputs["y"], 255**2 * 40000, rtol=1e-3)


@pytest.mark.parametrize(
    ("scale", "after", "expected"),
    [
        (0.1, 0.1, ["pool", "reshape"]),
        (0.1, 0.23, ["pool", "reshape", "dequantize_linear", "quantize_linear"]),
        (-0.1, -0.1, ["dequantize_linear", "pool", "reshape", "quantize_linear"]),
    ],
)
def test_codes_pass_through_pools_and_views(scale, after, expected):
    text = """g (uint8[1, 4, 6, 6] x) => (y) {
        xf = DequantizeLinear(x, s, z)
        p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(xf)
        f = Flatten(p)
        y = QuantizeLinear(f, t, z)
    }"""
    assert kinds(lowered(text, IMAGE, s=np.float32(scale), t=np.float32(after), z=np.uint8(9))) == expected


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(
    ("layout", "shape", "group"),
    [("axis = 0, block_size = 32", (3, 45), 32), ("axis = 1", (45,), None), ("axis = 1", (), None)],
)
def test_weights_of_a_float_product_stay_packed(dtype, with_zeros, layout, shape, group):
    text = f"""g (float[2, 70] x) => (y) {{
        wf = DequantizeLinear<{layout}>(w, ws{", wz" * with_zeros})
        y = MatMul(x, wf)
    }}"""
    zeros = np.asarray(codes(np.int8, *shape) | 1).astype(dtype)
    (op,) = lowered(
        text, {"x": normal(2, 70)}, w=codes(np.int8, 70, 45).astype(dtype), ws=steps(*shape), wz=zeros
    )
    format = op.operands[1].type.format
    assert (format.bits, format.group, format.zero == "point") == (
        4 + 4 * (dtype is np.int8),
        group,
        with_zeros,
    )


def test_blocks_along_the_outputs_are_not_taken_for_groups_of_the_sum():
    text = "g (float[2, 32] x) => (y) { wf = DequantizeLinear<block_size = 16>(w, ws) y = MatMul(x, wf) }"
    ops = lowered(text, {"x": normal(2, 32)}, w=codes(np.int8, 32, 32), ws=steps(32, 2))
    assert kinds(ops) == ["dequantize", "matmul"]


@pytest.mark.parametrize(
    ("layout", "shape"), [("axis = 0", (32,)), ("axis = 1", (32,)), ("block_size = 16", (32, 2))]
)
def test_only_the_rows_that_are_looked_up_are_dequantised(layout, shape):
    text = f"g (int64[2, 3] at) => (y) {{ table = DequantizeLinear<{layout}>(w, ws) y = Gather(table, at) }}"
    ops = lowered(
        text, {"at": np.int64([[0, 31, 5], [5, -1, 2]])}, w=codes(np.int8, 32, 32), ws=steps(*shape)
    )
    assert max(op.result.type.size for op in ops) == 2 * 3 * 32
