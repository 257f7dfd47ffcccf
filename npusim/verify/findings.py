"""What a comparison of two graphs finds, before it is put in the user's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from npusim.ir import Data, Op
from npusim.verify.links import Links
from npusim.verify.regions import RegionPair
from npusim.verify.verdict import Cause

MAX_FAULTS = 10  # past this many, one mistake is being repeated in every layer


@dataclass(frozen=True)
class Finding:
    reason: str | None = None
    """Why the sides of a region disagree, if they do."""
    error: float = 0.0
    resolution: float = 0.0
    """The error that could have gone unseen in most values."""
    cures_nan: bool = False
    instability: float = 0.0
    """The error in the lowering's own types, if that is far more than the source's."""
    final: bool = False
    """Whether the fault stands whatever comes after it."""
    cause: Cause = "values"
    needed: float = 0.0
    """The budget under which the region would pass: in codes if its result has them, or else absolute."""


@dataclass(frozen=True)
class Mismatch:
    region: RegionPair
    probe: str
    finding: Finding
    cuts: Sequence[Data]
    op: Op | None = None
    """The lowered op at fault, where more is known than that it lies in the region."""


@dataclass
class Findings:
    links: Links
    mismatches: list[Mismatch] = field(default_factory=list)
    residue: float = 0.0
    """The least that the first mismatch shrank to in larger regions."""
    changed: int = 0
    distinct: int = 0
    losses: list[tuple[RegionPair, float]] = field(default_factory=list)
    cured: list[RegionPair] = field(default_factory=list)
    """The regions that give numbers where the source gives NaN."""
    unsure: list[tuple[RegionPair, float]] = field(default_factory=list)
    """Regions with a blunt check, and the error that could hide in each."""
    unstable: list[Mismatch] = field(default_factory=list)
    """Regions that are right in real arithmetic, but lose far more to rounding than the source does."""
