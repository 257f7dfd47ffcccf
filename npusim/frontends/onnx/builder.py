"""The builder that converters add their ops to."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from npusim.errors import NpusimError
from npusim.frontends.onnx.problems import NeedsConstants, listed
from npusim.frontends.onnx.tensors import Tensors
from npusim.ir import Array, DType, Graph, Held, Op, Recipe, Value
from npusim.ops import evaluate
from npusim.ops.folding import FoldingBuilder

MAX_TABLE = 2**24  # elements of anything that import itself computes, such as the indices of a Resize


def require_table(size: int) -> None:
    if size > MAX_TABLE:
        raise NpusimError(f"it needs a table of {size:,} entries at import, past the limit of {MAX_TABLE:,}")


class NodeBuilder(FoldingBuilder):
    """Also knows the opset of the node at hand, and which of its outputs the model names."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.tensors = tensors
        self.opset = 0
        self.outputs: Sequence[str] = ()
        self._known: dict[Value, Array] = {}

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])

    def table(self, values: ArrayLike, dtype: DType) -> Value:
        return self.constant(np.asarray(values).astype(dtype.numpy))

    def recipe(self, value: Value, role: str) -> Recipe:
        """The recipe of an operand that has to be a constant."""
        return value.recipe or Held(self.known(value, role))

    def known(self, value: Value, role: str) -> Array:
        """The contents of an operand that decides a shape. They may come from ops that did not fold."""
        require_table(value.type.size)
        if value.recipe is not None:
            return value.recipe.array()
        if value not in self._known:
            ops = self._computing(value, role)
            result = evaluate(Graph({}, ops, {"value": value}), {}, rounded=True)["value"]
            self._known[value] = np.asarray(result).astype(value.dtype.numpy)
        return self._known[value]

    def _computing(self, value: Value, role: str) -> tuple[Op, ...]:
        """The ops that lead from constants to a value, in order."""
        ops: dict[Op, None] = {}
        inputs: set[str] = set()
        pending = [(value, False)]
        while pending:
            x, ready = pending.pop()
            if x.producer is None:
                inputs.update(() if x.recipe else (x.name,))
            elif ready:
                ops[x.producer] = None
            elif x.producer not in ops:
                pending += [(x, True), *((operand, False) for operand in x.producer.operands)]
        if inputs:
            raise NeedsConstants(
                f"its {role} must be known at import, but depends on the values of {listed(sorted(inputs))}; "
                "fix those with --constant NAME=VALUE",
                inputs,
            )
        require_table(max(x.type.size for op in ops for x in (*op.operands, *op.results)))
        return tuple(ops)
