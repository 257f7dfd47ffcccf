"""Guesses which value of the source each value of a lowering stands for.

A guess decides nothing. It only says where to cut the graphs, and one that does not hold is dropped.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from npusim.ir import BF16, F16, F32, Array, Data, Graph, Op, Shape, Value, definition
from npusim.ir.traits import is_matrix, is_product, only_presents
from npusim.ops.bounds import real
from npusim.quant import Quantised
from npusim.verify.graphs import Held, stream, varying
from npusim.verify.ideal import ideal_lowering
from npusim.verify.measure import distances, sketch
from npusim.verify.params import QuantParams
from npusim.verify.signatures import content, leaves
from npusim.verify.weights import WeightTracer, plain

# Distances between sketches. Unrelated tensors are at about 0.7.
_SAME, _DIFFERENT, _UNRELATED = 2.0**-16, 2.0**-8, 0.25
_NEARBY = 16  # source values on either side, in each of two orders, that a value is compared with


@dataclass(frozen=True)
class Link:
    """The lowered value, transposed by `perm` if there is one, has the elements of `source` in order."""

    source: Value
    perm: Shape | None = None
    params: QuantParams | None = None
    """What its codes stand for, if it has codes where the source has floats."""

    def as_source(self, data: Data) -> Data:
        if isinstance(data, Quantised):
            return data
        return self.from_lowered(self.params.decode(data) if self.params else data)

    def from_lowered(self, values: Array) -> Array:
        return (values if self.perm is None else values.transpose(self.perm)).reshape(self.source.shape)

    def as_lowered(self, values: Array, shape: Shape) -> Array:
        if self.perm is None:
            return values.reshape(shape)
        return values.reshape([shape[axis] for axis in self.perm]).transpose(np.argsort(self.perm))


Links = dict[Value, Link]


def compatible(ours: Value, theirs: Value) -> bool:
    a, b = ours.type, theirs.type
    if a.quantised or b.quantised:
        return a == b
    indices = a.dtype.is_integer and b.dtype.is_integer and min(a.dtype.bits, b.dtype.bits) >= 32
    return a.size == b.size and (a.element is b.element or (a.is_float and b.is_float) or indices)


def sketches(graph: Graph, inputs: Held) -> dict[Value, Array]:
    return {value: sketch(real(data)) for value, data in stream(graph, inputs)}


def _takes_weights(op: Op) -> bool:
    """Whether an op is a lookup, or a product that its decomposition defines."""
    op_def = definition(op.kind)
    product = is_product(op) if op_def.inlinable else op_def.family == "matrix"
    return len(op.results) == 1 and (product or op_def.access == "reads part")


def _widened(graph: Graph) -> set[Value]:
    """What the source computes in f32 from half-precision values: there, it asks for the precision."""
    varies, found = varying(graph), set[Value]()
    for op in graph.ops:
        floats = [x for x in op.operands if x in varies and x.type.is_float]
        if op.kind == "cast":
            stored = floats and floats[0].producer and floats[0].producer.kind == "gather"
            wide = bool(floats) and floats[0].dtype in (F16, BF16) and not stored
        else:
            wide = bool(floats) and found.issuperset(floats) and not _takes_weights(op)
        found.update(x for x in op.results if wide and x.type.element is F32)
    return found


def _before_factor(graph: Graph) -> set[Value]:
    """Products, and their sums with constants, that are yet to be scaled by one, as batch norm does."""
    varies, found = varying(graph), set[Value]()
    for op in graph.ops:
        chain = [op.results[0]] if is_matrix(op) and op.operands[1] not in varies else []
        while chain and len(users := graph.users.get(chain[-1], ())) == 1:
            user = next(iter(users))
            scales = user.kind in ("mul", "div", "batch_norm")
            if not (scales or user.kind in ("add", "sub")) or len(varies.intersection(user.operands)) > 1:
                break
            if scales:
                found.update(chain)
            chain.append(user.result)
    return found


class Linker:
    def __init__(self, source: Graph, lowered: Graph, weights: WeightTracer, keeps_widening: bool) -> None:
        self._source, self._lowered, self._weights = source, lowered, weights
        self._theirs, self._ours = varying(source), varying(lowered)
        self._wide = _widened(source) if keeps_widening else set()
        self._unscaled = _before_factor(source), _before_factor(lowered)
        self._near: _Likeness | None = None
        self._guesses: set[Value] = set()
        self._twins: dict[Hashable, list[Op]] = defaultdict(list)
        for op in source.ops:
            self._twins[_key(op, [self._source_key(x) for x in op.operands])].append(op)

    def by_name(self) -> Links:
        """Without running anything: from names, and from ops that are the same."""
        return self._forward(self._names(), {})

    def by_value(self, inputs: Held, known: Mapping[Value, Array]) -> Links:
        """Also from the values on `inputs`, of which `known` has the source's sketches."""
        near = self._near = _Likeness(known, self._allows)
        ideal = ideal_lowering(self._source, self._lowered, self._weights)
        originals: dict[Value, list[Value]] = defaultdict(list)
        for old, new in ideal.values.items():
            originals[new] += [old] if old in self._ours else []
        given = {x: inputs[self._source.inputs[name]] for name, x in ideal.graph.inputs.items()}
        for value, data in stream(ideal.graph, given):
            for original in originals[value]:
                near.add(original, real(data))
        names = self._names()
        if any(near.contradicts(value, link) for value, link in names.items()):
            names = {}  # the names were dealt out anew
        healed = self._healed(near)

        def plausible(hints: Links) -> Links:
            return {
                x: link for x, link in hints.items() if x not in healed or near.distance(x, link) < _DIFFERENT
            }

        self._guesses = self._ours - plausible(names).keys()
        links = self._forward(plausible(names), near.best_guesses())
        links = plausible(self._anchors()) | links
        return self._forward(self._backward(links, near), {})

    def is_guess(self, value: Value) -> bool:
        return value in self._guesses

    def better(self, value: Value, link: Link, data: Array) -> Link | None:
        """Another source value that `data`, which is laid out as `link` says, equals. None if that one does."""
        assert self._near
        self._near.add(value, data)
        equals = self._near.equals(value)
        if Link(link.source) in equals:
            return None
        return next((Link(x.source, link.perm) for x in equals if not x.perm), None)

    def _allows(self, ours: Value, theirs: Value) -> bool:
        narrowed = theirs in self._wide and ours.type.element is not F32
        # With the factor folded into the weights, the lowering has no such value, however near one comes.
        folded = theirs in self._unscaled[0] and ours not in self._unscaled[1]
        varies = ours in self._ours and theirs in self._theirs
        return varies and compatible(ours, theirs) and not (narrowed or folded)

    def _names(self) -> Links:
        named = defaultdict(list)
        for op in self._source.ops:
            for result in op.results:
                named[result.name].append(result)
        links = {}
        for op in self._lowered.ops:
            for x in op.results:
                if fitting := [y for y in named[x.name] if x.shape == y.shape and self._allows(x, y)]:
                    links[x] = Link(max(reversed(fitting), key=lambda y: y.type == x.type))
        return links

    def _source_key(self, x: Value) -> Hashable:
        return x if x.recipe is None else (x.type, content(x) if x.small() is not None else plain(x.recipe))

    def _lowered_key(self, x: Value, links: Links) -> Hashable:
        if x.recipe is None:
            link = links.get(x)
            return link.source if link and link.perm is None and link.source.type == x.type else None
        if x.small() is not None or self._weights.loses(x):
            return x.type, content(x)
        return x.type, self._weights.restored(x)

    def twins(self, value: Value, links: Links) -> list[Value]:
        """The source values that the very same op makes of the very same operands."""
        op = value.producer
        assert op is not None
        ops = self._twins.get(_key(op, [self._lowered_key(x, links) for x in op.operands]), [])
        return [twin.results[op.results.index(value)] for twin in ops]

    def _forward(self, first: Links, last: Links) -> Links:
        """Links each value by `first`, or else to its twin, or else by `last`."""
        links = {x: Link(self._source.inputs[name]) for name, x in self._lowered.inputs.items()}
        for x in (x for op in self._lowered.ops for x in op.results if x in self._ours):
            if link := first.get(x) or next(map(Link, self.twins(x, links)), None) or last.get(x):
                links[x] = link
        for name, x in self._lowered.outputs.items():
            if x.producer and self._source.outputs[name].producer and x in self._ours:
                links[x] = Link(self._source.outputs[name])
        return links

    def _healed(self, near: "_Likeness") -> set[Value]:
        """The values from which every path leads on to ones that the source has too."""
        healed, outputs = set(), set(self._lowered.outputs.values())
        for op in reversed(self._lowered.ops):
            for x in op.results:
                later = (y for user in self._lowered.users.get(x, ()) for y in user.results)
                if (
                    near.least(x) <= _SAME
                    if x in outputs
                    else all(y in healed or near.is_known(y) for y in later)
                ):
                    healed.add(x)
        return healed

    def _anchors(self) -> Links:
        """Matrix ops that use the same weights. These hold even after a fault has spoilt every value."""
        theirs = defaultdict(list)
        for op in self._source.ops:
            for w in op.operands[:2] if _takes_weights(op) else ():
                if w.recipe:
                    theirs[op.kind, *leaves(w.recipe)].append(op)
        links: Links = {}
        for op in self._lowered.ops:
            for w in op.operands[:2] if _takes_weights(op) else ():
                restored = self._weights.restored(w) if w.recipe else None
                if restored and len(found := theirs[op.kind, *leaves(restored)]) == 1:
                    pairs = ((op.operands[0], found[0].operands[0]), (op.result, found[0].result))
                    links |= {x: Link(y) for x, y in pairs if x.producer and self._allows(x, y)}
        return links

    def _backward(self, links: Links, near: "_Likeness") -> Links:
        """Where values cannot tell, ops that give linked results from equal constants have linked operands."""
        for op in reversed(self._lowered.ops):
            link = links.get(op.results[0])
            other = link.source.producer if link and near.distance(op.results[0], link) > _SAME else None
            if other is None or _key(op, op.operands)[:2] != _key(other, other.operands)[:2]:
                continue
            pairs = list(zip(op.operands, other.operands))
            if len(op.operands) == len(other.operands) and all(self._agree(x, y, links) for x, y in pairs):
                links |= {x: Link(y) for x, y in pairs if x not in links and self._allows(x, y)}
        return links

    def _agree(self, ours: Value, theirs: Value, links: Links) -> bool:
        if ours in links:
            return links[ours].source is theirs
        return ours.shape == theirs.shape and (ours in self._ours) == (theirs in self._theirs)


def _key(op: Op, operands: Sequence[Hashable]) -> tuple[Hashable, ...]:
    return op.kind, repr(op.attrs), *operands


class _Candidates:
    """The source values of one size. Comparing each value with all of them would take quadratic time."""

    def __init__(self, values: list[Value], known: Mapping[Value, Array]) -> None:
        self._values, self._table = values, np.stack([known[x] for x in values])
        self.shapes = {x.shape for x in values}
        self._order = np.argsort(keys := _sort_key(self._table))
        self._keys = keys[self._order]
        self._latest = 0

    def like(self, sample: Array) -> list[tuple[Value, float]]:
        """Those that resemble a sketch: an equal one sorts beside it, and a rough one follows the last match."""
        indices = np.arange(len(self._values))
        if len(indices) > 8 * _NEARBY:
            place = int(np.searchsorted(self._keys, _sort_key(sample)))
            windows = (
                order[max(at - _NEARBY, 0) : at + _NEARBY]
                for order, at in ((self._order, place), (indices, self._latest))
            )
            indices = np.union1d(*windows)
        apart = distances(sample, self._table[indices])
        if apart.min() < _UNRELATED:
            self._latest = int(indices[apart.argmin()])
        return [(self._values[index], float(d)) for index, d in zip(indices, apart) if d < _UNRELATED]


def _sort_key(samples: Array) -> Array:
    return np.asarray(np.arcsinh(np.nan_to_num(samples)) @ np.linspace(1, 2, samples.shape[-1]))


class _Likeness:
    """The distance of each lowered value from each source value that it could stand for."""

    def __init__(self, known: Mapping[Value, Array], allows: Callable[[Value, Value], bool]) -> None:
        self._allows = allows
        sized: dict[int, list[Value]] = defaultdict(list)
        for value in known:
            sized[value.type.size] += [value] if value.recipe is None and value.type.size else []
        self._sized = {size: _Candidates(xs, known) for size, xs in sized.items() if xs}
        self._near: dict[Value, dict[Link, float]] = {}
        self._nearest: dict[Value, float] = defaultdict(lambda: 1.0)  # by source value

    def add(self, value: Value, data: Array) -> None:
        found = self._near[value] = {}
        if data.size not in self._sized:
            return
        candidates = self._sized[data.size]
        for perm in layouts(data.shape, candidates.shapes):
            for theirs, apart in candidates.like(sketch(data if perm is None else data.transpose(perm))):
                if self._allows(value, theirs):
                    found[Link(theirs, perm)] = apart
                    self._nearest[theirs] = min(self._nearest[theirs], apart)
            if self.least(value) < _DIFFERENT:
                break
        if not np.ptp(np.nan_to_num(sketch(data)) / 2):
            self._near[value] = {link: d for link, d in found.items() if data.size == 1 and d <= _SAME}

    def distance(self, value: Value, link: Link) -> float:
        return self._near.get(value, {}).get(link, 1.0)

    def least(self, value: Value) -> float:
        return min(self._near.get(value, {}).values(), default=1.0)

    def equals(self, value: Value) -> list[Link]:
        return [link for link, distance in self._near[value].items() if distance <= _SAME]

    def is_known(self, value: Value) -> bool:
        return self.least(value) <= _SAME and not self._repeats(value)

    def _repeats(self, value: Value) -> bool:
        """A view or a cast is like whatever its operand is like, which says nothing new."""
        op = value.producer
        return (
            op is not None
            and only_presents(op)
            and value.type.size == op.operands[0].type.size
            and self.least(op.operands[0]) <= 2 * self.least(value) + _DIFFERENT
        )

    def contradicts(self, value: Value, link: Link) -> bool:
        """Whether two values differ, while each has its equal elsewhere."""
        elsewhere = max(self.least(value), self._nearest[link.source]) <= _SAME
        return elsewhere and self.distance(value, link) > _DIFFERENT

    def best_guesses(self) -> Links:
        """Each value's nearest, if no other value is much nearer to that one. Among equals, the most alike."""
        links: Links = {}
        taken: set[Value] = set()
        for x, found in self._near.items():
            limit = 2 * self.least(x) + _SAME
            tied = [
                link for link, d in found.items() if d <= min(limit, 2 * self._nearest[link.source] + _SAME)
            ]
            if x.producer and tied and not self._repeats(x):
                links[x] = max(tied, key=lambda link: (*_alike(x, link.source), link.source not in taken))
                taken.add(links[x].source)
        return links


def _alike(ours: Value, theirs: Value) -> tuple[bool, bool]:
    kinds = [x.producer and x.producer.kind for x in (ours, theirs)]
    return ours.shape == theirs.shape, kinds[0] == kinds[1]


def layouts(shape: Shape, wanted: set[Shape]) -> Iterator[Shape | None]:
    """No transposition, then each one that gives a wanted shape and moves elements."""
    yield None
    for perm in permutations(range(len(shape))) if len(shape) <= 5 else ():
        moved = [axis for axis in perm if shape[axis] > 1]
        if moved != sorted(moved) and tuple(shape[axis] for axis in perm) in wanted:
            yield perm
