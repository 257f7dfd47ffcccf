"""MLIR's tokens, one at a time, and the lists that they form."""

import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from npusim.errors import NpusimError
from npusim.ir.text.spelling import unquote
from npusim.limits import MAX_NESTING, MAX_NODES

T = TypeVar("T")

STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?:\s|//[^\n]*+)*+(?:
        (?P<shape>tensor\s*<\s*(?:(?:[0-9]{{1,19}}|[?*])\s*x\s*)*+)
      | (?P<string>{STRING})
      | (?P<value>%[\w$.\-]+(?:\#[0-9]{{1,9}})?)
      | (?P<symbol>@(?:[\w$.\-]+|{STRING}))
      | (?P<label>\^[\w$.\-]+)
      | (?P<number>-?0x[0-9a-fA-F]{{1,32}}|-?[0-9]{{1,40}}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)
      | (?P<word>[A-Za-z_][\w$.]*)
      | (?P<mark>->|\{{-\#|\#-\}})
      | (?P<prefixed>[\#!][\w$.\-]+)
      | (?P<other>.)
      | (?P<end>\Z))""",
    re.VERBOSE | re.ASCII,
)
# Arrows and the comparisons of integer sets close no bracket.
_ANGLE = re.compile(rf'(?:[^"<>-]++|{STRING}|->?|[<>]=)*+([<>])')


class Scanner:
    def __init__(self, text: str, where: str) -> None:
        self.text, self.where = text, where
        self._depth = self._deepest = self._items = self._end = 0
        self._seek(0)

    def fail(self, offset: int, message: str) -> NoReturn:
        line = self.text.count("\n", 0, offset) + 1
        raise NpusimError(f"{self.where}:{line}: {message}") from None

    def _seek(self, offset: int) -> None:
        match = _TOKEN.match(self.text, offset)
        assert match and match.lastgroup
        self.kind, self.token = match.lastgroup, match[match.lastgroup]
        self._taken, self.offset, self._end = offset, match.start(self.kind), match.end()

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

    def _string(self) -> str:
        return unquote(self._take("string", "a string in double quotes"))

    def _bracketed(self) -> str:
        """All between `<` and its `>`, which is not parsed."""
        if self.token != "<":
            self._expected("'<'")
        start, end, depth = self._end, self._end, 1
        while depth:
            if not (match := _ANGLE.match(self.text, end)):
                self.fail(start, "expected a '>' for this '<'")
            end, depth = match.end(), depth + (1 if match[1] == "<" else -1)
        self._seek(end)
        return self.text[start : end - 1]

    def _reach(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_NESTING:
            self.fail(self.offset, f"nesting is past the limit of {MAX_NESTING} levels")

    def _nested(self, parse: Callable[[], T]) -> T:
        self._depth += 1
        self._items += 1
        if self._depth > self._deepest:
            self._reach(self._depth)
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
