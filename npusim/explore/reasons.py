"""Why a key made no difference, from the rows and from the reports of a few."""

from collections import Counter
from collections.abc import Sequence

from npusim.explore.evaluate import estimate, lowering_key, programs
from npusim.explore.rows import Row
from npusim.explore.space import is_target_key
from npusim.explore.suite import Suite

MAX_LOWERINGS = 8  # that are worth making again for the sake of a reason

_SIDE_EFFECTS = ("joules", "area_mm2", "weight_bytes", "dram_bytes", "peak_dram_bytes", "macs")
_ENGINES = {"matrix": "matrix", "vector": "vector", "dma": "dma", "dram": "dma"}


def why_idle(key: str, lines: Sequence[Sequence[Row]], suite: Suite) -> str:
    """Each line holds rows that differ in `key` alone, and take the same time."""
    lines = [line for line in lines if line[0].runs]
    changed = [name for name in _SIDE_EFFECTS if any(len({row[name] for row in line}) > 1 for line in lines)]
    if changed and (key.startswith(("energy.", "silicon.")) or not is_target_key(key)):
        return f"it changes {' and '.join(changed)}, but {_limits(lines)}"
    if not is_target_key(key):
        return "all values give the same work, so no op of this model depends on it on this target"
    return (
        _capacity(key, lines)
        or _other_bandwidth(key, lines, suite)
        or _unused(key, lines, suite)
        or f"what it governs is unused or hidden behind other work: {_limits(lines)}"
    )


def _limits(lines: Sequence[Sequence[Row]]) -> str:
    counts = Counter(row.outcome.bound for line in lines for row in line)
    return f"the time is limited by {' or '.join(str(bound) for bound, _ in counts.most_common())}"


def _capacity(key: str, lines: Sequence[Sequence[Row]]) -> str | None:
    if key == "dram.bytes":
        return "capacity only decides whether the model fits, and it fits in all of these"
    if key != "scratchpad.bytes":
        return None
    rows = [row for line in lines for row in line]
    most = max(row["peak_scratchpad_bytes"] for row in rows)
    if most <= min(row[key] for row in rows):
        return f"no schedule uses more than {most:,} bytes"
    return f"larger tiles save next to nothing: {_limits(lines)}"


def _other_bandwidth(key: str, lines: Sequence[Sequence[Row]], suite: Suite) -> str | None:
    """DRAM and the cores' DMA are in series, so the slower one hides the other."""
    other = {"dram.bytes_per_second": "dma.bytes_per_cycle", "dma.bytes_per_cycle": "dram.bytes_per_second"}
    if key in other and all(
        len({suite[row.design].target(row.design).dram_bytes_per_cycle for row in line}) == 1
        for line in lines
    ):
        return f"{other[key]} is the narrower limit on DRAM traffic; raise that too"
    return None


def _unused(key: str, lines: Sequence[Sequence[Row]], suite: Suite) -> str | None:
    designs = {lowering_key(suite[line[0].design], line[0].design): line[0].design for line in lines}.values()
    if len(designs) > MAX_LOWERINGS:
        return None
    ops = [op for design in designs for report in estimate(suite[design], design)[0] for op in report.ops]
    table, _, entry = key.rpartition(".")
    if table in ("matrix.rate", "energy.mac_pj") and entry not in {op.mac_type for op in ops}:
        used = sorted({op.mac_type for op in ops if op.mac_type})
        return f"no op multiplies in {entry}" + (f", only in {' and '.join(used)}" if used else "")
    engine = _ENGINES.get(key.partition(".")[0])
    if engine and not any(getattr(op, f"{engine}_cycles") for op in ops):
        return f"no op uses the {engine} engine"
    constants = (x for design in designs for x in programs(suite[design], design)[0].graph.constants)
    if table == "weights" and not any(constant.type.quantised for constant in constants):
        return "the model has no quantised weights; add --weights"
    return None
