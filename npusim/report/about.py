"""What a report describes, and what its overhead is made of."""

import shlex
from collections import Counter
from collections.abc import Sequence

from npusim.report import units
from npusim.report.summary import some
from npusim.timing import Report

About = dict[str, list[str]]
"""Lines under their headings."""

_OVERHEADS = {
    "launch": "Launches take {}: a fixed time to start each op (launch_cycles). Fusing ops saves them.",
    "latency": "Latency takes {}: waiting for a transfer to begin (dma.load_latency_cycles, dma.store_latency_cycles).",
    "stack": "Software takes {}: the time of the vendor's runtime (the keys under stack).",
}


def about(report: Report) -> About:
    clock = f" at {units.frequency(report.clock_hz)}" if report.clock_hz else ""
    return {
        "Target": [report.target + clock + (f", with {report.stack}" if report.stack else "")],
        "Options": options(report.options),
        "Inputs": shapes(report.inputs),
        "Padding": report.padding,
        "Accuracy": [report.calibration] if report.calibration else [],
    }


def options(words: Sequence[str]) -> list[str]:
    return [shlex.join(words)] if words else []


def shapes(inputs: dict[str, str]) -> list[str]:
    return [some([f"{name}: {type}" for name, type in inputs.items()])] if inputs else []


def merged(parts: dict[str, About]) -> About:
    """What several parts say, once where they agree, and otherwise under the name of each."""
    whole: About = {}
    for heading in dict.fromkeys(heading for part in parts.values() for heading in part):
        lines = {name: part.get(heading, []) for name, part in parts.items()}
        first, *others = lines.values()
        agree = all(each == first for each in others)
        whole[heading] = first if agree else [f"{name}: {x}" for name, each in lines.items() for x in each]
    return whole


def overhead(report: Report) -> list[str]:
    stalls: Counter[str] = Counter()
    for op in report.ops:
        stalls.update({cause: n for cause, n in op.stalls.items() if cause in _OVERHEADS and n})
    lines = [
        _OVERHEADS[cause].format(f"{units.share(n, report.cycles)} of the cycles")
        for cause, n in stalls.most_common()
    ]
    return ["Time in which an op waits, and not for an engine.", *lines] if lines else []
