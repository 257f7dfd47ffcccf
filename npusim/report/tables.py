"""Tables as data, which a terminal, a page and a notebook each draw in their own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Cell:
    text: str
    order: float | None = None
    """What a column of numbers sorts by."""
    tone: str = ""
    """A colour: that of a limit such as `dma`, or `good`, `bad` or `front`."""
    bar: float | None = None
    """The length, from 0 to 1, of a bar behind the text."""
    details: Sequence[str] = ()
    """Lines that a click on the cell shows."""
    code: bool = False
    """Whether it is something to type."""


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    switches: Mapping[str, str] = field(default_factory=dict)
    """Each label on a page, with the tone of the rows that it keeps."""

    @property
    def numeric(self) -> list[bool]:
        return [any(row[i].order is not None for row in self.rows) for i in range(len(self.headings))]
