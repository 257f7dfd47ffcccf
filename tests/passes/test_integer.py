from itertools import product

import numpy as np
import pytest

from npusim.ir import I8, I32
from npusim.ops import evaluate
from tests.passes.helpers import compiled, graph_of, labels, run, unreadable


def lowered_product(x, w, x_zero, w_zero, constant):
    arrays = {"x": x, "w": w, "x_zero": np.asarray(x_zero, x.dtype), "w_zero": np.asarray(w_zero, w.dtype)}
    fed = {"x": x} if constant else arrays

    def build(b, *given):
        return b.matmul_integer(*given, *map(b.constant, list(arrays.values())[len(given) :]))

    graph = graph_of(
        build, **{name: (a.shape, "i8" if a.dtype == np.int8 else "u8") for name, a in fed.items()}
    )
    (matmul,) = (op for op in compiled(graph, passes=["integer"]).graph.ops if op.kind == "matmul")
    assert [value.dtype for value in (*matmul.operands, matmul.result)] == [I8, I8, I32]
    return compiled(graph), fed


@pytest.mark.parametrize(("x_type", "w_type"), list(product([np.int8, np.uint8], repeat=2)))
@pytest.mark.parametrize(("x_zeros", "w_zeros"), [((), ()), ((5, 1), (33,)), ((2, 5, 1), ())])
@pytest.mark.parametrize("constant", [False, True])
def test_every_mix_of_types_and_zero_points_is_exact(x_type, w_type, x_zeros, w_zeros, constant):
    random = np.random.default_rng(0)
    shapes = ((2, 5, 40), x_type), ((40, 33), w_type), (x_zeros, x_type), (w_zeros, w_type)
    x, w, x_zero, w_zero = (np.asarray(random.integers(0, 256, shape)).astype(type) for shape, type in shapes)
    program, inputs = lowered_product(x, w, x_zero, w_zero, constant)
    expected = (x.astype(int) - x_zero) @ (w.astype(int) - w_zero)
    np.testing.assert_array_equal(evaluate(program.graph, inputs)["y"], expected)


@pytest.mark.parametrize(
    ("x", "w", "x_zero", "w_zero", "expected"),
    [
        ([[255, 255]], np.int8([[127], [127]]), 0, 0, [[64770]]),
        ([[10, 10], [20, 20]], np.uint8([[1, 2], [3, 4]]), [[10], [20]], 0, [[0, 0], [0, 0]]),
        ([[130]], np.uint8([[125]]), 128, 128, [[-6]]),
        ([[0, 255]], np.int8([[127], [-128]]), 200, -26, [[-36210]]),
    ],
)
def test_products_that_compilers_have_got_wrong(x, w, x_zero, w_zero, expected):
    program, inputs = lowered_product(np.uint8(x), w, x_zero, w_zero, constant=True)
    assert run(program, **inputs).tolist() == expected


@pytest.mark.parametrize(("x_zero", "expected"), [(128, "matmul"), (3, "matmul+sub")])
def test_constant_corrections_need_no_op_of_their_own_and_no_weights_yet(x_zero, expected):
    def build(b, x):
        zeros = b.constant(np.uint8(x_zero)), b.constant(np.full(64, 128, np.uint8))
        return b.matmul_integer(x, unreadable(b, (64, 64), "u8"), *zeros)

    assert labels(compiled(graph_of(build, x=((2, 64), "u8")))) == ["cast+sub+cast", expected]


def dynamic_linears(b, x):
    codes, scale, zero = b.emit("dynamic_quantize_linear", [x], {}).results
    results = []
    for value in (127, -100):
        w, w_zero = b.constant(np.full((64, 1100), value, np.int8)), b.constant(np.zeros(1100, np.int8))
        sums = b.cast(b.matmul_integer(codes, w, zero, w_zero), to="f32")
        results.append(b.mul(sums, b.mul(scale, b.constant(np.full(1100, 1e-4, np.float32)))))
    return tuple(results)


def test_dynamic_quantisation_is_one_quantiser_and_an_epilogue_for_each_product():
    graph = graph_of(dynamic_linears, x=(3, 64))
    program = compiled(graph)
    assert labels(program) == ["dynamic_quantize_linear", "cast", *["matmul+mul+sub+rescale"] * 2]
    inputs = {"x": np.random.default_rng(0).standard_normal((3, 64), np.float32)}
    np.testing.assert_array_equal(run(program, **inputs), run(compiled(graph, passes=[]), **inputs))


@pytest.mark.parametrize("options", [{"target": "intel-npu3720"}, {"amp": "fp16:O2"}])
def test_sums_and_scales_do_not_pass_through_fp16(options):
    # The sums are 2e6, past the largest fp16, and the product of the scales is 4e-7, among its subnormals.
    program = compiled(graph_of(dynamic_linears, x=(1, 64)), **options)
    np.testing.assert_allclose(run(program, x=np.ones((1, 64))), 64 * 127e-4, rtol=2**-10)


def test_biased_sums_past_fp16_are_scaled_before_they_are_narrowed():
    def build(b, x, w):
        sums = b.add(b.matmul_integer(x, w, b.scalar(0, x.dtype), b.scalar(0, w.dtype)), 35_230)
        return b.mul(b.cast(sums, to="f32"), 0.001)

    graph = graph_of(build, x=((1, 2), "u8"), w=((2, 1), "i8"))
    program = compiled(graph, "intel-npu3720", set={"stack.converts_io": False})
    assert run(program, x=[[255, 255]], w=[[127], [127]]).tolist() == [[100]]
