"""Parses MLIR's attributes, types and locations, and the aliases that stand for them."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from npusim.errors import NpusimError
from npusim.ir.text.dense import number
from npusim.ir.text.scanner import STRING, Scanner
from npusim.ir.text.spelling import DTYPES, unquote
from npusim.ir.text.tree import Dense, Location, Opaque, Symbol, Type

_TYPE_TEXT = re.compile(rf'tensor<(?:[^"<>\n]|{STRING})*+>')
_SCALAR_TYPE = re.compile(r"[su]?i[0-9]+|(bf|tf|f)[0-9]\w*|index|none")
_BRACKETED_TYPES = ("complex", "memref", "tuple", "vector")
_BRACKETED_ATTRIBUTES = ("affine_map", "affine_set", "distinct", "opaque", "sparse", "strided")
# Aliases may hold each other, so a short file could otherwise stand for an enormous tree.
_ITEMS_PER_CHARACTER = 16


class _Alias(NamedTuple):
    value: Any
    items: int
    depth: int


class AttributeParser(Scanner):
    def __init__(self, text: str, where: str) -> None:
        super().__init__(text, where)
        self._types: dict[str, Type] = {}
        self._aliases: dict[str, _Alias] = {}
        self._resources: dict[str, Any] = {}

    def _define_alias(self) -> None:
        offset, name = self.offset, self._take("prefixed", "an alias")
        if name in self._aliases:
            self.fail(offset, f"{name} is defined twice")
        self._expect("=")
        before, self._deepest = self._items, 0
        value = self._type() if name[0] == "!" else self._attribute()
        # A location is flat once it is parsed, however long its chain of callers.
        size = (
            (len(value.origins), 0) if isinstance(value, Location) else (self._items - before, self._deepest)
        )
        self._aliases[name] = _Alias(value, *size)

    def _aliased(self, offset: int, name: str) -> Any:
        if name not in self._aliases:
            self.fail(offset, f"the alias {name} is not defined")
        value, items, depth = self._aliases[name]
        self._items += items
        if self._items > _ITEMS_PER_CHARACTER * len(self.text):
            self.fail(offset, "the aliases repeat far more than the file holds")
        self._reach(self._depth + depth)
        return value

    def _prefixed(self) -> Any:
        """What an alias stands for, or the text of a dialect's attribute or type."""
        offset, name = self.offset, self._take("prefixed", "an alias")
        if self.token == "<":
            name += f"<{self._bracketed()}>"
        elif "." not in name:
            return self._aliased(offset, name)
        return Type(offset, name) if name[0] == "!" else self._typed(Opaque(name))

    def _typed(self, attr: Any) -> Any:
        if self._accept(":"):
            self._nested(self._type)
        return attr

    def _signature(self) -> tuple[list[Type], list[Type]]:
        operands = self._list("(", self._type, ")")
        self._expect("->")
        return operands, self._list("(", self._type, ")") if self.token == "(" else [self._type()]

    def _type(self) -> Type:
        offset = self.offset
        if self.kind == "shape":
            return self._tensor()
        if self.kind == "prefixed" and self.token[0] == "!":
            aliased: Type = self._prefixed()
            return aliased
        if self.token == "(":
            self._nested(self._signature)
            return Type(offset, self.text[offset : self._taken])
        name = self._take("word", "a type such as tensor<2x3xf32>")
        if name in _BRACKETED_TYPES:
            name += f"<{self._bracketed()}>"
        return Type(offset, re.sub(r"^s(?=i[0-9]+$)", "", name))

    def _tensor(self) -> Type:
        # Most types repeat, and looking one up by its text is far quicker than parsing it.
        match = _TYPE_TEXT.match(self.text, self.offset)
        if match and (known := self._types.get(match[0])):
            self._seek(match.end())
            return known
        offset, sizes = self.offset, re.findall(r"[0-9]+|[?*]", self._take("shape", "a tensor type"))
        shape = None if "*" in sizes else tuple(-1 if size == "?" else int(size) for size in sizes)
        element = self._nested(self._type)
        encoding = self._nested(self._attribute) if self._accept(",") else None
        self._expect(">")
        type = Type(offset, repr(element) if element.is_tensor else element.element, True, shape, encoding)
        if match:
            self._types[match[0]] = type
        return type

    def _dictionary(self) -> dict[str, Any]:
        offset, entries = self.offset, self._list("{", self._entry, "}")
        if len(dict(entries)) < len(entries):
            self.fail(offset, "expected each attribute once")
        return dict(entries)

    def _key(self) -> str:
        return self._string() if self.kind == "string" else self._take("word", "the name of an attribute")

    def _entry(self) -> tuple[str, Any]:
        """A name alone is a unit attribute, which counts as true."""
        return self._key(), self._attribute() if self._accept("=") else True

    def _attribute(self) -> Any:
        match self.kind, self.token:
            case "number", _:
                offset, digits = self.offset, self._take("number", "a number")
                return self._number(offset, digits, self._type().element if self._accept(":") else None)
            case "string", _:
                return self._typed(self._string())
            case "symbol", _:
                return self._symbol()
            case "prefixed", _:
                return self._prefixed()
            case "shape", _:
                return self._tensor()
            case _, "[":
                return self._list("[", self._attribute, "]")
            case _, "{":
                return self._dictionary()
            case _, "(":
                return self._signature()
            case "word", word if word in _BRACKETED_TYPES or _SCALAR_TYPE.fullmatch(word):
                type = self._type()
                return DTYPES.get(type.element, type)
        return self._keyword()

    def _keyword(self) -> Any:
        """An attribute that starts with a word."""
        offset, word = self.offset, self.token
        if self._accept("true") or self._accept("false") or self._accept("unit"):
            return word != "false"
        if self._accept("loc"):
            return self._parenthesised_location()
        if self._accept("array"):
            element, _, literal = self._bracketed().partition(":")
            entries = literal.split(",") if literal.strip() else []
            return [self._number(offset, entry.strip(), element.strip()) for entry in entries]
        if self._accept("dense") or self._accept("dense_resource"):
            literal = self._bracketed().strip()
            self._expect(":")
            return Dense(literal, self._nested(self._type), None if word == "dense" else self._resources)
        if word not in _BRACKETED_ATTRIBUTES:
            self._expected("a number, string, list, dictionary, type, function, true or false")
        self._accept(word)
        if self.token == "[":
            self._list("[", self._attribute, "]")
        return self._typed(Opaque(f"{word}<{self._bracketed()}>"))

    def _number(self, offset: int, digits: str, element: str | None) -> int | float:
        try:
            return number(digits, element)
        except NpusimError as error:
            self.fail(offset, str(error))

    def _symbol(self) -> Symbol:
        names: list[str] = []
        while not names or (self._accept(":") and self._accept(":")):
            name = self._take("symbol", "a function")[1:]
            names.append(unquote(name) if name[0] == '"' else name)
        return Symbol("::".join(names))

    def _parenthesised_location(self) -> Location:
        self._expect("(")
        location = self._nested(self._location)
        self._expect(")")
        return location

    def _located(self, offset: int, alias: str) -> Location:
        if not isinstance(location := self._aliased(offset, alias), Location):
            self.fail(offset, f"expected {alias} to be a location")
        return location

    def _location(self) -> Location:
        if self.kind == "prefixed":
            offset, name = self.offset, self._take("prefixed", "an alias")
            if self.token != "<" and "." not in name:
                return self._located(offset, name)
            if self.token == "<":
                self._bracketed()
            return Location()
        if self._accept("unknown"):
            return Location()
        if self.token == "callsite":
            return self._call_site()
        if self._accept("fused"):
            if self.token == "<":
                self._bracketed()
            return _fused(self._list("[", self._location, "]"))
        name = self._string()
        if self.token == "(":
            inner = self._parenthesised_location()
            return Location(name, inner.origins if inner.name else inner.sources)
        while self._accept(":"):
            name += ":" + self._take("number", "a line or a column")
        if self._accept("to"):  # the end of a range
            while self._accept(":") or self.kind == "number":
                self._take("number", "a line or a column")
        return Location(name)

    def _call_site(self) -> Location:
        """The innermost frame that has a name. A stack may be far deeper than anything else nests."""
        frames = []
        while self._accept("callsite"):
            self._expect("(")
            frames.append(self._nested(self._location))
            self._expect("at")
        outermost = self._nested(self._location)
        for _ in frames:
            self._expect(")")
        return next((frame for frame in frames if frame.name), outermost)


def _fused(parts: Iterable[Location]) -> Location:
    named = [part for part in parts if part.name]
    origins = tuple(dict.fromkeys(origin for part in named for origin in part.origins))
    return Location(named[0].name if named else None, origins)
