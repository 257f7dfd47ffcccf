"""Kernel arguments whose value is not known until a call: addresses, extents, and sums of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from npusim.kernels import driver


class Expression:
    """An integer that the driver works out at the start of each call."""

    __slots__ = ("buffers",)
    buffers: tuple[Allocation, ...]
    """The parts of the arena that a kernel can reach through this word."""

    def __add__(self, other: Argument) -> Argument:
        return self if other == 0 else Formula(driver.ADD, self, other)

    def __mul__(self, other: Argument) -> Argument:
        return 0 if other == 0 else self if other == 1 else Formula(driver.MULTIPLY, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Argument) -> Argument:
        return self if other == 0 else Formula(driver.SUBTRACT, self, other)

    def __rsub__(self, other: Argument) -> Argument:
        return Formula(driver.SUBTRACT, other, self)

    def __floordiv__(self, other: Argument) -> Argument:
        return self if other == 1 else Formula(driver.DIVIDE, self, other)

    def __rfloordiv__(self, other: Argument) -> Argument:
        return Formula(driver.DIVIDE, other, self)

    def __bool__(self) -> bool:
        raise TypeError("the value of an expression is not known while planning")


Argument: TypeAlias = int | Expression


class Formula(Expression):
    __slots__ = ("left", "operation", "right")

    def __init__(self, operation: int, left: Argument, right: Argument) -> None:
        self.operation, self.left, self.right = operation, left, right
        self.buffers = buffers_of((left, right))

    def __add__(self, other: Argument) -> Argument:
        if self.operation == driver.ADD and isinstance(self.right, int) and isinstance(other, int):
            return self.left + (self.right + other)  # A long chain of slices stays one sum.
        return super().__add__(other)


class Placeholder(Expression):
    """A word that Python fills in: for each call, or else once by setting `value` before linking."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.buffers = ()
        self.value: int | None = None


class Allocation(Expression):
    """The address of a part of the arena, which lives from the first step that reaches it to the last."""

    __slots__ = ("first", "last", "size")

    def __init__(self, size: int) -> None:
        self.size, self.first, self.last = size, -1, -1
        self.buffers = (self,)


class ArgumentList(Expression):
    """The address of an array of words."""

    __slots__ = ("words",)

    def __init__(self, words: Iterable[Argument]) -> None:
        self.words = list(words)
        self.buffers = buffers_of(self.words)


def buffers_of(words: Iterable[Argument]) -> tuple[Allocation, ...]:
    return tuple({buffer: None for word in words if isinstance(word, Expression) for buffer in word.buffers})


def minimum(a: Argument, b: Argument) -> Argument:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else Formula(driver.MINIMUM, a, b)


def maximum(a: Argument, b: Argument) -> Argument:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else Formula(driver.MAXIMUM, a, b)


def ceil_div(a: Argument, b: Argument) -> Argument:
    return (a + (b - 1)) // b


def product(words: Iterable[Argument]) -> Argument:
    result: Argument = 1
    for word in words:
        result = result * word
    return result
