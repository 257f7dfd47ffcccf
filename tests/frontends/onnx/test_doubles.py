"""float64 inside a model: it gives ONNX Runtime's values, or is refused."""

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import npusim
from npusim import NpusimError
from npusim.testing import assert_verified
from tests.frontends.onnx.models import assert_close, compiled, leaves, normal, onnx_runtime, parsed, run

CONSTANTS = {"tenth": 0.1, "half": 0.5, "two": 2.0, "epsilon": 1e-12, "vast": 1e300, "last": [-1]}
TYPES = {"float": np.float32, "float16": np.float16, "int32": np.int32, "int64": np.int64}
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 64)


def model_of(nodes, x, functions="", **constants):
    """`d` is the input `x` as float64."""
    (kind,) = (name for name, dtype in TYPES.items() if x.dtype == dtype)
    text = f"g ({kind}{list(x.shape)} x) => (y) {{ d = Cast<to = 11>(x) {nodes} }} {functions}"
    return parsed(text, **CONSTANTS, **constants)


def both(model, x):
    (got,), (expected,) = run(model, {"x": x}), onnx_runtime(model, {"x": x})
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    return got, expected


def assert_within_a_step(got, expected):
    with np.errstate(over="ignore"):
        below, above = (np.nextafter(expected, np.float16(end)) for end in (-np.inf, np.inf))
    assert np.where(np.isnan(expected), np.isnan(got), (below <= got) & (got <= above)).all()


def refusal(model, **options):
    with pytest.raises(NpusimError) as caught:
        npusim.load(model, **options)
    return str(caught.value)


SIZE = "s = Shape<start = 1>(x) n = Cast<to = 11>(s)"


# Most of these give another result in float32.
@pytest.mark.parametrize(
    "nodes",
    [
        "r = Sqrt(tenth) y = Cast<to = 10>(r)",
        "a = Add(two, epsilon) b = Sub(a, two) y = Cast<to = 1>(b)",
        "a = Add(two, epsilon) y = Greater(a, two)",
        "a = Sub(two, epsilon) y = Cast<to = 7>(a)",
        "a = Mul(vast, two) b = Div(a, vast) y = CastLike(b, x)",
        "y = Cast<to = 1>(vast)",
        "i = Constant<value = int64 {16777217}>() a = CastLike(i, d) b = Mul(a, two) y = Cast<to = 7>(b)",
        "a = Constant<value = double[2] {1e-50, 3}>() b = Log(a) y = Cast<to = 1>(b)",
        f"{SIZE} a = Sub(n, epsilon) b = Floor(a) c = Cast<to = 7>(b) y = Tile(last, c)",
        f"{SIZE} a = ConstantOfShape<value = double[1] {{0.1}}>(s) b = ReduceSum(a) y = Cast<to = 1>(b)",
        f"{SIZE} m = ReduceSum<keepdims = 0>(n) a = Range(half, m, half) "
        "b = Div(a, tenth) c = Sin(b) y = Cast<to = 1>(c)",
        f"{SIZE} m = Squeeze(s) z = Sub(m, m) o = Div(m, m) a = Range(z, m, o) b = Cast<to = 11>(a) "
        "c = Add(b, epsilon) e = Sub(c, b) f, g = Split<num_outputs = 2>(e) y = Cast<to = 1>(g)",
    ],
)
def test_constants_and_shapes_are_worked_out_in_float64(nodes):
    x = normal(1, 2000)
    np.testing.assert_array_equal(*both(model_of(nodes, x), x))


@pytest.mark.parametrize("external", [False, True])
def test_a_large_table_in_a_file(tmp_path, external):
    table, x = 2 + np.arange(20000) * 1e-12, normal(2)
    model = model_of("a = Sub(table, two) y = Cast<to = 1>(a)", x, table=table)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=external)
    np.testing.assert_array_equal(run(tmp_path / "model.onnx", {"x": x})[0], np.float32(table - 2))


@pytest.mark.parametrize(
    "x",
    [EVERY_HALF, normal(64, 64) * np.float32(10) ** np.linspace(-44, 37, 64, dtype="f4")],
    ids=["f16", "f32"],
)
@pytest.mark.parametrize(
    "nodes",
    [
        "y = IsInf(d)",
        "y = Less(d, half)",
        "y = Shape(d)",
        "y = CastLike(d, x)",
        "t = Transpose(d) a = Abs(t) y = Cast<to = 1>(a)",
        "c = Greater(d, two) a = Where(c, tenth, vast) y = Cast<to = 1>(a)",
        "a = Sub(half, d) y = Cast<to = 1>(a)",
        "a = Mul(d, d) y = Cast<to = 1>(a)",
        "a = Div(two, d) y = Cast<to = 1>(a)",
        "a = Sqrt(d) y = Cast<to = 1>(a)",
        "a = Cast<to = 1>(d) b = Mul(a, a) y = Sub(b, a)",
    ],
)
def test_round_trips_that_keep_every_bit(nodes, x):
    np.testing.assert_array_equal(*both(model_of(nodes, x), x))


# As TorchScript writes the second half of a float16 layer norm below opset 17.
NORM = "p = Pow(d, two) m = ReduceMean(p, last) v = Add(m, epsilon) r = Sqrt(v) q = Div(d, r)"


@pytest.mark.parametrize("length", [1, 768, 14336])
def test_a_half_norm_is_within_a_step(length):
    scales = np.array([0, 1e-7, 1e-4, 1, 300, 1e4])[:, None]
    x = (normal(6, length) * scales).astype(np.float16)
    got, expected = both(model_of(f"{NORM} y = Cast<to = 10>(q)", x), x)
    assert_within_a_step(got, expected)
    assert (got != expected).mean() < 0.002


@pytest.mark.parametrize("target", ["generic", "intel-npu3720"])
def test_a_half_layer_norm_is_recognised(target):
    x = (normal(3, 64) * [[0], [1], [1000]]).astype(np.float16)
    centred = "u = ReduceMean(x, last) c = Sub(x, u) d = Cast<to = 11>(c)"
    model = parsed(f"g (float16[3, 64] x) => (y) {{ {centred} {NORM} y = Cast<to = 10>(q) }}", **CONSTANTS)
    assert [op.kind for op in leaves(compiled(model, {"x": x}, target=target).graph)] == ["layer_norm"]
    assert_close(run(model, {"x": x}, target=target), onnx_runtime(model, {"x": x}), 2e-3)
    assert_verified(npusim.load(model), target=target)


@st.composite
def formulas(draw):
    names, nodes = ["d"], []
    for index in range(draw(st.integers(1, 5))):
        other = draw(st.sampled_from([*names, "tenth", "two", "epsilon"]))
        calls = [f"{op}({names[-1]}, {other})" for op in ("Add", "Sub", "Mul", "Div")]
        calls += [f"{op}({names[-1]})" for op in ("Abs", "Neg", "Sqrt", "Reciprocal")]
        calls += [f"Reduce{op}({names[-1]}, last)" for op in ("Sum", "Mean", "L2", "SumSquare")]
        nodes.append(f"t{index} = {draw(st.sampled_from([*calls, f'Pow({names[-1]}, two)']))}")
        names.append(f"t{index}")
    return f"{' '.join(nodes)} y = Cast<to = 10>({names[-1]})"


@settings(max_examples=100, deadline=None, suppress_health_check=[HealthCheck.filter_too_much])
@given(formulas())
def test_whatever_loads_is_within_a_step(nodes):
    model = model_of(nodes, EVERY_HALF)
    try:
        npusim.load(model)
    except NpusimError:
        assume(False)
    assert_within_a_step(*both(model, EVERY_HALF))


@pytest.mark.parametrize(
    ("dtype", "length", "nodes", "message"),
    [
        ("f2", 8, "a = Add(d, epsilon) y = Sub(a, d)", "Add node 'a': in float32 it could cancel"),
        ("f2", 8, "y = ReduceSum(d)", "ReduceSum node 'y': in float32 it could cancel"),
        ("f2", 8, "a = Mul(d, vast) y = Div(a, vast)", "Mul node 'a': in float32 it could cancel, overflow"),
        ("f4", 8, f"{NORM} y = Cast<to = 10>(q)", "Pow node 'p': in float32 it could cancel, overflow"),
        ("f2", 8, f"{NORM} y = Cast<to = 1>(q)", "Cast node 'y': .* could show in its f32 result"),
        ("f2", 20000, f"{NORM} y = Cast<to = 10>(q)", "Cast node 'y': .* could show in its f16 result"),
        ("f4", 8, "a = Mul(d, d) y = Cast<to = 7>(a)", "could show in its i64 result"),
        ("i4", 8, "y = Cast<to = 6>(d)", "could show in its i32 result"),
        ("f4", 8, "y = Less(d, tenth)", "Less node 'y': its result may depend on the last digits"),
        ("f4", 8, "a = Mul(d, d) y = IsInf(a)", "IsInf node 'y': its result may depend"),
        ("f2", 8, "y = Exp(d)", "Exp node 'y': on float64 it is only supported where it depends on no input"),
        ("f2", 8, "y = Pow(d, tenth)", "Pow node 'y': on float64 it is only supported where"),
        ("f2", 8, "y = Gelu(half)", "Gelu node 'y': this op is not supported on float64"),
    ],
)
def test_what_float64_could_change_is_refused(dtype, length, nodes, message):
    with pytest.raises(NpusimError, match=f"{message}.*export this part of the model in float32"):
        npusim.load(model_of(nodes, np.zeros((1, length), dtype)))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Identity(d)", "output 'y': it is float64"),
        ("y = Add(d, x)", "it mixes float64 with another float type"),
        ("s = Constant<value = int64[2] {99999, 99999}>() y = Expand(two, s)", "past the limit"),
        ("y = Expand(two, half)", "its input 'shape' must hold integers"),
        ("y = Range(half, two, epsilon)", "past the limit"),
        ("y = Range(half, two, d)", "it needs the values of a float64 input at import"),
        ("a = Det(x) b = Cast<to = 11>(a) y = Exp(b)", "the model: Det node 'a'"),
    ],
)
def test_bad_models(nodes, message):
    assert message in refusal(model_of(nodes, normal(1)))


@pytest.mark.parametrize("fuse", [False, True])
def test_a_function_gives_float64_back(fuse):
    function = '<domain: "local", opset_import: ["" : 21]> Square (a) => (b) { b = Mul(a, a) }'
    x = normal(8)
    model = model_of("s = local.Square(d) y = Cast<to = 1>(s)", x, function)
    got = npusim.compile(npusim.load(model, fuse_functions=fuse)).run({"x": x}).outputs["y"]
    np.testing.assert_array_equal(got, np.float32(np.float64(x) ** 2))
    model = model_of("s = local.Square(d) y = IsInf(s)", x, function)
    assert "last digits" in refusal(model, fuse_functions=fuse)
