"""Runs of elementwise ops that are common enough to be one instruction, which saves passes over the block.

A chain does just what its ops do one at a time, so it changes no bit.
"""

import ast
import math
from collections.abc import Mapping
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.vector import Val
from npusim.kernels.elementwise.scalars import OPERATIONS, STORAGE, narrow, widen

# An operand's letter gives its dtype. A dtype used as a function is a cast, and a number is an f32.
_LETTERS = {"f32": "abcdefg", "i32": "ijk", "u8": "uv", "i8": "st"}
_DTYPES = {letter: dtype for dtype, letters in _LETTERS.items() for letter in letters}
_BYTES = (("u8", "u", "v"), ("i8", "s", "t"))
_TEXTS = (
    f"a * 0.5 * (erf(a * {math.sqrt(0.5)}) + 1)",
    f"a * 0.5 * (tanh((a + a * a * a * 0.044715) * {math.sqrt(2 / math.pi)}) + 1)",
    "a / (exp(neg(a)) + 1) * b",
    "a / (exp(neg(a)) + 1)",
    "1 / (exp(neg(a)) + 1)",
    "exp(a - b)",
    "select(lt(a, 0), a * b, a)",
    "min(max(a * b + c, d), e)",
    "min(max(a, b), c)",
    "max(a + b + c, 0)",
    "max(a + b, 0)",
    *(
        f"{dtype}(round({steps}) + g)"
        for dtype, x, y in _BYTES
        for steps in (
            "(f32(i - j) * a + b) / c",
            "f32(i - j + k) * a",
            f"((f32({x}) - a) * b + (f32({y}) - c) * d) / e",
            f"((f32({x}) - a) * b + c) / d",
            "a / b",
            "a",
        )
    ),
    "u8(i32(i8(round(a / b) + c)) + i)",
    "f32(i - j) * a + b + c",
    "f32(i - j) * a + b",
    "f32(i - j) * a",
    "f32(i + j) * a",
    "f32(i) * a + b",
    "f32(i) * a",
    *(f"(f32({codes}) - a) * b{addend}" for codes in "us" for addend in (" + c", "")),
    "i8(i32(u) - i)",
    "u8(i32(s) + i)",
    "i16(i32(u))",
    "i16(i32(s))",
    "a * b + c * d",
    "a * b - c * d",
    "(a - b) * c + d",
    "a * b + c",
    "a + b + c",
)
_SYMBOLS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}


class Term(NamedTuple):
    """An op on other terms, or else an operand's letter or a number."""

    kind: str | float
    dtype: str
    terms: tuple["Term", ...] = ()

    def letters(self) -> list[str]:
        """In the order in which the instruction takes them."""
        own = [self.kind] if isinstance(self.kind, str) and not self.terms else []
        return sorted({*own, *(letter for term in self.terms for letter in term.letters())})

    def evaluate(self, e: Emitter, operands: Mapping[str, Val]) -> Val:
        """Takes and gives vectors as they are stored."""
        if not isinstance(self.kind, str):
            return e.const(self.kind, STORAGE[self.dtype], next(iter(operands.values())).lanes)
        if not self.terms:
            return operands[self.kind]
        values = [widen(term.evaluate(e, operands), term.dtype) for term in self.terms]
        if self.kind == "select":
            return narrow(Val.select(*values), self.dtype)
        result = values[0] if self.kind == "cast" else OPERATIONS[self.terms[0].dtype][self.kind](e, *values)
        return narrow(result, self.dtype)


def dtype_of(letter: str) -> str:
    return _DTYPES[letter]


def _parse(node: ast.expr) -> Term:
    match node:
        case ast.Constant(int() | float() as number):
            return Term(float(number), "f32")
        case ast.Name(letter):
            return Term(letter, dtype_of(letter))
        case ast.BinOp(left, symbol, right):
            terms = _parse(left), _parse(right)
            return Term(_SYMBOLS[type(symbol)], terms[0].dtype, terms)
        case ast.Call(ast.Name(name), arguments):
            given = tuple(map(_parse, arguments))
            if name in STORAGE:
                return Term("cast", name, given)
            return Term(name, "bool" if name == "lt" else given[-1].dtype, given)
    raise SyntaxError(ast.unparse(node))


CHAINS = {text: _parse(ast.parse(text, mode="eval").body) for text in _TEXTS}
"""Of two that fit, the first is used."""
