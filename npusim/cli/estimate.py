"""`npusim estimate`: cycles without values."""

from dataclasses import asdict, dataclass
from pathlib import Path

from npusim.cli.checkpoints import Batch, MaxContext, MaxPrompt, NewTokens, PromptTokens, given
from npusim.cli.console import console
from npusim.cli.options import Model, ModelOptions, with_model_options
from npusim.cli.timing import TimingOptions, exit_on
from npusim.errors import NpusimError


@dataclass(frozen=True)
class Request:
    prompt_tokens: PromptTokens = None
    new_tokens: NewTokens = None
    batch: Batch = None
    max_prompt: MaxPrompt = None
    max_context: MaxContext = None


@with_model_options()
def estimate(model: Model, options: ModelOptions, request: Request, timing: TimingOptions) -> None:
    """Report a model's cycles on a target. It needs no weights.

    For a checkpoint it reports a whole request, or with --shape one forward pass.
    """
    from npusim.frontends import model_kind

    timing.reserve()
    for_graph = (
        options.shape,
        options.constant,
        options.fuse_functions,
        options.states,
        options.cut_input,
        options.cut_output,
    )
    if model_kind(model) == "checkpoint" and not any(for_graph):
        exit_on(_estimate_request(model, options, request, timing))
    elif request != Request():
        option = next(iter(given(**asdict(request)))).replace("_", "-")
        raise NpusimError(
            f"--{option} describes a request to a checkpoint, and cannot go with --shape or a graph"
        )
    else:
        graph = options.load(model)
        exit_on(timing.show(timing.compile(graph, options), model, graph, options))


def _estimate_request(
    model: str, options: ModelOptions, request: Request, timing: TimingOptions
) -> list[str]:
    from npusim import llm
    from npusim.report.llm import print_estimate, speed_facts

    if timing.extent or timing.tiles or timing.save_tiles:
        raise NpusimError(
            "--extent, --tiles and --save-tiles are about one forward pass; "
            "choose it with --shape, as in --shape tokens=1 --shape context=1024"
        )
    cost = llm.estimate(model, **given(**asdict(request)), **options.arguments(), pins=timing.pins())
    explanations = list(map(cost.explain, timing.explain or ()))
    timing.write_trace(cost.trace)
    reports = {
        name: report for name, report in (("prefill", cost.prefill), ("decode", cost.decode)) if report
    }
    advice = timing.advice(model, baseline=cost, **options.arguments())
    if timing.html:
        from npusim.files import write_text
        from npusim.report.pages import report_page

        write_text(
            timing.html, report_page(reports, Path(model).name, speed_facts(cost), advice, explanations)
        )
    timing.print(cost.to_dict(), explanations, advice, lambda: print_estimate(cost, console(), model))
    return timing.over_budget(sum(report.cycles for report in reports.values()))
