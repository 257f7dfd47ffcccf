"""float64 inside a model. The IR has no such type, so each such tensor has a float32 stand-in.

What depends on no input is worked out in float64 at import. The rest runs on the stand-ins, as far as
`error_bounds` proves that this cannot show in the types that the model goes on with.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.constants import range_size
from npusim.frontends.onnx.converters.elementwise import cast
from npusim.frontends.onnx.error_bounds import REMEDY, Bound, of_dtype, of_values, propagate
from npusim.frontends.onnx.registry import CONVERTERS, Converter
from npusim.ir import BF16, F32, Array, DType, Graph, TensorType, Value, require
from npusim.ir.traits import primitives
from npusim.ops import evaluate
from npusim.ops.reference import round_to

_Inputs = Sequence[Value | None]


def in_float32(attributes: Mapping[str, AttributeProto]) -> Mapping[str, AttributeProto]:
    """A node's attributes, as its converter can read them."""
    return (
        {**attributes, "to": helper.make_attribute("to", TensorProto.FLOAT)}
        if _widens(attributes)
        else attributes
    )


def _widens(attributes: Mapping[str, AttributeProto]) -> bool:
    return "to" in attributes and attributes["to"].i == TensorProto.DOUBLE


class Doubles:
    """The stand-ins of one model, and the nodes that make or read them."""

    def __init__(self, b: NodeBuilder) -> None:
        self._b = b
        self._bounds: dict[Value, Bound] = {}
        self._values: dict[Value, Array] = {}  # of those that are known at import

    def __contains__(self, value: Value | None) -> bool:
        return value in self._bounds

    def moved(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self._bounds |= {to: self._bounds[x] for x, to in zip(old, new) if x in self}

    def constant(self, tensor: TensorProto) -> Value:
        self._b.reserve(TensorType(tuple(tensor.dims), F32).size)
        return self._hold(self._b.tensors.doubles(tensor))

    def involved(self, inputs: _Inputs, attributes: Mapping[str, AttributeProto]) -> bool:
        holds = "value" in attributes and attributes["value"].t.data_type == TensorProto.DOUBLE
        return holds or _widens(attributes) or any(x in self for x in inputs)

    def apply(
        self, op: str, converter: Converter, inputs: _Inputs, attributes: Mapping[str, AttributeProto]
    ) -> Sequence[Value | None]:
        """The results of a node that is `involved`."""
        read, given = converter.read(in_float32(attributes)), [x for x in inputs if x]
        if converter.type_only == 0:
            results = converter.apply(self._b, inputs, read)
            typed = "dtype" in read or not any(x and x.type.is_float for x in results)
            require(typed, f"this op is not supported on float64; {REMEDY}")
            return results
        if op == "Cast":
            (x,) = given
            require(read.get("to"), "its attribute 'to' is missing")
            return [self._widened(x) if _widens(attributes) else self._narrowed(x, read["to"])]
        if op == "CastLike":
            x, like = given
            return [self._widened(x) if like in self else self._narrowed(x, like.dtype)]
        if op == "Constant":
            require(len(read) == 1 and not given, "it needs exactly one value")
            return [self.constant(read["value"])]
        if op == "ConstantOfShape" and "value" in read:
            fill = self._b.tensors.doubles(read["value"]).reshape(())
            return self.apply("Expand", CONVERTERS["", "Expand"], [self._hold(fill), *inputs], {})
        # Pow is the one op whose operands may have different float types.
        base, floats = given[0], [x for x in given if x.type.is_float]
        require(op == "Pow" or all(x in self for x in floats), "it mixes float64 with another float type")
        if op == "Range":
            first, stop, step = (self._known(x).item() for x in given)
            self._b.reserve(size := range_size(first, stop, step))
            return [self._hold(first + np.arange(size, dtype=np.float64) * step)]
        narrow = op == "Pow" and base not in self
        if all(map(self._is_known, given)):
            return self._evaluated(*self._apart(converter, inputs, read), narrow)
        results = converter.apply(self._b, inputs, dict(read))
        operands, graph = self._apart(converter, inputs, read)
        if narrow and self._bounds[given[1]].exact:
            return results
        for result, bound in zip(filter(None, results), propagate(graph, list(map(self._bound, operands)))):
            if result.type.is_float:
                require(
                    bound.nearest or bound.error < inf,
                    f"in float32 it could cancel, overflow or underflow; {REMEDY}",
                )
                self._bounds.setdefault(result, bound)  # it may be one of the inputs
        return results

    def _is_known(self, x: Value) -> bool:
        return x in self._values if x in self else not self._b.varies(x)

    def _known(self, x: Value) -> Array:
        if x not in self:
            return self._b.known(x, "input")
        require(x in self._values, f"it needs the values of a float64 input at import; {REMEDY}")
        return self._values[x]

    def _hold(self, values: Array) -> Value:
        value = self._table(values, F32)
        self._values[value], self._bounds[value] = values, of_values(values)
        return value

    def _table(self, values: Array, dtype: DType) -> Value:
        with np.errstate(over="ignore"):
            return self._b.table(values, dtype)

    def _widened(self, x: Value) -> Value:
        if x in self:
            return x
        if self._is_known(x):
            return self._hold(self._known(x).astype(np.float64))
        value = self._b.cast(x, to=F32)  # also from f32, since a stand-in is a value of its own
        self._bounds[value] = of_dtype(x.dtype)
        return value

    def _narrowed(self, x: Value, to: DType) -> Value:
        if x in self._values:
            return self._evaluated(*self._apart(CONVERTERS["", "Cast"], [x], {"to": to}), narrow=True)[0]
        require(
            self._bounds[x].casts_to(to),
            f"the digits that float64 has over float32 could show in its {to} result; {REMEDY}",
        )
        return self._b.cast(x, to=F32) if to is F32 else cast(self._b, x, to=to)

    def _bound(self, x: Value) -> Bound:
        if x in self:
            return self._bounds[x]
        return of_values(self._known(x).astype(np.float64)) if self._is_known(x) else of_dtype(x.dtype)

    def _apart(
        self, converter: Converter, inputs: _Inputs, attributes: dict[str, Any]
    ) -> tuple[list[Value], Graph]:
        """A node as a graph of its own, and the operands that are that graph's inputs."""
        b, apart = self._b, NodeBuilder(self._b.tensors)
        fed = [x for x in dict.fromkeys(inputs) if x and (x.type.is_float or b.varies(x))]
        inside = {x: apart.input(str(at), x.shape, x.dtype) for at, x in enumerate(fed)}
        operands = [x and (inside.get(x) or apart.constant(self._known(x))) for x in inputs]
        stated = [x for x in attributes.values() if isinstance(x, float)]
        apart.opset, apart.outputs = b.opset, b.outputs
        results = filter(None, converter.apply(apart, operands, attributes))
        graph = apart.build({str(at): x for at, x in enumerate(results)})
        for x in (x for op in primitives(graph.ops) for x in op.operands if x.recipe and x.type.is_float):
            # A number with all of float32's digits stands for one that has more, unless the model states it.
            numbers = self._known(x).astype(np.float64)
            plain = (
                (round_to(numbers, BF16) == numbers)
                | (numbers == np.floor(numbers))
                | np.isin(numbers, stated)
            )
            require(plain.all(), f"this op is not supported on float64; {REMEDY}")
        return fed, graph

    def _evaluated(self, operands: Sequence[Value], graph: Graph, narrow: bool) -> list[Value]:
        """Runs a node on the reference, which holds every float as float64."""
        self._b.reserve(sum(x.type.size for op in graph.ops for x in op.results))
        found = evaluate(graph, dict(zip(graph.inputs, map(self._known, operands)))).values()
        return [
            self._hold(data) if x.type.is_float and not narrow else self._table(data, x.dtype)
            for x, data in zip(graph.outputs.values(), map(np.asarray, found))
        ]
