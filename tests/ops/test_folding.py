import numpy as np
import pytest

from npusim.ir import F32, I8, Source, TensorType
from npusim.ir.recipes import as_slices
from npusim.ops.folding import FoldingBuilder

VALUES = np.random.default_rng(0).normal(size=(60, 50)).astype(np.float32)


def watched(b, boxes):
    """A large constant that records what is read of it."""

    def fetch(box):
        boxes.append(box)
        return VALUES[as_slices(box)]

    return b.constant(Source(TensorType(VALUES.shape, F32), fetch))


def test_large_constants_fold_unread_and_are_made_in_parts():
    b, boxes = FoldingBuilder(), []
    y = b.transpose(b.div(watched(b, boxes), b.constant(VALUES[0])), perm=(1, 0))
    assert not b.ops and not boxes
    np.testing.assert_array_equal(y.recipe.array(slice(3, 5)), (VALUES / VALUES[0]).T[3:5])
    assert boxes == [(range(60), range(3, 5))]


@pytest.mark.parametrize("shape", [(700,), (301, 1), (1, 700), (301, 700), ()])
def test_a_table_of_many_blocks_folds_with_any_broadcast(shape):
    rng, b = np.random.default_rng(0), FoldingBuilder()
    table, other = (np.asarray(rng.normal(size=size), np.float32) for size in ((301, 700), shape))
    np.testing.assert_array_equal(b.div(b.constant(other), b.constant(table)).recipe.array(), other / table)


def test_folding_rounds_as_the_op_does():
    b = FoldingBuilder()
    assert b.add(b.constant(np.float16(2048)), 1).small() == 2048
    assert b.add(b.constant(np.int8(127)), 1).small() == -128


@pytest.mark.parametrize(
    "build",
    [
        lambda b: b.exp(b.scalar(1, F32)),
        lambda b: b.reduce(b.constant(VALUES[0]), kind="sum", axis=0),
        lambda b: b.cast(b.constant(VALUES.astype(np.int8)), to=F32),
        lambda b: b.broadcast(b.scalar(1, F32), shape=(60, 50)),
        lambda b: b.dequantize_linear(b.constant(np.ones((2, 2), I8.numpy)), b.scalar(1, F32)),
    ],
    ids=["inexact", "ordered sum", "wider", "larger", "stored codes"],
)
def test_what_would_change_bits_or_grow_stays_an_op(build):
    assert build(FoldingBuilder()).producer


def test_a_long_chain_stays_shallow():
    b = FoldingBuilder()
    x = b.constant(VALUES)
    for _ in range(50):
        x = b.add(x, x)
    assert 40 < len(b.ops) < 50
