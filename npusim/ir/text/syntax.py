"""Parses the part of MLIR's generic syntax that the IR uses. It knows nothing of what ops mean."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import numpy as np

from npusim.errors import NpusimError
from npusim.ir.text.spelling import DTYPE_NAMES, DTYPES, unquote
from npusim.ir.types import DType, Extent, TensorType
from npusim.limits import MAX_NESTING, MAX_NODES
from npusim.quant import Format, integer
from npusim.quant.encodings import encoding

T = TypeVar("T")

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?:\s|//[^\n]*+)*+(?:
        (?P<shape>tensor\s*<\s*(?:[0-9]{{1,19}}x)*+)
      | (?P<string>{_STRING})
      | (?P<value>%[\w$.\-]+)
      | (?P<symbol>@[\w$.]+)
      | (?P<label>\^[\w$.]+)
      | (?P<number>0x[0-9a-fA-F]{{1,16}}|-?[0-9]{{1,40}}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)
      | (?P<word>[A-Za-z_][\w$.]*)
      | (?P<mark>->|.)
      | (?P<end>\Z))""",
    re.VERBOSE | re.ASCII,
)
_TYPE_TEXT = re.compile(rf'tensor<(?:[^">\n]|{_STRING})*+>')


@dataclass(frozen=True, slots=True)
class Symbol:
    name: str


@dataclass(slots=True)
class Statement:
    """One operation as written, with its only region if it has one."""

    offset: int
    kind: str = ""
    results: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    operand_types: list[TensorType] = field(default_factory=list)
    result_types: list[TensorType] = field(default_factory=list)
    arguments: list[tuple[str, TensorType]] = field(default_factory=list)
    body: list["Statement"] = field(default_factory=list)
    name: str | None = None
    sources: list[str] | None = None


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


class Parser:
    def __init__(self, text: str, where: str) -> None:
        self.text, self.where = text, where
        self._types: dict[str, TensorType] = {}
        self._depth = self._count = 0
        self._seek(0)

    def fail(self, offset: int, message: str) -> NoReturn:
        line = self.text.count("\n", 0, offset) + 1
        raise NpusimError(f"{self.where}:{line}: {message}") from None

    def file(self) -> Statement:
        module = self._statement()
        self._take("end", "the end of the file")
        return module

    def _seek(self, offset: int) -> None:
        match = _TOKEN.match(self.text, offset)
        assert match and match.lastgroup
        self.kind, self.token = match.lastgroup, match[match.lastgroup]
        self.offset, self._end = match.start(self.kind), match.end()

    def _expected(self, what: str) -> NoReturn:
        self.fail(
            self.offset, f"expected {what}, found {ascii(self.token[:40]) if self.token else 'the end'}"
        )

    def _take(self, kind: str, what: str) -> str:
        if self.kind != kind:
            self._expected(what)
        token = self.token
        self._seek(self._end)
        return token

    def _accept(self, token: str) -> bool:
        if self.token != token:
            return False
        self._seek(self._end)
        return True

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            self._expected(f"'{token}'")

    def _nested(self, parse: Callable[[], T]) -> T:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self.fail(self.offset, f"nesting is past the limit of {MAX_NESTING} levels")
        parsed = parse()
        self._depth -= 1
        return parsed

    def _list(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        self._expect(opening)
        items: list[T] = []
        while not self._accept(closing):
            if items and not self._accept(","):
                self._expected(f"',' or '{closing}'")
            if len(items) >= MAX_NODES:
                self.fail(self.offset, f"a list is past the limit of {MAX_NODES:,} entries")
            items.append(self._nested(item))
        return items

    def _value(self) -> str:
        return self._take("value", "a value such as %x")[1:]

    def _string(self) -> str:
        return unquote(self._take("string", "a string in double quotes"))

    def _statement(self) -> Statement:
        self._count += 1
        if self._count > MAX_NODES:
            self.fail(self.offset, f"the file is past the limit of {MAX_NODES:,} ops")
        op = Statement(self.offset)
        if self.kind == "value":
            op.results.append(self._value())
            while self._accept(","):
                op.results.append(self._value())
            self._expect("=")
        op.kind = unquote(
            self._take("string", 'an op in generic form, with its name in quotes: "npusim.add"')
        )
        op.operands = self._list("(", self._value, ")")
        if self._accept("<"):
            op.attrs = self._dictionary()
            self._expect(">")
        if self._accept("("):
            self._region(op)
            self._expect(")")
        if self.token == "{":
            op.attrs |= self._dictionary()
        self._expect(":")
        op.operand_types, op.result_types = self._signature()
        op.name, op.sources = self._location()
        return op

    def _region(self, op: Statement) -> None:
        self._expect("{")
        if self.kind == "label":
            self._take("label", "a block label")
            op.arguments = self._list("(", self._argument, ")") if self.token == "(" else []
            self._expect(":")
        while not self._accept("}"):
            op.body.append(self._nested(self._statement))

    def _argument(self) -> tuple[str, TensorType]:
        name = self._value()
        self._expect(":")
        type = self._type()
        self._location()
        return name, type

    def _signature(self) -> tuple[list[TensorType], list[TensorType]]:
        operands = self._list("(", self._type, ")")
        self._expect("->")
        return operands, self._list("(", self._type, ")") if self.token == "(" else [self._type()]

    def _location(self) -> tuple[str | None, list[str] | None]:
        """`loc("name")`, `loc("name"(fused["source", ...]))`, a place in a file, or nothing."""
        name, sources = None, None
        if self._accept("loc"):
            self._expect("(")
            if not self._accept("unknown"):
                name = self._string()
                while self._accept(":"):
                    name += ":" + self._take("number", "a line or a column")
                if self._accept("("):
                    self._expect("fused")
                    sources = self._list("[", self._string, "]")
                    self._expect(")")
            self._expect(")")
        return name, sources

    def _type(self) -> TensorType:
        # Most types repeat, and looking one up by its text is far quicker than parsing it.
        match = _TYPE_TEXT.match(self.text, self.offset)
        if match and (known := self._types.get(match[0])):
            self._seek(match.end())
            return known
        offset = self.offset
        shape = [
            int(size) for size in re.findall("[0-9]+", self._take("shape", "a type such as tensor<2x3xf32>"))
        ]
        dtype = self._dtype()
        fields = self._dictionary() if self._accept(",") else {}
        self._expect(">")
        try:
            type = _tensor_type(shape, dtype, fields)
        except NpusimError as error:
            self.fail(offset, str(error))
        if match:
            self._types[match[0]] = type
        return type

    def _dtype(self) -> DType:
        if self.token not in DTYPES:
            self._expected(f"a size, or one of the element types {', '.join(DTYPE_NAMES.values())}")
        return DTYPES[self._take("word", "an element type")]

    def _dictionary(self) -> dict[str, Any]:
        offset, entries = self.offset, self._list("{", self._entry, "}")
        if len(dict(entries)) < len(entries):
            self.fail(offset, "expected each attribute once")
        return dict(entries)

    def _entry(self) -> tuple[str, Any]:
        name = self._string() if self.kind == "string" else self._take("word", "the name of an attribute")
        self._expect("=")
        return name, self._attribute()

    def _attribute(self) -> Any:
        if self.kind == "number":
            return self._number()
        if self.kind == "string":
            return self._string()
        if self.kind == "symbol":
            return Symbol(self._take("symbol", "a function")[1:])
        if self.token in ("true", "false"):
            return self._take("word", "true or false") == "true"
        if self.token in DTYPES:
            return self._dtype()
        if self.token == "[":
            return self._list("[", self._attribute, "]")
        if self.token == "{":
            return self._dictionary()
        if self.token == "(":
            return self._signature()
        self._expected("a number, string, list, dictionary, element type, function, true or false")

    def _number(self) -> int | float:
        digits = self._take("number", "a number")
        suffix = self._take("word", "the type of the number") if self._accept(":") else "i64"
        floats = {"f64": np.dtype(np.float64)} | {str(t): t.numpy for t in DType if t.is_float}
        if not digits.startswith("0x"):
            return int(digits) if digits.lstrip("-").isdigit() and suffix not in floats else float(digits)
        if suffix not in floats:
            return int(digits, 16)
        return float(np.array([int(digits, 16)], np.uint64).view(floats[suffix])[0])


def _tensor_type(shape: list[int], dtype: DType, fields: dict[str, Any]) -> TensorType:
    names = fields.pop("extents", [""] * len(shape))
    if not isinstance(names, list) or [type(name) for name in names] != [str] * len(shape):
        raise NpusimError('expected extents to hold a name or "" for each axis')
    sizes = tuple(Extent(size, name) if name else size for size, name in zip(shape, names))
    return TensorType(sizes, groupwise_format(dtype, fields) if fields else dtype)
