"""Building graphs. Every op is checked against its rule as it is added."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.ir.graph import Graph, Op, Value
from npusim.ir.names import Names
from npusim.ir.recipes import Held, Recipe
from npusim.ir.registry import OpDef, as_meant, definition
from npusim.ir.types import F32, Data, DType, TensorType
from npusim.ir.walk import inline
from npusim.limits import MAX_NODES
from npusim.quant import Format

Operand = Value | float
_Attrs = tuple[tuple[str, Any], ...]


class Builder:
    """Collects ops in order. `b.matmul(x, w, transpose_b=True)` is `b.op("matmul", x, w, transpose_b=True)`."""

    def __init__(self) -> None:
        self.inputs: dict[str, Value] = {}
        self.ops: list[Op] = []
        self._names = Names()
        self._origin: tuple[str, tuple[str, ...]] | None = None

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        if kind.startswith("_"):
            raise AttributeError(kind)
        return partial(self.op, kind)

    def input(self, name: str, shape: Sequence[int], element: DType | Format | str = F32) -> Value:
        """Adds an input. A size may be an `Extent`."""
        if name in self.inputs:
            raise NpusimError(f"there are two inputs named '{name}'")
        type = TensorType(tuple(shape), DType(element) if isinstance(element, str) else element)
        self.inputs[name] = Value(type, name)
        return self.inputs[name]

    def constant(self, data: Data | Recipe | np.generic, name: str = "constant") -> Value:
        """A constant from an array, from quantised values or from a lazy recipe."""
        if not isinstance(data, Recipe):
            data = Held(np.asarray(data) if isinstance(data, np.generic) else data)
        return Value(data.type, name, recipe=data)

    def scalar(self, number: float, dtype: DType) -> Value:
        with np.errstate(over="ignore"):
            return self.constant(np.array(number).astype(dtype.numpy))

    def op(self, kind: str, /, *operands: Operand, **attrs: Any) -> Value:
        """Adds an op with one result. A number takes the dtype of the last tensor among the operands."""
        tensors = [operand for operand in operands if isinstance(operand, Value)]
        values = [x if isinstance(x, Value) else self.scalar(x, tensors[-1].dtype) for x in operands]
        return self.emit(kind, values, attrs).result

    def convert(self, x: Value, to: DType) -> Value:
        """`x` as `to`, with a cast or a dequantize only where one is needed."""
        if x.type.quantised:
            return self.op("dequantize", x, to=to)
        return x if x.dtype is to else self.op("cast", x, to=to)

    def emit(
        self,
        kind: str,
        operands: Sequence[Value],
        attrs: Mapping[str, Any],
        *,
        name: str | None = None,
        sources: Sequence[str] | None = None,
        host: bool = False,
    ) -> Op:
        """Adds an op with any number of results. Its name and sources default to those set by `at`."""
        name = self._names.claim(name or (self._origin[0] if self._origin else kind))
        if sources is None:
            sources = self._origin[1] if self._origin else (name,)
        op_def, types = definition(as_meant(kind)), tuple(operand.type for operand in operands)
        try:
            attrs = op_def.complete(attrs, types[0].rank if types else 0)
            result_types = _infer(op_def, types, tuple(attrs.items()))
        except NpusimError as error:
            raise NpusimError(f"{kind}({', '.join(map(str, types))}): {error}") from None
        op = Op(op_def.kind, tuple(operands), (), attrs, name, tuple(sources), host)
        op.results = tuple(
            Value(type, f"{name}.{index}" if index else name, op) for index, type in enumerate(result_types)
        )
        self._append(op)
        return op

    def copy(self, op: Op, operands: Sequence[Value], **attrs: Any) -> Op:
        """Adds an op of another graph under its own names, with new operands and any changed attributes."""
        if not attrs and tuple(operands) == op.operands and op.name not in self._names:
            self._names.claim(op.name)
            self._append(op)
            return op
        new = self.emit(
            op.kind, operands, {**op.attrs, **attrs}, name=op.name, sources=op.sources, host=op.host
        )
        for result, old in zip(new.results, op.results):
            result.name = old.name
        return new

    def inline(self, graph: Graph, operands: Sequence[Value]) -> tuple[Value, ...]:
        """Adds the ops of a graph, applied to `operands`. Inside `at` they take its name and sources."""

        def add(op: Op, inner: list[Value]) -> tuple[Value, ...]:
            name, sources = self._origin or (op.name, op.sources)
            return self.emit(op.kind, inner, op.attrs, name=name, sources=sources).results

        return inline(graph, operands, add)

    @contextmanager
    def at(self, name: str, sources: Sequence[str] | None = None) -> Iterator[None]:
        """Names the ops added inside, and says which source nodes they stand for (by default `name`)."""
        outer, self._origin = self._origin, (name, (name,) if sources is None else tuple(sources))
        try:
            yield
        finally:
            self._origin = outer

    def build(self, outputs: Mapping[str, Value], states: Mapping[str, str] | None = None) -> Graph:
        """The graph of the ops that the outputs need."""
        needed, ops = set(outputs.values()), []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.results):
                needed.update(op.operands)
                ops.append(op)
        return Graph(dict(self.inputs), tuple(reversed(ops)), dict(outputs), dict(states or {}))

    def _append(self, op: Op) -> None:
        if len(self.ops) >= MAX_NODES:
            raise NpusimError(f"the graph is past the limit of {MAX_NODES:,} ops")
        self.ops.append(op)


def decomposition(op: Op) -> Graph:
    """What a composite stands for, one level down. Ops of equal types and attributes share the graph."""
    if op.kind == "fused":
        body: Graph = op.attrs["body"]
        return body
    return _trace(definition(op.kind), tuple(x.type for x in op.operands), tuple(op.attrs.items()))


@lru_cache(maxsize=4096)
def _trace(op_def: OpDef, types: tuple[TensorType, ...], attrs: _Attrs) -> Graph:
    b = Builder()
    inputs = [b.input(f"in{index}", type.shape, type.element) for index, type in enumerate(types)]
    results = op_def.rule(b, *inputs, **dict(attrs))
    results = (results,) if isinstance(results, Value) else results
    return b.build({f"out{index}": result for index, result in enumerate(results)})


def _infer(op_def: OpDef, types: tuple[TensorType, ...], attrs: _Attrs) -> tuple[TensorType, ...]:
    if op_def.kind != "fused":
        return _infer_once(op_def, types, attrs)
    # A body is already typed, and a cache would keep it alive.
    body: Graph = dict(attrs)["body"]
    expected = tuple(value.type for value in body.inputs.values())
    if types != expected:
        raise NpusimError(f"its body takes ({', '.join(map(str, expected))})")
    return tuple(value.type for value in body.outputs.values())


@lru_cache(maxsize=16384)
def _infer_once(op_def: OpDef, types: tuple[TensorType, ...], attrs: _Attrs) -> tuple[TensorType, ...]:
    op_def.check_arity(len(types))
    if op_def.composite:
        return tuple(value.type for value in _trace(op_def, types, attrs).outputs.values())
    results = op_def.rule(*types, **dict(attrs))
    return results if isinstance(results, tuple) else (results,)
