import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim.ir import BF16, F16, F32, I8, I32, I64, U8, Builder, DType, Extent, decomposition
from npusim.ops.idioms import sliced
from npusim.runtime import Executable

SIZES = st.sampled_from([1, 2, 5, 16, 37, 150, Extent(40, "n"), 0])
SHAPES = st.lists(SIZES, min_size=1, max_size=3)
TOLERANCE = {F32: 1e-5, F16: 1e-3, BF16: 8e-3}


def valid(graph):
    return dict.fromkeys(graph.extents, 21)


@given(SHAPES, st.sampled_from([F32, F16, I8, I64]), st.sampled_from(["sum", "max", "min"]), st.booleans())
def test_reduce_and_cumsum_along_every_axis(agrees, shape, dtype, kind, transposed):
    b = Builder()
    x = b.input("x", shape, dtype)
    x = b.transpose(x, perm=range(x.rank)[::-1]) if transposed else x
    outputs = {f"reduce{axis}": b.reduce(x, kind=kind, axis=axis) for axis in range(x.rank)}
    graph = b.build(outputs | {f"cumsum{axis}": b.cumsum(x, axis=axis) for axis in range(x.rank)})
    agrees(graph, extents=valid(graph), tolerance=TOLERANCE.get(dtype, 0))


def test_products(agrees):
    b = Builder()
    tensors = b.input("x", (9, 20)), b.input("n", (9, 20), I32)
    agrees(
        b.build({f"{x.name}{a}": b.reduce(x, kind="prod", axis=a) for x in tensors for a in (0, 1)}),
        tolerance=1e-5,
    )


@pytest.mark.parametrize("acc", [F32, F16])
def test_a_sum_follows_the_stated_order_however_it_is_cut(acc):
    data = np.random.default_rng(0).standard_normal((70, 100)).astype(np.float32)

    def add(a, b):
        return (a + b).astype(acc.numpy).astype(np.float32)

    lanes, running = np.zeros((70, 16), np.float32), np.zeros(100, np.float32)
    for i in range(100):
        lanes[:, i % 16] = add(lanes[:, i % 16], data[:, i])
    while lanes.shape[1] > 1:
        lanes = add(*np.split(lanes, 2, axis=1))
    for row in data:
        running = add(running, row)

    for axis, wanted in ((0, running), (1, lanes)):
        b, attrs = Builder(), {"kind": "sum", "axis": axis, "acc": acc}
        x = b.input("x", data.shape)
        start = b.reduce(sliced(b, x, axis, 0, 48), raw=True, **attrs)
        cut = b.reduce(sliced(b, x, axis, 48, data.shape[axis] - 48), start, resume=True, **attrs)
        for actual in (
            Executable(b.build({"whole": b.reduce(x, **attrs), "cut": cut})).run({"x": data}).values()
        ):
            np.testing.assert_array_equal(actual.ravel(), wanted.ravel())


def test_a_nan_reaches_the_maximum_from_any_place(agrees):
    b = Builder()
    x = b.input("x", (37, 37))
    graph = b.build({f"{kind}{a}": b.reduce(x, kind=kind, axis=a) for kind in ("max", "min") for a in (0, 1)})
    outputs = agrees(graph, {"x": np.diag(np.full(37, np.nan, np.float32))})
    assert all(np.isnan(output).all() for output in outputs.values())


@pytest.mark.parametrize("kind", ["softmax", "log_softmax", "layer_norm", "rms_norm"])
@given(shape=SHAPES, dtype=st.sampled_from([F32, F16]), data=st.data())
def test_a_norm_gives_the_bits_of_its_decomposition(agrees, draw, kind, shape, dtype, data):
    b = Builder()
    x, first = b.input("x", shape, dtype), data.draw(st.sampled_from([-1, -1, 0]))
    if "norm" in kind:
        parameters = [b.input(name, shape[-1:]) for name in ("gamma", "beta")[: 1 + (kind == "layer_norm")]]
        y = b.op(kind, x, *parameters, axes=range(x.rank)[first:])
    else:
        y = b.op(kind, x, axis=first)
    graph = b.build({"y": y, "parts": b.inline(decomposition(y.producer), y.producer.operands)[0]})
    outputs = agrees(graph, extents=valid(graph), tolerance=TOLERANCE[dtype])
    assert outputs["y"].tobytes() == outputs["parts"].tobytes()


def test_softmax_of_masked_and_broken_rows(agrees):
    b, rows = Builder(), [[-np.inf] * 3, [0, -np.inf, 0], [np.nan, 0, 1], [np.inf, 0, 1], [-6e4, -6e4, -7e4]]
    outputs = agrees(b.build({"y": b.softmax(b.input("x", (5, 3)))}), {"x": np.array(rows, np.float32)})
    assert outputs["y"][[1, 4]].tolist() == [[0.5, 0, 0.5], [0.5, 0.5, 0]]


@given(SHAPES, st.sampled_from([F32, BF16, U8, I64]), st.booleans(), st.data())
def test_sort_and_top_k(agrees, draw, shape, dtype, descending, data):
    b, axis = Builder(), data.draw(st.integers(0, len(shape) - 1))
    x = b.input("x", shape, dtype)
    results = b.emit("sort", [x], {"axis": axis, "descending": descending}).results
    if not isinstance(shape[axis], Extent) and data.draw(st.booleans()):
        kept = data.draw(st.sampled_from([1, 3, 17]))
        results = [sliced(b, result, axis, 0, min(kept, shape[axis])) for result in results]
    values = draw(np.random.default_rng(0), x.type.capacity, dtype)
    if dtype.is_float:
        values.reshape(-1)[::3] = np.resize([np.nan, -0.0, 0.0, -np.inf, 1], len(values.reshape(-1)[::3]))
    graph = b.build(dict(zip(("values", "indices"), results)))
    agrees(graph, {"x": values}, valid(graph))


@given(
    st.integers(1, 3),
    st.sampled_from([1, 3, 41]),
    st.sampled_from([F32, I8]),
    st.sampled_from(["max", "sum"]),
    st.data(),
)
def test_pool(agrees, count, channels, dtype, kind, data):
    def numbers(low, high, times=1):
        return data.draw(st.tuples(*[st.integers(low, high)] * count * times))

    b = Builder()
    x = b.input(
        "x",
        (Extent(3, "n"), channels, *numbers(5, 9)[1:], data.draw(st.sampled_from([5, 9, 40, 700]))),
        dtype,
    )
    y = b.pool(
        x,
        kind=kind,
        window=numbers(1, 3),
        strides=numbers(1, 3),
        pads=numbers(0, 2, 2),
        dilations=numbers(1, 2),
    )
    agrees(b.build({"y": y}), extents={"n": 2}, tolerance=1e-6)


@pytest.mark.parametrize("kept", [1, 5, 16, 17, 100, 300, 1001])
def test_top_k_of_long_rows_with_ties(agrees, kept):
    b, rng = Builder(), np.random.default_rng(0)
    rows = np.float32([np.arange(1001), -np.arange(1001), np.zeros(1001), *rng.integers(-90, 90, (5, 1001))])
    results = b.emit("sort", [b.input("x", rows.shape)], {"descending": True}).results
    agrees(b.build({x.name: sliced(b, x, 1, 0, kept) for x in results}), {"x": rows})


@pytest.mark.parametrize("kind", ["sum", "prod", "max", "min"])
def test_many_short_rows_get_the_bits_that_a_few_get(kind):
    rng, b, outputs, inputs = np.random.default_rng(0), Builder(), {}, {}
    for length in range(1, 17):
        data = inputs[f"x{length}"] = rng.standard_normal((100, length), np.float32)
        data[:10] = rng.choice([0.0, -0.0], (10, length))
        x = b.input(f"x{length}", data.shape)
        outputs[f"many{length}"] = b.reduce(x, kind=kind, axis=1)
        outputs[f"few{length}"] = b.reduce(sliced(b, x, 0, 0, 30), kind=kind, axis=1)
    results = list(Executable(b.build(outputs)).run(inputs).values())
    for many, few in zip(results[::2], results[1::2]):
        assert many[:30].tobytes() == few.tobytes()


def test_a_pool_gives_the_same_bits_in_either_layout():
    b, data = Builder(), np.random.default_rng(0).standard_normal((2, 40, 11, 37), np.float32)
    planes, pixels = b.input("planes", data.shape), b.input("pixels", (2, 11, 37, 40))
    place = {"window": (3, 3), "strides": (1, 2), "pads": (1, 2, 0, 1), "dilations": (2, 1)}
    images = planes, b.transpose(pixels, perm=(0, 3, 1, 2))
    graph = b.build({str(i): b.pool(x, kind="sum", **place) for i, x in enumerate(images)})
    first, second = Executable(graph).run({"planes": data, "pixels": data.transpose(0, 2, 3, 1)}).values()
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("dtype", [F32, F16, U8, I64])
@pytest.mark.parametrize("length", [3 * 8192, 50_000, 50_001])
def test_the_extremes_of_one_long_row(agrees, draw, dtype, length):
    b = Builder()
    x = b.input("x", (1, length), dtype)
    graph = b.build({kind: b.reduce(x, kind=kind, axis=1) for kind in ("max", "min")})
    for place in (0, length // 2 + 5, length - 1):
        data = draw(np.random.default_rng(0), x.shape, dtype).clip(1, 50)
        data[0, place], data[0, -1 - place] = 60, 0
        assert [int(y.item()) for y in agrees(graph, {"x": data}).values()] == [60, 0]
        if dtype.is_float:
            data[0, place] = np.nan
            assert np.isnan(list(agrees(graph, {"x": data}).values())).all()


def test_norms_of_short_rows_read_a_state_as_it_was_before_its_update():
    b, rng = Builder(), np.random.default_rng(0)
    state = b.input("state", (4, 64))
    rows = b.transpose(state, perm=(1, 0))
    before = b.rms_norm(rows)
    updated = b.scatter(state, b.constant(np.int32([1])), b.input("row", (1, 64)))
    graph = b.build({"before": before, "updated": updated, "after": b.layer_norm(rows)}, {"state": "updated"})
    x, row = rng.standard_normal((4, 64), np.float32), rng.standard_normal((1, 64), np.float32)
    found = Executable(graph).run({"state": x.copy(), "row": row})["after"]
    np.testing.assert_allclose(found, ((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)).T, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
@pytest.mark.parametrize("length", [5, 16, 49, 200])
def test_interleaved_rows_get_the_bits_of_contiguous_ones(dtype, length):
    data, b = (np.random.default_rng(0).standard_normal((2, length, 37)) * 50).astype(dtype), Builder()
    across = b.transpose(b.input("across", data.shape, DType.of(data.dtype)), perm=(0, 2, 1))
    along = b.input("along", across.shape, across.dtype)
    for kind in ("sum", "max"):
        graph = b.build({x.name: b.reduce(x, kind=kind, axis=2) for x in (across, along)})
        first, second = Executable(graph).run({"across": data, "along": data.swapaxes(1, 2)}).values()
        assert first.tobytes() == second.tobytes()
