"""What a sweep finds out about one design."""

from typing import Any, Literal

import msgspec

from npusim.explore.space import Design

Status = Literal["ok", "incomplete", "too large", "illegal"]


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    """The figures of a design, in the order of their columns. Those of a checkpoint cover both phases."""

    status: Status
    tokens_per_second: float | None = None
    first_token_seconds: float | None = None
    joules_per_token: float | None = None
    seconds: float | None = None
    cycles: int | None = None
    bound: str | None = None
    """What limits the most cycles; for a checkpoint, those of decoding."""
    joules: float | None = None
    area_mm2: float | None = None
    watts: float | None = None
    """The mean; for a checkpoint, that of the phase that draws more."""
    macs: int | None = None
    dram_bytes: int | None = None
    weight_bytes: int | None = None
    peak_scratchpad_bytes: int | None = None
    peak_dram_bytes: int | None = None
    host_ops: int | None = None
    reason: str | None = None
    """Why the status is not `ok`."""


TOKEN_FIGURES = ("tokens_per_second", "first_token_seconds", "joules_per_token")
_WORDS = ("status", "bound", "reason")


def outcome_columns(checkpoint: bool) -> list[str]:
    return [name for name in Figures.__struct_fields__ if checkpoint or name not in TOKEN_FIGURES]


def figure_columns(checkpoint: bool) -> list[str]:
    return [name for name in outcome_columns(checkpoint) if name not in _WORDS]


class Row(msgspec.Struct, frozen=True):
    """A design and its outcome. `row["cores"]` and `row["seconds"]` read a column of either."""

    design: Design
    outcome: Figures
    pareto: bool = False

    def __getitem__(self, column: str) -> Any:
        if column in self.design:
            return self.design[column]
        return self.pareto if column == "pareto" else getattr(self.outcome, column)

    @property
    def runs(self) -> bool:
        """Whether the chip could run the model."""
        return self.outcome.status in ("ok", "incomplete")
