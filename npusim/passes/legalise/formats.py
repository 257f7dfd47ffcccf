"""Which products a target's matrix engine takes, and the refusal of the rest."""

from collections.abc import Iterator

from npusim.errors import NpusimError
from npusim.ir import Graph, Op, Value, decomposition
from npusim.ir.traits import is_composite, is_matrix
from npusim.passes.integer.weights import weight_decoding
from npusim.quant import Format, integer
from npusim.target import Target


def _activations(x: Value) -> str:
    if x.type.quantised:
        return x.type.format.encoding.name
    return "float" if x.type.is_float else f"int{max(8, x.type.element.bits)}"


def takes_weights(target: Target, format: Format, x: Value) -> bool:
    """Whether the matrix engine multiplies `x` with weights in this format."""
    return target.weights.allows(format, _activations(x))


def _products(op: Op) -> Iterator[Op]:
    """The ops for the matrix engine that an op is or holds."""
    if is_matrix(op):
        yield op
    elif is_composite(op):
        for inner in decomposition(op).ops:
            yield from _products(inner)


def _format(weights: Value) -> Format | None:
    """Plain integer weights have their scales beside them, one for each channel at most."""
    steps = weight_decoding(weights)
    element = (steps[-1].operands[0] if steps else weights).type.element
    if isinstance(element, Format):
        return element
    return Format(integer(element.bits)) if element.is_integer and element.bits <= 8 else None


def check_formats(graph: Graph, target: Target) -> None:
    refused = [
        (outer, op.operands[0], format)
        for outer in graph.ops
        if not outer.host
        for op in _products(outer)
        if not is_composite(op)  # attention's keys are no weights
        and (format := _format(op.operands[1]))
        and not takes_weights(target, format, op.operands[0])
    ]
    if not refused:
        return
    op, x, format = refused[0]
    others = f" (and {len(refused) - 1} more)" if len(refused) > 1 else ""
    zero = {"none": "", "point": " (an integer zero point)", "offset": " (a float offset)"}[format.zero]
    legal = "; ".join(map(str, target.weights.formats)) or "no quantised weights"
    raise NpusimError(
        f"{op!r}{others} has {format} weights{zero} with {_activations(x)} activations, which "
        f"break the rule weights.formats of {target.name}. It takes {legal}. "
        "Choose one of those with --weights and --activations, or another target"
    )


def check_rates(graph: Graph, target: Target) -> None:
    for op in graph.ops:
        for product in () if op.host else _products(op):
            try:
                target.matrix.rate_of(target.operand_type(product))
            except NpusimError as error:
                raise NpusimError(f"{op!r} cannot run on {target.name}: {error}") from None
