"""On a target without i64, integers keep their values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from npusim import NpusimError
from npusim.ir import I32, I64, DType
from npusim.ops import evaluate
from npusim.ops.ranges import integer_ranges
from tests.passes.helpers import compiled, graph_of, run, weights

NO_I64 = {"set": {"types.missing": ["i64"]}}
EDGES = [0, 1, -1, 3, 50_000, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32 + 1, -(2**40), 2**62]


def hosted(program):
    return [op.label for op in program.graph.ops if op.host]


@pytest.mark.parametrize("index", [2**32 + 1, -(2**32) + 1, 2**31])
@pytest.mark.parametrize("kind", ["gather", "gather_elements"])
def test_an_index_past_i32_is_out_of_range(kind, index):
    graph = graph_of(lambda b, x, i: b.op(kind, x, b.reshape(i, shape=(2,))), x=(4,), i=((1, 2), "i64"))
    program = compiled(graph, **NO_I64)
    assert not hosted(program)
    assert run(program, x=[5, 6, 7, 8], i=[[-1, 1]]).tolist() == [8, 6]
    with pytest.raises(NpusimError, match="outside an axis"):
        run(program, x=[5, 6, 7, 8], i=[[0, index]])


def test_positions_counted_from_token_ids_stay_on_the_chip():
    def build(b, ids):
        real = b.cast(b.op("not", b.eq(ids, 1)), to=I64)
        return b.gather(weights(b, 8, 2), b.add(b.mul(b.cumsum(real, axis=0), real), 1))

    graph, ids = graph_of(build, ids=((4,), "i64")), np.array([7, 2**32 + 1, 1, 1])
    program = compiled(graph, **NO_I64, no_host=True)
    np.testing.assert_array_equal(run(program, ids=ids), graph.ops[-1].operands[0].small()[[2, 3, 1, 1]])


def test_arithmetic_that_may_not_fit_goes_to_the_host_or_is_refused():
    graph = graph_of(lambda b, x: b.mul(b.cast(x, to=I64), 100_000), x=((1,), "i32"))
    program = compiled(graph, **NO_I64)
    assert hosted(program) == ["mul"]
    assert not program.estimate().complete
    assert run(program, x=[100_000]).tolist() == [10**10]
    with pytest.raises(NpusimError, match="'mul': it lacks i64 .* may not fit i32"):
        npusim.compile(graph, **NO_I64, no_host=True)


STEPS = {
    **{kind: lambda b, x, y, kind=kind: b.op(kind, x, y) for kind in ("add", "sub", "mul", "div", "rem", "max", "min")},
    **{f"{kind} of a row": lambda b, x, y, kind=kind: b.broadcast(b.reduce(x, kind=kind, axis=0), shape=(3,))
       for kind in ("sum", "prod", "max")},
    "neg": lambda b, x, y: b.neg(x),
    "abs": lambda b, x, y: b.abs(x),
    "relu": lambda b, x, y: b.relu(x),
    "clip": lambda b, x, y: b.min(b.max(x, -5), 70_000),
    "less": lambda b, x, y: b.cast(b.lt(x, y), to=I64),
    "equal": lambda b, x, y: b.select(b.eq(x, y), x, 2),
    "nonzero": lambda b, x, y: b.cast(b.cast(x, to="bool"), to=I64),
    "wrap": lambda b, x, y: b.cast(b.cast(x, to=I32), to=I64),
    "as float": lambda b, x, y: b.cast(b.cast(x, to="f32"), to=I64),
    "running sum": lambda b, x, y: b.cumsum(x, axis=0),
    "order": lambda b, x, y: b.emit("sort", [x], {}).results[1],
    "mix": lambda b, x, y: b.slice(b.concat(x, y, axis=0), starts=[1], sizes=[3], steps=[1]),
}  # fmt: skip
rows = st.lists(st.sampled_from(EDGES), min_size=3, max_size=3).map(np.array)


@settings(max_examples=120)
@given(
    rows,
    rows,
    rows,
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9)), min_size=1, max_size=4),
)
def test_any_integer_graph_gives_the_values_of_i64(x, small, constant, steps):
    def build(b, x, small):
        values = [b.constant(constant), b.cast(small, to=I64), x]
        for name, other in steps:
            values.append(STEPS[name](b, values[-1 - other // 5], values[other % len(values)]))
        return values[-1]

    graph, inputs = (
        graph_of(build, x=((3,), "i64"), small=((3,), "i16")),
        {"x": x, "small": small.astype(np.int16)},
    )
    expected = evaluate(graph, inputs)["y"]
    low, high = integer_ranges(graph)[graph.outputs["y"]]
    assert low <= expected.min() <= expected.max() <= high
    np.testing.assert_array_equal(evaluate(compiled(graph, **NO_I64).graph, inputs)["y"], expected)


@pytest.mark.parametrize(
    ("held", "values", "to", "expected"),
    [
        ("i64", [2**40, -(2**40), -7], "i32", [2**31 - 1, -(2**31), -7]),
        ("i8", [-3, 100, 0], "u8", [0, 100, 0]),
        ("i32", [10**6, -(10**6), 3], "f16", [65504, -65504, 3]),
        ("f32", [3e38, -np.inf, np.nan], "f16", [65504, -np.inf, np.nan]),
        ("f32", [-3.4028e38, np.inf, 1], "bf16", [DType.BF16.range[0], np.inf, 1]),
        ("bf16", [-1e30, np.inf, 2], "f16", [-65504, np.inf, 2]),
    ],
)
def test_a_saturating_cast_stops_finite_values_at_the_ends(held, values, to, expected):
    graph = graph_of(lambda b, x: b.cast(x, to=to, saturate=True), x=((3,), held))
    np.testing.assert_array_equal(run(compiled(graph), x=values), expected)
    np.testing.assert_array_equal(evaluate(graph, {"x": np.array(values, DType(held).numpy)})["y"], expected)
