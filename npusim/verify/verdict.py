"""What `verify` finds, as plain data. An error is the largest difference over the largest right value."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

FORMAT = 1

Cause = Literal["values", "range"]


class Fault(Struct, kw_only=True):
    """A rewrite or a kernel that computes something else than it should."""

    stage: str = field(name="pass")
    """A pass, `lowering` for a second model, `dump`, `kernel`, or `runtime`."""
    op: str
    kind: str
    sources: list[str]
    ops: list[str]
    """Every op that stands for those sources, `op` among them."""
    rules: list[str] = []
    reason: str
    probe: str
    """The inputs that show it: `model inputs`, or the name of a probe."""
    isolated: float
    """The error on those inputs, when both sides are given the same ones."""
    accumulated: float
    """The error of the same value when both sides run from the model's inputs."""
    cause: Cause = "values"
    """`range` if the arithmetic is right, but a quantiser or a cast cannot hold its tensor."""
    allowance: str | None = None
    """What `--allow` would have to say for it to pass as an approximation."""

    @property
    def verb(self) -> str:
        return "has a bad range in" if self.cause == "range" else "breaks"

    def __str__(self) -> str:
        return (
            f"{self.stage} {self.verb} {self.kind} '{self.op}' (from {', '.join(self.sources)}), "
            f"seen on {self.probe}: {self.reason}"
        ) + (f"; it passes if {self.allowance} is allowed" if self.allowance else "")


class Loss(Struct):
    """The error that the casts and quantisers of one op add, when its inputs are right."""

    stage: str = field(name="pass")
    op: str
    sources: list[str]
    isolated: float


class Layer(Struct):
    """One op of the lowered program, beside the value of the source that it stands for."""

    op: str
    kind: str
    sources: list[str]
    accumulated: float
    """Estimated from a sample of the elements."""


class Overflow(Struct):
    """The first op in which finite operands give a value too large for fp16."""

    op: str
    kind: str
    sources: list[str]
    peak: float
    hidden: bool
    """Whether the outputs are finite all the same, as when a division by inf gives zeros."""
    extra_cycles: int | None = None
    """What keeping it in fp32 costs, if the target can."""


class Coverage(Struct):
    """How much was checked of one pass, or of the kernels."""

    name: str
    changed: int
    """Rewritten regions, or kernel calls."""
    distinct: int
    """Those that differ in structure, each of which was probed."""
    ok: bool


class Cycles(Struct):
    """`source` and `lowered` are two models as written. `compiled` is the source after npusim's passes."""

    source: int | None = None
    lowered: int | None = None
    compiled: int | None = None


class Verdict(Struct, kw_only=True):
    target: str
    faults: list[Fault] = []
    """Those that do not follow from each other, in the order of the passes and of the ops."""
    stages: list[Coverage] = []
    losses: list[Loss] = []
    layers: list[Layer] = []
    outputs: dict[str, float] = {}
    """The accumulated error of each output."""
    overflow: Overflow | None = None
    notes: list[str] = []
    cycles: Cycles = field(default_factory=Cycles)
    extents: dict[str, int] = {}
    reduced: list[str] = []
    """The files that hold the smallest failing program."""

    @property
    def fault(self) -> Fault | None:
        return self.faults[0] if self.faults else None

    @property
    def ok(self) -> bool:
        return not self.faults

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. An error that is not finite becomes None."""
        fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        fields["fault"] = next(iter(fields["faults"]), None)
        fault = fields["fault"] or {"pass": None, "op": None, "sources": []}
        return {
            "format": FORMAT,
            "ok": self.ok,
            **{key: fault[key] for key in ("pass", "op", "sources")},
            **fields,
        }
