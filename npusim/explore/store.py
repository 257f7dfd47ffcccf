"""The CSV file of a sweep: written row by row, and read again to resume.

Each row ends with two hashes. `design` says which model, options and values the row is of, so
that two sweeps are never mixed. `check` covers its cells, so that a row which a spreadsheet has
rounded is computed again instead of being believed.
"""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from npusim.errors import NpusimError
from npusim.explore.rows import Figures, Row, outcome_columns
from npusim.explore.setup import digest
from npusim.explore.space import Axes, Design
from npusim.files import check_output, read_text, spell_name, write_text
from npusim.spelling import spelled

FORMAT = 2
_SINCE_FORMAT_2 = ("area_mm2", "watts")

_FORMULA_STARTS = tuple("=+-@\t\r\n'")
_ELSE = "write to another file, or add --restart to replace this one"


def is_sweep(path: Path) -> bool:
    with path.open("rb") as file:
        return b"format,design,check" in file.readline(2**16)


class Store:
    def __init__(
        self, path: Path, keys: Iterable[str], checkpoint: bool, identity: Callable[[Design], str]
    ) -> None:
        self.path, self.keys, self.identity = path, list(keys), identity
        if path.exists() and not path.is_file():
            raise NpusimError(f"{path} is not a regular file; name a CSV file, or print the rows with --json")
        check_output(path)
        self.fields = outcome_columns(checkpoint)
        self.header = [*self.keys, "pareto", *self.fields, "format", "design", "check"]

    def write(self, rows: Iterable[Row], marked: bool) -> None:
        """Replaces the file. Until a sweep is finished its front is unknown, and not `marked`."""
        write_text(self.path, _csv([self.header, *(self._cells(row, marked) for row in rows)]))

    def append(self, rows: Iterable[Row]) -> None:
        with self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(_csv(self._cells(row, False) for row in rows))

    def designs(self, axes: Axes) -> list[Design]:
        """Those of a space that the file names, for a space that is too large to list."""
        values = {key: {_cell(value): value for value in each} for key, each in axes.items()}
        records = [record for _, record in self._records()] if self.path.exists() else []
        cells = ({key: record[key.lower()] for key in axes} for record in records)
        return [
            {key: values[key][cell] for key, cell in row.items()}
            for row in cells
            if all(cell in values[key] for key, cell in row.items())
        ]

    def read(self, designs: Sequence[Design]) -> dict[int, Figures]:
        """The outcomes that the file holds as they were written, by the index of their design."""
        if not self.path.exists():
            return {}
        indices = {self.identity(design): index for index, design in enumerate(designs)}
        outcomes = {}
        for line, record in self._records():
            if record["design"] not in indices:
                raise NpusimError(
                    f"{self.path}:{line}: this row is not of this sweep, which has another model, other "
                    f"options, fewer values or a newer npusim; {_ELSE}"
                )
            fields = [field for field in self.fields if field in record]
            cells = [record[field] for field in fields]
            if record["check"] == digest([record["design"], cells]):
                data = {field: cell.removeprefix("'") for field, cell in zip(fields, cells) if cell}
                outcomes[indices[record["design"]]] = msgspec.convert(data, Figures, strict=False)
        return outcomes

    def _cells(self, row: Row, marked: bool) -> list[str]:
        identity = self.identity(row.design)
        cells = ["" if row[field] is None else _cell(row[field]) for field in self.fields]
        values = [_cell(row[key]) for key in self.keys]
        mark = _cell(row.pareto) if marked else ""
        return [*values, mark, *cells, str(FORMAT), identity, digest([identity, cells])]

    def _records(self) -> Iterator[tuple[int, dict[str, str]]]:
        text = read_text(self.path, protect=False)
        reader = csv.reader(io.StringIO(text))
        try:
            lines = [(reader.line_num, row) for raw in reader if any(row := [cell.strip() for cell in raw])]
        except csv.Error as error:
            raise NpusimError(f"{self.path}:{reader.line_num}: {error}; {_ELSE}") from None
        if not lines:
            return
        (first, header), *rows = lines
        header = [name.lower() for name in header]
        if rows and len(rows[-1][1]) < len(header) and not text.endswith("\n"):
            rows.pop()  # an interruption cut it off
        records = [(line, dict(zip(header, row))) for line, row in rows]
        self._check_versions(records)
        self._check_header(first, header, all(record.get("format") == "1" for _, record in records))
        for line, row in rows:
            if len(row) < len(header) or any(row[len(header) :]):
                raise NpusimError(
                    f"{self.path}:{line}: {len(row)} cells under {len(header)} columns; {_ELSE}"
                )
        yield from records

    def _check_versions(self, records: Iterable[tuple[int, dict[str, str]]]) -> None:
        for line, record in records:
            if (version := record.get("format", "")).isdecimal() and float(version) > FORMAT:
                raise NpusimError(
                    f"{self.path}:{line} has format {version}, and this npusim reads {FORMAT}; upgrade npusim"
                )

    def _check_header(self, line: int, header: Sequence[str], first_format: bool) -> None:
        absent = set(_SINCE_FORMAT_2) - set(header) if first_format else ()
        expected = [name.lower() for name in self.header if name not in absent]
        if "check" not in header:
            raise NpusimError(
                f"{self.path}:{line} is not the header of a sweep. It must come first, with no title above "
                f"it, and have commas as separators, not semicolons or tabs; fix that, {_ELSE}"
            )
        if differing := sorted({name for name in header if name} ^ set(expected)):
            raise NpusimError(
                f"{self.path}:{line}: this sweep has other columns (they differ in "
                f"{', '.join(map(repr, differing))}); {_ELSE}"
            )


def _cell(value: Any) -> str:
    text = spell_name(spelled(value)).strip()
    return "'" + text if isinstance(value, str) and text.startswith(_FORMULA_STARTS) else text


def _csv(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
