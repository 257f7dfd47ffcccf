"""The scale and zero point with which integer codes stand for real numbers."""

from dataclasses import dataclass

import numpy as np

from npusim.ir import Array, Builder, DType, Graph, Value, decomposition, definition
from npusim.ir.traits import is_view, only_presents
from npusim.ops.bounds import real

_LEAST_FITTED = 8  # unsaturated codes from which a scale can be told


def is_code(value: Value) -> bool:
    return isinstance(dtype := value.type.element, DType) and dtype.is_integer and dtype.bits <= 16


@dataclass(frozen=True, eq=False)
class QuantParams:
    """A code stands for `(code - zero) * scale`. Both broadcast against the codes."""

    scale: Array
    zero: Array
    dtype: DType
    uncertainty: float = 0.0
    """How far off the scale may be, relatively. It is 0 unless the scale was fitted to values."""

    @staticmethod
    def of(scale: float, zero: int, dtype: DType, uncertainty: float = 0.0) -> "QuantParams":
        return QuantParams(np.array(scale, float), np.array(zero, float), dtype, uncertainty)

    @staticmethod
    def spanning(low: float, high: float, dtype: DType) -> "QuantParams":
        """Those that spread a range, with 0 included, over all codes."""
        (least, greatest), low, high = dtype.range, min(low, 0), max(high, 0)
        scale = (high - low) / (greatest - least) or 1.0
        return QuantParams.of(scale, round(least - low / scale), dtype)

    def steps(self, values: Array) -> Array:
        """The codes of real numbers, saturated but not rounded."""
        with np.errstate(all="ignore"):
            return np.asarray(np.clip(values / self.scale + self.zero, *self.dtype.range))

    def decode(self, codes: Array) -> Array:
        return np.asarray((codes - self.zero) * self.scale)

    def rounded(self, values: Array) -> Array:
        return self.decode(np.rint(self.steps(values)))

    @property
    def span(self) -> tuple[float, float]:
        """The least and the greatest number that a code can stand for."""
        ends = np.stack([self.decode(np.array(end)) for end in self.dtype.range])
        return float(ends.min()), float(ends.max())

    def constants(self, b: Builder) -> tuple[Value, Value]:
        zero = np.asarray(np.clip(self.zero, *self.dtype.range)).astype(self.dtype.numpy)
        return b.constant(np.asarray(self.scale, np.float32)), b.constant(zero)

    def equals(self, other: "QuantParams") -> bool:
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero, other.zero)

    def __str__(self) -> str:
        if self.scale.size > 1 or self.zero.size > 1:
            return f"scales of {self.scale.min():.4g} to {self.scale.max():.4g}"
        return f"the scale {self.scale.item():.4g} and the zero point {self.zero.item():.0f}"


def operand_params(codes: Value, scale: Value, zero: Value | None = None) -> QuantParams | None:
    """Those of a quantiser or a dequantiser, if they are constants."""
    if not (scale.recipe and (zero is None or zero.recipe)):
        return None
    point = real(zero.recipe.array()) if zero and zero.recipe else np.zeros(())
    return QuantParams(real(scale.recipe.array()).astype(float), point.astype(float), codes.dtype)


def stated_params(codes: Value, graph: Graph, past_views: bool = False) -> QuantParams | None:
    """What the model says of a tensor: by its quantiser, in its file, or by a dequantiser that reads it."""
    op, users = codes.producer, graph.users.get(codes, ())
    if op and op.kind == "quantize_linear":
        return operand_params(codes, *op.operands[1:])
    if (stated := graph.scales.get(codes.name)) and stated[0]:
        return QuantParams.of(*stated, codes.dtype)
    for user in users:
        if user.kind == "dequantize_linear" and user.operands[0] is codes:
            return operand_params(*user.operands)
    if past_views:
        onward = [op.operands[0]] if op and is_view(op) else [x.result for x in users if is_view(x)]
        while onward:
            x = onward.pop()
            if (found := stated_params(x, graph)) and found.scale.size == found.zero.size == 1:
                return found
            if op and x.producer and is_view(x.producer):
                onward.append(x.producer.operands[0])
            elif not op:
                onward += [user.result for user in graph.users.get(x, ()) if is_view(user)]
    return None


def is_read_two_ways(codes: Value, graph: Graph) -> bool:
    """Whether only dequantisers state what codes stand for, and they differ. So it is when `x` and `2 * x`
    have the same codes, and are made once."""
    if codes.producer and codes.producer.kind == "quantize_linear":
        return False
    readers = (op for op in graph.users.get(codes, ()) if op.kind == "dequantize_linear")
    stated = [
        params for op in readers if op.operands[0] is codes and (params := operand_params(*op.operands))
    ]
    return not all(params.equals(stated[0]) for params in stated)


def code_step(x: Value) -> Array | None:
    """What one code is worth in a tensor of codes, or in one that was dequantised and then only moved."""
    op = x.producer
    if is_code(x) or op is None:
        return np.ones(()) if is_code(x) else None
    if op.kind == "fused":
        return code_step(list(decomposition(op).outputs.values())[op.results.index(x)])
    if op.kind == "dequantize_linear" and (scale := op.operands[1].recipe):
        return np.abs(real(scale.array()))
    step = code_step(op.operands[0]) if only_presents(op) else None
    return step if step is None else np.asarray(step.max())


def _stated_zero(codes: Value) -> int | None:
    op = codes.producer
    places = definition(op.kind).places(len(op.operands), "zero") if op else ()
    zero = op.operands[places[0]].small() if op and places else None
    return int(zero.item()) if zero is not None and zero.size == 1 else None


def fitted_params(of: Value, codes: Array, values: Array) -> QuantParams | None:
    """Those under which codes come nearest to values. Codes at either end may be saturated, and have no say."""
    inner = (codes > codes.min(initial=0x10000)) & (codes < codes.max(initial=-0x10000)) & np.isfinite(values)
    y, x = codes[inner].astype(float), values[inner].astype(float)
    if x.size < _LEAST_FITTED or not np.ptp(y) or not (spread := np.sum((x - x.mean()) ** 2)):
        return None
    slope = (x - x.mean()) @ y / spread
    if (zero := _stated_zero(of)) is None:
        if (
            np.hypot(x.size**-0.5, x.mean() / np.sqrt(spread)) > 0.5
        ):  # too few values to tell it from the next
            return None
        zero = round(y.mean() - slope * x.mean())
    if not (slope := x @ (y - zero) / (x @ x)):
        return None
    # Rounding errors of equal values are equal, so each distinct one counts once.
    distinct = np.unique(x)
    return QuantParams.of(1 / slope, zero, of.dtype, 1 / np.linalg.norm(distinct * slope).item())
