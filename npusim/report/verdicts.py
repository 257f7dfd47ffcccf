"""A verdict in words, and in a terminal."""

from math import isfinite

from rich.console import Console

from npusim.report.terminal import plain, print_notes
from npusim.report.units import plural
from npusim.verify.verdict import Coverage, Fault, Overflow, Verdict

_SHOWN = 3  # losses of each pass; `--json` has them all
_STAGES = {"lowering": "the lowering", "kernel": "a kernel", "runtime": "the runtime"}


def print_verdict(verdict: Verdict, console: Console) -> None:
    _print_sections(verdict_notes(verdict), console)
    console.print()
    console.print(plain(headline(verdict), "bold green" if verdict.ok else "bold red"))
    if verdict.fault:
        _print_sections(fault_notes(verdict.fault) | {"Reduced to": verdict.reduced}, console)


def _print_sections(sections: dict[str, list[str]], console: Console) -> None:
    for label, lines in sections.items():
        if lines:
            print_notes(label, lines, console)


def headline(verdict: Verdict) -> str:
    if not (fault := verdict.fault):
        return "OK: no fault found" + (", but fp16 overflows" if verdict.overflow else "")
    who = _STAGES.get(fault.stage, f"the pass '{fault.stage}'")
    return f"FAILED: {who} breaks {fault.kind} '{fault.op}'"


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
    isolated, accumulated = error_text(fault.isolated), error_text(fault.accumulated)
    facts = {
        "Why": fault.reason,
        "Seen on": fault.probe,
        "Rules": ", ".join(fault.rules),
        "Source nodes": ", ".join(fault.sources),
        "Error": f"{isolated} isolated, {accumulated} accumulated on the model's inputs",
    }
    return {label: [text] for label, text in facts.items() if text}


def error_text(error: float) -> str:
    return f"{error:.1e}" if isfinite(error) else "inf or NaN"


def _stage(stage: Coverage) -> str:
    noun = "kernel call" if stage.name == "kernel" else "changed region"
    return f"{stage.name}: {'ok' if stage.ok else 'FAILED'}, {plural(stage.changed, noun)}, {stage.distinct} probed"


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
