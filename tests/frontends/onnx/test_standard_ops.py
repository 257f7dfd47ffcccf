"""Standard ops beside ONNX Runtime and NumPy, with attributes and opsets that ONNX's own suite leaves out."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from npusim import NpusimError
from tests.frontends.onnx.models import (
    assert_close,
    assert_like_runtime,
    codes,
    normal,
    onnx_runtime,
    run,
    single,
)


def sizes(low, high, count):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@st.composite
def windows(draw, dilate=True):
    """Spatial sizes, and attributes of a window that fits them."""
    count = draw(st.integers(1, 3))
    kernel, mode = (
        draw(sizes(1, 3, count)),
        draw(st.sampled_from(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"])),
    )
    window = {"kernel_shape": kernel, "strides": draw(sizes(1, 3, count)), "auto_pad": mode}
    if mode == "NOTSET":
        window["pads"] = [draw(st.integers(0, taps - 1)) for taps in kernel * 2]
        window["dilations"] = draw(sizes(1, 1 + dilate, count))
    elif mode != "VALID":  # ONNX Runtime crops where a stride is longer than the window
        window["strides"] = list(map(min, window["strides"], kernel))
    return draw(sizes(5, 7, count)), window


@given(windows(), st.integers(1, 2))
def test_conv(shape, group):
    space, window = shape
    operands = normal(2, 2 * group, *space), normal(3 * group, 2, *window["kernel_shape"]), normal(3 * group)
    assert_like_runtime("Conv", operands, group=group, **window)


@given(windows(), st.integers(1, 2), st.booleans(), st.integers(1, 2))
def test_conv_transpose(shape, group, extra, fed):
    space, window = shape
    operands = normal(2, 2 * group, *space), normal(2 * group, 3, *window["kernel_shape"]), normal(3 * group)
    if extra and window["auto_pad"] == "NOTSET":
        window["output_padding"] = [stride - 1 for stride in window["strides"]]
    assert_like_runtime("ConvTranspose", operands, fed=fed, group=group, **window)


@pytest.mark.parametrize("node", [{"strides": [2]}, {"strides": [4]}, {"dilations": [2]}])
def test_conv_transpose_of_inf(node):
    operands = np.float32([[[1, np.inf, 1, 1]]]), np.float32([[[1, 2, 3]]])
    assert_like_runtime("ConvTranspose", operands, **node)


@pytest.mark.parametrize("size", [7, 8, 9, 10])
@pytest.mark.parametrize("opset", [10, 11])
def test_conv_transpose_to_a_stated_shape(size, opset):
    operands = normal(1, 2, 4), normal(2, 3, 3)
    assert_like_runtime("ConvTranspose", operands, opset=opset, strides=[2], output_shape=[size])


@given(windows(), st.booleans(), st.booleans())
def test_max_pool_with_indices(shape, ceil_mode, column_major):
    space, window = shape
    ties = np.round(normal(2, 2, *space))
    ceil_mode &= window["auto_pad"] == "NOTSET"
    assert_like_runtime(
        "MaxPool", [ties], outputs=2, ceil_mode=ceil_mode, storage_order=column_major, **window
    )


@given(windows(), st.booleans(), st.booleans())
def test_average_pool(shape, ceil_mode, count_pads):
    space, window = shape
    ceil_mode &= window["auto_pad"] == "NOTSET"
    assume(not (ceil_mode and count_pads and max(window["dilations"]) > 1))
    assert_like_runtime(
        "AveragePool", [normal(1, 2, *space)], ceil_mode=ceil_mode, count_include_pad=count_pads, **window
    )


@given(windows(), st.sampled_from([np.uint8, np.int8]), st.sampled_from([np.uint8, np.int8]))
def test_conv_integer(shape, x_type, w_type):
    space, window = shape
    operands = codes(x_type, 1, 4, *space), codes(w_type, 6, 2, *window["kernel_shape"]), x_type(9), w_type(3)
    # ONNX Runtime's own sums may saturate, so it convolves the differences in float, which holds them exactly.
    differences = [np.float32(x) - zero for x, zero in zip(operands[:2], operands[2:])]
    (expected,) = onnx_runtime(*single("Conv", differences, group=2, **window))
    assert_close(run(*single("ConvInteger", operands, group=2, **window)), [expected.astype(np.int32)])


COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@given(
    st.sampled_from(["linear", "cubic"]),
    st.sampled_from([*COORDINATES, "tf_crop_and_resize"]),
    st.one_of(
        sizes(1, 13, 2),
        st.lists(st.sampled_from([0.3, 0.5, 0.7, 1.0, 1.5, 2.0, 2.3]), min_size=2, max_size=2),
    ),
    st.booleans(),
)
def test_interpolation(mode, coordinates, wanted, exclude_outside):
    target = [None, [1, 2, *wanted]] if isinstance(wanted[0], int) else [np.float32([1, 1, *wanted])]
    roi = np.float32([0, 0, 0.1, -0.2, 1, 1, 0.8, 1.1])
    model, feeds = single(
        "Resize",
        [normal(1, 2, 7, 9), roi, *target],
        mode=mode,
        coordinate_transformation_mode=coordinates,
        exclude_outside=exclude_outside and mode == "cubic",
        extrapolation_value=5.0,
    )
    assert_close(run(model, feeds), ReferenceEvaluator(model).run(None, feeds))


@given(
    st.sampled_from(COORDINATES),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.lists(st.sampled_from([0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0]), min_size=2, max_size=2),
)
def test_nearest_resize(coordinates, rounding, scales):
    operands = normal(1, 2, 8, 12), None, np.float32([1, 1, *scales])
    assert_like_runtime("Resize", operands, coordinate_transformation_mode=coordinates, nearest_mode=rounding)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_in_old_opsets(mode):
    x = normal(1, 2, 10, 10)
    for scales in ([1, 1, 2, 1.7], [1, 1, 0.7, 0.45]):
        assert_like_runtime("Resize", [x, np.float32(scales)], opset=10, mode=mode)
    assert_like_runtime("Upsample", [x, np.float32([1, 1, 2, 1.1])], opset=9, mode=mode)
    assert_like_runtime("Upsample", [x], opset=7, mode=mode, scales=[1.0, 1.0, 3.0, 1.5])


BOUNDS = st.integers(-8, 8) | st.sampled_from([-(2**63), 2**40])


@given(BOUNDS, BOUNDS, st.sampled_from([-(2**40), -3, -1, 1, 2, 2**40]))
def test_slice(start, end, step):
    assert_like_runtime("Slice", [normal(3, 5), [start], [end], [-1], [step]])


@given(sizes(-2, 2, 4), st.sampled_from(["constant", "edge", "reflect"]))
def test_pad(pads, mode):
    assert_like_runtime("Pad", [normal(7, 8), pads, np.float32(3)], mode=mode)


@given(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=3), st.booleans(), st.data())
def test_einsum(terms, ellipsis, data):
    size = {"a": 2, "b": 3, "c": 1, "D": 4}
    batches = [data.draw(st.sampled_from([(), (5,), (2, 1), (2, 5)])) if ellipsis else () for _ in terms]
    operands = [
        normal(*batch, *map(size.get, term), seed=at) for at, (batch, term) in enumerate(zip(batches, terms))
    ]
    dots, used = "..." * ellipsis, sorted(set("".join(terms)))
    kept = data.draw(st.none() | st.permutations(used).map(lambda order: "".join(order[::2])))
    equation = ",".join(dots + term for term in terms) + ("" if kept is None else f"->{kept}{dots}")
    model, feeds = single("Einsum", operands, fed=3, equation=equation)
    assert_close(run(model, feeds), [np.asarray(np.einsum(equation, *operands))])


X, CHANNELS = normal(2, 4, 3, 5), [normal(4, seed=seed) for seed in range(3)]
WHOLE = codes(np.int8, 2, 3, 4).astype(np.int32)
OLD_AND_ODD = [
    ("Softmax", [X], {"opset": 11}),
    ("LogSoftmax", [X], {"opset": 7, "axis": 2}),
    ("Clip", [X], {"opset": 7, "min": -0.5}),
    ("Pad", [X], {"opset": 7, "pads": [0, 0, 1, 2] * 2, "value": 2.0}),
    ("Slice", [X], {"opset": 9, "starts": [1, 0], "ends": [9, -1], "axes": [1, 3]}),
    ("Split", [X], {"opset": 11, "axis": -1, "split": [2, 3], "outputs": 2}),
    ("Squeeze", [X[:1, :1]], {"opset": 11, "axes": [-3]}),
    ("Unsqueeze", [X], {"opset": 11, "axes": [-1, 0]}),
    ("TopK", [np.round(X)], {"opset": 9, "k": 2, "axis": 1, "outputs": 2}),
    ("ReduceSum", [X], {"opset": 11, "axes": [0, -1], "keepdims": 0}),
    ("ReduceL2", [X], {"opset": 13, "axes": [1, 2]}),
    ("ReduceMean", [WHOLE], {"opset": 13, "axes": [1]}),
    ("Dropout", [X], {"opset": 7, "ratio": 0.3}),
    ("BatchNormalization", [X, *CHANNELS, CHANNELS[0] ** 2], {"opset": 9}),
    ("BatchNormalization", [X, X[0], X[1], X[0], X[1] ** 2], {"opset": 7, "spatial": 0}),
    ("InstanceNormalization", [X, *CHANNELS[:2]], {"opset": 7}),
    ("GroupNormalization", [X, *CHANNELS[:2]], {"num_groups": 2}),
    ("LRN", [X], {"size": 3, "alpha": 0.5}),
    ("MatMul", [WHOLE, WHOLE[0].T], {"fed": 2}),
    ("MatMul", [X[0, 0, :, 0], X], {"fed": 2}),
    ("Pow", [WHOLE, np.int64(3)], {}),
    ("Mod", [WHOLE, np.int32([7, -7, 3, -128])], {}),
    ("ArgMax", [np.round(X)], {"axis": 1, "select_last_index": 1}),
    ("CumSum", [WHOLE, np.int32(1)], {"exclusive": 1, "reverse": 1}),
    ("GatherElements", [X, WHOLE[:, :, :2, None] % 8 - 4], {"fed": 2, "axis": 1}),
    ("GatherND", [X, np.int64([[[-1, 2]], [[0, -3]]])], {"fed": 2, "batch_dims": 1}),
    ("Celu", [X], {"alpha": -2.0}),
    ("Softplus", [X * 50], {}),
    (
        "LpPool",
        [X],
        {"kernel_shape": [2, 2], "p": 3, "pads": [1, 0, 0, 1], "strides": [2, 2], "ceil_mode": 1},
    ),
    ("Hardmax", [np.round(X)], {"opset": 11, "axis": 2}),
    ("ReduceLogSumExp", [X * 100], {"opset": 13, "axes": [0, 2]}),
    ("OneHot", [np.int64([[-1, 7], [2, -9]]), np.int64(4), np.float32([2, 5])], {"axis": 1}),
    ("Shrink", [X], {"bias": 0.2}),
    ("ThresholdedRelu", [X], {}),
    ("Tile", [X, [1, 2, 1, 3]], {}),
]


@pytest.mark.parametrize(("op", "operands", "node"), OLD_AND_ODD, ids=[case[0] for case in OLD_AND_ODD])
def test_old_opsets_and_odd_attributes(op, operands, node):
    assert_like_runtime(op, operands, **node)


@pytest.mark.parametrize(
    ("op", "indices"), [("GatherElements", [[0, 3]]), ("GatherND", [[0, 3]]), ("GatherND", [[1, -4]])]
)
def test_an_index_past_its_own_axis_is_an_error(op, indices):
    attributes = {"axis": 1} if op == "GatherElements" else {}
    with pytest.raises(NpusimError, match="outside"):
        run(*single(op, [normal(2, 3), indices], fed=2, **attributes))


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ([np.uint8([[255, 255]]), np.int8([[127], [127]])], [[64770]]),
        ([np.uint8([[130]]), np.uint8([[125]]), np.uint8(128), np.uint8(128)], [[-6]]),
        ([np.uint8([[0, 255]]), np.int8([[127], [-128]]), np.uint8(200), np.int8(-26)], [[-36210]]),
        ([np.uint8([[10, 10], [20, 20]]), np.uint8([[1, 2], [3, 4]]), np.uint8([10, 20])], [[0, 0], [0, 0]]),
    ],
)
def test_integer_products_are_exact(operands, expected):
    assert run(*single("MatMulInteger", operands))[0].tolist() == expected


def test_a_bias_is_added_before_narrowing():
    one, zero = np.float32(1), np.int8(0)
    x, w = np.full((1, 1, 1, 1), 100, np.int8), np.full((1, 1, 1, 1), 2, np.int8)
    assert (
        run(*single("QLinearConv", [x, one, zero, w, one, zero, one, zero, np.int32([-150])]))[0].item() == 50
    )


def test_half_precision_quantising_rounds():
    x = np.float16([0.050018310546875, -0.050018310546875])
    assert run(*single("QuantizeLinear", [x, np.float16(0.0999755859375), np.int8(0)]))[0].tolist() == [1, -1]
