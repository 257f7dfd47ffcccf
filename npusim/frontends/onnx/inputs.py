"""Gives every input of a model a fixed shape."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from onnx import ValueInfoProto

from npusim.errors import NpusimError
from npusim.frontends import Shapes
from npusim.frontends.inputs import Dims, given_shapes
from npusim.frontends.onnx.tensors import dtype_of
from npusim.frontends.problems import Problems, listed
from npusim.ir import DType, TensorType


def declared_dtype(info: ValueInfoProto) -> DType:
    kind = info.type.WhichOneof("value")
    if kind != "tensor_type":
        raise NpusimError(f"only tensors are supported, and its type is {str(kind).removesuffix('_type')}")
    return dtype_of(info.type.tensor_type.elem_type)


def declared_dims(info: ValueInfoProto) -> Dims | None:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    # Some exporters write -1 or "?" for a size that is not known.
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param).strip("?")
        for dim in tensor.shape.dim
    ]


def _resolved(dim: int | str, sizes: Mapping[str, int]) -> int | None:
    """A size, a named one, or a sum such as `past_sequence_length + 1`."""
    if isinstance(dim, int) or dim in sizes:
        return dim if isinstance(dim, int) else sizes[dim]
    terms = [term.strip() for term in dim.split("+")]
    values = [int(term) if term.isdecimal() and len(term) < 20 else sizes.get(term) for term in terms]
    return None if None in values else sum(filter(None, values))


def input_types(infos: Sequence[ValueInfoProto], shapes: Shapes, problems: Problems) -> dict[str, TensorType]:
    """The type of each input that has one. Each of the others adds to `problems`."""
    declared = {str(info.name): declared_dims(info) for info in infos}
    whole, sizes = given_shapes(declared, shapes)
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
