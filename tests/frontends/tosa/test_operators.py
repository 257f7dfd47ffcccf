"""What Arm's generated tests leave out. `make test-tosa` runs those."""

import numpy as np
import pytest

import npusim
from tests.frontends.tosa.graphs import Function, Spelled, choice, saved, tensor

RNG = np.random.default_rng(0)


def run(path, feeds, **options):
    return npusim.compile(npusim.load(path, **options)).run(feeds).outputs


def conv(f, x, weights, out, pad, zero=0, element="f32", acc="f32"):
    zeros = (
        f.const([zero if element == "i8" else 0.0], element),
        f.const([0 if element == "i8" else 0.0], element),
    )
    operands = [x, f.const(weights, element), f.const([1 if element == "i8" else 1.0], acc), *zeros]
    return f.op(
        "conv2d", operands, tensor(out, acc), pad=pad, stride=[1, 1], dilation=[1, 1], acc_type=Spelled(acc)
    )


def convolved(x, weights):
    windows = np.lib.stride_tricks.sliding_window_view(x, weights.shape[1:3], (1, 2))
    return np.einsum("nhwcyx,myxc->nhwm", windows, weights) + 1


@pytest.mark.parametrize("inverse", [False, True])
def test_fourier_transforms_agree_with_numpy(tmp_path, inverse):
    f, type, half = Function(), tensor((2, 4, 8), "f32"), tensor((2, 4, 5), "f32")
    parts, feeds = (
        [f.input(name, type) for name in "ab"],
        dict(zip("ab", RNG.standard_normal((2, 2, 4, 8), "f4"))),
    )
    results = *f.op("fft2d", parts, type, type, inverse=inverse), *f.op("rfft2d", parts[:1], half, half)
    outputs = run(saved(tmp_path, f, **dict(zip("pqrs", results))), feeds)
    signal = feeds["a"] + 1j * feeds["b"]
    expected = np.fft.ifft2(signal, norm="forward") if inverse else np.fft.fft2(signal)
    np.testing.assert_allclose(outputs["p"] + 1j * outputs["q"], expected, atol=1e-5)
    np.testing.assert_allclose(outputs["r"] + 1j * outputs["s"], np.fft.rfft2(feeds["a"]), atol=1e-5)


def test_the_transposes_around_a_channels_first_model_cancel(tmp_path):
    f, weights, x = Function(), RNG.integers(-4, 4, (5, 3, 3, 2)) / 4, RNG.standard_normal((1, 2, 6, 6), "f4")
    last = f.op(
        "transpose", [f.input("x", tensor(x.shape, "f32"))], tensor((1, 6, 6, 2), "f32"), perms=[0, 2, 3, 1]
    )
    y = conv(f, last, weights, (1, 4, 4, 5), [0] * 4)
    path = saved(tmp_path, f, y=f.op("transpose", [y], tensor((1, 5, 4, 4), "f32"), perms=[0, 3, 1, 2]))
    assert [op.kind for op in npusim.load(path).ops] == ["conv", "add"]
    expected = convolved(x.transpose(0, 2, 3, 1), weights).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(run(path, {"x": x})["y"], expected, atol=1e-5)


@pytest.mark.parametrize(("fill", "joins"), [(7, True), (0, False)])
def test_padding_with_the_zero_point_joins_its_convolution(tmp_path, fill, joins):
    f, weights, x = (
        Function(),
        RNG.integers(-99, 99, (3, 3, 3, 2)),
        RNG.integers(-128, 128, (1, 4, 4, 2), np.int8),
    )
    operands = [f.input("x", tensor(x.shape, "i8")), f.shape(0, 0, 2, 0, 0, 1, 0, 0), f.const([fill], "i8")]
    padded = f.op("pad", operands, tensor((1, 6, 5, 2), "i8"))
    path = saved(tmp_path, f, y=conv(f, padded, weights, (1, 5, 3, 3), [0, 1, 0, 0], 7, "i8", "i32"))
    assert any(op.kind == "concat" for op in npusim.load(path).ops) != joins
    wide = np.pad(x.astype(int), ((0, 0), (2, 0), (0, 1), (0, 0)), constant_values=fill) - 7
    expected = convolved(np.pad(wide, ((0, 0), (0, 1), (0, 0), (0, 0))), weights)
    np.testing.assert_array_equal(run(path, {"x": x})["y"], expected)


def test_open_sizes_come_from_the_user(tmp_path):
    f = Function()
    rows = f.op("reshape", [f.input("x", "tensor<?x2x3xf32>"), f.shape(-1, 6)], "tensor<?x6xf32>")
    y = f.op("reduce_sum", [rows], "tensor<*xf32>", axis=1)
    x = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    outputs = run(saved(tmp_path, f, y=y), {"x": x}, shapes={"x": x.shape})
    np.testing.assert_array_equal(outputs["y"], x.sum(axis=(1, 2))[:, None], strict=True)


def test_quantised_and_unsigned_types_of_mlir_hold_their_codes(tmp_path):
    f, codes = Function(), "tensor<256x!quant.uniform<i8<-128:127>:f32, 0.5:-128>>"
    operands = [f.input("x", "tensor<256xui8>"), f.const([2**30], "i32"), f.const([30], "i8")]
    flags = {"scale32": True, "per_channel": False, "input_unsigned": True, "output_unsigned": False}
    operands += [f.const([0], "i8"), f.const([-128], "i8")]
    y = f.op("rescale", operands, codes, rounding_mode=choice("rounding_mode", "SINGLE_ROUND"), **flags)
    outputs = run(saved(tmp_path, f, y=y), {"x": np.arange(256, dtype=np.uint8)})
    np.testing.assert_array_equal(outputs["y"], np.arange(-128, 128, dtype=np.int8), strict=True)


def test_a_branch_sees_what_is_computed_around_it_in_any_order(tmp_path):
    f, row = Function(), "tensor<2xi32>"
    x = f.input("x", row)
    doubled = f.op("add", [x, x], row)
    sides = [f.region([], lambda: [doubled]), f.region([], lambda: [x])]
    y = f.op("cond_if", [f.input("flag", "tensor<i1>")], row, regions=sides)
    f.lines.reverse()
    path = saved(tmp_path, f, y=y)
    results = [
        run(path, {"x": np.int32([1, 2]), "flag": np.array(flag)})["y"].tolist() for flag in (True, False)
    ]
    assert results == [[2, 4], [1, 2]]
