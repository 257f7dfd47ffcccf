"""Makes a graph legal on its target: first its types, then its arithmetic, its composites and its ops."""

from collections.abc import Callable, Mapping
from typing import Any

from npusim.errors import NpusimError, suggest
from npusim.ir import (
    F32,
    I32,
    I64,
    Builder,
    DType,
    Extent,
    Graph,
    Op,
    Value,
    decomposition,
    definition,
    definitions,
)
from npusim.ir.rewrite import Match, Pattern, op, rule
from npusim.passes.base import Context, Pass
from npusim.passes.decompose import is_composite
from npusim.passes.formats import check_formats
from npusim.passes.partial_sums import stacked, sum_of_slices
from npusim.passes.regions import open_regions
from npusim.passes.retype import cast_from, chosen_dtypes, fixed_operands, retyped
from npusim.passes.simplify import TIDYING, merge_casts
from npusim.target import Target

Need = Callable[[Op, Target], object]


def _needing(need: Need, kinds: str | None = None) -> Pattern:
    return op(kinds).given(lambda m: not m.root.host and need(m.root, m.context.target))


def _changed(b: Builder, op: Op, **attrs: Any) -> tuple[Value, ...]:
    return b.emit(op.kind, op.operands, {**op.attrs, **attrs}).results


def _substitute(dtype: DType, target: Target) -> DType:
    """What stands in for a dtype on the target. Other missing integers have no substitute."""
    if target.types.has(dtype):
        return dtype
    if dtype.is_float:
        return DType(target.types.default_float)
    return I32 if dtype is I64 and target.types.has(I32) else dtype


def _substitutes(op: Op, target: Target) -> Mapping[DType, DType]:
    dtypes = chosen_dtypes(op, fixed_operands(op))
    if op.kind == "cast":
        # Casts are how inputs and outputs keep their types, so only one in the middle of a chain goes.
        dtypes = dtypes[:1] if cast_from(op.operands[0]) else []
    mapping = {dtype: new for dtype in dtypes if (new := _substitute(dtype, target)) is not dtype}
    if op.kind == "matmul" and op.operands[0].type.element in mapping and op.operands[1].type.is_float:
        # Only f32 multiplies with weights of another float type.
        wanted = mapping[op.operands[0].dtype]
        if op.operands[1].dtype is not wanted:
            mapping[op.operands[1].dtype] = wanted
    return mapping


@rule(_needing(_substitutes))
def substitute_types(b: Builder, m: Match) -> list[Value]:
    """A float type that the target lacks becomes its default float, and i64 becomes i32."""
    mapping = _substitutes(m.root, m.context.target)
    for old, new in mapping.items():
        lacking = not m.context.target.types.has(old)
        change = (
            f"the target lacks {old}, so it becomes" if lacking else f"{old} weights follow their input to"
        )
        m.context.note(f"{change} {new}", m.root)
    return retyped(b, m.root, mapping, fixed_operands(m.root))


def _lacks_composite(op: Op, target: Target) -> bool:
    listed = target.ops.has_composite(op.kind) and target.ops.has_primitive(op.kind)
    return not listed and op.kind != "fused" and is_composite(op)


@rule(_needing(_lacks_composite))
def decompose_missing(b: Builder, m: Match) -> tuple[Value, ...]:
    """A composite that the target does not list becomes its decomposition."""
    m.context.note(f"the target lacks {m.root.kind}, so it is decomposed", m.root)
    return b.inline(decomposition(m.root), m.root.operands)


def _lack(op: Op, target: Target) -> str | None:
    """The key of the target that keeps an op off the chip, with the entry at fault."""
    if not target.ops.has_primitive(op.kind) and not is_composite(op):
        return f"{op.kind} (ops.missing)"
    if target.types.missing and op.kind != "cast" and definition(op.kind).family != "view":
        for value in (*op.operands, *op.results):
            dtype = value.type.element
            if isinstance(dtype, DType) and not target.types.has(_substitute(dtype, target)):
                return None if _lacks_composite(op, target) else f"{dtype} (types.missing)"
    return None


@rule(_needing(_lack))
def host_fallback(b: Builder, m: Match) -> tuple[Value, ...]:
    """An op that the target cannot run goes to the host."""
    m.context.note(f"the target lacks {_lack(m.root, m.context.target)}, so the host runs it", m.root)
    return b.emit(m.root.kind, m.root.operands, m.root.attrs, host=True).results


def _sums_too_wide(op: Op, target: Target) -> bool:
    if target.types.accumulator == "f32" or op.attrs.get("acc") is not F32:
        return False
    return op.operands[0].type.is_float and op.attrs.get("kind") not in ("max", "min")


@rule(_needing(_sums_too_wide))
def narrow_accumulator(b: Builder, m: Match) -> tuple[Value, ...]:
    """Floats are summed in the target's accumulator type."""
    acc = m.context.target.types.accumulator
    m.context.note(f"the target sums floats in {acc}", m.root)
    return _changed(b, m.root, acc=acc)


def _lacks_key_block(op: Op, target: Target) -> bool:
    return op.kind == "attention" and not op.attrs["key_block"] and target.policy.key_block > 0


@rule(_needing(_lacks_key_block, "attention"))
def set_key_block(b: Builder, m: Match) -> tuple[Value, ...]:
    """Attention takes its keys in the target's blocks, unless the op pins a block of its own."""
    return _changed(b, m.root, key_block=m.context.target.policy.key_block)


def _sum_too_long(op: Op, target: Target) -> bool:
    if op.kind != "matmul" or not target.policy.split_k or op.attrs["raw"] or op.attrs["resume"]:
        return False
    length = op.operands[0].shape[-1]
    return op.operands[1].type.is_float and not isinstance(length, Extent) and length > target.policy.split_k


@rule(_needing(_sum_too_long, "matmul"))
def split_sum(b: Builder, m: Match) -> Value:
    """A long float product is a sum of partial products, added in order in the accumulator's type."""
    (x, w), attrs, step = m.root.operands, m.root.attrs, m.context.target.policy.split_k
    m.context.note(f"the target splits float sums every {step} terms", m.root)

    def products(*cut: int) -> Value:
        operands = stacked(b, x, -1, *cut), stacked(b, w, -1 if attrs["transpose_b"] else -2, *cut)
        return b.emit("matmul", operands, {**attrs, "to": attrs["acc"]}).result

    return sum_of_slices(b, m.root, step, products)


_NEEDS: tuple[Need, ...] = (
    _substitutes,
    _lack,
    _sums_too_wide,
    _lacks_key_block,
    _sum_too_long,
    _lacks_composite,
)
_TYPE_RULES = (substitute_types, merge_casts)
# A composite takes the target's accumulator before it decomposes, and the host keeps its own.
_OP_RULES = (host_fallback, narrow_accumulator, set_key_block, split_sum, decompose_missing)


def _refuse_host(graph: Graph, target: Target) -> None:
    reasons: dict[str, list[Op]] = {}
    for hosted in (each for each in graph.ops if each.host):
        reasons.setdefault(_lack(hosted, target) or "nothing, but the model marks it", []).append(hosted)
    if reasons:
        lines = [f"  {len(ops)} op(s), first {ops[0]!r}: it lacks {lack}" for lack, ops in reasons.items()]
        raise NpusimError(
            "\n".join([f"--no-host refuses what {target.name} would leave to the host:", *lines])
            + "\nDrop --no-host, choose another target, or rewrite these ops with a --plugin"
        )


def _legalise(graph: Graph, context: Context) -> Graph:
    target = context.target
    for kind in target.ops.missing:
        if kind not in definitions():
            raise NpusimError(
                f"{target.name}: ops.missing has the unknown op '{kind}'; {suggest(kind, definitions())}"
            )
    check_formats(graph, target)
    graph = open_regions(graph, context, lambda inner: any(need(inner, target) for need in _NEEDS))
    if target.types.missing:
        graph = context.rewrite(graph, _TYPE_RULES, share=True)
    # Only new ops need tidying, and most targets make none.
    grows = any(_lacks_composite(op, target) or _sum_too_long(op, target) for op in graph.ops)
    graph = context.rewrite(graph, (*TIDYING, *_OP_RULES) if grows else _OP_RULES, share=grows)
    if context.options.no_host:
        _refuse_host(graph, target)
    return graph


LEGALISE = Pass("legalise", _legalise, (*_TYPE_RULES, *_OP_RULES), lossy=True)
