"""Gives every input of a model a fixed shape."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike
from onnx import ValueInfoProto

from npusim.errors import NpusimError, suggest
from npusim.frontends import Shapes
from npusim.frontends.onnx.problems import Problems, listed
from npusim.frontends.onnx.tensors import dtype_of
from npusim.ir import Array, DType, Shape, TensorType

Dims = list[int | str]  # a size, or the name of one; "" has neither


def declared_dtype(info: ValueInfoProto) -> DType:
    kind = info.type.WhichOneof("value")
    if kind != "tensor_type":
        raise NpusimError(f"only tensors are supported, and its type is {str(kind).removesuffix('_type')}")
    return dtype_of(info.type.tensor_type.elem_type)


def _declared_dims(info: ValueInfoProto) -> Dims | None:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    # Some exporters write -1 or "?" for a size that is not known.
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param).strip("?")
        for dim in tensor.shape.dim
    ]


def _size(name: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < 0:
        raise NpusimError(f"the shape of {name!r} has the size {given!r}; sizes are whole numbers from 0")
    return int(given)


def _as_tuple(given: object) -> tuple[object, ...]:
    return tuple(given) if isinstance(given, tuple | list | np.ndarray) else (given,)


def _given(declared: Mapping[str, Dims | None], shapes: Shapes) -> tuple[dict[str, Shape], dict[str, int]]:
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


def _resolved(dim: int | str, sizes: Mapping[str, int]) -> int | None:
    """A size, a named one, or a sum such as `past_sequence_length + 1`."""
    if isinstance(dim, int) or dim in sizes:
        return dim if isinstance(dim, int) else sizes[dim]
    terms = [term.strip() for term in dim.split("+")]
    values = [int(term) if term.isdecimal() and len(term) < 20 else sizes.get(term) for term in terms]
    return None if None in values else sum(filter(None, values))


def input_types(infos: Sequence[ValueInfoProto], shapes: Shapes, problems: Problems) -> dict[str, TensorType]:
    """The type of each input that has one. Each of the others adds to `problems`."""
    declared = {str(info.name): _declared_dims(info) for info in infos}
    whole, sizes = _given(declared, shapes)
    unbound: dict[str, list[str]] = defaultdict(list)
    for name, dims in declared.items():
        for dim in () if name in whole else dims or ():
            if dim != "" and _resolved(dim, sizes) is None:
                unbound[str(dim)].append(name)
    if shapes and len(unbound) == 1 and "batch" in next(iter(unbound)).lower():
        sizes[unbound.popitem()[0]] = 1
    for dim, users in unbound.items():
        option = f"{dim}=N" if dim.isidentifier() else repr(f"{dim}=N")
        problems.add("dimension", dim, f"it has no size in {listed(users)}; give one with --shape {option}")

    types = {}
    for info, (name, dims) in zip(infos, declared.items()):
        try:
            dtype = declared_dtype(info)
            if name not in whole and (dims is None or "" in dims):
                example = "x".join(str(_resolved(dim, sizes) or "N") for dim in dims or ["", ""])
                raise NpusimError(
                    f"its shape is not fixed; give it with --shape {repr(name)[1:-1]}={example}"
                )
            shape = whole[name] if name in whole else [_resolved(dim, sizes) for dim in dims or ()]
            if None not in shape:
                types[name] = TensorType(tuple(size or 0 for size in shape), dtype)
        except NpusimError as error:
            problems.add("input", name, error)
    return types


def fixed_input(info: ValueInfoProto, given: ArrayLike) -> Array:
    """The user's value for an input, in that input's dtype. A scalar also fills an input of one element."""
    dtype, dims, values = declared_dtype(info), _declared_dims(info), np.asarray(given)
    if values.dtype.kind not in "biufV":
        raise NpusimError(f"its constant value must be numbers, not {given!r}")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype.numpy)
    if not dtype.is_float and not np.array_equal(converted.astype(values.dtype), values):
        raise NpusimError(f"its constant value does not fit {dtype}")
    return converted.reshape([1] * len(dims)) if dims and not values.ndim else converted
