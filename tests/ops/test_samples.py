import numpy as np

from npusim.ir import I32, I64, Builder
from npusim.ops.samples import sample_inputs


def embedding():
    b = Builder()
    ids, mask = b.input("ids", (4, 50), I64), b.input("attention_mask", (4, 50), I64)
    table = b.constant(np.zeros((7, 3), np.float32))
    shifted = b.add(b.cast(b.reshape(ids, shape=(200,)), to=I32), 2)
    return b.build({"rows": b.gather(table, shifted), "mask": mask})


def test_indices_fill_their_table_after_what_is_added_to_them():
    assert set(sample_inputs(embedding())["ids"].flat) == set(range(5))


def test_masks_are_ones():
    assert (sample_inputs(embedding())["attention_mask"] == 1).all()


def test_the_seed_decides_the_values():
    first, again, other = (sample_inputs(embedding(), seed)["ids"] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
