"""Ops that move elements, against LiteRT's reference kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frontends.tflite.models import Model, Tensor, check, constant

# Each is applied to an image of [2, 4, 6, 8]. The image is the first input, or stands where `...` does.
MOVES = [
    ("RESHAPE", [[2, -1, 8]], {}),
    ("RESHAPE", [[2, 4, 2, 3, 1, 8]], {}),
    ("RESHAPE", [[8, 6, 2, 4]], {}),
    ("RESHAPE", [], {"newShape": [2, 4, 48]}),
    ("EXPAND_DIMS", [-2], {}),
    ("TRANSPOSE", [[3, 0, -2, 1]], {}),
    ("TILE", [[1, 2, 1, 3]], {}),
    ("BROADCAST_TO", [[3, 2, 4, 6, 8]], {}),
    ("REVERSE_V2", [[2]], {}),
    ("SLICE", [[1, 0, 2, 3], [1, -1, 3, -1]], {}),
    ("STRIDED_SLICE", [[0, -1, 1, 7], [2, 0, 5, 8], [1, -2, 3, 1]], {"endMask": 2, "shrinkAxisMask": 8}),
    ("STRIDED_SLICE", [[1, 1, 2, 3], [1, 2, 3, 4], [1, 1, 1, 1]], {"offset": True}),
    ("PAD", [[[0, 1], [2, 0], [1, 1], [0, 3]]], {}),
    ("MIRROR_PAD", [[[0, 0], [2, 1], [1, 3], [0, 0]]], {"mode": 0}),
    ("MIRROR_PAD", [[[1, 0], [2, 4], [0, 0], [0, 2]]], {"mode": 1}),
    ("DEPTH_TO_SPACE", [], {"blockSize": 2}),
    ("SPACE_TO_DEPTH", [], {"blockSize": 2}),
    ("SPACE_TO_BATCH_ND", [[3, 2], [[1, 1], [0, 2]]], {}),
    ("BATCH_TO_SPACE_ND", [[1, 2], [[1, 0], [2, 1]]], {}),
    ("GATHER", [[5, 0, 0, 2]], {"axis": 2}),
    ("GATHER", [[[1, 7], [3, 0]]], {"axis": -1}),
    ("GATHER", [3], {"axis": 1}),
    ("GATHER", [[[1, 5, 2], [3, 0, 0]]], {"axis": 2, "batchDims": 1}),
    ("GATHER_ND", [[[1, 3], [0, 2], [1, 0]]], {}),
]


def image(m, dtype, pooled):
    """After a pool it is held with its channels first."""
    x = m.codes(dtype, (2, 4, 6, 8))
    ones = {"strideH": 1, "strideW": 1, "filterHeight": 1, "filterWidth": 1}
    return m.op("MAX_POOL_2D", [x], x.like(), **ones) if pooled else x


@pytest.mark.parametrize(("dtype", "pooled"), [("float32", False), ("int8", True)])
@pytest.mark.parametrize(("kind", "inputs", "options"), MOVES)
def test_one_output(tmp_path, dtype, pooled, kind, inputs, options):
    m = Model()
    x = image(m, dtype, pooled)
    m.op(kind, [x, *inputs], x.like(), **options)
    check(m, tmp_path)


@pytest.mark.parametrize("pooled", [False, True])
def test_splitting_and_joining(tmp_path, pooled):
    m = Model()
    x = image(m, "int8", pooled)
    halves = m.op("SPLIT", [-1, x], [x.like(), x.like()], numSplits=2)
    m.op("SPLIT_V", [x, [1, -1, 2], 2], [x.like() for _ in range(3)], numSplits=3)
    m.op("UNPACK", [x], [x.like() for _ in range(4)], num=4, axis=1)
    m.op("PACK", halves, x.like(), valuesCount=2, axis=-2)
    m.op("CONCATENATION", [halves[1], x, halves[0]], x.like(), axis=3)
    m.op(
        "PADV2",
        [x, [[0, 0], [1, 2], [0, 1], [0, 0]], constant(9, "int8", scale=x.scale, zero=x.zero)],
        x.like(),
    )
    column = m.op("SLICE", [x, [0, 0, 0, 0], [1, 4, 1, 8]], x.like())
    m.op("SQUEEZE", [column], x.like(), squeezeDims=[2])
    m.op("SQUEEZE", [column], x.like())
    check(m, tmp_path)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_joining_codes_of_different_scales(tmp_path, dtype):
    m = Model()
    m.op("CONCATENATION", [m.codes(dtype, (900,), span) for span in (2, 8, 20)], m.codes(dtype))
    check(m, tmp_path)


def test_sequences_move_between_space_and_batch(tmp_path):
    m = Model()
    folded = m.op("SPACE_TO_BATCH_ND", [Tensor(shape=(2, 7, 3)), [4], [[2, 3]]], Tensor())
    m.op("BATCH_TO_SPACE_ND", [folded, [2], [[1, 0]]], Tensor())
    check(m, tmp_path)


ENDS = st.none() | st.integers(-7, 7)
ENTRIES = st.one_of(
    st.none(), st.integers(-3, 2), st.builds(slice, ENDS, ENDS, st.sampled_from([1, 2, -1, -3]))
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(index=st.lists(ENTRIES, min_size=1, max_size=3), ellipsis=st.integers(0, 4))
def test_strided_slices(tmp_path_factory, index, ellipsis):
    index = [*index[:ellipsis], ..., *index[ellipsis:]] if ellipsis <= len(index) < 3 else index
    parts = [
        entry if isinstance(entry, slice) else slice(entry if isinstance(entry, int) else 0, 0, 1)
        for entry in index
    ]

    def mask(flags):
        return sum(flag << at for at, flag in enumerate(flags))

    m = Model()
    m.op(
        "STRIDED_SLICE",
        [
            Tensor(shape=(3, 4, 5)),
            *([getattr(part, end) or 0 for part in parts] for end in ("start", "stop", "step")),
        ],
        Tensor(),
        beginMask=mask(part.start is None for part in parts),
        endMask=mask(part.stop is None for part in parts),
        ellipsisMask=mask(entry is ... for entry in index),
        newAxisMask=mask(entry is None for entry in index),
        shrinkAxisMask=mask(isinstance(entry, int) for entry in index),
    )
    check(m, tmp_path_factory.mktemp("slices"))


def test_shapes_are_computed_at_import(tmp_path):
    m = Model()
    x = Tensor(shape=(2, 3, 4))
    shape = m.op("SHAPE", [x], Tensor("int32"), outType=2)
    backward = m.op("REVERSE_V2", [shape, [0]], Tensor("int32"))
    filled = m.op("FILL", [backward, constant(2.5, "float32")], Tensor())
    m.op("ADD", [m.op("RESHAPE", [x, backward], Tensor(), newShape=[4, 3, 2]), filled], Tensor())
    m.op("RANGE", [1, m.op("RANK", [x], Tensor("int32")), 1], Tensor("int32"))
    m.op("RANGE", [constant(bound, "float32") for bound in (3, -2, -0.3)], Tensor())
    m.op("BROADCAST_ARGS", [shape, [5, 1, 1, 4]], Tensor("int32"))
    assert [op.kind for op in check(m, tmp_path).ops] == ["reshape", "add"]


@pytest.mark.parametrize(
    ("dtype", "scale", "to"),
    [
        ("float32", None, "float32"),
        ("int8", 0.1, "int8"),
        ("int8", 0.1, "float32"),
        ("int4", np.arange(1, 41), "float32"),
    ],
)
def test_embedding_lookup(tmp_path, dtype, scale, to):
    m = Model()
    rows = m.weights(dtype, (40, 30), scale=scale)
    m.op(
        "EMBEDDING_LOOKUP",
        [Tensor("int32", (4,), values=[39, 0, 7, 7]), rows],
        rows.like() if dtype == to else Tensor(),
    )
    check(m, tmp_path)


def test_indices_that_inputs_give(tmp_path):
    m = Model()
    pairs = Tensor("int32", (3, 2), values=[[1, 2], [0, 0], [1, 2]])
    m.op("SCATTER_ND", [pairs, Tensor(shape=(3, 5)), [2, 3, 5]], Tensor())
    m.op("GATHER_ND", [Tensor(shape=(2, 3, 5)), pairs], Tensor())
    m.op(
        "REVERSE_SEQUENCE",
        [Tensor(shape=(2, 3, 5)), Tensor("int32", (2,), values=[4, 2])],
        Tensor(),
        seqDim=2,
    )
    for axis in (-1, 1):
        m.op("ONE_HOT", [pairs, 2, constant(3, "float32"), constant(-1, "float32")], Tensor(), axis=axis)
    for update, starts in (((2, 1, 5), [0, 2, 0]), ((1, 2, 3), [7, -1, 1]), ((2, 3, 5), [1, 1, 1])):
        inputs = [Tensor(shape=(2, 3, 5)), Tensor(shape=update), Tensor("int32", (3,), values=starts)]
        m.op("DYNAMIC_UPDATE_SLICE", inputs, Tensor())
    check(m, tmp_path)
