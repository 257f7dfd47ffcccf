"""Keeps the names of source nodes through any number of rewrites, in linear time."""

from collections.abc import Iterable

from npusim.ir.graph import Op, Value

# Names, nested as they were joined. Flattening each join would make a long chain of rewrites quadratic.
Joined = tuple["str | Joined", ...]


class Sources:
    def __init__(self) -> None:
        self._joined: dict[Op, Joined] = {}
        self._waiting: dict[Value, Joined] = {}  # for the first reader of a value that no op computes
        self._helpers: set[Op] = set()  # they only repeat what the main op of their replacement holds

    def hand_over(self, gone: Iterable[Op], main: Op, helpers: Iterable[Op], root: Op) -> None:
        """Gives the sources of replaced ops to their replacement."""
        joined = self._join(gone) or self._of(root)
        for op in helpers:
            self._joined[op] = joined
            self._helpers.add(op)
        self._joined[main] = joined
        if root in self._helpers:
            self._helpers.add(main)

    def merge(self, gone: Iterable[Op], value: Value) -> None:
        """Gives the sources of ops that proved needless to the value that stands in for them."""
        if not (joined := self._join(gone)):
            return
        if value.producer:
            self._joined[value.producer] = (self._of(value.producer), joined)
            self._helpers.discard(value.producer)
        else:
            self._waiting[value] = (self._waiting.get(value, ()), joined)

    def collect(self, op: Op) -> None:
        """Gives an op the sources that wait at its operands."""
        for operand in op.operands if self._waiting else ():
            if operand in self._waiting:
                self._joined[op] = (self._of(op), self._waiting.pop(operand))

    def flat(self, op: Op) -> tuple[str, ...]:
        if op not in self._joined:
            return op.sources
        names: dict[str, None] = {}
        seen: set[int] = set()
        stack: list[str | Joined] = [self._joined[op]]
        while stack:
            part = stack.pop()
            if isinstance(part, str):
                names[part] = None
            elif id(part) not in seen:
                seen.add(id(part))
                stack += part[::-1]
        return tuple(names)

    def _of(self, op: Op) -> Joined:
        return self._joined.get(op, op.sources)

    def _join(self, ops: Iterable[Op]) -> Joined:
        return tuple(self._of(op) for op in ops if op not in self._helpers)
