"""`npusim lower`: the IR after the passes."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from npusim.cli.console import print_json
from npusim.cli.options import Json, Model, ModelOptions, with_model_options
from npusim.files import reserve

if TYPE_CHECKING:
    from npusim.passes import Lowered

Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE.mlir", help="Write the IR there, and its weights beside it."),
]
Statistics = Annotated[bool, Option("--stats", help="Add the rules that fired, and why others did not.")]


@with_model_options()
def lower(
    model: Model, options: ModelOptions, output: Output = None, stats: Statistics = False, json: Json = False
) -> None:
    """Print a model's IR after the passes."""
    from npusim import passes
    from npusim.ir.text import save, to_text
    from npusim.ir.text.weights import weights_path
    from npusim.target import load_target

    reserve(output)
    reserve(output and weights_path(output))
    arguments = options.arguments()
    target = load_target(arguments.pop("target"), arguments.pop("set"))
    del arguments["plugin"]
    chosen = passes.Options(**arguments, plugins=[options.plugins])
    lowered = passes.lower(options.load(model), target, chosen, partial=True)
    if output:
        save(lowered.graph, output)
    text = None if output else to_text(lowered.graph)
    if json:
        print_json({"ir": text, **_summary(lowered)})
        return
    if text:
        print(text.rstrip("\n"))
    # As comments, so that the output is still valid IR.
    for line in _lines(lowered) if stats else ():
        print("//", " ".join(line.splitlines()))


def _summary(lowered: "Lowered") -> dict[str, Any]:
    passes = {
        name: {
            "fired": dict(stats.counts),
            "missed": [{"rule": rule, "op": op, "reason": why} for (rule, op), why in stats.missed.items()],
        }
        for name, stats in lowered.stats.items()
    }
    return {"ops": len(lowered.graph.ops), "changes": list(lowered.changes), "passes": passes}


def _lines(lowered: "Lowered") -> Iterator[str]:
    from npusim.passes.base import some_of

    for name, stats in lowered.stats.items():
        yield f"{name}:" if stats.fired or stats.missed else f"{name}: no rule fired"
        for rule, count in stats.counts.most_common():
            yield f"  {count:6}  {rule}"
        alike = defaultdict(list)
        for (rule, op), reason in stats.missed.items():
            alike[rule, reason].append(op)
        for (rule, reason), ops in alike.items():
            yield f"  missed  {rule} at {some_of(ops)}: {reason}"
    for change in lowered.changes:
        yield f"change: {change}"
