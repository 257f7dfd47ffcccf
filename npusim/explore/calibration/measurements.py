"""A CSV file of measurements, and which of them are kept out of a fit."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from difflib import get_close_matches
from math import inf
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from npusim.errors import NpusimError, suggest
from npusim.limits import MAX_MEASUREMENTS
from npusim.tables import read_rows

PHASES = ("prefill", "decode")
TRANSFERS = ("load", "store", "copy", "copy_on_chip")
ELEMENTWISE = ("add", "sub", "mul", "div", "relu", "sigmoid", "tanh", "exp", "gelu")
NORMS = ("softmax", "layer_norm", "rms_norm")

_WINDOW = ("shape", "dtype", "filters", "kernel", "stride", "pad")
_MODEL = ("model", "weights", "activations", "amp")
# For each op: its kind of work, the columns that it needs, and all that it takes.
_OPS: dict[str, tuple[str, Sequence[str], Sequence[str]]] = {
    **{op: (op, ["shape"], ["shape", "dtype"]) for op in ("matmul", "attention")},
    **{op: ("vector", ["shape"], ["shape", "dtype"]) for op in (*ELEMENTWISE, *NORMS, "concat")},
    "max_pool": ("vector", ["shape"], ["shape", "dtype", "kernel", "stride"]),
    "pad": ("vector", ["shape", "pad"], ["shape", "dtype", "pad"]),
    **{op: ("transfer", ["shape"], ["shape"]) for op in TRANSFERS},
    **{op: (op, ["model", "prompt_tokens"], [*_MODEL, "prompt_tokens", "new_tokens"]) for op in PHASES},
    "conv": ("conv", ["shape", "filters"], _WINDOW),
    "array": ("array", ["shape", "filters"], _WINDOW),
    "model": ("model", ["model"], [*_MODEL, "shape"]),
    "forward": ("prefill", ["model", "shape"], [*_MODEL, "shape"]),
}
_SECONDS = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6}
_TIMES = ("cycles", *_SECONDS)
_ANSWERS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
_HELD_OUT_EVERY = 3
_WHOLE = re.compile(r"^(\d+)\.0+$")  # pandas saves a column of integers with gaps as floats

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Work(msgspec.Struct, frozen=True):
    """What was measured."""

    op: str
    shape: str = ""
    dtype: str = "f16"
    filters: Positive = 1
    kernel: str = "1"
    stride: Positive = 1
    pad: Annotated[int, msgspec.Meta(ge=0)] = 0
    model: str = ""
    weights: str | None = None
    activations: str | None = None
    amp: str | None = None
    cores: Positive | None = None
    prompt_tokens: Positive = 1
    new_tokens: Annotated[int, msgspec.Meta(ge=1)] = 2

    @property
    def kind(self) -> str:
        return _OPS[self.op][0]


class Measurement(NamedTuple):
    work: Work
    time: float
    in_cycles: bool = False
    """Whether `time` counts the target's cycles, or else seconds."""
    held_out: bool | None = None
    """None leaves it to `hold_out`."""
    where: str = "a measurement"
    set: str = ""
    """Rows that were measured in one way. By default, those of one kind of work."""

    def cycles(self, clock_hz: float) -> float:
        return self.time if self.in_cycles else self.time * clock_hz


_COLUMNS = (*Work.__struct_fields__, *_TIMES, "held_out", "set")


def read_measurements(path: str | Path, warn: Callable[[str], None] = lambda text: None) -> list[Measurement]:
    """Rows above the header and rows that start with `#` are skipped. `warn` hears of unused columns."""
    rows = [row for row in read_rows(path) if not row.cells[0].startswith("#")]
    start = next((index for index, row in enumerate(rows) if "op" in map(_word, row.cells)), None)
    if start is None:
        raise NpusimError(f"{path} has no header with the column `op`; start it with op,shape,microseconds")
    header, body = list(map(_word, rows[start].cells)), rows[start + 1 :]
    _check_header(header, f"{path}:{rows[start].line}", warn)
    header[0] = header[0] or "index"  # pandas saves its row numbers under no name
    if not 0 < len(body) <= MAX_MEASUREMENTS:
        raise NpusimError(f"{path} has {len(body):,} measurements; give from 1 to {MAX_MEASUREMENTS:,}")
    measurements = []
    for line, cells in body:
        named = {name: _WHOLE.sub(r"\1", cell) for name, cell in zip(header, cells) if cell}
        try:
            if len(cells) > len(header) or "" in named:
                raise NpusimError("a cell has no column name; write shapes as 8x16, and numbers as 1234.5")
            measurements.append(_measurement(named, Path(path).parent, f"{path}:{line}"))
        except NpusimError as error:
            raise NpusimError(f"{path}:{line}: {error}") from None
    return measurements


def _check_header(header: Sequence[str], where: str, warn: Callable[[str], None]) -> None:
    for name in filter(None, header):
        if name in _COLUMNS:
            if header.count(name) > 1:
                raise NpusimError(f"{where}: there are two columns '{name}'; remove one")
        elif get_close_matches(name, _COLUMNS, cutoff=0.75):
            raise NpusimError(f"{where}: unknown column '{name}'; {suggest(name, _COLUMNS)}")
        else:
            warn(f"{where}: the column '{name}' is not used; those that are: {', '.join(_COLUMNS)}")


def _word(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())


def _measurement(cells: Mapping[str, str], folder: Path, where: str) -> Measurement:
    units = [unit for unit in _TIMES if unit in cells]
    if len(units) != 1:
        raise NpusimError(f"expected a time in exactly one of the columns {', '.join(_TIMES)}")
    (unit,), answer = units, cells.get("held_out", "").lower()
    try:
        time = float(cells[unit])
    except ValueError:
        time = 0
    if not 0 < time < inf:
        raise NpusimError(f"{unit} is '{cells[unit]}'; write a positive number, with a point for decimals")
    if answer and answer not in _ANSWERS:
        raise NpusimError(f"held_out is '{cells['held_out']}'; write yes or no, or leave it empty")
    work = _work({name: cell for name, cell in cells.items() if name in Work.__struct_fields__}, folder)
    time *= _SECONDS.get(unit, 1)
    return Measurement(work, time, unit == "cycles", _ANSWERS.get(answer), where, cells.get("set", ""))


def _work(cells: dict[str, str], folder: Path) -> Work:
    op = _word(cells.pop("op", ""))
    if op not in _OPS:
        raise NpusimError(f"unknown op '{op}'; {suggest(op, _OPS)}")
    _, needed, taken = _OPS[op]
    if absent := [name for name in needed if name not in cells]:
        raise NpusimError(f"{op} needs the column {absent[0]}")
    if unused := [name for name in cells if name not in (*taken, "cores")]:
        raise NpusimError(f"{op} takes no {unused[0]}; leave that cell empty")
    if "model" in cells and (folder / cells["model"]).exists():
        cells["model"] = str(folder / cells["model"])
    if "model" not in cells:  # there, a shape has the names of inputs
        cells |= {name: "".join(cells[name].lower().split()) for name in ("shape", "dtype") if name in cells}
    try:
        return msgspec.convert({"op": op, **cells}, Work, strict=False)
    except msgspec.ValidationError as error:
        name = str(error).rpartition("$.")[2].rstrip("`")
        least = 0 if name == "pad" else 1
        raise NpusimError(f"{name} is '{cells[name]}'; write a whole number of at least {least}") from None


def hold_out(measurements: Sequence[Measurement]) -> list[bool]:
    """Which rows to keep from the fit. Rows of one shape or model are near-copies, so they stay together.

    Of the shapes that no row decides, every third in order of time is held out, within each kind of work.
    """
    shapes = [_shape(row.work) for row in measurements]
    held: dict[tuple[str, Hashable], bool] = {}
    for shape, row in zip(shapes, measurements):
        if row.held_out is not None and held.setdefault(shape, row.held_out) != row.held_out:
            raise NpusimError(f"{row.where}: held_out differs from an earlier row of this shape or model")
    undecided: dict[str, dict[tuple[str, Hashable], float]] = defaultdict(dict)
    for shape, row in zip(shapes, measurements):
        if shape not in held:
            times = undecided[shape[0]]
            times[shape] = max(times.get(shape, 0), row.time)
    for times in undecided.values():
        ordered = sorted(times, key=lambda shape: (times[shape], str(shape)))
        held |= {shape: index % _HELD_OUT_EVERY == 1 for index, shape in enumerate(ordered)}
    return [held[shape] for shape in shapes]


def _shape(work: Work) -> tuple[str, Hashable]:
    if work.kind in PHASES:
        return "decoder", work.model
    return work.kind, work.model or (work.shape, work.filters, work.kernel, work.stride, work.pad)
