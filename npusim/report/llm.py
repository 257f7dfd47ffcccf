"""A language model's speed, and its weight formats side by side, in words and as tables."""

import shlex
from collections.abc import Mapping

from rich.console import Console

from npusim.llm import Comparison, Estimate
from npusim.llm.comparison import FLOAT, FormatRow
from npusim.llm.quality import Interval
from npusim.llm.routing import Routing
from npusim.report import units
from npusim.report.summary import Fact, warnings
from npusim.report.tables import Cell, Table
from npusim.report.terminal import plain, print_facts, print_notes, print_report, print_titled

WORST_LAYERS = 3


def print_estimate(estimate: Estimate, console: Console, title: str) -> None:
    """Prints the ops of both phases, and then what they amount to."""
    work = estimate.workload
    print_report(estimate.prefill, console, f"{title}: prefill", work.prompt_tokens * work.batch)
    console.print()
    if estimate.decoded_tokens:
        print_report(estimate.decode, console, f"{title}: decode", estimate.decoded_tokens)
        console.print()
    print_speed(estimate, console, title)


def print_speed(
    estimate: Estimate, console: Console, title: str, notes: bool = False, used: Routing | None = None
) -> None:
    """`notes` adds what a full report would have said about changes and accuracy."""
    console.print(plain(f"{title} on {estimate.prefill.target}", "bold"))
    print_facts([*speed_facts(estimate), *([routing_fact(used)] if used else [])], console)
    if notes:
        print_notes("Changed", estimate.prefill.changes, console)
        print_notes("Padding", estimate.prefill.padding, console)
        phases = (estimate.prefill, estimate.decode) if estimate.decoded_tokens else (estimate.prefill,)
        print_notes("Accuracy", list(dict.fromkeys(phase.calibration for phase in phases)), console)
    for warning in warnings(estimate.prefill) or warnings(estimate.decode):
        console.print(plain(warning, "bold yellow"))


def speed_facts(estimate: Estimate) -> list[Fact]:
    work, prefill, decode = estimate.workload, estimate.prefill, estimate.decode
    batch = f" in each of {work.batch:,} sequences" if work.batch > 1 else ""
    prompt = f"for a prompt of {units.plural(work.prompt_tokens, 'token')}{batch}"
    found = [Fact("First token", units.duration(prefill.seconds), prompt)]
    if rate := estimate.tokens_per_second:
        detail = f"over {units.plural(work.new_tokens - 1, 'further token')}{batch}"
        if decode.joules is not None:
            detail += f", at {units.energy(decode.joules / estimate.decoded_tokens)} each"
        found.append(Fact("Decode", f"{units.count(rate)} tokens/s", detail))
    room = f"of {units.size(size)}, " if (size := prefill.capacity_bytes.get("dram")) else ""
    weights = f"{room}with {units.size(prefill.weight_bytes)} of weights"
    if estimate.routing:
        found.append(routing_fact(estimate.routing))
    return [*found, Fact("Memory", units.size(estimate.memory_bytes), weights)]


def routing_fact(routing: Routing) -> Fact:
    detail = f"in each layer for the prompt, and {routing.decode:.3g} for a step, "
    if routing.counts is None:
        return Fact(
            "Experts",
            f"{routing.prefill:.3g} of {routing.experts}",
            f"{detail}assuming --expert-skew {routing.skew:g}",
        )
    return Fact(
        "Really used",
        f"{routing.prefill:.3g} of {routing.experts}",
        f"{detail}as with --expert-skew {routing.skew:g}",
    )


def print_comparison(comparison: Comparison, console: Console) -> None:
    for table in (formats_table(comparison), layers_table(comparison)):
        print_titled(table, console)
    print_notes("Refused", [f"{name}: {reason}" for name, reason in comparison.refused.items()], console)
    if comparison.mix:
        console.print(plain("The mix", "bold"))
        console.print(plain(mix_options(comparison.mix)), soft_wrap=True)


def mix_options(mix: Mapping[str, str]) -> str:
    rules = (scheme if pattern == "*" else f"{pattern}={scheme}" for pattern, scheme in mix.items())
    return " ".join(f"--weights {shlex.quote(rule)}" for rule in rules)


def formats_table(comparison: Comparison) -> Table:
    apart = ", ".join(f"{pattern}={scheme}" for pattern, scheme in comparison.set_apart.items())
    return Table(
        f"{comparison.model} on {comparison.target}" + (f", with {apart}" if apart else ""),
        f"Quality over {units.plural(comparison.tokens, 'token')}, against float32 (perplexity "
        f"{comparison.reference_perplexity.value:.2f}), with 95% intervals. Speed for a prompt of "
        f"{comparison.prompt_tokens:,} and {comparison.new_tokens:,} new tokens.",
        ["weights", "size", "perplexity", "change", "KL", "same top", "first token", "tokens/s"],
        [_format_cells(row) for row in comparison.rows],
    )


def layers_table(comparison: Comparison, count: int = WORST_LAYERS) -> Table:
    rows = [
        [Cell(row.weights), *_kind_cells(row, kind)]
        for row in comparison.rows
        if row.weights != FLOAT
        for kind in list(row.kind_divergences)[:count]
    ]
    return Table(
        "The layers that lose most",
        "The KL that each kind causes alone, and the error of its worst layer. --weights NAME=int8 spares either.",
        ["weights", "kind", "worst layer", "KL", "error"],
        rows,
    )


def _kind_cells(row: FormatRow, kind: str) -> list[Cell]:
    loss = row.kind_divergences[kind]
    layer, error = next(item for item in row.layer_errors.items() if item[0].endswith(kind))
    return [
        Cell(kind),
        Cell(layer),
        Cell(f"{loss:z.4f}", loss),
        Cell(f"{error:.1%}", error, bar=min(error, 1)),
    ]


def _format_cells(row: FormatRow) -> list[Cell]:
    ratio, rate = row.perplexity_ratio, row.tokens_per_second
    size = units.size(row.weight_bytes) + (" (does not fit)" if row.fits is False else "")
    return [
        Cell(row.weights),
        Cell(size, row.weight_bytes, "bad" if row.fits is False else ""),
        _interval(row.perplexity, "{:.2f}"),
        _interval(Interval(ratio.value - 1, ratio.low - 1, ratio.high - 1), "{:+.1%}"),
        Cell(f"{row.kl_divergence:z.4f}", row.kl_divergence),
        Cell(f"{row.top_token_agreement:.1%}", row.top_token_agreement),
        Cell(units.duration(row.first_token_seconds), row.first_token_seconds),
        Cell(units.count(rate) if rate else "-", rate or 0),
    ]


def _interval(interval: Interval, style: str) -> Cell:
    value, low, high = map(style.format, (interval.value, interval.low, interval.high))
    return Cell(f"{value} ({low} to {high})", interval.value)
