from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim.errors import NpusimError
from npusim.ir import F16, F32, I8, I32, I64, Builder, Extent
from npusim.ops.idioms import sliced
from npusim.quant import INT8, Format, Quantised
from npusim.runtime import Executable

SIZES = st.sampled_from([1, 2, 3, 20, Extent(6, "n")])
DTYPES = st.sampled_from([F32, F16, I8, I64])
PAST, NEW = Extent(8, "past"), Extent(3, "new")


@given(st.lists(SIZES, min_size=1, max_size=3), st.lists(SIZES | st.just(0), max_size=2), DTYPES, st.data())
def test_gather(agrees, shape, index_shape, dtype, data):
    b, axis = Builder(), data.draw(st.integers(0, len(shape) - 1))
    x = b.transpose(b.input("x", shape, dtype), perm=data.draw(st.permutations(range(len(shape)))))
    index = b.input("i", index_shape, data.draw(st.sampled_from([I32, I64])))
    size = 4 if isinstance(x.shape[axis], Extent) else x.shape[axis]
    indices = np.random.default_rng(0).integers(-size, size, index.type.capacity, index.dtype.numpy)
    graph = b.build({"y": b.gather(x, index, axis=axis)})
    agrees(graph, {"i": np.asarray(indices)}, dict.fromkeys(graph.extents, 4))


@given(st.sampled_from([(), (3,), (2, 700)]), DTYPES, st.sampled_from(["set", "add", "mul", "max", "min"]))
def test_scatter_takes_repeated_rows_in_order(agrees, row, dtype, mode):
    b, indices = Builder(), np.array([4, 0, -1, 2, 4])
    y = b.scatter(
        b.input("x", (5, *row), dtype), b.input("i", (5,), I64), b.input("r", (5, *row), dtype), mode=mode
    )
    agrees(b.build({"y": y}), {"i": indices}, tolerance=1e-3 if dtype is F16 else 1e-6)


@pytest.mark.parametrize("mode", ["add", "mul", "max", "min"])
def test_scatter_of_rows_that_lie_transposed(agrees, mode):
    b, indices = Builder(), np.r_[3:43, 7, 7, -1, 0:16, 20:52, 5]
    rows = b.transpose(b.input("r", (19, len(indices))), perm=(1, 0))
    y = b.scatter(b.input("x", (52, 19)), b.input("i", indices.shape, I64), rows, mode=mode)
    agrees(b.build({"y": y}), {"i": indices}, tolerance=1e-6)


@pytest.mark.parametrize("index", [5, -6, 1 << 40])
def test_an_index_out_of_range_is_reported_and_the_next_run_works(index):
    b = Builder()
    with b.at("lookup"):
        y = b.gather(b.constant(np.arange(5, dtype=np.float32)), b.input("i", (2,), I64))
    executable = Executable(b.build({"y": y}))
    with pytest.raises(NpusimError, match=f"lookup.*index {index} is outside an axis of 5"):
        executable.run({"i": [0, index]})
    assert executable.run({"i": [4, -5]})["y"].tolist() == [4, 0]


def cache_graph(read_old):
    b = Builder()
    cache, new = b.input("cache", (2, PAST, 4)), b.input("new", (2, NEW, 4))
    updated = b.update(cache, new, axis=1)
    total = b.reduce(b.add(cache, updated) if read_old else updated, kind="sum", axis=1)
    return b.build({"total": total, "cache.out": updated}, {"cache": "cache.out"})


@pytest.mark.parametrize("read_old", [False, True])
def test_a_state_is_updated_in_the_callers_array(read_old):
    cache = np.ones((2, 8, 4), np.float32)
    inputs = {"cache": cache, "new": np.full((2, 2, 4), 10, np.float32)}
    outputs = Executable(cache_graph(read_old)).run(inputs, extents={"past": 5, "new": 2})
    assert outputs["cache.out"] is cache
    assert cache[1, :, 3].tolist() == [1, 1, 1, 10, 10, 1, 1, 1]
    assert (outputs["total"] == 23 + 5 * read_old).all()


def test_new_entries_must_fit_the_valid_cache():
    inputs = {"cache": np.zeros((2, 8, 4), np.float32), "new": np.zeros((2, 3, 4), np.float32)}
    with pytest.raises(NpusimError, match="3 new entries do not fit a cache of 2"):
        Executable(cache_graph(False)).run(inputs, extents={"past": 2, "new": 3})


def test_an_update_leaves_a_plain_input_alone():
    b, cache = Builder(), np.zeros(4, np.float32)
    graph = b.build({"y": b.update(b.input("cache", (4,)), b.input("new", (1,)), axis=0)})
    assert Executable(graph).run({"cache": cache, "new": [7]})["y"].tolist() == [0, 0, 0, 7]
    assert not cache.any()


def test_states_may_swap_and_reverse():
    b, inputs = Builder(), {"p": np.array([1, 2, 3]), "q": np.array([4, 5, 6])}
    p, q = b.input("p", (3,), I64), b.input("q", (3,), I64)
    graph = b.build({"p2": sliced(b, q, 0, 2, 3, -1), "q2": p, "old": q}, {"p": "p2", "q": "q2"})
    outputs = Executable(graph).run(inputs)
    assert [x.tolist() for x in (*inputs.values(), outputs["old"])] == [[6, 5, 4], [1, 2, 3], [4, 5, 6]]


def test_each_call_updates_the_state_that_it_is_given():
    b = Builder()
    counter = Executable(b.build({"next": b.add(b.input("count", (1,), I32), 1)}, {"count": "next"}))
    first, second, frozen = (np.array([start], np.int32) for start in (0, 10, 20))
    frozen.flags.writeable = False
    counts = [
        counter.run({"count": x})["next"].item() for x in (first, first, second, frozen, frozen, [5], first)
    ]
    assert counts == [1, 2, 11, 21, 21, 6, 3]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_elements(agrees, axis):
    b, indices = Builder(), np.random.default_rng(0).integers(-5, 5, (4, 1, 5))
    x = b.transpose(b.input("x", (5, 6, 7)), perm=(2, 0, 1))
    agrees(b.build({"y": b.gather_elements(x, b.input("i", indices.shape, I64), axis=axis)}), {"i": indices})


def test_one_array_given_for_two_states_becomes_two():
    b, zeros = Builder(), np.zeros(2, np.float32)
    updated = {
        f"{name}2": b.update(b.input(name, (2,)), b.constant(np.float32([new])), axis=0)
        for name, new in (("k", 1), ("v", 2))
    }
    outputs = Executable(b.build(updated, {"k": "k2", "v": "v2"})).run({"k": zeros, "v": zeros})
    assert [x.tolist() for x in outputs.values()] == [[0, 1], [0, 2]]


def test_a_quantised_state():
    b, format = Builder(), Format(INT8, scale="f32")
    updated = b.update(b.input("cache", (PAST, 2), format), b.input("new", (1, 2), format), axis=0)
    cache = Quantised.from_codes(format, np.ones((8, 2), np.int8), np.ones((8, 1)))
    new = Quantised.from_codes(format, np.array([[-3, 4]], np.int8), np.array([[0.5]]))
    Executable(b.build({"out": updated}, {"cache": "out"})).run(
        {"cache": cache, "new": new}, extents={"past": 3}
    )
    assert cache.dequantise()[1:4].tolist() == [[1, 1], [-1.5, 2], [1, 1]]


def test_iota_and_extent(agrees):
    b = Builder()
    outputs = agrees(b.build({"y": b.sub(b.extent(of=PAST), b.iota(size=PAST))}), extents={"past": 3})
    assert outputs["y"].tolist() == [3, 2, 1]


@pytest.mark.parametrize("dtype", [I8, F16, F32, I64])
def test_copies_of_every_small_shape_and_step(agrees, dtype):
    b, outputs, sizes = Builder(), [], (1, 2, 3, 4, 7, 8, 17, 33, 150)
    for rows, columns in product(sizes, sizes):
        x = b.input(f"x{rows}_{columns}", (2, rows, columns), dtype)
        outputs += [b.transpose(x, perm=perm) for perm in ((0, 2, 1), (1, 0, 2))]
        outputs += [sliced(b, x, 2, 0, -(-columns // step), step) for step in (2, 3, 4, 5)]
        outputs += [sliced(b, x, 2, columns - 1, columns, -1), b.concat(x, x, axis=2)]
        outputs.append(b.broadcast(sliced(b, x, 2, 0, 1), shape=x.shape))
    agrees(b.build({str(index): y for index, y in enumerate(outputs)}))


@given(st.sampled_from([1, 5, 16, 37, 300]), st.sampled_from([1, 7, 8, 50]), st.integers(0, 60), DTYPES)
def test_gather_of_nearby_columns(agrees, length, count, spread, dtype):
    b, rng = Builder(), np.random.default_rng(spread)
    indices = (np.arange(count) + rng.integers(0, spread + 1, count) - 3) % length - length * (spread % 2)
    y = b.gather(b.input("x", (3, 9, length), dtype), b.input("i", (count,), I64), axis=2)
    agrees(b.build({"y": y}), {"i": indices})


def test_padding_a_constant_is_not_repeated_in_each_run(agrees):
    b, zero = Builder(), np.zeros((), np.float32)
    padded = b.concat(
        b.constant(np.arange(90, dtype=np.float32)), b.broadcast(b.constant(zero), shape=(10,)), axis=0
    )
    graph = b.build({"y": b.add(b.input("x", (100,)), padded)})
    agrees(graph, tolerance=1e-7)
    assert len(Executable(graph).profile({"x": np.zeros(100, np.float32)})) == 1


@pytest.mark.parametrize("dtype", [F32, I8])
def test_branches_are_made_inside_their_concatenation_with_channels_last(agrees, draw, dtype):
    b, rng = Builder(), np.random.default_rng(0)
    place = {"strides": (1, 1), "pads": (0, 0, 0, 0), "dilations": (1, 1)}

    def layer(x, filters):
        return b.convert(b.conv(x, b.constant(draw(rng, (filters, x.shape[1], 1, 1), dtype)), **place), dtype)

    x = b.transpose(b.input("x", (2, 9, 11, 20), dtype), perm=(0, 3, 1, 2))
    first, second = layer(x, 32), layer(x, 20)
    inner = b.concat(first, b.neg(second), axis=1)
    graph = b.build({"y": layer(b.concat(inner, layer(first, 16), axis=1), 24)})
    agrees(graph, tolerance=1e-5)
    steps = Executable(graph).profile({"x": draw(rng, (2, 9, 11, 20), dtype)}, runs=1)
    assert not [step for step in steps if "concat" in step.op]


def test_a_part_that_is_joined_twice_or_elsewhere_too(agrees):
    b = Builder()
    x = b.neg(b.input("x", (5, 40)))
    y = b.abs(x)
    agrees(b.build({"twice": b.concat(x, y, x, axis=1), "again": b.concat(y, x, axis=0), "sum": b.add(x, y)}))
