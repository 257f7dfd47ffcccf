"""What the IR knows of each kind of op. The ops themselves are declared in `npusim.ops` and in plugins."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from npusim.errors import NpusimError, suggest
from npusim.ir.attributes import Converter, converter
from npusim.ir.graph import Graph, Op
from npusim.ir.types import Shape

if TYPE_CHECKING:
    from npusim.ops.bounds.arithmetic import BoundRule
    from npusim.ops.declare import Cost
    from npusim.ops.tiling.rules import TilingRule

Family = Literal[
    "elementwise", "view", "source", "movement", "reduction", "quantisation", "matrix", "composite"
]
Expansion = Literal["if_lacking", "if_retyped", "always"]
REQUIRED = inspect.Parameter.empty

# What a primitive must state. A composite's facts follow from its decomposition.
_FACTS = ("reference", "ulps", "bound", "tiling", "cost")
_FAMILY_FACTS = {"elementwise": ("commutative",), "movement": ("access",), "matrix": ("macs",)}


@dataclass(frozen=True, eq=False)
class OpDef:
    """All that is known of one kind of op. Passes, timing and checks ask here, and keep no lists of names.

    The rule of a primitive gives its result types, and that of a composite is its decomposition. The rule's
    positional parameters are the operands, and its keyword-only ones are the attributes.
    """

    kind: str
    family: Family
    doc: str
    rule: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    ulps: float | Callable[[Op], float] | None = None
    """The most that a float result is off, in units of its last place."""
    bound: "BoundRule | None" = None
    tiling: "TilingRule | None" = None
    cost: "Cost | None" = None
    macs: Callable[[Op, Sequence[Shape]], int] | None = None
    """The useful multiply-adds, given the valid shapes of the result and of each operand."""
    commutative: bool | None = None
    chooses: bool = False
    """Whether an elementwise op gives one of its operands as it is."""
    access: Literal["whole", "reads part", "writes part"] | None = None
    """How much of its first operand an op that moves data touches."""
    fixed: tuple[str, ...] = ()
    """The operands whose dtype no pass may change."""
    wide: tuple[str, ...] = ()
    """The operands that only meet the op's wide arithmetic, so that narrowing them gains nothing."""
    widens: bool = False
    """Whether the op widens a half type by itself, and rounds only its result to it."""
    norm: bool = False
    scheduled_as: Callable[[Op], Graph] | None = None
    """The ops that a tile program always has in this one's place, with the same bits."""
    arithmetic: Callable[..., Any] | None = None
    """A plugin's function from NumPy operands and attributes to the very bits of a composite's result."""
    error: float = 0.0
    """How far those may lie from the decomposition's values."""
    expands: Expansion = "if_lacking"
    """When a composite gives way to its decomposition on a target that does not list its name: if the target lacks
    it, also if its types change (each step then rounds to them), or at once (so that its parameters fold)."""

    def __post_init__(self) -> None:
        needed = () if self.composite else (*_FACTS, *_FAMILY_FACTS.get(self.family, ()))
        needed += ("bound", "tiling") if self.matrix else ()
        if missing := dict.fromkeys(fact for fact in needed if getattr(self, fact) is None):
            raise NpusimError(f"the declaration of '{self.kind}' must state its {', '.join(missing)}")
        if unknown := {*self.fixed, *self.wide}.difference(inspect.signature(self.rule).parameters):
            raise NpusimError(
                f"the declaration of '{self.kind}' names an operand '{min(unknown)}' that it lacks"
            )

    @property
    def composite(self) -> bool:
        return self.family == "composite"

    @property
    def matrix(self) -> bool:
        """Whether the matrix engine runs it."""
        return self.macs is not None

    @property
    def inlinable(self) -> bool:
        """Whether its decomposition gives the same bits. A matrix op's kernel has its own order of sums."""
        return self.composite and not (self.matrix or self.arithmetic)

    @property
    def arity(self) -> int:
        return len(self.operands)

    def places(self, count: int, *names: str) -> tuple[int, ...]:
        """Where the operands of these names stand among `count`."""
        if (found := self._places.get(key := (count, names))) is None:
            declared = (self.operands[min(index, self.arity - 1)].name for index in range(count))
            found = self._places[key] = tuple(index for index, name in enumerate(declared) if name in names)
        return found

    @cached_property
    def _places(self) -> dict[tuple[int, tuple[str, ...]], tuple[int, ...]]:
        """Passes ask the same of every op in a graph, several times."""
        return {}

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        parameters = list(inspect.signature(self.rule, eval_str=True).parameters.values())
        return parameters[1:] if self.composite else parameters  # a decomposition takes a builder first

    @cached_property
    def operands(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters if p.kind is not p.KEYWORD_ONLY]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Every attribute, with its default or `REQUIRED`."""
        return {p.name: p.default for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def _converters(self) -> dict[str, Converter]:
        return {p.name: converter(p.annotation) for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    def check_arity(self, count: int) -> None:
        least = sum(p.default is REQUIRED and p.kind is not p.VAR_POSITIONAL for p in self.operands)
        open_ended = any(p.kind is p.VAR_POSITIONAL for p in self.operands)
        if count < least or (count > self.arity and not open_ended):
            names = ", ".join(p.name if p.default is REQUIRED else f"[{p.name}]" for p in self.operands)
            raise NpusimError(f"expected the operands ({names}), but got {count}")

    def complete(self, given: Mapping[str, Any], rank: int) -> dict[str, Any]:
        """Checks attributes and fills in the defaults."""
        for name in given:
            if name not in self.defaults:
                raise NpusimError(f"unknown attribute '{name}'; {suggest(name, self.defaults)}")
        attrs = {}
        for name, default in self.defaults.items():
            value = given.get(name, default)
            if value is REQUIRED:
                raise NpusimError(f"expected the attribute '{name}'")
            try:
                attrs[name] = self._converters[name](value, rank)
            except NpusimError as error:
                raise NpusimError(f"attribute '{name}': {error}") from None
        return attrs


class _ScopedKind(str):
    """The kind of a plugin's op or of a host op. It carries its definition, and so needs no registry."""

    definition: OpDef


_DEFINITIONS: dict[str, OpDef] = {}
_SCOPE: ContextVar[dict[str, OpDef] | None] = ContextVar("plugin ops", default=None)
_CONVERTERS: ContextVar[dict[Any, Any] | None] = ContextVar("plugin converters", default=None)


def plugin_converters() -> dict[Any, Any] | None:
    """What the plugins in scope teach an importer. Only the importer knows what the entries mean."""
    return _CONVERTERS.get()


@contextmanager
def op_scope(ops: dict[str, OpDef], converters: dict[Any, Any] | None = None) -> Iterator[None]:
    """Inside, the kinds in `ops` are known by name, and newly declared ones join them and nothing else.
    So it is with `converters`."""
    definitions()
    token, outer = _SCOPE.set(ops), _CONVERTERS.set(converters)
    try:
        yield
    finally:
        _SCOPE.reset(token)
        _CONVERTERS.reset(outer)


def register(op: OpDef) -> None:
    scope = _SCOPE.get()
    if scope is None or op.rule.__module__.startswith("npusim."):
        _DEFINITIONS[op.kind] = op
        return
    if op.kind in _DEFINITIONS and not _DEFINITIONS[op.kind].inlinable:
        raise NpusimError(f"'{op.kind}' is a built-in op; give yours another name")
    scope[op.kind] = definition(unlisted(op))


def shadows(kind: str) -> bool:
    """Whether this is the kind of a plugin's op that has the name of a built-in one."""
    return isinstance(kind, _ScopedKind) and kind in _DEFINITIONS


def as_meant(kind: str) -> str:
    """A plugin's op where the plugin's own code names it. In npusim's code the name is the built-in op's."""
    scope = _SCOPE.get()
    if not scope or kind not in scope or isinstance(kind, _ScopedKind):
        return kind
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname in ("as_meant", "Builder.emit", "Builder.op", "op"):
        frame = frame.f_back
    return kind if not frame or frame.f_globals["__name__"].startswith("npusim.") else scope[kind].kind


def unlisted(op: OpDef) -> str:
    """A kind that builds and types ops like any other, but that no file or option can name."""
    kind = _ScopedKind(op.kind)
    kind.definition = replace(op, kind=kind)
    return kind


def definitions() -> Mapping[str, OpDef]:
    import_module("npusim.ops")  # so that a program which imports only the IR finds the built-in ops
    return _DEFINITIONS | (_SCOPE.get() or {})


def definition(kind: str) -> OpDef:
    if isinstance(kind, _ScopedKind):
        return kind.definition
    if found := _DEFINITIONS.get(kind) or definitions().get(kind):
        return found
    raise NpusimError(f"unknown op '{kind}'; {suggest(kind, definitions())}")
