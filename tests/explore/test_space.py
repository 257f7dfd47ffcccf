import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim import NpusimError
from npusim.explore.pareto import resources, undominated
from npusim.explore.space import designs, read_axes


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("cores", "1..4", [1, 2, 3, 4]),
        ("cores", "1, 2,8..32:x2,", [1, 2, 8, 16, 32]),
        ("cores", np.arange(1, 3), [1, 2]),
        ("cores", 3, [3]),
        ("scratchpad.bytes", "512KiB..3MiB:x2", [2**19, 2**20, 2**21]),
        ("scratchpad.bytes", ["1MiB", 1048576, 1048576.0], [2**20]),
        ("dram.bytes_per_second", "8GB..24GB:+8GB,inf", [8e9, 16e9, 24e9, float("inf")]),
        ("scratchpad.resident_share", "0.1..0.3:+0.1", [0.1, 0.2, 0.3]),
        ("dma.prefetch", "true,false", [True, False]),
        ("types.missing", '[],["f32","i64"]', [[], ["f32", "i64"]]),
        ("weights", "none,int4:g32", [None, "int4:g32"]),
        ("target", "../a.toml,generic", ["../a.toml", "generic"]),
        ("shape.ids", [(1, 8), "1x16", 4], ["1x8", "1x16", 4]),
        ("shape.ids", "0x16,1x16", ["0x16", "1x16"]),
    ],
)
def test_values(key, written, expected):
    assert read_axes({key: written}) == {key: expected}


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ({}, "needs a key"),
        ({"core": "1,2"}, "did you mean 'cores'"),
        ({"cores": ""}, "at least one value"),
        *(
            ({"cores": text}, "rising range")
            for text in ("4..1", "0..8:x2", "1..8:x1", "1..8:+0", "1..z", "1..8:2")
        ),
        ({"cores": "1..1e18"}, "limit of 100,000"),
        ({"cores": range(10**12)}, "limit of 100,000"),
        ({"cores": "1..1000", "matrix.rows": "1..1000"}, "limit of 100,000"),
    ],
)
def test_bad_axes_are_refused(vary, cause):
    with pytest.raises(NpusimError, match=cause):
        designs(read_axes(vary))


def test_sizes_cost_upwards_delays_downwards_and_policies_nothing():
    keys = ["cores", "matrix.rate.i8", "dma.load_latency_cycles", "policy.key_block", "batch"]
    assert resources(dict.fromkeys(keys, (1, 2))) == {keys[0]: 1, keys[1]: 1, keys[2]: -1}


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=30))
def test_the_front_is_what_its_definition_says(points):
    def beaten(point):
        return any(other != point and all(a <= b for a, b in zip(other, point)) for other in points)

    assert sorted(undominated(points)) == [i for i, point in enumerate(points) if not beaten(point)]
