import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim import NpusimError
from npusim.ir import BF16, F16, F32, I32, Held, Source, Stacked, TensorType
from npusim.ir.recipes import as_slices
from npusim.quant import parse_scheme, quantise


def slices(shape):
    return st.tuples(*map(st.slices, shape))


@settings(max_examples=300)
@given(st.data())
def test_any_box_of_any_chain_equals_numpy(data):
    array = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    recipe = Held(array)
    for step in data.draw(st.lists(st.sampled_from(["transpose", "reshape", "crop", "stack"]), max_size=4)):
        if step == "transpose":
            perm = tuple(data.draw(st.permutations(range(array.ndim))))
            array, recipe = array.transpose(perm), recipe.transpose(perm)
        elif step == "reshape":
            shape = tuple(data.draw(st.permutations([array.shape[0] * array.shape[1], 1, array.shape[2]])))
            array, recipe = array.reshape(shape), recipe.reshape(shape)
        elif step == "crop":
            index = data.draw(slices(array.shape))
            box = tuple(range(size)[s] for size, s in zip(array.shape, index))
            array, recipe = array[index], recipe.crop(box)
        else:
            array, recipe = np.concatenate([array, array]), Stacked((recipe, recipe))
    index = data.draw(slices(array.shape))
    assert recipe.type.shape == array.shape
    np.testing.assert_array_equal(recipe.read(*index), array[index], strict=True)


def test_a_block_of_quantised_rows_reads_only_its_own_source():
    weights, boxes = np.random.default_rng(0).standard_normal((64, 100), np.float32), []

    def fetch(box):
        boxes.append(box)
        return weights[as_slices(box)]

    scheme = parse_scheme("int4:g32")
    recipe = Source(TensorType((64, 100), F32), fetch).transpose((1, 0)).quantise(scheme)
    assert not boxes
    block = recipe.read(slice(10, 20))
    assert boxes == [(range(64), range(10, 20))]
    np.testing.assert_array_equal(block.codes, quantise(weights.T, scheme.format).codes[10:20])


def test_equal_derivations_of_one_source_are_equal():
    source, scheme = Held(np.ones((2, 4), np.float32)), parse_scheme("int8")
    assert {source.cast(F16).quantise(scheme)} == {source.cast(F16).quantise(scheme)}
    assert source.transpose((1, 0)).transpose((1, 0)) is source


def test_narrowing_saturates_finite_constants_only():
    floats = Held(np.array([-3.4e38, 1.5, -np.inf], np.float32))
    assert floats.cast(F16).array().tolist() == [-65504, 1.5, -np.inf]
    assert np.isfinite(floats.cast(BF16).array()[0])
    assert Held(np.array([2**62, -5])).cast(I32).array().tolist() == [2**31 - 1, -5]


def test_weights_that_are_not_finite_are_refused():
    with pytest.raises(NpusimError, match="inf or NaN"):
        Held(np.array([[1, np.nan]], np.float32)).quantise(parse_scheme("int4")).read()
