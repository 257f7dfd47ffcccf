"""Einsum, as batched matrix products from left to right."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from math import prod

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.products import product
from npusim.frontends.onnx.converters.reductions import summed
from npusim.frontends.onnx.registry import converts
from npusim.ir import Value, require
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import transposed

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Label = str | int  # a letter, or the place of an ellipsis axis counted from its end


@dataclass(frozen=True)
class _Labelled:
    value: Value
    labels: list[Label]

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.value.shape))

    def arranged(self, b: NodeBuilder, *groups: list[Label]) -> Value:
        """One axis for each group of labels. A label that the tensor lacks has size 1."""
        perm = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        shape = [prod(self.sizes.get(label, 1) for label in group) for group in groups]
        return reshaped(b, transposed(b, self.value, perm), shape)


def _labels(term: str, rank: int | None, ellipsis: int = 0) -> list[Label]:
    """The label of each axis. Without a rank, an ellipsis stands for `ellipsis` axes."""
    match = _TERM.fullmatch(term)
    require(match, f"{term!r} is not a term of an equation")
    assert match
    head, dots, tail = match.groups()
    count = (ellipsis if rank is None else rank - len(head + tail)) if dots else 0
    labels: list[Label] = [*head, *range(count, 0, -1), *tail]
    require(rank in (None, len(labels)), f"the term {term!r} does not fit a tensor of rank {rank}")
    return labels


def _diagonals(b: NodeBuilder, x: Value, labels: list[Label]) -> _Labelled:
    """Takes the diagonal wherever a label repeats."""
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == twice][:2]
        rest, size = [axis for axis in range(x.rank) if axis not in pair], x.shape[pair[0]]
        require(x.shape[pair[1]] == size, f"the axes labelled {twice!r} differ in size")
        flat = reshaped(b, transposed(b, x, rest + pair), [*(x.shape[axis] for axis in rest), size * size])
        x, labels = sliced(b, flat, -1, 0, size, size + 1), [*(labels[axis] for axis in rest), twice]
    return _Labelled(x, labels)


def _keeping(b: NodeBuilder, x: _Labelled, needed: Collection[Label]) -> _Labelled:
    """Sums over the labels that are not needed, and drops axes of size 1, which broadcast."""
    kept = {label: size for label, size in x.sizes.items() if label in needed and size != 1}
    axes = [axis for axis, (label, size) in enumerate(x.sizes.items()) if label not in kept and size != 1]
    return _Labelled(reshaped(b, summed(b, x.value, axes), list(kept.values())), list(kept))


def _contracted(b: NodeBuilder, x: _Labelled, y: _Labelled, needed: set[Label]) -> _Labelled:
    x = _keeping(b, x, needed | {label for label, size in y.sizes.items() if size != 1})
    y = _keeping(b, y, needed | set(x.labels))
    shared = [label for label in x.labels if label in y.labels]
    require(all(x.sizes[label] == y.sizes[label] for label in shared), "axes with one label differ in size")
    batch, inner = (
        [label for label in shared if label in needed],
        [label for label in shared if label not in needed],
    )
    rows, columns = ([label for label in side.labels if label not in shared] for side in (x, y))
    outer = [batch] if batch else []
    left, right = x.arranged(b, *outer, rows, inner), y.arranged(b, *outer, inner, columns)
    labels, sizes = batch + rows + columns, x.sizes | y.sizes
    result = product(b, left, right) if inner else b.mul(left, right)
    return _Labelled(reshaped(b, result, [sizes[label] for label in labels]), labels)


@converts("Einsum")
def einsum(b: NodeBuilder, first: Value, *rest: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, values = left.split(","), (first, *rest)
    require(len(terms) == len(values), f"the equation has {len(terms)} terms for {len(values)} inputs")
    labelled = [_labels(term, x.rank) for term, x in zip(terms, values)]
    uses = Counter(label for labels in labelled for label in labels)
    if not arrow:
        right = "..." + "".join(
            sorted(label for label in uses if isinstance(label, str) and uses[label] == 1)
        )
    output = _labels(right, None, sum(isinstance(label, int) for label in uses))
    require(
        len(set(output)) == len(output) and set(output) <= set(uses), f"{right!r} is not a valid output term"
    )

    result = _diagonals(b, first, labelled[0])
    uses.subtract(labelled[0])
    for x, labels in zip(rest, labelled[1:]):
        uses.subtract(labels)
        result = _contracted(b, result, _diagonals(b, x, labels), {*output, *+uses})
    return _keeping(b, result, output).arranged(b, *([label] for label in output))
