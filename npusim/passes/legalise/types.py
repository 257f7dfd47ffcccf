"""Replaces the element types that a target lacks."""

from collections.abc import Mapping

from npusim.ir import F32, I32, I64, Builder, DType, Graph, Op, Value
from npusim.ir.rewrite import Match, op, rule
from npusim.ir.traits import only_presents
from npusim.ops.experts import LINEARS
from npusim.passes.base import Context, Pass
from npusim.passes.fusion.regions import open_regions
from npusim.passes.legalise.accumulators import on_accumulators
from npusim.passes.legalise.conversions import leave_conversions
from npusim.passes.legalise.indices import needing_i64
from npusim.passes.precision.masks import keep_masked
from npusim.passes.precision.retype import cast_from, chosen_dtypes, fixed_operands, retyped
from npusim.passes.precision.tied import keep_tied
from npusim.target import Target


def substitutes(target: Target) -> dict[DType, DType]:
    """What stands in for each missing type that has a substitute."""
    types = target.types
    missing = [dtype for dtype in DType if not types.has(dtype)]
    found = {dtype: types.float_type for dtype in missing if dtype.is_float and types.float_type}
    return found | ({I64: I32} if I64 in missing and types.has(I32) else {})


class _Plan:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.note, self.substitutes = context.note, substitutes(context.target)
        self.accumulating = on_accumulators(graph, context.target) if I64 in self.substitutes else set()
        self.wide: set[str] = set()
        if any(map(self._narrows_i64, graph.ops)):
            self.wide = needing_i64(graph, self._narrows_i64)

    def _narrows_i64(self, op: Op) -> bool:
        return I64 in self.new_types(op)

    def new_types(self, op: Op) -> Mapping[DType, DType]:
        if op.host or op.kind == "fused":  # one that is still closed has nothing to change inside
            return {}
        if op.name in self.accumulating or op.name in self.wide:
            return {}
        if self.substitutes.keys().isdisjoint([op.attrs.get("to"), *[x.type.element for x in op.operands]]):
            return {}
        if op.kind == "cast":
            # Casts are how inputs and outputs keep their types, so only one in the middle of a chain goes.
            dtypes = [op.operands[0].dtype] if cast_from(op.operands[0]) else []
        else:
            dtypes = chosen_dtypes(op, fixed_operands(op))
        mapping = {dtype: self.substitutes[dtype] for dtype in dtypes if dtype in self.substitutes}
        if mapping and op.kind in LINEARS and all(x.type.is_float for x in op.operands[:2]):
            # Only f32 multiplies with weights of another float type.
            x, w = (operand.dtype for operand in op.operands[:2])
            if (wanted := mapping.get(x, x)) not in (F32, w):
                mapping[w] = wanted
        return mapping


@rule(op(None).given(lambda m: m.context.new_types(m.root)))
def substitute_types(b: Builder, m: Match) -> list[Value]:
    """A float type that the target lacks becomes its default float, and i64 becomes i32 where that is safe."""
    mapping = m.context.new_types(m.root)
    for old, new in mapping.items():
        if old in m.context.substitutes:
            m.context.note(f"the target lacks {old}, so it becomes {new}", m.root)
        else:
            m.context.note(f"{old} weights follow their input to {new}", m.root)
    return retyped(b, m.root, mapping, fixed_operands(m.root))


@rule(op(None).given(lambda m: m.root.name in m.context.wide and not (m.root.host or only_presents(m.root))))
def keep_i64(b: Builder, m: Match) -> tuple[Value, ...]:
    """An i64 op whose values may not fit i32 goes to the host."""
    m.context.note("the target lacks i64, and these values may not fit i32, so the host runs it", m.root)
    return b.emit(m.root.kind, m.root.operands, m.root.attrs, host=True).results


def _types(graph: Graph, context: Context) -> Graph:
    graph = leave_conversions(graph, context)  # first, so that a quantiser reads its f32 input unrounded
    plan = _Plan(graph, context)
    if not plan.substitutes:
        return graph
    if (opened := open_regions(graph, context, plan.new_types)) is not graph:
        graph, plan = opened, _Plan(opened, context)
    if not (plan.wide or any(map(plan.new_types, graph.ops))):
        return graph
    graph = context.rewrite(graph, TYPES.rules, plan, share=True)
    return keep_masked(keep_tied(graph, context), context)


TYPES = Pass("types", _types, (substitute_types, keep_i64), lossy=True)
