"""Decides which ops run as one.

It works from the outputs backwards, and an op joins a group only if all its readers are in it. So a group
has no cycle, also when a value inside it is read twice. Only the sum before a norm may have later readers too,
as the residual of a pre-norm block has, and is then a second result.
"""

from dataclasses import dataclass
from math import prod

from npusim.ir import Graph, Op, definition
from npusim.ir.traits import is_elementwise, is_matrix
from npusim.passes.base import Context
from npusim.passes.integer.weights import weight_decoding
from npusim.passes.precompute import constant_ops

ELEMENTWISE, ADD_NORM = "elementwise", "add_norm"
# The fusion of each kind of op with the elementwise ops after it.
EPILOGUES = {
    "matmul": "matmul_epilogue",
    "conv": "conv_epilogue",
    "layer_norm": "layer_norm_activation",
    "rms_norm": "rms_norm_activation",
}

_MAX_OPS = 32  # of one group, whose every value needs room on chip


@dataclass(eq=False)
class Group:
    ops: list[Op]  # from the last backwards
    fusion: str = ELEMENTWISE
    anchor: Op | None = None  # its one op that is not elementwise
    shared: str | None = None  # the name of the add whose sum is also a result


def objection(fusion: str, op: Op, context: Context) -> str | None:
    """Why the target does not run a fusion around this op."""
    limits, shape = context.target.ops, op.result.shape
    if not limits.has_fusion(fusion):
        return "it is not among the target's ops.fusions"
    row = prod(shape[axis] for axis in op.attrs.get("axes", (-1,))) if shape else 1
    if row > limits.max_row.get(fusion, row):
        return f"its rows have {int(row)} elements, and the target fuses up to {limits.max_row[fusion]}"
    return None


class _Grouping:
    def __init__(self, graph: Graph, context: Context, ends: set[Op]) -> None:
        self.ends = ends  # ops that must end their group. Grouping adds those that it should have ended.
        self.context, self.users, self.outputs = context, graph.users, set(graph.outputs.values())
        self.places = {op: index for index, op in enumerate(graph.ops)}
        self.groups: dict[Op, Group] = {}
        self.missed: dict[tuple[str, str], str] = {}
        ahead = constant_ops(graph)  # in a group they would run every time
        for op in reversed(graph.ops):
            if op.host or op in self.groups or op in ahead:
                continue
            if op.kind in EPILOGUES:
                self._anchor(op)
            elif is_elementwise(op):
                self._chain(op)
        # Last, because an add that follows a product is better off as its epilogue.
        for op in graph.ops:
            if definition(op.kind).norm and op in self.groups:
                self._take_add(op)

    def _followers(self, op: Op) -> list[Group]:
        """The groups in which an elementwise op reads the result."""
        readers = [user for user in self.users.get(op.result, ()) if user.kind not in EPILOGUES]
        return [self.groups[user] for user in readers if user in self.groups]

    def _escapes(self, op: Op, groups: list[Group]) -> bool:
        return op.result in self.outputs or len(groups) < len(self.users[op.result]) or len(set(groups)) > 1

    def _allowed(self, fusion: str, op: Op, reason: str | None) -> bool:
        if not self.context.enabled(fusion):
            return False
        if reason := reason or objection(fusion, op, self.context):
            self.missed[fusion, op.name] = reason
        return not reason

    def _chain(self, op: Op) -> None:
        groups = self._followers(op)
        free = groups and op not in self.ends and not self._escapes(op, groups)
        joins = free and len(groups[0].ops) < _MAX_OPS
        self.groups[op] = groups[0] if joins else Group([])
        self.groups[op].ops.append(op)

    def _anchor(self, op: Op) -> None:
        groups, fusion = self._followers(op), EPILOGUES[op.kind]
        joins = groups and self._allowed(fusion, op, self._obstacle(op, groups))
        group = groups[0] if joins else Group([])
        group.ops.append(op)
        group.fusion, group.anchor, self.groups[op] = fusion, op, group
        # Stored codes become floats on chip, a tile at a time.
        steps = weight_decoding(op.operands[1]) if is_matrix(op) else []
        if all(len(self.users[x.result]) == 1 and x.result not in self.outputs and not x.host for x in steps):
            group.ops += steps
            self.groups.update(dict.fromkeys(steps, group))

    def _obstacle(self, op: Op, groups: list[Group]) -> str | None:
        if self._escapes(op, groups):
            return "its result is also used elsewhere"
        if groups[0].anchor:
            self._reserve_epilogue(op, groups[0])
            return f"what follows is already the epilogue of {groups[0].anchor!r}"
        if groups[0].ops[0].result.shape != op.result.shape:
            self._reserve_epilogue(op, groups[0])
            return "what follows broadcasts its result to a larger shape"
        return None

    def _reserve_epilogue(self, op: Op, group: Group) -> None:
        """Where two branches meet in one group, the ops before the meeting belong to their own branch. Its
        epilogue ends where the value that it leaves in memory is smallest."""
        theirs = {group.anchor or group.ops[0]}
        for member in reversed(group.ops):
            if member.result.shape != op.result.shape or any(x.producer in theirs for x in member.operands):
                theirs.add(member)
        chain = [op]
        while len(readers := set(self.users[chain[-1].result])) == 1 and readers.isdisjoint(theirs):
            chain += readers
        if len(chain) > 1:
            self.ends.add(min(reversed(chain[1:]), key=lambda each: each.result.type.nbytes))

    def _take_add(self, norm: Op) -> None:
        x, group = norm.operands[0], self.groups[norm]
        if x.producer is None or x.producer.kind != "add" or not (added := self.groups.get(x.producer)):
            return
        others = [user for user in self.users[x] if self.groups.get(user) is not group]
        early = any(self.places[user] < self.places[group.ops[0]] for user in others)
        reason = "the sum is also needed before the norm's result is ready" if early else None
        if not added.anchor and self._allowed(ADD_NORM, norm, reason):
            group.shared = x.producer.name if others or x in self.outputs else None
            group.fusion = ADD_NORM if len(group.ops) == 1 else group.fusion
            group.ops += added.ops
            self.groups.update(dict.fromkeys(added.ops, group))

    def chosen(self) -> list[Group]:
        groups = [group for group in dict.fromkeys(self.groups.values()) if len(group.ops) > 1]
        return [group for group in groups if group.anchor or self._allowed(ELEMENTWISE, group.ops[0], None)]


def find_groups(graph: Graph, context: Context) -> list[Group]:
    """The groups of two or more ops that the target fuses. Near misses go to the context's statistics."""
    ends: set[Op] = set()
    while True:
        known = len(ends)
        grouping = _Grouping(graph, context, ends)
        if len(ends) == known:
            break
    groups = grouping.chosen()
    context.stats.missed.update(grouping.missed)
    return groups
