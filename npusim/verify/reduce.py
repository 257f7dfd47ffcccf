"""Shrinks a program on which a pass fails, for as long as it still does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from npusim.errors import NpusimError
from npusim.ir import Builder, Data, Graph, Op, Value, interpret
from npusim.ir.walk import cone
from npusim.passes import PassRun
from npusim.verify.budgets import Budgets
from npusim.verify.graphs import Flat, varying
from npusim.verify.inputs import model_inputs
from npusim.verify.kernels import narrowed
from npusim.verify.regions import RegionPair
from npusim.verify.rewrites import compare
from npusim.verify.trace import bound_to

_MAX_TRIALS = 400
_MAX_GROWTH = 6  # rings of neighbours that a pass may need to see before it fires
_SIZED_ATTRIBUTES = ("shape", "sizes", "size")


@dataclass(frozen=True)
class Reduced:
    """The smallest failing program that was found."""

    graph: Graph
    lowered: Graph | None = None
    """Its counterpart, if two models were compared."""
    inputs: Mapping[str, Data] | None = None
    """Inputs on which it fails, unless seeded ones and the probes do."""

    @staticmethod
    def of(graph: Graph, widened: Mapping[str, Data], lowered: Graph | None = None) -> "Reduced":
        return Reduced(graph, lowered, {name: narrowed(widened[name], x) for name, x in graph.inputs.items()})

    @staticmethod
    def of_region(region: RegionPair, cuts: Sequence[Data]) -> "Reduced":
        return Reduced.of(region.source, dict(zip(region.source.inputs, cuts)), region.lowered)


def reduce_pass(
    stage: PassRun, source: Flat, region: RegionPair, inputs: Mapping[str, Data], budgets: Budgets
) -> Reduced:
    def fails(graph: Graph) -> bool:
        try:
            before, after = Flat.of(graph, {}), Flat.of(stage(graph), {})
            seeded = bound_to(before.graph.inputs, model_inputs(graph, {}, {}, seed=0))
            return compare(before, after, seeded, stage.lossy, budgets).mismatches != []
        except NpusimError:
            return False

    ops = {source.owners[op] for op in region.source_ops}
    if start := next(filter(fails, _surroundings(source.whole, ops)), None):
        return Reduced(_shrunk(start, fails))
    return Reduced.of(
        source.whole, inputs
    )  # it takes these very inputs, or more of the model than a piece has


def _standalone(piece: Graph, old: int = -1, new: int = -1) -> Graph:
    """A piece with inputs of its own, and with every size that is `old` made `new`."""

    def resized(sizes: Any) -> Any:
        return tuple(map(resized, sizes)) if isinstance(sizes, tuple) else new if sizes == old else sizes

    def cropped(x: Value) -> Value:
        assert x.recipe is not None
        return b.constant(x.recipe.crop(tuple(map(range, resized(x.shape)))), x.name)

    def add(op: Op, operands: list[Value]) -> tuple[Value, ...]:
        attrs = {name: resized(op.attrs[name]) for name in _SIZED_ATTRIBUTES if name in op.attrs}
        return b.copy(op, operands, **attrs).results

    b = Builder()
    inputs = [b.input(f"x{i}", resized(x.shape), x.type.element) for i, x in enumerate(piece.inputs.values())]
    return b.build({f"y{i}": x for i, x in enumerate(interpret(piece, inputs, add, cache(cropped)))})


def _piece(ops: set[Op], graph: Graph) -> Graph:
    """Some ops of a graph, and whatever they need of those that only work on constants."""
    ends = [x for op in graph.ops if op in ops for x in op.results if ops.isdisjoint(graph.users.get(x, ()))]
    return cone(ends, {x for x in varying(graph) if x.producer not in ops})


def _surroundings(graph: Graph, ops: set[Op]) -> Iterator[Graph]:
    """The ops alone, then with more and more of their neighbours."""
    for _ in range(_MAX_GROWTH):
        yield _standalone(_piece(ops, graph))
        before = {x.producer for op in ops for x in op.operands if x.producer}
        yield _standalone(_piece(ops | before, graph))
        ops = ops | before | {user for op in ops for x in op.results for user in graph.users.get(x, ())}


def _smaller(graph: Graph) -> Iterator[Graph]:
    varies, outputs = varying(graph), list(graph.outputs.values())
    inner = [x for op in graph.ops for x in op.results if x in varies and x not in outputs]
    yield from (_standalone(cone([x])) for x in (*inner, *(outputs if outputs[1:] else ())))
    yield from (_standalone(cone(outputs, {x})) for x in reversed(inner))
    sizes = {size for x in (*graph.inputs.values(), *graph.constants) for size in x.shape}
    for old in sorted(sizes, reverse=True):
        for new in (1 << power for power in range((old - 1).bit_length())):
            try:
                yield _standalone(graph, old, new)
            except NpusimError:  # the size is tied to another, as in a reshape
                continue


def _shrunk(graph: Graph, fails: Callable[[Graph], bool]) -> Graph:
    """Drops ops from either end, then shortens axes."""
    trials = _MAX_TRIALS
    while True:
        for smaller in islice(_smaller(graph), trials):
            trials -= 1
            if smaller.ops and fails(smaller):
                graph = smaller
                break
        else:
            return graph
