"""What a report amounts to, in the words that the terminal and the pages share."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from npusim.report import units
from npusim.timing import OpReport, Report, cycles_by_bound

MAX_NAMES = 5
MAX_ORIGINS = 200

Figure = tuple[str, str, Callable[[float], str]]
"""A heading, the field under it, and how its values are written."""


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""


def facts(report: Report, tokens: int = 0) -> list[Fact]:
    """The totals of a report. `tokens` says how many it covers, when it is of a language model."""
    clock = f" at {units.frequency(report.clock_hz)}" if report.clock_hz else ""
    found = [Fact("Time", units.duration(report.seconds), f"{report.cycles:,} cycles{clock}")]
    if limits := [limit for limit in cycles_by_bound(report.ops) if limit[1]]:
        (bound, cycles), *others = limits
        then = "".join(f", then {other} for {units.share(n, report.cycles)}" for other, n in others[:1])
        found.append(Fact("Limited by", bound, f"for {units.share(cycles, report.cycles)}{then}"))
    if report.stack or report.stack_cycles:
        share = f"adds {units.share(report.stack_cycles, report.cycles)} of the time"
        found.append(Fact("Software", report.stack or "the stack", share))
    found += [
        Fact("Compute", f"{units.count(report.macs)} MACs", _of_peak(_matrix_floor(report), report)),
        Fact("DRAM traffic", units.size(report.dram_bytes), _of_peak(_dram_floor(report), report)),
        Fact("Weights", units.size(report.weight_bytes)),
    ]
    for memory, peak in report.peak_bytes.items():
        if peak:
            capacity = report.capacity_bytes.get(memory)
            detail = f"of {units.size(capacity)}" if capacity else "the target states no capacity"
            found.append(Fact(f"Peak {'DRAM' if memory == 'dram' else memory}", units.size(peak), detail))
    if report.joules is not None:
        each = f"{units.energy(report.joules / tokens)} per token" if tokens else ""
        found.append(Fact("Energy", units.energy(report.joules), each))
    if report.watts is not None:
        found.append(Fact("Power", units.power(report.watts), _shares(report.watts_by_component)))
    if report.area_mm2 is not None:
        found.append(Fact("Area", units.area(report.area_mm2), _shares(report.area_by_component)))
    elif report.clock_hz:
        found.append(Fact("Area", "unknown", "the target states no silicon.node_nm"))
    return found


def _shares(parts: Mapping[str, float]) -> str:
    largest = sorted(parts, key=parts.__getitem__, reverse=True)[:3]
    return "an estimate: " + ", ".join(
        f"{name} {parts[name] / (sum(parts.values()) or 1):.0%}" for name in largest
    )


def figures(report: Report) -> list[Figure]:
    """What a table of ops shows beside their cycles."""
    energy: list[Figure] = [] if report.joules is None else [("energy", "joules", units.energy)]
    return [("MACs", "macs", units.count), ("DRAM", "dram_bytes", units.size), *energy]


def warnings(report: Report) -> list[str]:
    """Why the figures cannot be taken as they stand."""
    found = [
        f"Does not fit: it needs {units.size(peak)} of {memory}, and the target has {units.size(capacity)}."
        for memory, capacity in report.capacity_bytes.items()
        if (peak := report.peak_bytes.get(memory, 0)) > capacity
    ]
    if not report.complete:
        hosted = units.plural(len(report.host_ops), "op")
        found.append(f"Incomplete: the time of {hosted} on the host is not counted: {some(report.host_ops)}.")
    return found


def origins(ops: Sequence[OpReport], prefix: str = "") -> list[str]:
    """A line for each op that leads back to the nodes of the user's model."""
    lines = [
        f"{prefix}{op.name}: {op.cycles:,} cycles, from {', '.join(op.sources) or '-'}"
        for op in ops[:MAX_ORIGINS]
    ]
    return lines + ([f"{prefix}and {len(ops) - MAX_ORIGINS:,} more"] if len(ops) > MAX_ORIGINS else [])


def some(names: Sequence[str]) -> str:
    """The first few of a list that may be long."""
    rest = len(names) - MAX_NAMES
    return ", ".join(names[:MAX_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def _matrix_floor(report: Report) -> float:
    peaks = report.peak_macs_per_cycle
    return sum(op.macs / peaks[op.mac_type] for op in report.ops if op.mac_type in peaks)


def _dram_floor(report: Report) -> float:
    peak = report.peak_dram_bytes_per_cycle
    return report.dram_bytes / peak if peak else 0


def _of_peak(floor: float, report: Report) -> str:
    return f"{units.share(floor, report.cycles)} of peak" if floor else ""
