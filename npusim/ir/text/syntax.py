"""Parses the operations of MLIR's generic syntax. It knows nothing of what they mean."""

from typing import Any

from npusim.ir.text.attributes import AttributeParser
from npusim.ir.text.spelling import unquote
from npusim.ir.text.tree import Region, Statement, Type
from npusim.limits import MAX_NODES

_GENERIC = 'an op in generic form, as `mlir-opt --mlir-print-op-generic` prints it: "npusim.add"'


class Parser(AttributeParser):
    def __init__(self, text: str, where: str) -> None:
        super().__init__(text, where)
        self._count = self._named = 0
        self._unplaced: list[tuple[Statement, int, str]] = []  # the aliases of their locations come later

    def file(self) -> Statement:
        """Its module. As in MLIR, ops that have none around them are given one."""
        ops = []
        while self.kind != "end":
            if self.kind == "prefixed":
                self._define_alias()
            elif self.token == "{-#":
                sections = dict(self._list("{-#", self._metadata, "#-}"))
                dialects = sections.get("dialect_resources")
                if isinstance(dialects, dict) and isinstance(dialects.get("builtin"), dict):
                    self._resources |= dialects["builtin"]
            else:
                ops.append(self._statement())
        for op, offset, alias in self._unplaced:
            op.location = self._located(offset, alias)
        if len(ops) == 1 and ops[0].kind == "builtin.module":
            return ops[0]
        return Statement(ops[0].offset if ops else 0, "builtin.module", regions=[Region(body=ops)])

    def _metadata(self) -> tuple[str, Any]:
        key = self._key()
        self._expect(":")
        if self.token == "{":
            return key, dict(self._list("{", self._metadata, "}"))
        return key, self._take("string" if self.kind == "string" else "word", "a string, true or false")

    def _value(self) -> str:
        return self._take("value", "a value such as %x")[1:].removesuffix("#0")

    def _results(self) -> list[str]:
        offset, name = self.offset, self._value()
        count = self._take("number", "the number of results") if self._accept(":") else "1"
        # Each result has a type, which bounds their number by the length of the text.
        if not count.isdigit() or not 0 < int(count) <= len(self.text) - self._named:
            self.fail(offset, f"%{name} cannot stand for {count} results")
        self._named += int(count)
        return [name, *(f"{name}#{index}" for index in range(1, int(count)))]

    def _statement(self) -> Statement:
        self._count += 1
        if self._count > MAX_NODES:
            self.fail(self.offset, f"the file is past the limit of {MAX_NODES:,} ops")
        op = Statement(self.offset)
        if self.kind == "value":
            op.results = self._results()
            while self._accept(","):
                op.results += self._results()
            self._expect("=")
        op.kind = unquote(self._take("string", _GENERIC))
        op.operands = self._list("(", self._value, ")")
        if self._accept("<"):
            op.attrs = self._dictionary()
            self._expect(">")
        if self.token == "(":
            op.regions = self._list("(", self._region, ")")
        if self.token == "{":
            op.attrs |= self._dictionary()
        self._expect(":")
        op.operand_types, op.result_types = self._signature()
        self._place(op)
        return op

    def _place(self, op: Statement) -> None:
        if self._accept("loc"):
            self._expect("(")
            if self.kind == "prefixed" and "." not in self.token:
                self._unplaced.append((op, self.offset, self._take("prefixed", "an alias")))
            else:
                op.location = self._location()
            self._expect(")")

    def _region(self) -> Region:
        region = Region()
        self._expect("{")
        if self.kind == "label":
            self._take("label", "a block label")
            region.arguments = self._list("(", self._argument, ")") if self.token == "(" else []
            self._expect(":")
        while not self._accept("}"):
            if self.kind == "label":
                self.fail(self.offset, "expected one block in a region")
            region.body.append(self._statement())
        return region

    def _argument(self) -> tuple[str, Type]:
        offset, name = self.offset, self._value()
        self._expect(":")
        type = self._type()
        self._place(Statement(offset))
        return name, type
