"""Faults that shipped compilers and runtimes have had: each from ONNX to values, and through `verify`."""

import numpy as np
import pytest

import npusim
from npusim.testing import assert_verified
from npusim.verify import verify
from tests.frontends.onnx.models import parsed, single

f16, f32, i8, u8, i32 = np.float16, np.float32, np.int8, np.uint8, np.int32
TARGETS = ["generic", "intel-npu3720"]


def checked(model, feeds, **options):
    """The first output, and the verdict on how it was made."""
    graph = npusim.load(model)
    verdict = assert_verified(graph, inputs=feeds, **options)
    return next(iter(npusim.compile(graph, **options).run(feeds).outputs.values())), verdict


def overflows(expected, model, feeds, **options):
    """The overflow that ruins an output, which is a fault of the same op."""
    graph = npusim.load(model)
    np.testing.assert_array_equal(*npusim.compile(graph, **options).run(feeds).outputs.values(), expected)
    verdict = verify(graph, inputs=feeds, **options)
    assert [(fault.cause, fault.sources) for fault in verdict.faults] == [("range", verdict.overflow.sources)]
    return verdict.overflow


def gives(expected, model, feeds, **options):
    got, verdict = checked(model, feeds, **options)
    np.testing.assert_array_equal(got, np.array(expected, got.dtype), strict=True)
    return verdict


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fed", [1, 2])
@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ([u8([[255, 255]]), i8([[127], [127]])], [[64770]]),
        ([u8([[255] * 70]), i8([[-128]] * 70)], [[-255 * 128 * 70]]),
        ([u8([[10, 10], [20, 20]]), u8([[1, 2], [3, 4]]), u8([10, 20])], [[0, 0], [0, 0]]),
        ([u8([[130]]), u8([[125]]), u8(128), u8(128)], [[-6]]),
        ([u8([[0, 255]]), i8([[127], [-128]]), u8(200), i8(-26)], [[-36210]]),
    ],
    ids=["pairs", "long row", "zero point by row", "zero points of 128", "difference past 8 bits"],
)
def test_integer_products_are_exact(operands, expected, fed, target):
    gives(expected, *single("MatMulInteger", operands, fed), target=target)


def test_the_bias_is_added_before_narrowing():
    one, zero = f32(1), i8(0)
    operands = [i8([[[[100]]]]), one, zero, i8([[[[2]]]]), one, zero, one, zero, i32([-150])]
    gives([[[[50]]]], *single("QLinearConv", operands))


def int4_weights(x, codes, block, scale, zero=None, **attributes):
    n, k = codes.shape
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).reshape(n, k // block, block // 2)
    zeros = None if zero is None else np.full((n, -(-k // block // 2)), zero * 17, u8)
    operands = [x, packed, np.full((n, k // block), scale, f32), zeros]
    return single("com.microsoft.MatMulNBits", operands, K=k, N=n, bits=4, block_size=block, **attributes)


@pytest.mark.parametrize("block", [16, 512, 2048])
def test_any_block_size_works(block):
    gives(
        [[-1024] * 4], *int4_weights(np.ones((1, 2048), f32), np.full((4, 2048), 2, u8), block, 0.5, zero=3)
    )


def test_what_an_outlier_costs_int8_activations_is_reported_as_loss():
    model, feeds = int4_weights(f32([[1000] + [1] * 31]), u8([[8] + [9] * 31]), 32, 1)
    assert not gives([[31]], model, feeds).losses
    (loss,) = gives([[0]], model, feeds, activations="int8").losses
    assert (loss.stage, loss.sources, loss.isolated) == ("quantise", ["node"], 1)


def test_a_scheme_that_the_target_lacks_is_refused_with_the_remedy():
    model, _ = int4_weights(np.ones((1, 128), f32), np.ones((2, 128), u8), 128, 1, zero=3)
    symmetric = {"weights.formats": [{"bits": 4, "zero": ["none"]}]}
    with pytest.raises(npusim.NpusimError, match=r"(?s)'node'.*int4:g128:asym.*--weights"):
        npusim.compile(npusim.load(model), set=symmetric)


@pytest.mark.parametrize("weights", ["int4", "int8", "int4:g2:asym"])
def test_zero_and_tiny_channels_keep_finite_codes(weights):
    got, _ = checked(*single("MatMul", [np.ones((1, 4), f32), f32([[0, 1e-6, 1]] * 4)]), weights=weights)
    assert got[0, 0] == 0
    np.testing.assert_allclose(
        got[0, 1], 4e-6, atol=4 * 8 * 2**-24
    )  # 15 steps of a subnormal scale, and a half


def test_dynamic_quantisation_of_zeros_gives_zeros():
    text = """g (float[3] x) => (float[3] y) {
        positive = Relu(x)
        codes, scale, zero = DynamicQuantizeLinear(positive)
        y = DequantizeLinear(codes, scale, zero) }"""
    gives([0, 0, 0], parsed(text), {"x": f32([-1, -2, -3])})


def test_an_fp16_quantiser_rounds():
    x = f16([0.050018310546875, -0.050018310546875])
    gives([1, -1], *single("QuantizeLinear", [x, f16(0.0999755859375), i8(0)]))


@pytest.mark.parametrize("width", [4, 50])
def test_rms_norm_widens_and_otherwise_reports_its_overflow(width):
    model, feeds = single(
        "RMSNormalization", [f16([[1000] * width]), f16([1] * width)], opset=23, epsilon=0.0
    )
    assert gives([[1] * width], model, feeds).overflow is None
    overflow = overflows([[0] * width], model, feeds, set={"types.accumulator": "f16"})
    assert (overflow.kind, overflow.sources, overflow.hidden) == ("rms_norm", ["node"], True)


def test_a_mask_that_reaches_minus_infinity_in_fp16_is_blamed_on_the_add():
    text = """g (float[1,2] scores, float[1,2] bias) => (float[1,2] y) {
        [masking] masked = Add(scores, bias)
        [weighing] y = Softmax(masked) }"""
    model, feeds = parsed(text), {"scores": f32([[-16, -16]]), "bias": f32([[-65504, -65504]])}
    gives([[0.5, 0.5]], model, feeds)
    overflow = overflows([[np.nan] * 2], model, feeds, amp="fp16:O2")
    assert (overflow.kind, overflow.sources, overflow.hidden) == ("add", ["masking"], False)
    assert overflow.extra_cycles is not None
    kept = {"black": ["masking", "weighing"]}
    assert gives([[0.5, 0.5]], model, feeds, amp="fp16:O2", amp_lists=kept).overflow is None


def attention(q, k, v, *more, **attributes):
    q, k, v = (f32(x).reshape(1, 1, -1, 1) for x in (q, k, v))
    return single("Attention", [q, k, v, *more], fed=6, opset=23, scale=1.0, **attributes)


def test_a_fully_masked_row_gives_zeros():
    gives([[[[0]]]], *attention([1], [1, 1], [1, 3], f32([[-np.inf, -np.inf]])))


def test_fusing_a_fully_masked_softmax_is_reported():
    text = """g (float[1,2,3,4] q, float[1,2,4,3] k, float[1,2,3,4] v, float[3,3] bias) => (float[1,2,3,4] y) {
        scores = MatMul(q, k)
        masked = Add(scores, bias)
        weights = Softmax(masked)
        y = MatMul(weights, v) }"""
    feeds = {
        name: np.ones(shape, f32) for name, shape in zip("qkv", [(1, 2, 3, 4), (1, 2, 4, 3), (1, 2, 3, 4)])
    }
    feeds["bias"] = np.full((3, 3), -np.inf, f32)
    assert np.isnan(checked(parsed(text), feeds, passes=[])[0]).all()
    (note,) = gives(np.zeros((1, 2, 3, 4)), parsed(text), feeds).notes
    assert "gives numbers where the source gives NaN" in note


@pytest.mark.parametrize("logit", [-6e4, -3e38])
def test_very_negative_logits_are_no_mask(logit):
    gives([[[[2]]]], *attention([1], [logit, logit], [1, 3]))


def test_a_causal_mask_is_aligned_to_the_end_of_the_cache():
    past = f32([0, 0]).reshape(1, 1, 2, 1), f32([1, 2]).reshape(1, 1, 2, 1)
    gives([[[[3]]]], *attention([0], [0], [6], None, *past, is_causal=1, outputs=3))


def spelled_norm(x, axis, epsilon, gamma):
    text = f"""g (float{list(x.shape)} x) => (float[?,?] y) {{
        mean = ReduceMean<axes=[{axis}]>(x)
        centred = Sub(x, mean)
        squares = Mul(centred, centred)
        variance = ReduceMean<axes=[{axis}]>(squares)
        padded = Add(variance, epsilon)
        spread = Sqrt(padded)
        normal = Div(centred, spread)
        y = Mul(normal, gamma) }}"""
    return parsed(text, opset=17, epsilon=f32(epsilon), gamma=f32(gamma)), {"x": x}


def test_a_fused_norm_keeps_its_axis():
    gives([[-1, -1], [1, 1]], *spelled_norm(f32([[1, 2], [3, 6]]), 0, 0, [1, 1]))


def test_a_multiplier_that_broadcasts_is_no_gamma():
    gives([[0, 0]], *spelled_norm(f32([[5]]), -1, 1e-5, [1, 1]))
