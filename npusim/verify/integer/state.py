"""What the walk over a quantised lowering knows so far."""

from dataclasses import dataclass, field
from typing import NamedTuple

from npusim.ir import Array, Data, Graph, Op, Value
from npusim.verify.budgets import Budgets
from npusim.verify.findings import Mismatch
from npusim.verify.integer.shadow import Anchor, Shadow
from npusim.verify.regions import RegionPair


class Sides(NamedTuple):
    """The two graphs, and what holds for the whole walk."""

    source: Graph
    lowered: Graph
    budgets: Budgets
    shadow: Shadow
    varying: set[Value]


@dataclass(frozen=True, eq=False)
class Suspect:
    """Codes that match nothing in the source. They are wrong, or lie inside a region that is right as a whole."""

    value: Value
    place: int
    state: "State"
    repaired: Array
    """The codes of the source's value that it is most like."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the lowering, with what lies between it and the anchors before it."""

    data: Data
    cuts: tuple[Anchor, ...]
    products: frozenset[Op] = frozenset()
    suspects: tuple[Suspect, ...] = ()


@dataclass
class State:
    live: dict[Value, Tensor]
    regions: dict[Value, RegionPair] = field(default_factory=dict)
    losses: dict[Value, float] = field(default_factory=dict)
    mismatches: list[Mismatch] = field(default_factory=list)

    def copy(self) -> "State":
        return State(dict(self.live), dict(self.regions), dict(self.losses), list(self.mismatches))
