"""Inputs that real data seldom has, and on which wrong rewrites and kernels show."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import F32, I32, Array, Data, Graph, Op, Shape, Value
from npusim.ir.traits import is_product, is_view
from npusim.ir.walk import cone
from npusim.ops.reference import round_to
from npusim.ops.samples import index_limit, is_mask
from npusim.verify.graphs import Flat, Held, run
from npusim.verify.params import is_code

REAL = "model inputs"
Pattern = Callable[[np.random.Generator, Shape], Array]


def one_hot(rng: np.random.Generator, shape: Shape, first: int | None = None) -> Array:
    *rows, length = shape or (1,)
    hot = rng.integers(0, length, (*rows, 1))
    if first is not None:
        hot.flat[0] = first
    return np.asarray(hot == np.arange(length), np.float64).reshape(shape)


PATTERNS: dict[str, Pattern] = {
    "normal values": lambda rng, shape: rng.standard_normal(shape),
    "tiny variance": lambda rng, shape: rng.standard_normal(shape) * 2.0**-18,
    "zeros": lambda rng, shape: np.zeros(shape),
    "one-hot rows": one_hot,
    "ties": lambda rng, shape: rng.integers(-16, 17, shape) / 2,
    "large values": lambda rng, shape: rng.standard_normal(shape) * 300,  # exp and fp16 squares overflow
    "huge values": lambda rng, shape: (
        rng.choice([-1, 1], shape) * 2 ** rng.uniform(9, 15.9, shape)
    ),  # past any clip
    "very negative values": lambda rng, shape: rng.standard_normal(shape) * 32 - 6e4,  # exp underflows
}
_NEGATIVE, _LAST = "negative integers", "last indices"
PROBES = (*PATTERNS, _NEGATIVE, _LAST)
"""For rewrites. Kernels take only the patterns, since they are not told which operands are indices."""


def generator(probe: str) -> np.random.Generator:
    return np.random.default_rng(list(probe.encode()))


def drawn(probe: str, value: Value, usual: Data, rng: np.random.Generator) -> Data:
    """A probe's widened data for one tensor. Indices and codes with scales keep their `usual` values."""
    if value.type.quantised or not value.type.size:
        return usual
    dtype = value.dtype
    if dtype.is_float:
        return round_to(np.asarray(PATTERNS[probe](rng, value.shape)), dtype)
    if dtype.is_integer and dtype.bits <= 8 and probe in ("large values", "very negative values"):
        return np.full(value.shape, dtype.range[probe == "large values"], np.int64)
    return usual


def padded(mask: Array) -> Array:
    """A mask of ones with the last quarter of each row cleared: with ones alone, losing it would not show."""
    cleared = np.array(mask)
    if cleared.ndim and (length := cleared.shape[-1]) > 1:
        cleared[..., length - max(length // 4, 1) :] = 0
    return cleared


class Prober:
    """Probes values inside a model, but only with data that the ops before them could give.

    A rewrite may rely on a ReLU's result not being negative. So a pattern goes in where any tensor is
    possible, at an input or after a matrix product, and the ops from there on are run.
    """

    def __init__(self, flat: Flat, inputs: Held) -> None:
        self._flat, self._inputs = flat, inputs
        self._masks = {x for name, x in flat.graph.inputs.items() if is_mask(name) and not x.type.quantised}
        self._free = _free_values(flat.graph, self._masks)
        self._index_limit = cache(lambda x: index_limit(flat.graph, x, {}))

    def prefix(self, cuts: Sequence[Value], tied: bool) -> Graph:
        """The ops from where patterns go in to `cuts`. If those may be `tied` to each other, from before all."""
        roots = {x for x in self._free if _takes_patterns(x)}
        if tied:
            places = self._flat.positions
            horizon = min((places.get(x, -1) for x in cuts if _takes_patterns(x)), default=-1)
            roots = {x for x in roots if places.get(x, -1) < horizon}
        return cone(cuts, roots)

    def inputs(self, prefix: Graph, probes: Iterable[str]) -> Iterator[tuple[str, list[Data]]]:
        """What a prefix makes of each probe."""
        integers = any(map(self._is_number, prefix.inputs.values()))
        for probe in (probe for probe in probes if integers or probe in PATTERNS):
            rng = generator(probe)
            try:
                cuts = run(prefix, {x: self._root(probe, x, rng) for x in prefix.inputs.values()})
            except NpusimError:  # the pattern led to an index out of range
                continue
            yield probe, cuts

    def _root(self, probe: str, value: Value, rng: np.random.Generator) -> Data:
        usual = self._inputs.get(value, np.zeros(() if value.type.size else value.shape))
        if value.producer and is_code(value):
            usual = rng.integers(*value.dtype.range, value.shape, endpoint=True)
        if value in self._masks:
            assert isinstance(usual, np.ndarray)
            return padded(np.ones_like(usual))
        if probe in PATTERNS or not self._is_number(value):
            return drawn(probe if probe in PATTERNS else "ties", value, usual, rng)
        low, high = value.dtype.range
        if (limit := self._index_limit(value)) is None:
            signed = rng.integers(1, 20, value.shape) * rng.choice([-1, 1], value.shape)
            return np.asarray(np.clip(signed if probe == _NEGATIVE else signed * 1000 + 1, low, high))
        ends = np.resize([limit - 1, 0, limit // 2], value.shape)
        return np.minimum(ends, high) if probe == _LAST else usual

    def _is_number(self, value: Value) -> bool:
        """Whether a value is an input of integers that is no mask."""
        free = value in self._inputs and value not in self._masks
        return free and not value.type.quantised and value.dtype.is_integer


def _takes_patterns(x: Value) -> bool:
    return x.type.is_float or is_code(x)


def _free_values(graph: Graph, masks: set[Value]) -> set[Value]:
    """The values that could be anything, for all that a rewrite can know."""
    free = set(graph.inputs.values()) - masks
    for op in graph.ops:
        if _frees(op, free, graph):
            free.add(op.result)
    return free


def _frees(op: Op, free: set[Value], graph: Graph) -> bool:
    if is_product(op) and len(op.results) == 1 < len(op.operands):
        return not op.attrs.get("raw") and op.operands[0] is not op.operands[1]
    if op.kind in ("requantize", "rescale"):  # which scale integer sums
        return op.operands[0].recipe is None
    if op.kind == "gather":
        table, indices = op.operands
        return table.recipe is not None and table.rank > 1 and indices.recipe is None
    # With a second reader, the other operand may depend on this one, as in x - mean(x).
    own = [x for x in op.operands if x in free and len(graph.users[x]) == 1]
    if is_view(op):
        return bool(own) and op.result.type.size == op.operands[0].type.size
    if op.kind in ("cast", "dequantize_linear"):
        return op.operands[0] in own and op.operands[0].dtype in (F32, I32) and op.result.type.is_float
    if op.kind in ("add", "sub"):
        shifted = any(x.recipe for x in op.operands)
        return any(x.shape == op.result.shape for x in (free.intersection(op.operands) if shifted else own))
    if op.kind in ("mul", "div") and op.operands[0] in own and op.operands[0].shape == op.result.shape:
        factor = op.operands[1].small()
        return op.operands[1].rank <= 1 if factor is None else bool(factor.all())
    return False
