"""Reading CSV files as people and spreadsheets save them."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.files import read_text
from npusim.limits import MAX_TABLE_BYTES


class CsvRow(NamedTuple):
    line: int
    cells: list[str]  # without the white space around each, and without empty ones at the end


def read_rows(path: str | Path) -> list[CsvRow]:
    """The rows that are not empty. The separator is the comma, semicolon or tab that most lines have."""
    text = read_text(path, MAX_TABLE_BYTES)
    lines = text.split("\n")
    separator = max(",;\t", key=lambda mark: (sum(mark in line for line in lines), text.count(mark)))
    reader, rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), []
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(CsvRow(reader.line_num, cells))
    except csv.Error as error:
        raise NpusimError(f"{path}:{reader.line_num}: {error}; check the quotes in this line") from None
    return rows
