"""Makes a graph legal on its target: first its types, then its arithmetic, its composites and its ops."""

from collections.abc import Callable
from typing import Any

from npusim.errors import NpusimError
from npusim.ir import F32, I64, Builder, DType, Extent, Graph, Op, Value, decomposition, definition
from npusim.ir.rewrite import Match, Pattern, op, rule
from npusim.ir.traits import is_composite, is_view
from npusim.passes.base import Context, Pass, some_of
from npusim.passes.fusion.regions import open_regions
from npusim.passes.groupwise.partial_sums import stacked, sum_of_slices
from npusim.passes.legalise.accumulators import on_accumulators
from npusim.passes.legalise.conversions import leave_conversions, on_host, runtime_converts
from npusim.passes.legalise.formats import check_formats, check_rates
from npusim.passes.legalise.routing import assume_routing, set_skew
from npusim.passes.legalise.types import TYPES, substitutes
from npusim.passes.precision.retype import chosen_dtypes
from npusim.passes.simplify import TIDYING
from npusim.target import Target
from npusim.target.boundary import runtime_conversions
from npusim.target.spec import ALL


class _Chip:
    """The reasons for which a target needs an op changed."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.note, self.ops, self.policy = context.note, context.target.ops, context.target.policy
        types = context.target.types
        self.accumulator = DType(types.accumulator)
        self.absent = {dtype for dtype in DType if not types.has(dtype)} - set(substitutes(context.target))
        self.accumulating = on_accumulators(graph, context.target) if self.absent else set()

    def _runs(self, op: Op) -> bool:
        """A composite that is listed, or has its own arithmetic, has its own hardware. Any other needs its parts."""
        if not is_composite(op):
            return self.ops.has_primitive(op.kind)
        if op.kind in self.ops.composites or definition(op.kind).arithmetic:
            return True
        return ALL in self.ops.composites and (
            ALL in self.ops.primitives or all(map(self._runs, decomposition(op).ops))
        )

    def _absent_type(self, op: Op) -> DType | None:
        """Views only move bytes, and an op that makes or reads integer codes may have constant float scales."""
        if not self.absent or op.kind == "fused" or is_view(op) or op.name in self.accumulating:
            return None
        dtypes = [x.type.element for x in (*op.operands, *op.results) if x.recipe is None]
        # A cast is how a tensor of a missing type enters or leaves, but only a float unit converts floats.
        lacking = [
            dtype for dtype in self.absent if dtype in dtypes and (op.kind != "cast" or dtype.is_float)
        ]
        return min(lacking, default=None)

    def lacks_composite(self, op: Op) -> bool:
        return op.kind != "fused" and is_composite(op) and not self.lack(op) and not self._runs(op)

    def lack(self, op: Op) -> str | None:
        """What keeps an op off the chip, with the key of the target that says so."""
        if not is_composite(op) and not self._runs(op):
            return f"{op.kind} (ops.primitives)"
        dtype = self._absent_type(op)
        return f"{dtype} (types.native)" if dtype else None

    def sums_too_wide(self, op: Op) -> bool:
        if self.accumulator is F32 or op.attrs.get("acc") is not F32:
            return False
        return op.operands[0].type.is_float and op.attrs.get("kind") not in ("max", "min")

    def lacks_key_block(self, op: Op) -> bool:
        return op.kind == "attention" and not op.attrs["key_block"] and self.policy.key_block > 0

    def sum_too_long(self, op: Op) -> bool:
        if op.kind != "matmul" or not self.policy.split_k or op.attrs["raw"] or op.attrs["resume"]:
            return False
        length = op.operands[0].shape[-1]
        return (
            op.operands[1].type.is_float and not isinstance(length, Extent) and length > self.policy.split_k
        )

    def changes(self, op: Op) -> bool:
        questions = self.lacks_composite, self.lack, self.sums_too_wide, self.sum_too_long
        return self.lacks_key_block(op) or any(question(op) for question in questions)


def _where(question: Callable[[_Chip, Op], object], kind: str | None = None) -> Pattern:
    return op(kind).given(lambda m: not m.root.host and question(m.context, m.root))


def _changed(b: Builder, op: Op, **attrs: Any) -> tuple[Value, ...]:
    return b.emit(op.kind, op.operands, {**op.attrs, **attrs}).results


@rule(_where(_Chip.lacks_composite))
def decompose_missing(b: Builder, m: Match) -> tuple[Value, ...]:
    """A composite that the target does not list becomes its decomposition."""
    m.context.note(f"the target lacks {m.root.kind}, so it is decomposed", m.root)
    return b.inline(decomposition(m.root), m.root.operands)


@rule(_where(_Chip.lack))
def host_fallback(b: Builder, m: Match) -> tuple[Value, ...]:
    """An op that the target cannot run goes to the host."""
    m.context.note(f"the target lacks {m.context.lack(m.root)}, so the host runs it", m.root)
    return on_host(b, m.root)


@rule(_where(_Chip.sums_too_wide))
def narrow_accumulator(b: Builder, m: Match) -> tuple[Value, ...]:
    """Floats are summed in the target's accumulator type."""
    m.context.note(f"the target sums floats in {m.context.accumulator}", m.root)
    return _changed(b, m.root, acc=m.context.accumulator)


@rule(_where(_Chip.lacks_key_block, "attention"))
def set_key_block(b: Builder, m: Match) -> tuple[Value, ...]:
    """Attention takes its keys in the target's blocks, unless the op pins a block of its own."""
    return _changed(b, m.root, key_block=m.context.policy.key_block)


@rule(_where(_Chip.sum_too_long, "matmul"))
def split_sum(b: Builder, m: Match) -> Value:
    """A long float product is a sum of partial products, added in order in the accumulator's type."""
    (x, w), attrs, step = m.root.operands, m.root.attrs, m.context.policy.split_k
    m.context.note(f"the target splits float sums every {step} terms", m.root)

    def products(*cut: int) -> Value:
        operands = stacked(b, x, -1, *cut), stacked(b, w, -1 if attrs["transpose_b"] else -2, *cut)
        return b.emit("matmul", operands, {**attrs, "to": attrs["acc"]}).result

    return sum_of_slices(b, m.root, step, products)


def _refuse_host(graph: Graph, chip: _Chip, target: Target) -> None:
    conversions = runtime_conversions(graph, target)
    hosted: dict[str, list[str]] = {}
    for each in graph.ops:
        if each.host and each not in conversions:
            lack = chip.lack(each)
            if not (lack or target.types.has(I64)) and I64 in chosen_dtypes(each, ()):
                lack = "i64 (types.native), and the values may not fit i32"
            hosted.setdefault(f"it lacks {lack}" if lack else "the model puts it there", []).append(each.name)
    if hosted:
        lines = "".join(f"  {some_of(names)}: {reason}\n" for reason, names in hosted.items())
        raise NpusimError(
            f"--no-host refuses what {target.name} would leave to the host:\n{lines}"
            "Drop --no-host, choose another target, or rewrite these ops with a --plugin"
        )


def _legalise(graph: Graph, context: Context) -> Graph:
    target = context.target
    check_formats(graph, target)
    graph = leave_conversions(TYPES.run(graph, context), context)
    chip = _Chip(graph, context)
    if (opened := open_regions(graph, context, chip.changes)) is not graph:
        graph, chip = opened, _Chip(opened, context)
    # The host keeps its own arithmetic, and a composite takes the target's before it decomposes.
    rules = [host_fallback] if chip.absent or ALL not in target.ops.primitives else []
    rules += [set_key_block] if chip.accumulator is F32 else [set_key_block, narrow_accumulator]
    if grows := any(chip.lacks_composite(op) or chip.sum_too_long(op) for op in graph.ops):
        rules = [*TIDYING, *rules, split_sum, decompose_missing]
    graph = context.rewrite(graph, rules, chip, share=grows)
    check_rates(graph, target)
    graph = assume_routing(graph, context)
    if context.options.no_host:
        _refuse_host(graph, chip, target)
    return graph


LEGALISE = Pass(
    "legalise",
    _legalise,
    (
        narrow_accumulator,
        set_key_block,
        split_sum,
        decompose_missing,
        host_fallback,
        runtime_converts,
        set_skew,
    ),
    lossy=True,
)
