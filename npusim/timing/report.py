"""What a run costs: the report, and its stored form."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec

from npusim.display import Displayed
from npusim.errors import NpusimError
from npusim.files import read_text

FORMAT = 1

Bound = Literal["matrix", "vector", "dma", "overhead", "host"]


class OpReport(msgspec.Struct, frozen=True, kw_only=True):
    """The cost of one op of the lowered graph."""

    name: str
    op: str
    sources: list[str]
    cycles: int
    """How far the op advances the time by which it and all earlier ops have finished."""
    matrix_cycles: int
    """Like the next two, the busy time of the engine's busiest unit. The three overlap."""
    vector_cycles: int
    dma_cycles: int
    macs: int
    dram_bytes: int
    weight_bytes: int
    bound: Bound
    busy_cycles: int = 0
    """The part of `cycles` in which the op waits for nothing but its busiest engine."""
    stalls: dict[str, int] = {}
    """The rest of `cycles`, by what holds that engine up: another engine, `latency`, `launch` or `stack`."""
    onchip_bytes: int = 0
    """Traffic to and from tensors that stay on chip between ops."""
    flash_bytes: int = 0
    output_cycles: int = 0
    """The busy time of the output stage, which `matrix_cycles` covers."""
    scratchpad_bytes: int = 0
    """What each core's scratchpad holds while the op runs: its buffers, and those tensors."""
    mac_type: str | None = None
    """The key of `Report.peak_macs_per_cycle` that limits this op."""
    joules: float | None = None
    joules_by_component: dict[str, float] = {}


class Report(msgspec.Struct, Displayed, frozen=True, kw_only=True):
    """The cost of a program on a target."""

    format: int = FORMAT
    target: str
    cycles: int
    seconds: float
    ops: list[OpReport]
    weight_bytes: int
    """Bytes of all constants, each counted once."""
    peak_bytes: dict[str, int]
    """The most that each memory holds. The scratchpad and the accumulator are counted per core."""
    inputs: dict[str, str] = {}
    """The type of each input."""
    options: list[str] = []
    """Those that it was compiled with, as the command line spells them."""
    runs: int = 1
    """How many runs of the program it sums, such as the steps of decoding."""
    padding: list[str] = []
    """Each run-time size that is timed as a larger one."""
    changes: list[str] = []
    host_ops: list[str] = []
    complete: bool = True
    """False when ops run on the host, whose time is not counted."""
    calibration: str = ""
    stack: str = ""
    """The vendor's software that the time includes."""
    stack_cycles: int = 0
    """The part of `cycles` that is due to that software."""
    clock_hz: float = 0.0
    capacity_bytes: dict[str, int] = {}
    """The size of each memory, where the target states one."""
    peak_macs_per_cycle: dict[str, float] = {}
    peak_dram_bytes_per_cycle: float | None = None
    """None when the bandwidth is unlimited."""
    joules: float | None = None
    """Like the next, None when the target states neither its process nor energies."""
    watts: float | None = None
    watts_by_component: dict[str, float] = {}
    area_mm2: float | None = None
    """An estimate, which needs the target's process."""
    area_by_component: dict[str, float] = {}

    @property
    def macs(self) -> int:
        return sum(op.macs for op in self.ops)

    @property
    def dram_bytes(self) -> int:
        return sum(op.dram_bytes for op in self.ops)

    @property
    def fits(self) -> bool | None:
        """Whether every memory is large enough. None if that depends on a size that the target does not state."""
        if any(self.peak_bytes.get(memory, 0) > size for memory, size in self.capacity_bytes.items()):
            return False
        return all(memory in self.capacity_bytes for memory, peak in self.peak_bytes.items() if peak) or None

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, as `--json` prints it."""
        data: dict[str, Any] = msgspec.to_builtins(self)
        return data

    @classmethod
    def from_dict(cls, data: Any, where: str = "the report") -> "Report":
        version = data.get("format") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise NpusimError(f"{where} has format {version}, and this npusim reads {FORMAT}; upgrade npusim")
        try:
            return msgspec.convert(data, cls)
        except msgspec.ValidationError as error:
            raise NpusimError(f"{where} is not a report: {error}; write one with --json") from error


def cycles_by_bound(ops: Iterable[OpReport]) -> list[tuple[str, int]]:
    """The cycles under each limit, the largest first."""
    cycles: Counter[str] = Counter()
    for op in ops:
        cycles[op.bound] += op.cycles
    return cycles.most_common()


def load_reports(path: str | Path) -> dict[str, Report]:
    """The reports in a file from `--json`: `prefill` and `decode` for a checkpoint, or else `report`."""
    try:
        data = msgspec.json.decode(read_text(path))
    except (RecursionError, msgspec.DecodeError) as error:
        raise NpusimError(f"{path} cannot be read as JSON: {error}") from error
    if isinstance(data, dict) and (phases := [name for name in ("prefill", "decode") if data.get(name)]):
        return {name: Report.from_dict(data[name], f"{path} ({name})") for name in phases}
    return {"report": Report.from_dict(data, str(path))}
