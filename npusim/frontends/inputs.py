"""The shapes and values that a user gives for the inputs of a model."""

from collections.abc import Mapping
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from npusim.errors import NpusimError, suggest
from npusim.frontends import Shapes
from npusim.ir import Array, DType, Shape

Dims = list[int | str]  # a size, or the name of one; "" has neither


def _size(name: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < 0:
        raise NpusimError(f"the shape of {name!r} has the size {given!r}; sizes are whole numbers from 0")
    return int(given)


def _as_tuple(given: object) -> tuple[object, ...]:
    return tuple(given) if isinstance(given, tuple | list | np.ndarray) else (given,)


def given_shapes(
    declared: Mapping[str, Dims | None], shapes: Shapes
) -> tuple[dict[str, Shape], dict[str, int]]:
    """The shapes of whole inputs and the sizes of named dimensions, as far as the user states them."""
    names = {dim for dims in declared.values() for dim in dims or () if isinstance(dim, str) and dim}
    whole: dict[str, Shape] = {}
    sizes: dict[str, int] = {}
    for name, given in shapes.items():
        shape = tuple(_size(name, size) for size in _as_tuple(given))
        if name in names and len(shape) == 1:
            sizes[name] = shape[0]
        elif name in declared:
            whole[name] = shape
        elif name in names:
            raise NpusimError(f"{name!r} is one dimension, so give it one size, not {list(shape)}")
        else:
            hint = suggest(str(name), [*declared, *names]) if declared else "it has no inputs"
            raise NpusimError(f"the model has no input or dimension named {name!r}; {hint}")
    stated = dict(sizes)
    for name, shape in whole.items():
        dims = declared[name]
        if dims is None:
            continue
        expected = [stated.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
        if len(dims) != len(shape) or any(isinstance(e, int) and e != s for e, s in zip(expected, shape)):
            raise NpusimError(f"the shape {list(shape)} does not fit input {name!r}, which is {expected}")
        for dim, size in zip(dims, shape):
            if isinstance(dim, str) and dim:
                sizes.setdefault(dim, size)
    return whole, sizes


def fixed_input(dtype: DType, dims: Dims | None, given: ArrayLike) -> Array:
    """The user's value for an input, in that input's dtype. A scalar also fills an input of one element."""
    values = np.asarray(given)
    if values.dtype.kind not in "biufV":
        raise NpusimError(f"its constant value must be numbers, not {given!r}")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype.numpy)
    if not dtype.is_float and not np.array_equal(converted.astype(values.dtype), values):
        raise NpusimError(f"its constant value does not fit {dtype}")
    return converted.reshape([1] * len(dims)) if dims and not values.ndim else converted
