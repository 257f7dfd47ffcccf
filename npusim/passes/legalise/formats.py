"""Which quantised weights a target takes, and the refusal of the rest."""

from npusim.errors import NpusimError
from npusim.ir import Graph, Value
from npusim.passes.fusion.regions import within_regions
from npusim.quant import Format
from npusim.target import Target


def _activations(x: Value) -> str:
    return "int8" if x.type.quantised else "float"


def takes_weights(target: Target, format: Format, x: Value) -> bool:
    """Whether the matrix engine multiplies `x` with weights in this format."""
    return target.weights.allows(format.bits, format.group, format.zero, _activations(x))


def check_formats(graph: Graph, target: Target) -> None:
    ops = [op for outer in graph.ops if not outer.host for op in within_regions(outer) if op.kind == "matmul"]
    quantised = [op for op in ops if op.operands[1].type.quantised]
    refused = [
        op for op in quantised if not takes_weights(target, op.operands[1].type.format, op.operands[0])
    ]
    if not refused:
        return
    x, w = refused[0].operands[:2]
    others = f" (and {len(refused) - 1} more)" if len(refused) > 1 else ""
    zero = {"none": "", "point": " (an integer zero point)", "offset": " (a float offset)"}[
        w.type.format.zero
    ]
    legal = "; ".join(map(str, target.weights.formats)) or "no quantised weights"
    raise NpusimError(
        f"{refused[0]!r}{others} has {w.type.format} weights{zero} with {_activations(x)} activations, which "
        f"break the rule weights.formats of {target.name}. It takes {legal}. "
        "Choose one of those with --weights and --activations, or another target"
    )
