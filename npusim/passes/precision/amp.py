"""Automatic mixed precision: lists decide which ops run in fp16 or bf16."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from npusim.errors import NpusimError
from npusim.ir import BF16, F16, F32, Builder, DType, Graph, Op, Value, definition
from npusim.ir.rewrite import Match, op, rule
from npusim.passes.base import Context, Pass
from npusim.passes.fusion.regions import open_regions, within_regions
from npusim.passes.precision.amp_lists import COLOURS, Colour, load_colours
from npusim.passes.precision.masks import keep_masked
from npusim.passes.precision.retype import cast_from, chosen_dtypes, fixed_operands, retyped
from npusim.passes.precision.tied import keep_tied
from npusim.passes.simplify import merge_casts

_PRECISIONS = {"fp16": F16, "bf16": BF16}
_LEVELS = ("O1", "O2", "OD")


@dataclass(frozen=True)
class _Policy:
    note: Callable[[str, Op], None]
    low: DType
    level: str
    colours: Mapping[str, Colour]
    given: Collection[str]  # the names of the ops that were there before, to tell our casts from the model's

    def colour(self, op: Op) -> Colour:
        """A node's own entry goes before its kind's. Among the nodes of one op the most cautious wins."""
        own = [
            self.colours[name] for name in (op.name, *op.sources) if name in self.colours and name != op.kind
        ]
        return max(own, key=COLOURS.index) if own else self.colours.get(op.kind, "gray")

    def mapping(self, op: Op) -> dict[DType, DType]:
        """The float types of an op that must change, and what they become."""
        if op.host or op.kind in ("cast", "iota"):
            return {}
        fixed = _fixed(op)
        floats = {dtype for dtype in chosen_dtypes(op, fixed) if dtype.is_float}
        wanted = self._wanted(op, fixed) if floats else None
        return dict.fromkeys(floats - {wanted}, wanted) if wanted else {}

    def _wanted(self, op: Op, fixed: Collection[int]) -> DType | None:
        colour = self.colour(op)
        if colour == "white":
            return self.low
        computed = [x for index, x in enumerate(op.operands) if index not in fixed and x.recipe is None]
        inputs = {self._held_as(x) for x in computed if x.type.is_float}
        if not inputs and op.kind != "matmul":
            return None  # a table keeps its stored dtype
        if colour != "gray" or self.level == "OD":
            return F32
        if self.level == "O2":
            return self.low
        return inputs.pop() if len(inputs) == 1 else F32

    def _held_as(self, x: Value) -> DType:
        """The dtype in which a value was computed, before this pass cast it back."""
        source = cast_from(x)
        if source and source.type.is_float and x.producer and x.producer.name not in self.given:
            return source.dtype
        return x.dtype


def _fixed(op: Op) -> Collection[int]:
    op_def = definition(op.kind)
    return {*fixed_operands(op), *op_def.places(len(op.operands), *op_def.wide)}


def _has_floats(op: Op) -> bool:
    return any(x.type.is_float for x in (*op.operands, *op.results))


@rule(op(None).given(lambda m: m.context.mapping(m.root)))
def autocast(b: Builder, m: Match) -> list[Value]:
    """An op runs in the precision that its list, the level and its inputs call for."""
    mapping = m.context.mapping(m.root)
    for old, new in mapping.items():
        m.context.note(f"mixed precision runs {old} ops in {new}", m.root)
    return retyped(b, m.root, mapping, _fixed(m.root))


def _amp(graph: Graph, context: Context) -> Graph:
    text, lists = context.options.amp, context.options.amp_lists
    if text is None:
        if lists is not None:
            raise NpusimError("--amp-lists has no effect by itself; add --amp fp16 or --amp bf16")
        return graph
    precision, _, level = str(text).strip().lower().partition(":")
    level = level.upper() or "O1"
    if precision not in _PRECISIONS or level not in _LEVELS:
        raise NpusimError(
            f"'{text}' is not a mixed precision: write fp16 or bf16, then optionally :O1, :O2 or :OD"
        )
    nodes = {
        name
        for outer in graph.ops
        for op in (outer, *within_regions(outer))
        for name in (op.name, *op.sources)
    }
    colours = load_colours(lists, precision, level, nodes)
    graph = open_regions(graph, context, _has_floats)
    policy = _Policy(context.note, _PRECISIONS[precision], level, colours, {op.name for op in graph.ops})
    graph = context.rewrite(graph, AMP.rules, policy, share=True)
    return keep_masked(keep_tied(graph, context), context)


AMP = Pass("amp", _amp, (autocast, merge_casts), lossy=True)
