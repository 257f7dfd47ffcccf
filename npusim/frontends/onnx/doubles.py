"""float64 inside a model. The IR has no such type, so each such tensor has a float32 stand-in.

What depends on no input is worked out in float64 at import. The rest runs on the stand-ins, as far as
`likeness` proves that this cannot show in the types that the model goes on with.
"""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from npusim.errors import NpusimError
from npusim.frontends.onnx import likeness
from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.constants import range_size
from npusim.frontends.onnx.converters.elementwise import cast
from npusim.frontends.onnx.likeness import Likeness
from npusim.frontends.onnx.registry import CONVERTERS, Converter
from npusim.ir import F32, Array, DType, TensorType, Value, require
from npusim.ops import evaluate

_Inputs = Sequence[Value | None]

_CHOOSING = {
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat", "Split",
    "Slice", "Gather", "GatherElements", "GatherND", "Trilu", "Where", "Max", "Min", "Relu", "ReduceMax",
    "ReduceMin", "Clip",
}  # fmt: skip
_TESTING = {
    "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "ArgMax", "ArgMin",
}  # fmt: skip
_ELEMENTWISE: dict[str, Callable[..., Likeness]] = {
    "Neg": likeness.negated,
    "Abs": likeness.magnitude,
    "Add": lambda x, y: likeness.total(likeness.chosen([x, y]), 2),
    "Sub": lambda x, y: likeness.total(likeness.chosen([x, likeness.negated(y)]), 2),
    "Mul": likeness.product,
    "Div": likeness.quotient,
    "Sqrt": likeness.root,
    "Reciprocal": likeness.reciprocal,
}
_REDUCING: dict[str, Callable[[Likeness, int], Likeness]] = {
    "ReduceSum": likeness.total,
    "ReduceMean": likeness.mean,
    "ReduceSumSquare": lambda x, count: likeness.total(likeness.square(x), count),
    "ReduceL2": lambda x, count: likeness.root(likeness.total(likeness.square(x), count)),
}
# Their converters add no constant that float32 rounds, so the reference gives their float64 result.
_AT_IMPORT = {
    *_CHOOSING, *_TESTING, *_ELEMENTWISE, *_REDUCING, "Pow", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Floor",
    "Ceil", "Round", "Sign", "Mod", "Sum", "ReduceProd", "CumSum", "MatMul", "Einsum",
}  # fmt: skip

_REMEDY = "npusim has no float64 arithmetic, so export this part of the model in float32"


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
        self._likeness: dict[Value, Likeness] = {}
        self._values: dict[Value, Array] = {}  # of those that are known at import

    def __contains__(self, value: Value | None) -> bool:
        return value in self._likeness

    def moved(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self._likeness |= {to: self._likeness[x] for x, to in zip(old, new) if x in self}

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
        if op in ("Shape", "Size"):
            return converter.apply(self._b, inputs, read)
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
        require(op in _AT_IMPORT or op == "Range", f"this op is not supported on float64; {_REMEDY}")
        floats = [x for x in given if x.type.is_float]
        require(op == "Pow" or all(x in self for x in floats), "it mixes float64 with another float type")
        if op == "Range":
            return [self._range(*(self._known(x).item() for x in given))]
        wide = op not in _TESTING and (op != "Pow" or given[0] in self)
        if all(map(self._is_known, given)):
            return self._evaluated(converter, inputs, read, wide)
        results = converter.apply(self._b, inputs, read)
        if not wide:
            exact = all(self._likeness[x].exact for x in given if x in self)
            require(exact, f"its result may depend on the last digits of a float64; {_REMEDY}")
            return results
        for result in filter(None, results):
            found = self._result(op, given, read, result)
            require(
                found.nearest or found.error < inf,
                f"in float32 it could cancel, overflow or underflow; {_REMEDY}",
            )
            self._likeness.setdefault(result, found)  # it may be one of the inputs
        return results

    def _is_known(self, x: Value) -> bool:
        return x in self._values if x in self else not self._b.varies(x)

    def _known(self, x: Value) -> Array:
        if x not in self:
            return self._b.known(x, "input")
        require(x in self._values, f"it needs the values of a float64 input at import; {_REMEDY}")
        return self._values[x]

    def _hold(self, values: Array) -> Value:
        value = self._table(values, F32)
        self._values[value], self._likeness[value] = values, likeness.of_values(values)
        return value

    def _table(self, values: Array, dtype: DType) -> Value:
        with np.errstate(over="ignore"):
            return self._b.table(values, dtype)

    def _range(self, first: float, stop: float, step: float) -> Value:
        size = range_size(first, stop, step)
        self._b.reserve(size)
        return self._hold(first + np.arange(size, dtype=np.float64) * step)

    def _widened(self, x: Value) -> Value:
        if x in self:
            return x
        if self._is_known(x):
            return self._hold(self._known(x).astype(np.float64))
        value = self._b.cast(x, to=F32)  # also from f32, since a stand-in is a value of its own
        self._likeness[value] = likeness.of_dtype(x.dtype)
        return value

    def _narrowed(self, x: Value, to: DType) -> Value:
        if x in self._values:
            return self._evaluated(CONVERTERS["", "Cast"], [x], {"to": to}, wide=False)[0]
        require(
            self._likeness[x].casts_to(to),
            f"the digits that float64 has over float32 could show in its {to} result; {_REMEDY}",
        )
        return self._b.cast(x, to=F32) if to is F32 else cast(self._b, x, to=to)

    def _evaluated(
        self, converter: Converter, inputs: _Inputs, attributes: dict[str, Any], wide: bool
    ) -> list[Value]:
        """Converts a node apart, and runs it on the reference, which holds every float as float64."""
        b, apart = self._b, NodeBuilder(self._b.tensors)
        arrays = {str(at): self._values[x] for at, x in enumerate(inputs) if x and x in self}
        operands = [
            x and (apart.input(str(at), x.shape) if x in self else apart.constant(self._known(x)))
            for at, x in enumerate(inputs)
        ]
        with apart.node("node", (), b.opset, b.outputs):
            results = list(filter(None, converter.apply(apart, operands, attributes)))
        b.reserve(sum(x.type.size for op in apart.ops for x in op.results))
        found = evaluate(apart.build({str(at): x for at, x in enumerate(results)}), arrays).values()
        return [
            self._hold(data) if wide else self._table(data, x.dtype)
            for x, data in zip(results, map(np.asarray, found))
        ]

    def _result(
        self, op: str, inputs: Sequence[Value], attributes: Mapping[str, Any], result: Value
    ) -> Likeness:
        parts = [self._likeness[x] for x in inputs if x in self]
        if op in _CHOOSING:
            bounds = [x for x in attributes.values() if isinstance(x, float)]  # of an old Clip
            return likeness.chosen([*parts, *(likeness.of_values(np.array(x)) for x in bounds)])
        if op == "Mul" and inputs[0] is inputs[1]:
            return likeness.square(parts[0])
        if op in _ELEMENTWISE:
            return _ELEMENTWISE[op](*parts)
        if op in _REDUCING:
            return _REDUCING[op](parts[0], inputs[0].type.size // max(result.type.size, 1))
        if op == "Pow" and inputs[1].type.size == 1 and self._is_known(inputs[1]):
            exponent = self._known(inputs[1]).astype(np.float64)
            if likeness.of_values(exponent).exact:
                return likeness.power(parts[0], exponent.item())
        raise NpusimError(f"on float64 it is only supported where it depends on no input's values; {_REMEDY}")
