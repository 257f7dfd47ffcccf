"""The IR's types, from MLIR's."""

from typing import Any

from npusim.errors import NpusimError
from npusim.ir.attributes import require
from npusim.ir.text.spelling import DTYPES
from npusim.ir.text.tree import Opaque, Type
from npusim.ir.types import DType, Extent, TensorType
from npusim.quant import Format, integer
from npusim.quant.encodings import encoding


def groupwise_format(codes: Any, fields: dict[str, Any]) -> Format:
    """The format that a type's or an attribute's `encoding`, `group`, `scale` and `zero` describe."""
    if unknown := fields.keys() - {"encoding", "group", "scale", "zero"}:
        raise NpusimError(f"expected encoding, group, scale or zero, found {min(unknown)}")
    if not isinstance(codes, DType) or not codes.is_integer or not isinstance(fields.get("scale"), DType):
        raise NpusimError("expected codes of i4, ui4, i8 or ui8 and a scale type, as in i4, {scale = f16}")
    group = fields.get("group")
    if group is not None and type(group) is not int:
        raise NpusimError("expected an integer as the group size")
    signed, zero = codes.range[0] < 0, fields.get("zero", "none")
    row = encoding(str(fields["encoding"])) if "encoding" in fields else integer(codes.bits)
    format = Format(row, signed, group, fields["scale"].value, zero)
    if (row.slot, format.signed) != (codes.bits, signed):
        raise NpusimError(
            f"expected {row.name} codes to be held as {'i' if format.signed else 'ui'}{row.slot}"
        )
    return format


def tensor_type(type: Type) -> TensorType:
    require(type.is_tensor, f"expected a type such as tensor<2x3xf32>, found {type}")
    if type.shape is None or -1 in type.shape:
        raise NpusimError(f"expected the size of each axis, found {type}; an extent is one that varies")
    require(
        type.element in DTYPES,
        f"expected a size, or one of the element types {', '.join(DTYPES)}, found {type}",
    )
    # Another dialect's encoding says how a tensor is laid out, which changes no value.
    stated = {} if type.encoding is None or isinstance(type.encoding, Opaque) else type.encoding
    require(isinstance(stated, dict), "expected fields such as {scale = f16} after the element type")
    fields, dtype = {name: attr for name, attr in stated.items() if "." not in name}, DTYPES[type.element]
    names = fields.pop("extents", [""] * len(type.shape))
    if not isinstance(names, list) or [name.__class__ for name in names] != [str] * len(type.shape):
        raise NpusimError('expected extents to hold a name or "" for each axis')
    sizes = tuple(Extent(size, name) if name else size for size, name in zip(type.shape, names))
    return TensorType(sizes, groupwise_format(dtype, fields) if fields else dtype)
