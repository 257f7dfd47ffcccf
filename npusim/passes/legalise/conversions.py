"""Leaves the conversion of a graph's inputs and outputs to a runtime that does it."""

from npusim.ir import Builder, Graph, Op, Value
from npusim.ir.rewrite import Match, op, rule
from npusim.passes.base import Context
from npusim.target.boundary import runtime_conversions


def on_host(b: Builder, op: Op) -> tuple[Value, ...]:
    return b.emit(op.kind, op.operands, op.attrs, host=True).results


@rule(op(None).given(lambda m: not m.root.host and m.root.name in m.context))
def runtime_converts(b: Builder, m: Match) -> tuple[Value, ...]:
    """The stack's runtime converts a graph's inputs and outputs."""
    return on_host(b, m.root)


def leave_conversions(graph: Graph, context: Context) -> Graph:
    names = {each.name for each in runtime_conversions(graph, context.target) if not each.host}
    return context.rewrite(graph, [runtime_converts], names) if names else graph
