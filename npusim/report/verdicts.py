"""A verdict in words, and in a terminal."""

from math import isfinite
from shlex import quote

from rich.console import Console

from npusim.report.terminal import plain, print_notes
from npusim.report.units import plural
from npusim.verify.outputs import RUINED
from npusim.verify.verdict import Coverage, Fault, Overflow, Verdict

_SHOWN = 3  # losses of each pass; `--json` has them all
_STAGES = {"lowering": "the lowering", "dump": "the board", "kernel": "a kernel", "runtime": "the runtime"}


def print_verdict(verdict: Verdict, console: Console) -> None:
    _print_sections(verdict_notes(verdict), console)
    console.print()
    if verdict.ok:
        console.print(plain(headline(verdict), "bold yellow" if is_ruined(verdict) else "bold green"))
    for fault in verdict.faults:
        console.print(plain(fault_line(fault), "bold red"))
        _print_sections(
            fault_notes(fault) | {"Reduced to": verdict.reduced * (fault is verdict.fault)}, console
        )


def _print_sections(sections: dict[str, list[str]], console: Console) -> None:
    for label, lines in sections.items():
        if lines:
            print_notes(label, lines, console)


def is_ruined(verdict: Verdict) -> bool:
    return max(verdict.outputs.values(), default=0) > RUINED


def headline(verdict: Verdict) -> str:
    if verdict.fault:
        return fault_line(verdict.fault)
    if is_ruined(verdict):
        cause = "the declared loss" if verdict.losses else "the source's own rounding"
        return f"OK: no fault found, but {cause} gives an output error of {error_text(max(verdict.outputs.values()))}"
    return "OK: no fault found" + (", but fp16 overflows" if verdict.overflow else "")


def fault_line(fault: Fault) -> str:
    who = _STAGES.get(fault.stage, f"the pass '{fault.stage}'")
    return f"FAILED: {who} {fault.verb} {fault.kind} '{fault.op}'"


def verdict_notes(verdict: Verdict) -> dict[str, list[str]]:
    """All but the fault, as lines under headings."""
    worst = sorted(verdict.outputs.items(), key=lambda output: -output[1])[:_SHOWN]
    sections = {
        "Checked": list(map(_stage, verdict.stages)),
        "Extents": [f"{name} = {size}" for name, size in verdict.extents.items()],
        "Declared loss": _losses(verdict),
        "Output error": [f"{error_text(error)}  {name}" for name, error in worst],
        "fp16 overflow": _overflow(verdict.overflow, verdict.target) if verdict.overflow else [],
        "Cycles": _cycles(verdict),
        "Notes": verdict.notes,
    }
    return {label: lines for label, lines in sections.items() if lines}


def fault_notes(fault: Fault) -> dict[str, list[str]]:
    so_far = f", {error_text(fault.accumulated)} accumulated on the model's inputs" * (fault.stage != "dump")
    facts = {
        "Why": fault.reason,
        "Seen on": fault.probe,
        "Rules": ", ".join(fault.rules),
        "Source nodes": ", ".join(fault.sources),
        "Error": f"{error_text(fault.isolated)} isolated{so_far}",
        "To accept it": fault.allowance and f"--allow {quote(fault.allowance)}",
    }
    return {label: [text] for label, text in facts.items() if text}


def error_text(error: float) -> str:
    return f"{error:.1e}" if isfinite(error) else "inf or NaN"


def _stage(stage: Coverage) -> str:
    noun = {"kernel": "kernel call", "dump": "tensor"}.get(stage.name, "changed region")
    probed = f", {stage.distinct} probed" if stage.distinct else ""
    return f"{stage.name}: {'ok' if stage.ok else 'FAILED'}, {plural(stage.changed, noun)}{probed}"


def _losses(verdict: Verdict) -> list[str]:
    lines = []
    for stage in verdict.stages:
        losses = sorted((x for x in verdict.losses if x.stage == stage.name), key=lambda x: -x.isolated)
        lines += [f"{error_text(x.isolated)}  {x.stage}: {x.op}" for x in losses[:_SHOWN]]
        lines += [f"and less in {plural(len(losses) - _SHOWN, 'other op')}"] if losses[_SHOWN:] else []
    return lines


def _overflow(overflow: Overflow, target: str) -> list[str]:
    ending = "the outputs are finite, but may be wrong" if overflow.hidden else "the outputs hold inf or NaN"
    cost = f"{target} cannot keep it in fp32"
    if overflow.extra_cycles is not None:
        cost = f"keeping it in fp32 takes {overflow.extra_cycles:+,} cycles: put it on the black list of --amp-lists"
    first = f"first in {overflow.kind} '{overflow.op}', from {', '.join(overflow.sources)}"
    return [first, f"a value reaches {overflow.peak:.3g}, and {ending}", cost]


def _cycles(verdict: Verdict) -> list[str]:
    cycles = verdict.cycles
    rows = {
        "the source as written": cycles.source,
        "the lowering": cycles.lowered,
        "npusim's own lowering": cycles.compiled,
    }
    return [f"{count:,} for {what} on {verdict.target}" for what, count in rows.items() if count is not None]
