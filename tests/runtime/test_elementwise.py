import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim.errors import NpusimError
from npusim.ir import BF16, BOOL, F16, F32, Builder, DType, Extent, definition, definitions
from npusim.runtime import Executable

KINDS = [k for k, d in definitions().items() if d.family == "elementwise" and d.arity < 3 and not d.defaults]
INEXACT = {"pow", "exp", "log", "erf", "tanh", "sin", "cos"}
SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    2,
    3,
    -3,
    0.5,
    -0.5,
    2.5,
    np.inf,
    -np.inf,
    np.nan,
    1e-40,
    6e4,
    -200.5,
    3e9,
    -1e19,
]


def edge_values(dtype):
    if dtype is BOOL:
        return np.array([False, True])
    low, high = dtype.range
    with np.errstate(over="ignore"):
        return np.array(
            SPECIAL if dtype.is_float else [0, 1, 2, 5, low, high, max(low, -1), max(low, -3)]
        ).astype(dtype.numpy)


@pytest.mark.parametrize("kind", KINDS)
def test_every_op_on_every_pair_of_edge_values(kind):
    from npusim.ops import evaluate

    ran = 0
    for dtype in DType:
        b, values = Builder(), edge_values(dtype)
        inputs = {"x": np.repeat(values, len(values)), "y": np.tile(values, len(values))}
        x, y = (b.input(name, data.shape, dtype) for name, data in inputs.items())
        try:
            graph = b.build({"z": b.op(kind, x, y) if definition(kind).arity == 2 else b.op(kind, x)})
        except NpusimError:
            continue
        ran += 1
        actual, wanted = Executable(graph).run(inputs)["z"], evaluate(graph, inputs, rounded=True)["z"]
        if graph.outputs["z"].type.is_float:
            ulp = float(ml_dtypes.finfo(dtype.numpy).eps) * (3 if dtype is F32 else 1)
            np.testing.assert_allclose(
                actual.astype(float), wanted, rtol=ulp * (kind in INEXACT), err_msg=dtype
            )
            if kind not in ("max", "min"):
                np.testing.assert_array_equal(
                    *(np.signbit(z[wanted == 0].astype(float)) for z in (actual, wanted))
                )
        else:
            np.testing.assert_array_equal(actual.astype(np.int64), wanted, err_msg=dtype)
    assert ran


@pytest.mark.parametrize("source", DType)
def test_casts_to_every_dtype(agrees, source):
    b, values = Builder(), np.resize(edge_values(source), 77)
    x = b.input("x", values.shape, source)
    agrees(b.build({to.value: b.cast(x, to=to) for to in DType}), {"x": values})


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_every_half_widens_and_every_tie_rounds_to_even(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        finite = np.sort(wide[np.isfinite(wide)]).astype(np.float64)
        beyond = 2 * finite[-1] - finite[-2]
        ties = ((np.append(finite, beyond) + np.insert(finite, 0, -beyond)) / 2).astype(np.float32)
        singles = np.concatenate(
            [wide, ties, np.nextafter(ties, np.float32("inf")), np.nextafter(ties, np.float32("-inf"))]
        )
        rounded = singles.astype(dtype.numpy).astype(np.float32)
    b = Builder()
    widened, narrowed = (
        b.cast(b.input("h", halves.shape, dtype), to=F32),
        b.cast(b.input("s", singles.shape), to=dtype),
    )
    outputs = Executable(b.build({"wide": widened, "narrow": narrowed})).run({"h": halves, "s": singles})
    for actual, wanted in ((outputs["wide"], wide), (outputs["narrow"].astype(np.float32), rounded)):
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(wanted))
        np.testing.assert_array_equal(*(z[~np.isnan(wanted)].view(np.uint32) for z in (actual, wanted)))


def test_a_constant_exponent_gives_the_bits_of_any_other():
    b, data = Builder(), np.random.default_rng(0).standard_normal(50_000).astype(np.float32)
    x, y = b.input("x", data.shape), b.input("y", ())
    executable = Executable(b.build({"any": b.pow(x, y), "2": b.pow(x, 2), "3": b.pow(x, 3)}))
    for exponent in (2, 3):
        outputs = executable.run({"x": data, "y": exponent})
        np.testing.assert_array_equal(outputs["any"], outputs[str(exponent)])


@given(st.data())
def test_drawn_chains_of_views_and_arithmetic(agrees, data):
    sizes = st.sampled_from([1, 2, 3, 8, 17, 40, Extent(9, "n"), 0])
    dtype, b = data.draw(st.sampled_from([F32, F16, DType.I8, DType.I64])), Builder()
    values = [b.input("x", data.draw(st.lists(sizes, max_size=4)), dtype)]
    for index in range(data.draw(st.integers(1, 10))):
        x = data.draw(st.sampled_from(values[-3:]))
        fixed = [axis for axis, size in enumerate(x.shape) if not isinstance(size, Extent) and size]
        action = data.draw(
            st.sampled_from(["add", "mul", "select", "transpose", "slice", "reshape", "concat"])
        )
        if action == "transpose":
            x = b.transpose(x, perm=data.draw(st.permutations(range(x.rank))))
        elif action in ("add", "mul", "select"):
            shape = [data.draw(st.sampled_from([size, 1])) for size in x.shape][
                data.draw(st.integers(0, 1)) :
            ]
            y = b.input(f"y{index}", shape, dtype)
            x = b.select(b.lt(x, y), b.neg(x), y) if action == "select" else b.op(action, x, y)
        elif fixed:
            axis = data.draw(st.sampled_from(fixed))
            shape, starts, steps = list(x.shape), [0] * x.rank, [1] * x.rank
            if action == "slice":
                taken = range(shape[axis])[:: data.draw(st.sampled_from([2, -1, -3]))]
                starts[axis], shape[axis], steps[axis] = taken.start, len(taken), taken.step
                x = b.slice(x, starts=starts, sizes=shape, steps=steps)
            elif action == "concat":
                x = b.concat(x, b.abs(x), axis=axis)
            elif axis + 1 in fixed:
                x = b.reshape(x, shape=[*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]])
        values.append(x)
    graph = b.build({"last": values[-1], "other": data.draw(st.sampled_from(values))})
    agrees(graph, extents=dict.fromkeys(graph.extents, 5))


@pytest.mark.parametrize("dtype", [DType.U8, F16, F32, DType.I64])
def test_large_transposes(agrees, dtype):
    b = Builder()
    x = b.input("x", (3, 131, 301), dtype)
    agrees(b.build({str(perm): b.transpose(x, perm=perm) for perm in [(0, 2, 1), (2, 1, 0), (1, 2, 0)]}))


def test_a_chain_longer_than_any_region(agrees):
    b = Builder()
    x = y = b.input("x", (3, 9000))
    for step in range(200):
        y = b.sub(b.mul(y, 0.5), x) if step % 2 else b.add(y, step)
    agrees(b.build({"y": y}))


@pytest.mark.parametrize("spread", [2, 30])
def test_remainders_and_quotients_are_exact_at_any_size(spread):
    rng = np.random.default_rng(spread)
    x, y = (rng.standard_normal((2, 4000)) * 2.0 ** rng.integers(-spread, spread, (2, 4000))).astype(
        np.float32
    )
    x[::3] = np.nextafter(y[::3] * np.rint(x[::3] * 50), np.float32(0))  # just short of a multiple
    i, j = (rng.integers(-(2**31), 2**31, (2, 4000)) >> rng.integers(0, spread, (2, 4000)) | 1).astype(
        np.int32
    )
    b, inputs = Builder(), {"x": x, "y": y, "i": i, "j": j}
    values = [b.input(name, data.shape, DType.of(data.dtype)) for name, data in inputs.items()]
    outputs = {"f": b.rem(*values[:2]), "r": b.rem(*values[2:]), "q": b.div(*values[2:])}
    got = Executable(b.build(outputs)).run(inputs)
    assert got["f"].tobytes() == np.fmod(x, y).tobytes()
    np.testing.assert_array_equal(got["r"], np.fmod(i, j))
    np.testing.assert_array_equal(got["q"], (i - np.fmod(i, j)) // j)
