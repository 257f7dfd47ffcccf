"""Where a float network gets its quantisers, and which of them share a range.

A value that one op makes and the next takes over, such as a product's sums on their way through a bias, a
residual and a clip, stays wide. So does every step of a function that becomes one table.
"""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from npusim.ir import Graph, Op, Value, definition
from npusim.ir.rewrite import number
from npusim.ir.traits import only_moves
from npusim.ops.samples import is_mask
from npusim.passes.integer.fixed_point import chooses, moves_elements
from npusim.passes.integer.linear import MAX_TERMS, codes_of, sums_elements
from npusim.passes.integer.tables import works_by_element
from npusim.passes.integer.weights import is_float_product
from npusim.passes.options import Static


class _Sum(NamedTuple):
    """What a wide value is a sum of."""

    terms: int = 1
    anchored: bool = False
    """Whether a term comes from a product or a reduction. Two of those cannot run as one op."""


class Scores(NamedTuple):
    """A tensor on the way to a softmax, which takes it `gain` times."""

    value: Value
    gain: float
    masked: bool
    """Whether an input may hide some of it. What a constant hides shows in every sample."""


@dataclass(eq=False)
class Group:
    """Tensors that share a scale and a zero point, because ops only move elements between them."""

    members: list[Value] = field(default_factory=list)


class Placement:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._outputs = graph, set(graph.outputs.values())
        self.reads: set[tuple[Op | None, Value]] = set()
        """Each reader that takes a value through a quantiser. None stands for the graph's outputs."""
        self.groups: dict[Value, Group] = {}
        self.scores: dict[Value, list[Scores]] = {}
        """For the input of each softmax, itself and the tensors that it is made of."""
        self._limits: dict[Value, tuple[float, float]] = {}
        # Activations come from float inputs or from weights. What comes from ids and masks alone does not.
        self._activations = {x for name, x in graph.inputs.items() if x.type.is_float and not is_mask(name)}
        self._sums: dict[Value, _Sum] = {}
        self._sources: dict[Value, Value] = {}  # the one tensor that each of these is a function of
        self._learned: set[Value] = set()  # what a product has had a part in
        self._collected = self._collected_outputs()
        for op in graph.ops:
            self._visit(op)
        for x in self._outputs & self._activations - self._collected - set(graph.inputs.values()):
            self._quantise(None, x)
        products = [
            op for op in graph.ops if is_float_product(op) and not any(x.recipe for x in op.operands[:2])
        ]
        self._multiplied = {self.groups[x] for op in products for x in op.operands[:2] if x in self.groups}

    def limits(self, x: Value) -> tuple[float, float]:
        """What clips guarantee of a value, whatever the samples are."""
        return self._limits.get(x, (-inf, inf)) if (held := number(x)) is None else (held, held)

    def group_limits(self, group: Group) -> tuple[float, float]:
        lows, highs = zip(*map(self.limits, group.members))
        return min(lows), max(highs)

    def is_symmetric(self, group: Group, static: Static) -> bool:
        """A zero point in a product of two activations costs a sum over the other, so it must gain a bit."""
        return static.symmetric or (group in self._multiplied and self.group_limits(group)[0] < 0)

    def softmax_axis(self, logits: Value) -> int:
        return next(int(op.attrs["axis"]) for op in self.graph.users[logits] if op.kind == "softmax")

    def _collected_outputs(self) -> set[Value]:
        """Outputs that join several results, such as boxes and scores, which no one scale would suit."""
        leaving: set[Value] = set()
        for op in reversed(self.graph.ops):
            if (op.kind == "concat" or definition(op.kind).family == "view") and all(
                user.results[0] in leaving for user in self.graph.users.get(op.result, ())
            ):
                leaving.add(op.result)
        joined: set[Value] = set()
        for op in self.graph.ops:
            if op.results[0] in leaving and (op.kind == "concat" or op.operands[0] in joined):
                joined.add(op.result)
        return joined

    def _visit(self, op: Op) -> None:
        result = op.results[0]
        data = [x for x in op.operands if x.recipe is None and (x.type.is_float or x in self._sources)]
        if is_float_product(op) or op.kind == "rescale" or not self._learned.isdisjoint(op.operands):
            self._learned.update(op.results)
        looks_up = op.kind == "gather" and op.operands[0].recipe is not None
        starts = is_float_product(op) or looks_up or op.kind in ("rescale", "dequantize_linear")
        if op.host or op.kind == "quantize_linear" or not (starts or self._activations.intersection(data)):
            return
        self._activations.update(x for x in op.results if x.type.is_float)
        wide = self._wide_operands(op, data)
        for x in data:
            if x.type.is_float and x not in wide and x not in self._collected:
                self._quantise(op, x)
        self._bound(op)
        if moves_elements(op) and result not in self._collected:
            self._share(result, [x for x in op.operands if x.type.is_float])
        if op.kind == "softmax":
            self._limits[result] = 0, 1
            if (logits := op.operands[0]) in self._learned and logits in self.groups:
                parts = self._find_scores(logits)
                if parts[0].masked or self._is_free(logits):
                    self.scores[logits] = parts

    def _is_free(self, x: Value) -> bool:
        return len(self.graph.users[x]) == 1 and x not in self._outputs

    def _wide_operands(self, op: Op, data: list[Value]) -> list[Value]:
        """The operands that an op takes as they are. It records what its own result could be taken as."""
        result = op.results[0]
        free = list(filter(self._is_free, data))
        wide = self._take_sums(op, data, [x for x in free if x in self._sums])
        if chooses(op):
            wide = [x for x in free if x in self._sums or (x.producer and chooses(x.producer))]
        sources = {self._sources.get(x, x) for x in data}
        if len(sources) == 1 and works_by_element(op) and all(x in self._sources for x in wide):
            (self._sources[result],) = sources
            steps = [x for x in data if x in self._sources]
            if steps != wide:  # a table makes it, so it is no sum
                self._sums.pop(result, None)
            return steps
        return wide

    def _take_sums(self, op: Op, data: list[Value], free: list[Value]) -> list[Value]:
        result = op.results[0]
        if is_float_product(op) or op.kind == "rescale" or sums_elements(op):
            self._sums[result] = _Sum(anchored=True)
        elif op.kind in ("add", "sub", "neg"):
            taken, total = [], _Sum(len(data))
            for x in free:
                terms, anchored = self._sums[x]
                if total.terms + terms - 1 <= MAX_TERMS and not (anchored and total.anchored):
                    total = _Sum(total.terms + terms - 1, anchored or total.anchored)
                    taken.append(x)
            self._sums[result] = total
            return taken
        elif op.kind == "mul" or (op.kind == "div" and op.operands[0].recipe is None):
            scaled = free if len(data) == 1 else []
            self._sums[result] = self._sums[scaled[0]] if scaled else _Sum()
            return scaled
        return []

    def _quantise(self, reader: Op | None, x: Value) -> None:
        if not codes_of(x):
            self.reads.add((reader, x))
            self._group(x)

    def _group(self, x: Value) -> Group:
        if x not in self.groups:
            self.groups[x] = Group([x])
        return self.groups[x]

    def _share(self, result: Value, operands: list[Value]) -> None:
        group = self._group(result)
        for other in {self._group(x): None for x in operands if not codes_of(x)}:
            group, other = sorted((group, other), key=lambda each: -len(each.members))
            group.members += other.members
            self.groups.update(dict.fromkeys(other.members, group))

    def _bound(self, op: Op) -> None:
        floats = [x for x in op.operands if x.type.is_float]
        if not (floats and (chooses(op) or moves_elements(op))):
            return
        lows, highs = zip(*map(self.limits, floats))
        lowest, highest = (max, max) if op.kind == "max" else (min, min) if op.kind == "min" else (min, max)
        self._limits[op.result] = lowest(lows), highest(highs)

    def _find_scores(self, x: Value, gain: float = 1.0, depth: int = 16) -> list[Scores]:
        """`x`, and then the tensors that reach a softmax through it and through nothing else."""
        op, parts = x.producer, list[Scores]()
        if op is None or x not in self._learned:
            return [Scores(x, gain, masked=True)]
        data = [y for y in op.operands if y.type.is_float and y.recipe is None]
        passed = 1.0 if op.kind in ("add", "sub") or chooses(op) or only_moves(op) else _factor(op)
        for y in data if passed > 0 and depth else ():
            if self._is_free(y) if y in self._learned else (op, y) in self.reads:
                sign = -1 if op.kind == "sub" and y is op.operands[1] else 1
                parts += self._find_scores(y, gain * passed * sign, depth - 1)
        return [Scores(x, gain, op.kind == "select" or any(part.masked for part in parts)), *parts]


def _factor(op: Op) -> float:
    """The number by which an op scales a tensor, or 0 if it does something else."""
    if op.kind == "div":
        return 1 / (number(op.operands[1]) or inf)
    return next(filter(None, map(number, op.operands)), 0) if op.kind == "mul" else 0
