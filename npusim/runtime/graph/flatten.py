"""From any graph to one of ops that have a lowering, with its constant parts set aside."""

from collections.abc import Hashable, Sequence
from itertools import count
from math import inf
from weakref import WeakValueDictionary

from npusim.ir import F32, Box, Builder, Data, Graph, Held, Op, Recipe, TensorType, Value, decomposition
from npusim.ir.graph import SMALL
from npusim.ir.rewrite import Match, op, rewrite, rule
from npusim.ir.traits import is_composite
from npusim.ops.elementwise import saturation
from npusim.ops.folding import folded, viewed
from npusim.runtime.lowering.registry import HOST_OPS, HOST_RULES, LOWERINGS
from npusim.runtime.planning.selection import Evaluate
from npusim.runtime.planning.views import has_extent

# Their results would be far larger than their operands, so they are never stored as constants.
_EXPANDING = ("broadcast", "dequantize")


def flatten(graph: Graph, evaluate: Evaluate | None) -> Graph:
    """With `evaluate`, a result that depends on constants alone becomes a constant, which it works out on demand."""
    rules = (clamp, *HOST_RULES, inline, small_power)
    return rewrite(graph, (evaluate_once, *rules) if evaluate else rules, evaluate, share=True)


def _lacks_lowering(x: Op) -> bool:
    lowered = x.kind in LOWERINGS and LOWERINGS[x.kind].accepts(x)
    return is_composite(x) and not lowered and x.kind not in HOST_OPS


@rule(op(None).where(_lacks_lowering))
def inline(b: Builder, m: Match) -> Sequence[Value]:
    return b.inline(decomposition(m.root), m.root.operands)


@rule(op("cast", "x", saturate=True))
def clamp(b: Builder, m: Match) -> Value:
    """It goes before the other rules, which know only the plain cast."""
    x = m["x"]
    if limits := saturation(m.root):
        x = b.convert(x, F32) if x.type.is_float else x  # f32 holds the ends of every float type
        inside = b.min(b.max(x, limits[0]), limits[1])
        x = b.select(b.eq(b.abs(x), inf), x, inside) if x.type.is_float else inside
    return b.convert(x, m.root.result.dtype)


@rule(op("pow", "x", "y").given(lambda m: m.number("y") == 2 and m["x"].type == m.root.result.type))
def small_power(b: Builder, m: Match) -> Value:
    return b.mul(m["x"], m["x"])


def _is_constant(x: Op) -> bool:
    """A concatenation may also take repeated constants, as padding that is at most half of it."""
    others = [operand for operand in x.operands if not operand.recipe]
    if others and (x.kind != "concat" or 2 * sum(other.type.size for other in others) > x.result.type.size):
        return False
    return (
        all(y.producer and y.producer.kind == "broadcast" and y.producer.operands[0].recipe for y in others)
        and x.kind not in (*_EXPANDING, "extent")
        and not any(map(has_extent, (*x.operands, *x.results)))
        and not _lacks_lowering(x)
    )


@rule(op(None).where(_is_constant))
def evaluate_once(b: Builder, m: Match) -> Sequence[Value]:
    """What folding does not take, or would take long over, is left for the kernels."""
    root = m.root
    recipes = [x.recipe for x in root.operands]
    if len(root.results) == 1 and not any(isinstance(recipe, Deferred) for recipe in recipes):
        recipe = viewed(root, recipes[0]) if recipes and recipes[0] else None
        if recipe := recipe or (folded(root) if root.result.type.size <= SMALL else None):
            return [b.constant(recipe, root.result.name)]
    key = (root.kind, *root.attrs.items(), *(x.recipe or x for x in root.operands))
    return [
        b.constant(_deferred.setdefault((index, key), Deferred(root, index, m.context)), result.name)
        for index, result in enumerate(root.results)
    ]


class Deferred(Recipe):
    """A constant that our kernels work out from others. It is held only while it is being laid out."""

    _serials = count()

    def __init__(self, op: Op, index: int, evaluate: Evaluate) -> None:
        self._op, self._index, self._evaluate, self._serial = op, index, evaluate, next(self._serials)
        self._held: Held | None = None

    @property
    def type(self) -> TensorType:
        return self._op.results[self._index].type

    def make(self, box: Box) -> Data:
        self._held = held = self._held or Held(self._evaluate(self._graph()))
        return held.make(box)

    def release(self) -> None:
        self._held = None

    def _graph(self) -> Graph:
        """One graph of all the deferred ops behind this one, so that what lies between them is never kept."""
        found, pending = {self}, [self]
        while pending:
            new = {x.recipe for x in pending.pop()._op.operands if isinstance(x.recipe, Deferred)} - found
            found |= new
            pending += new
        b, made = Builder(), dict[Recipe | None, Value]()

        def rebuilt(x: Value) -> Value:
            return b.broadcast(*x.producer.operands, shape=x.shape) if x.producer else made.get(x.recipe, x)

        for each in sorted(found, key=lambda recipe: recipe._serial):
            old = each._op
            again = b.emit(old.kind, list(map(rebuilt, old.operands)), old.attrs, name=old.name)
            made[each] = again.results[each._index]
        return b.build({"value": made[self]})


_deferred: WeakValueDictionary[Hashable, Deferred] = WeakValueDictionary()  # Equal ops share one.
