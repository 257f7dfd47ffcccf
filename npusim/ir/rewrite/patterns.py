"""Patterns: the shape of a group of ops, described from its result backwards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from math import isfinite
from typing import Any

import ml_dtypes

from npusim.ir.graph import Op, Value
from npusim.ir.registry import as_meant, definition, shadows
from npusim.ir.types import DType


@dataclass(slots=True)
class Match:
    """What a pattern found. `match["x"]` is the value that it bound to the name `x`."""

    root: Op
    context: Any  # whatever the caller of `rewrite` shares with its rules
    values: Mapping[str, Value]
    ops: tuple[Op, ...]  # those that the rule consumes, so that nothing else may read their results
    kept: tuple[
        Value, ...
    ] = ()  # those results that later ops do read. The rule gives them after the root's.

    def __getitem__(self, name: str) -> Value:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str) -> Value | None:
        return self.values.get(name)

    def op(self, name: str) -> Op:
        """The op that computes a named value."""
        producer = self.values[name].producer
        assert producer is not None
        return producer

    def number(self, name: str, default: float = 0.0) -> float:
        """The value of a named `scalar`, or `default` if the match has none."""
        found = number(self.values[name]) if name in self.values else None
        return default if found is None else found

    def binding(self, name: str, value: Value) -> "Match":
        return Match(self.root, self.context, {**self.values, name: value}, self.ops, self.kept)

    def taking(self, *ops: Op, kept: tuple[Value, ...] = ()) -> "Match":
        return Match(self.root, self.context, self.values, (*self.ops, *ops), self.kept + kept)


def number(value: Value) -> float | None:
    """The value of a constant with one element, or None for anything else."""
    if value.recipe is None or value.type.size != 1 or (data := value.small()) is None:
        return None
    found: float = data.item()
    return found


class Pattern(ABC):
    kinds: frozenset[str] | None = None  # of the ops that it can match at its root; None is any

    @abstractmethod
    def matches(self, value: Value, found: Match) -> Iterator[Match]:
        """Every way in which `value` fits, each as an extension of `found`."""

    def named(self, name: str) -> "Pattern":
        """Binds the value to a name. A name that appears twice must be the same value both times."""
        return _Named(name, self)

    def where(self, test: Callable[[Any], object]) -> "Pattern":
        """Fits only where the op passes a test. Unlike a rule's check, a failure is no near miss."""
        return _Tested(self, lambda value: value.producer and test(value.producer))

    def given(self, test: Callable[[Match], object]) -> "Pattern":
        """Like `where`, for a test of the whole match so far."""
        return _Refined(self, lambda found: found if test(found) else None)

    def deriving(self, name: str, derive: Callable[[Match], Value | None]) -> "Pattern":
        """Binds a name to a value that is worked out from the match so far. Does not fit if there is none."""
        return _Refined(self, lambda found: found.binding(name, value) if (value := derive(found)) else None)


Operand = Pattern | str | float


def op(
    kinds: str | Collection[str] | None, /, *operands: Operand, shared: bool = False, **attrs: Any
) -> Pattern:
    """An op of a kind, of one of several, or with None of any, that has these operands and attributes.

    An operand is a pattern, a name that binds any value, or a number that a constant must equal to within
    one unit in its last place. With no operands given, any fit. Commutative ops match in both orders.
    The result of a `shared` op may have other readers, for whom it stays in the graph.
    """
    wanted = None if kinds is None else frozenset(map(as_meant, [kinds] if isinstance(kinds, str) else kinds))
    return _Op(wanted, tuple(map(_pattern, operands)), shared, attrs)


def either(*options: Operand) -> Pattern:
    """Any of several patterns, tried in order."""
    return _Either(tuple(map(_pattern, options)))


def constant(name: str) -> Pattern:
    return _Tested(_Named(name, None), lambda value: value.recipe is not None)


def scalar(name: str) -> Pattern:
    """A constant with one element."""
    return _Tested(_Named(name, None), lambda value: number(value) is not None)


def _pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    return _Named(operand, None) if isinstance(operand, str) else _Number(operand)


class _Op(Pattern):
    def __init__(
        self, kinds: frozenset[str] | None, operands: tuple[Pattern, ...], shared: bool, attrs: dict[str, Any]
    ) -> None:
        self.kinds, self.operands, self.shared, self.attrs = kinds, operands, shared, attrs

    def matches(self, value: Value, found: Match) -> Iterator[Match]:
        op = value.producer
        if op is None or (self.kinds is not None and op.kind not in self.kinds):
            return
        if self.kinds and shadows(op.kind) and not any(map(shadows, self.kinds)):
            return
        if self.operands and len(self.operands) != len(op.operands):
            return
        if self.attrs and any(op.attrs.get(name) != wanted for name, wanted in self.attrs.items()):
            return
        if not self.shared and op is not found.root:
            found = found.taking(op)
        if not self.operands:
            yield found
            return
        yield from self._from(0, op.operands, found)
        if definition(op.kind).commutative and op.operands[0] is not op.operands[1]:
            yield from self._from(0, op.operands[::-1], found)

    def _from(self, index: int, values: tuple[Value, ...], found: Match) -> Iterator[Match]:
        for longer in self.operands[index].matches(values[index], found):
            if index + 1 == len(values):
                yield longer
            else:
                yield from self._from(index + 1, values, longer)


class _Named(Pattern):
    def __init__(self, name: str, inner: Pattern | None) -> None:
        self.name, self.inner, self.kinds = name, inner, inner.kinds if inner else None

    def matches(self, value: Value, found: Match) -> Iterator[Match]:
        if found.values.get(self.name, value) is not value:
            return
        if self.inner is None:
            yield found.binding(self.name, value)
        else:
            for longer in self.inner.matches(value, found):
                yield longer.binding(self.name, value)


class _Either(Pattern):
    def __init__(self, options: tuple[Pattern, ...]) -> None:
        self.options = options
        if all(option.kinds for option in options):
            self.kinds = frozenset(kind for option in options for kind in option.kinds or ())

    def matches(self, value: Value, found: Match) -> Iterator[Match]:
        kind = value.producer and value.producer.kind
        for option in self.options:
            if option.kinds is None or kind in option.kinds:
                yield from option.matches(value, found)


class _Tested(Pattern):
    def __init__(self, inner: Pattern, test: Callable[[Value], object]) -> None:
        self.inner, self.test, self.kinds = inner, test, inner.kinds

    def matches(self, value: Value, found: Match) -> Iterator[Match]:
        fits = self.kinds is None or (value.producer and value.producer.kind in self.kinds)
        return self.inner.matches(value, found) if fits and self.test(value) else iter(())


class _Refined(Pattern):
    def __init__(self, inner: Pattern, refine: Callable[[Match], Match | None]) -> None:
        self.inner, self.refine, self.kinds = inner, refine, inner.kinds

    def matches(self, value: Value, found: Match) -> Iterator[Match]:
        return filter(None, map(self.refine, self.inner.matches(value, found)))


class _Number(Pattern):
    def __init__(self, wanted: float) -> None:
        self.wanted = wanted

    def matches(self, value: Value, found: Match) -> Iterator[Match]:
        if stands_for(value, self.wanted):
            yield found


def stands_for(value: Value, wanted: float) -> bool:
    """Whether a scalar constant is `wanted`: exactly if its dtype holds that, or else to its last place."""
    held = number(value)
    if held is None or held == wanted:
        return held is not None
    return value.type.is_float and isfinite(wanted) and abs(held - wanted) <= _slack(wanted, value.dtype)


@cache
def _slack(wanted: float, dtype: DType) -> float:
    if abs(wanted) > dtype.range[1] or float(dtype.numpy.type(wanted)) == wanted:
        return 0.0
    return abs(wanted) * float(ml_dtypes.finfo(dtype.numpy).eps)
