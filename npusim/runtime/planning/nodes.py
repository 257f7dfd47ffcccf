"""The values inside a region, and the merging of runs of them into chains."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import nan

import numpy as np

from npusim.ir import DType
from npusim.kernels.codegen.jit import Kernel
from npusim.kernels.elementwise import instructions
from npusim.kernels.elementwise.chains import CHAINS, Term
from npusim.runtime.planning.views import View

_BY_LAST_OP: dict[str | float, list[str]] = defaultdict(list)
for _text, _term in CHAINS.items():
    _BY_LAST_OP[_term.kind].append(_text)


@dataclass(eq=False, slots=True)
class Node:
    """A value in a region: in memory if it has a view, and computed if it has a kernel.

    With neither, it is the block that a kernel hands to its epilogue.
    """

    dtype: DType
    view: View | None = None
    kernel: Kernel | None = None
    operands: Sequence["Node"] = ()
    kind: str = ""  # Of the op that the kernel does.
    number: float = nan  # The value of a constant with one element.

    @property
    def itemsize(self) -> int:
        return self.dtype.numpy.itemsize

    def copied(self) -> "Node":
        return Node(self.dtype, None, instructions.copy(self.itemsize), (self,), "copy")


def chained(program: list[Node]) -> list[Node]:
    """The same program, with one instruction for each run of ops that is a chain."""
    readers = Counter(operand for node in program for operand in node.operands)
    absorbed: set[Node] = set()
    for node in reversed(program):
        candidates = (
            (text, letters, inner)
            for text in _BY_LAST_OP.get(node.kind, ())
            for letters, (_, *inner) in _matches(CHAINS[text], node, {}, [])
            if all(readers[member] == 1 and not member.view for member in inner)
        )
        if node not in absorbed and (found := next(candidates, None)):
            node.kind, letters, inner = found
            node.kernel, node.operands = instructions.chain(node.kind), [letters[x] for x in sorted(letters)]
            absorbed.update(inner)
    return [node for node in program if node not in absorbed]


_Match = tuple[dict[str, Node], list[Node]]


def _matches(term: Term, node: Node, letters: dict[str, Node], ops: list[Node]) -> Iterator[_Match]:
    """Each way to extend a match so far: the operand for each letter, and the ops that it covers."""
    if node.dtype != term.dtype:
        return
    if not isinstance(term.kind, str):
        if np.float32(node.number).tobytes() == np.float32(term.kind).tobytes():
            yield letters, ops
    elif not term.terms:
        if letters.get(term.kind, node) is node:
            yield letters | {term.kind: node}, ops
    elif node.kind == term.kind:
        for operands in (node.operands, node.operands[::-1])[: 2 if node.kind in ("add", "mul") else 1]:
            found = [(letters, [*ops, node])]
            for inner, operand in zip(term.terms, operands):
                found = [match for so_far in found for match in _matches(inner, operand, *so_far)]
            yield from found
