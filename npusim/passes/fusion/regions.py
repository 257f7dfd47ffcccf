"""Fused regions: making one of some ops, and opening one that a model came with."""

from collections.abc import Callable, Iterator, Sequence

from npusim.ir import Builder, Graph, Op, Value, decomposition
from npusim.ir.rewrite import Match, Rule, op
from npusim.passes.base import Context
from npusim.passes.kinds import expands
from npusim.passes.simplify import fold_constants


def outline(b: Builder, ops: Sequence[Op], name: str, kept: Sequence[Value] = ()) -> tuple[Value, ...]:
    """Adds one `fused` op that runs `ops`. It gives the last one's result, then `kept`. Scalars stay inside."""
    inside: dict[Value, Value] = {}
    operands: list[Value] = []
    inputs: dict[str, Value] = {}
    body = []

    def within(value: Value) -> Value:
        if value not in inside and (value.recipe is None or value.type.size != 1):
            inside[value] = inputs[f"in{len(operands)}"] = Value(value.type, f"in{len(operands)}")
            operands.append(value)
        return inside.get(value, value)

    for outer in ops:
        inner = Op(outer.kind, tuple(map(within, outer.operands)), (), outer.attrs, outer.name, outer.sources)
        inside[outer.result] = Value(outer.result.type, outer.result.name, inner)
        inner.results = (inside[outer.result],)
        body.append(inner)
    outputs = {f"out{index}": inside[value] for index, value in enumerate((ops[-1].result, *kept))}
    return b.emit("fused", operands, {"body": Graph(inputs, tuple(body), outputs)}, name=name).results


def within_regions(op: Op) -> Iterator[Op]:
    """The op itself, or for a fused one all that it holds."""
    if op.kind == "fused":
        for inner in decomposition(op).ops:
            yield from within_regions(inner)
    else:
        yield op


def open_regions(graph: Graph, context: Context, holding: Callable[[Op], object]) -> Graph:
    """Inlines the fused ops, and the composites that expand if retyped, which hold an op that a pass must change.

    `fuse` may join them again.
    """

    def opens(op: Op) -> bool:
        if op.kind != "fused" and not expands(op, "if_retyped", context.target):
            return False
        steps = decomposition(op).ops
        return any(holding(x) for x in (op, *steps) if x.kind != "fused") or any(map(opens, steps))

    def inline(b: Builder, m: Match) -> tuple[Value, ...]:
        if m.root.kind == "fused":
            context.note("a fused op of the model is opened, because an op inside it changes", m.root)
        return b.inline(decomposition(m.root), m.root.operands)

    if not any(map(opens, graph.ops)):
        return graph
    return context.rewrite(graph, [fold_constants, Rule("open_region", op(None).where(opens), inline)])
