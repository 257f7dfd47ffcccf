"""SCALE-Sim's topology files: a list of unconnected GEMM or convolution layers, in 8-bit words."""

import re
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError
from npusim.ir import I8, Builder, Graph, Shape, TensorType, Value, require
from npusim.ir.names import Names
from npusim.ir.recipes import absent
from npusim.tables import CsvRow, read_rows

# The columns after the name, each with a pattern for the headings that real files give it.
_GEMM = {"M": "m$", "N": "n$", "K": "k$"}
_CONV = {
    "input height": "ifmap",
    "input width": "ifmap",
    "filter height": "filter *[hw]",
    "filter width": "filter *[hw]",
    "channels": "channel",
    "filters": "num.*filter",
    "stride": "stride",
}
_NUMBER = re.compile(r"\+?([0-9]{1,15})(?:\.0{1,2})?")


def load_topology(path: str | Path) -> Graph:
    """Columns are taken by position, and their number tells GEMM from convolution."""
    b, names, outputs = Builder(), Names(), dict[str, Value]()
    header: list[str] = []
    columns: dict[str, str] = {}
    for line, cells in _layers_and_header(read_rows(path)):
        try:
            if not columns and not any(map(_NUMBER.fullmatch, cells[1:])) and not header:
                header = [cell.lower() for cell in cells[1:]]
                continue
            columns = columns or _columns(header, cells[1:])
            if re.fullmatch(r"(grand |sub)?totals?:?", cells[0].lower()):
                raise NpusimError(
                    "this looks like a spreadsheet's row of totals; remove it, or rename the layer"
                )
            sizes = _sizes(cells[1:], columns, header)
            name = names.claim(cells[0] or f"line {line}")
            with b.at(name):
                outputs[name] = _gemm(b, name, *sizes) if columns is _GEMM else _convolution(b, name, *sizes)
        except NpusimError as error:
            raise NpusimError(f"{path}:{line}: {error}") from None
    require(
        outputs,
        f"{path} has no layers; expected rows of name, {', '.join(_GEMM)} or name, {', '.join(_CONV)}",
    )
    return b.build(outputs)


def _layers_and_header(rows: list[CsvRow]) -> list[CsvRow]:
    """Leaves out comments and titles: rows of one cell, and short rows above the header."""
    rows = [row for row in rows if not row.cells[0].startswith("#")]
    start = next((index for index, row in enumerate(rows) if len(row.cells) > len(_GEMM)), len(rows))
    # A lone cell that holds several numbers is a layer with the wrong separator, not a title.
    return [
        row for row in rows[start:] if len(row.cells) > 1 or re.search(r"\d[\s,;]+\d+[\s,;]+\d", row.cells[0])
    ]


def _columns(header: list[str], cells: list[str]) -> dict[str, str]:
    def named(columns: dict[str, str]) -> bool:
        return any(re.match(pattern, heading) for pattern in columns.values() for heading in header)

    is_conv = named(_CONV) or sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= len(_CONV)
    columns = _CONV if is_conv else _GEMM
    for place, heading in enumerate(header):
        places = [index for index, pattern in enumerate(columns.values()) if re.match(pattern, heading)]
        if place < len(columns) and places and place not in places:
            raise NpusimError(
                f"the header has '{heading}' in column {place + 2}, but columns count by position; "
                f"put them in the order name, {', '.join(columns)}"
            )
    return columns


def _sizes(cells: list[str], columns: dict[str, str], header: list[str]) -> list[int]:
    sizes = []
    for column, cell in zip(columns, [*cells, *[""] * len(columns)]):
        number = _NUMBER.fullmatch(cell)
        if not number or not int(number[1]):
            raise NpusimError(f"expected a positive whole number for {column}, found {cell[:40]!r}")
        sizes.append(int(number[1]))
    for place, cell in enumerate(cells[len(columns) :], len(columns)):
        heading = header[place] if place < len(header) else ""
        if ratio := re.match(r"(\d+) *: *(\d+)", cell):
            require(
                ratio[1] == ratio[2],
                f"sparsity {ratio[0]} is not modelled; remove it to cost the layer as dense",
            )
        elif "batch" in heading:
            require(
                cell in ("", "1"), f"SCALE-Sim has no batch size, and this row asks for {cell!r}; remove it"
            )
        elif place == len(columns) and not heading:
            require(
                not _NUMBER.fullmatch(cell), f"expected only name, {', '.join(columns)}, but {cell} follows"
            )
    return sizes


def _gemm(b: Builder, name: str, m: int, n: int, k: int) -> Value:
    return _layer(b, name, "matmul", (m, k), (k, n))


def _convolution(
    b: Builder,
    name: str,
    height: int,
    width: int,
    rows: int,
    columns: int,
    channels: int,
    filters: int,
    stride: int,
) -> Value:
    # SCALE-Sim rounds the output's size up, so the last window may hang over the edge.
    pads = (0, 0, (rows - height) % stride, (columns - width) % stride)
    groups = channels if "DP" in name else 1  # its mark for a depthwise layer
    place: dict[str, Any] = {"strides": (stride, stride), "pads": pads, "dilations": (1, 1), "groups": groups}
    shapes = (1, channels, height, width), (filters * groups, channels // groups, rows, columns)
    return _layer(b, name, "conv", *shapes, **place)


def _layer(b: Builder, name: str, kind: str, x: Shape, w: Shape, **attrs: Any) -> Value:
    """One op that reads and writes one byte a word."""
    body = Builder()
    with body.at(name):
        product = body.op(kind, body.input("x", x, I8), body.input("w", w, I8), **attrs)
        graph = body.build({"y": body.cast(product, to=I8)})
    weights = b.constant(
        absent(TensorType(w, I8), "a topology has shapes but no weights; use `estimate`"), f"{name}.weights"
    )
    return b.fused(b.input(f"{name}.input", x, I8), weights, body=graph)
