"""States the routing that timing assumes for a mixture of experts."""

from math import prod

from npusim.ir import Builder, Graph, Value, require
from npusim.ir.rewrite import Match, op, rule
from npusim.ops.routing import expected_experts
from npusim.passes.base import Context


@rule(op("indexed_matmul").given(lambda m: m.context.options.expert_skew not in (None, m.root.attrs["skew"])))
def set_skew(b: Builder, m: Match) -> Value:
    """An indexed product is timed with the skew that the user gives."""
    return b.emit(
        m.root.kind, m.root.operands, {**m.root.attrs, "skew": m.context.options.expert_skew}
    ).result


def assume_routing(graph: Graph, context: Context) -> Graph:
    if context.options.expert_skew is not None:
        graph = context.rewrite(graph, [set_skew])
    products = [each for each in graph.ops if each.kind == "indexed_matmul"]
    require(
        products or context.options.expert_skew is None, "this model has no experts; leave out --expert-skew"
    )
    for each in products:
        experts, (*rows, slots), skew = (
            each.operands[1].shape[0],
            each.operands[2].type.capacity,
            each.attrs["skew"],
        )
        used = expected_experts(experts, slots, skew, prod(rows))
        context.note(
            f"routing is assumed, with skew {skew:g}: a run of {prod(rows):,} chooses {used:.1f} distinct experts "
            f"of {experts}, at {slots} for each token",
            each,
        )
    return graph
