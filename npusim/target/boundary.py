"""The ops at a graph's edge that a vendor's runtime does as it hands tensors over."""

from npusim.ir import BOOL, Graph, Op, Value
from npusim.ir.traits import is_elementwise, is_view
from npusim.target.spec import Target


def viewed(x: Value) -> Value:
    """The tensor of which a value is a view, or else the value itself."""
    return viewed(x.producer.operands[0]) if x.producer and is_view(x.producer) else x


def runtime_conversions(graph: Graph, target: Target) -> set[Op]:
    """The ops that change the type of a float input, or make a float output from another type."""
    if not target.stack.converts_io:
        return set()
    inputs, outputs = set(graph.inputs.values()), set(graph.outputs.values())

    def leaves(x: Value) -> bool:
        users = graph.users.get(x, ())
        return bool(users or x in outputs) and all(is_view(user) and leaves(user.result) for user in users)

    def converts(op: Op) -> bool:
        read = [x for x in op.operands if x.recipe is None]
        if read != list(op.operands[:1]) or not read or len(op.results) != 1:
            return False
        before, after = read[0].type, op.result.type
        if before.element == after.element or BOOL in (before.element, after.element):
            return False
        at_edge = (before.is_float and viewed(read[0]) in inputs) or (after.is_float and leaves(op.result))
        return at_edge and is_elementwise(op)

    return set(filter(converts, graph.ops))
