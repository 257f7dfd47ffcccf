"""Reads FlatBuffers tables from declarations of their fields, and refuses whatever points outside the file.

A table is declared as a dataclass whose fields are in the schema's order and have the schema's defaults. Its class
variable `skips` lists the slots that it leaves out. A union takes two slots: a `UInt8` and a `Table | None`.
"""

import inspect
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cache
from itertools import count
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin

import flatbuffers
import numpy as np
from flatbuffers import number_types

from npusim.errors import NpusimError
from npusim.ir import Array
from npusim.weight_files import Buffer

Schema = TypeVar("Schema")

# An enum is `Annotated[AnIntEnum, INT8]`, or as wide as its schema says. Its value 0 is the default.
INT8, UINT32 = number_types.Int8Flags, number_types.Uint32Flags
Bool = Annotated[bool, number_types.BoolFlags]
Int8 = Annotated[int, INT8]
UInt8 = Annotated[int, number_types.Uint8Flags]
Int32 = Annotated[int, number_types.Int32Flags]
UInt32 = Annotated[int, UINT32]
UInt64 = Annotated[int, number_types.Uint64Flags]
Float32 = Annotated[float, number_types.Float32Flags]
Int32s = Annotated[tuple[int, ...], number_types.Int32Flags]
Int64Array = Annotated[Array, number_types.Int64Flags]
Float32Array = Annotated[Array, number_types.Float32Flags]

# Tables may share their parts, so a small file could otherwise stand for an enormous tree.
_READS_PER_BYTE = 16


class Span(NamedTuple):
    """A vector of bytes that stays in the file. Whoever reads it checks that the file holds it."""

    offset: int = 0
    length: int = 0


class Damaged(NpusimError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"it is cut short or damaged, as {fault}; export or download it again")


class Field(NamedTuple):
    name: str
    slot: int
    decode: Callable[["Table", int], Any]  # from the field's offset in its table
    absent: Callable[[], Any]


class _File:
    def __init__(self, data: Buffer) -> None:
        self.data, self._allowance = data, _READS_PER_BYTE * len(data)

    def spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise Damaged("its tables repeat far more data than it holds")


class Table:
    """A table that has not been read yet."""

    def __init__(self, file: _File, position: int) -> None:
        self._file, self._raw = file, flatbuffers.Table(file.data, position)

    def read(self, schema: type[Schema]) -> Schema:
        declared: type = schema
        return schema(**self.values(_fields_of(declared)))

    def values(self, declared: Sequence[Field]) -> dict[str, Any]:
        self._file.spend(4 * len(declared))
        values = {}
        for field in declared:
            try:
                offset = self._raw.Offset(4 + 2 * field.slot)
                values[field.name] = field.decode(self, offset) if offset else field.absent()
            except (struct.error, TypeError, IndexError):  # the library's ways to say that it left the file
                raise Damaged(f"its field {field.name!r} lies outside the file") from None
        return values

    def _scalar(self, offset: int, flags: Any) -> Any:
        return self._raw.Get(flags, self._raw.Pos + offset)

    def _span(self, offset: int) -> Span:
        return Span(self._raw.Vector(offset), self._raw.VectorLen(offset))

    def _elements(self, offset: int, width: int) -> range:
        """Where each element of a vector lies."""
        start, length = self._span(offset)
        if start + length * width > len(self._file.data):
            raise IndexError
        self._file.spend(length * width)
        return range(start, start + length * width, width)

    def _numbers(self, offset: int, flags: Any) -> Array:
        self._elements(offset, flags.bytewidth)
        return np.array(self._raw.GetVectorAsNumpy(flags, offset))

    def _text(self, offset: int) -> str:
        return self._numbers(offset, number_types.Uint8Flags).tobytes().decode(errors="replace")

    def _table(self, offset: int) -> "Table":
        return Table(self._file, self._raw.Indirect(self._raw.Pos + offset))

    def _offsets(self, offset: int) -> Iterator[int]:
        """The elements of a vector of tables or strings, as if each were a field."""
        return (position - self._raw.Pos for position in self._elements(offset, 4))


def root(data: Buffer, identifier: bytes) -> Table:
    if len(data) < 8:
        raise Damaged(f"it has only {len(data)} bytes")
    if data[4:8] != identifier:
        raise NpusimError(f"it lacks the mark {identifier.decode()}, so it is of another format or damaged")
    return Table(_File(data), flatbuffers.encode.Get(flatbuffers.packer.uoffset, data, 0))


def fields(parameters: Iterable[inspect.Parameter], skips: Collection[int] = ()) -> list[Field]:
    """The fields that annotated parameters declare, in order, in all slots but `skips`."""
    slots = (slot for slot in count() if slot not in skips)
    return [_field(parameter, slot) for parameter, slot in zip(parameters, slots)]


def defaults(declared: Sequence[Field]) -> dict[str, Any]:
    """What a table with none of its fields holds."""
    return {field.name: field.absent() for field in declared}


@cache
def _fields_of(schema: type) -> list[Field]:
    return fields(inspect.signature(schema).parameters.values(), getattr(schema, "skips", ()))


def _field(parameter: inspect.Parameter, slot: int) -> Field:
    name, kind = parameter.name, parameter.annotation
    if get_origin(kind) in (Union, UnionType):
        (kind,) = (option for option in get_args(kind) if option is not NoneType)
        return Field(name, slot, _decoder(name, kind), lambda: None)
    if parameter.default is not parameter.empty:
        return Field(name, slot, _decoder(name, kind), lambda: parameter.default)
    held, *flags = get_args(kind) if get_origin(kind) is Annotated else [kind]
    if held == Array:
        return Field(name, slot, _decoder(name, kind), lambda: np.zeros(0, flags[0].name))
    return Field(name, slot, _decoder(name, kind), (lambda: held(0)) if _is_enum(held) else held)


def _is_enum(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, IntEnum)


def _decoder(name: str, kind: Any) -> Callable[[Table, int], Any]:
    if get_origin(kind) is list:
        element = _decoder(name, *get_args(kind))
        return lambda table, offset: [element(table, at) for at in table._offsets(offset)]
    if get_origin(kind) is not Annotated:
        direct = {str: Table._text, Span: Table._span, Table: Table._table}
        return direct.get(kind) or (lambda table, offset: table._table(offset).read(kind))
    held, flags = get_args(kind)
    if held == Array:
        return lambda table, offset: table._numbers(offset, flags)
    if get_origin(held) is tuple:
        return lambda table, offset: tuple(table._numbers(offset, flags).tolist())
    if _is_enum(held):
        return lambda table, offset: _member(name, held, table._scalar(offset, flags))
    return lambda table, offset: table._scalar(offset, flags)


def _member(name: str, enum: type[IntEnum], number: int) -> IntEnum:
    try:
        return enum(number)
    except ValueError:
        known = ", ".join(member.name for member in enum)
        raise NpusimError(f"its {name} is number {number}, and only {known} are supported") from None
