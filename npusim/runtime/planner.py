"""Lowers a flat graph to a plan, from the caller's input arrays to new output arrays."""

from collections.abc import Sequence

from npusim.ir import Op, Value
from npusim.runtime.graph.fusion import FusedOps, fuse, overwrites
from npusim.runtime.lowering.registry import LOWERINGS
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.views import View
from npusim.runtime.ports import Port


def make_plan(plan: Plan, inputs: Sequence[Port], outputs: Sequence[Port]) -> Plan:
    """`outputs` leaves out those that update a state."""
    graph, groups = plan.graph, list(fuse(plan.graph))
    for port in inputs:
        plan.bind(graph.inputs[port.name], *_views(plan, port, graph.inputs[port.name]))
    for port in outputs:
        value = graph.outputs[port.name]
        plan.destinations.setdefault(value, _views(plan, port, value))
        while value.producer and value.producer.kind == "reshape":
            value = value.producer.operands[0]
            plan.destinations.setdefault(value, _views(plan, port, value))
    owners = _follow_states(plan, groups)

    for group in groups:
        plan.label, plan.followers = group.ops[0].name, group.followers
        if group.head:
            LOWERINGS[group.head.kind].lower(plan, group.head)
        if plan.followers:
            plan.elementwise(plan.followers)

    for port in outputs:
        plan.label, value = port.name, graph.outputs[port.name]
        _deliver(plan, plan.parts(value), _views(plan, port, value))
    _deliver_states(plan, owners)
    return plan


def _views(plan: Plan, port: Port, value: Value) -> list[View]:
    return [plan.at(address, type) for address, type in zip(port.addresses, value.type.parts)]


def _is_there(source: View, target: View) -> bool:
    return source.address is target.address and source.is_dense


def _deliver(plan: Plan, sources: list[View], targets: list[View]) -> None:
    for source, target in zip(sources, targets):
        if not _is_there(source, target):
            plan.copy(source, target)


def _follow_states(plan: Plan, groups: list[FusedOps]) -> set[Value]:
    """Lets an op overwrite a state that nothing reads after it. Returns the values that lie in states."""
    graph, ops = plan.graph, [op for group in groups for op in group.ops]
    if not graph.states:
        return set()
    bases: dict[Value, Value] = {}
    last_reader: dict[Value, Op | None] = {}
    for op in ops:
        last_reader.update((bases.get(x, x), op) for x in op.operands)
        if op.kind in LOWERINGS and LOWERINGS[op.kind].may_alias:
            bases[op.result] = bases.get(op.operands[0], op.operands[0])
    last_reader.update((bases.get(x, x), None) for x in graph.outputs.values())
    held = {graph.inputs[name] for name in graph.states}
    for op in ops:
        if overwrites(op):
            old, *others = op.operands
            if old in held and last_reader[old] is op and all(bases.get(x, x) is not old for x in others):
                plan.in_place.add(op)
                held.add(op.result)
    return held | {view for view, base in bases.items() if base in held}


def _deliver_states(plan: Plan, in_states: set[Value]) -> None:
    """Copies in the new values of states that were not updated in place."""
    moves = []
    for before, after in plan.graph.states.items():
        plan.label, value = after, plan.graph.outputs[after]
        for source, target in zip(plan.parts(value), plan.parts(plan.graph.inputs[before])):
            if _is_there(source, target):
                continue
            if value in in_states:  # It may be overwritten before it is read.
                staged = plan.temporary(source, source.dtype)
                plan.copy(source, staged)
                source = staged
            moves.append((source, target))
    for source, target in moves:
        plan.copy(source, target)
