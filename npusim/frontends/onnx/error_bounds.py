"""Bounds the error of a float32 tensor (ours) that stands in for a float64 one (theirs), for any inputs."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from math import inf, log1p, log2

import ml_dtypes
import numpy as np

from npusim.errors import NpusimError
from npusim.ir import BF16, F16, F32, I64, Array, DType, Graph, Op, decomposition, interpret, require
from npusim.ir.traits import is_composite, is_exact, only_moves
from npusim.ops.reference import constant_data, round_to

REMEDY = "npusim has no float64 arithmetic, so export this part of the model in float32"

_ROUNDING = 2.0**-24 * (1 + 2.0**-20)  # one in each of the two types
_LEAST_NORMAL, _GREATEST = -126, 127  # powers of two between which float32 rounds no worse than that


@dataclass(frozen=True)
class Bound:
    error: float
    """Bounds `|log(ours / theirs)|`, which products and powers add up exactly. It is inf if nothing does."""
    nearest: bool
    """Whether ours is just what a cast of theirs to float32 gives."""
    low: float
    high: float
    """Every finite magnitude but 0 lies between these powers of two."""
    signed: bool
    number: float | None = None
    """Its value, if it is one number that float32 holds."""

    @property
    def exact(self) -> bool:
        return not self.error

    def casts_to(self, dtype: DType) -> bool:
        """Whether a cast gives the same as one of theirs, or in a half type at worst the next number."""
        if dtype in (F16, BF16):
            return self.nearest or self.error <= log1p(float(ml_dtypes.finfo(dtype.numpy).eps) / 2)
        return self.nearest if dtype is F32 else self.exact


def of_dtype(dtype: DType) -> Bound:
    """Any tensor of this type, once it is cast."""
    least, greatest = dtype.range
    smallest = float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal) if dtype.is_float else 1
    error = 0 if dtype.is_float or dtype.bits <= 16 else _ROUNDING
    # An i64 may round twice on its way through float64.
    return Bound(error, dtype is not I64, log2(smallest), log2(greatest + 1), least < 0)


def of_values(values: Array) -> Bound:
    powers = np.log2(np.abs(values[np.isfinite(values) & (values != 0)]))
    low, high = (float(powers.min()), float(powers.max())) if powers.size else (0, 0)
    same = Bound(0, True, low, high, bool((values < 0).any()))
    if not np.array_equal(round_to(values, F32), values, equal_nan=True):
        return _rounded(same)
    return replace(same, number=values.item() if values.size == 1 else None)


def _rounded(real: Bound, times: int = 1) -> Bound:
    """What becomes of a result in real arithmetic when it is computed with this many roundings."""
    in_range = real.low >= _LEAST_NORMAL and real.high <= _GREATEST
    error = real.error + times * _ROUNDING if in_range else inf
    # float64 has over twice the digits, so one + - * / or sqrt rounds through it as it does directly.
    return replace(real, error=error, nearest=real.exact and times == 1)


def _chosen(parts: Sequence[Bound]) -> Bound:
    """Elements picked from several tensors. Rounding keeps their order, so it may be by size."""
    error, nearest, low, high, signed, _ = zip(*map(astuple, parts))
    return Bound(max(error), all(nearest), min(low), max(high), any(signed))


def _total(terms: Bound, count: int) -> Bound:
    """A sum in any order."""
    real = replace(terms, high=terms.high + log2(max(count, 1)), number=None)
    if terms.signed:  # what is left after cancelling may be one last digit, or nothing but earlier errors
        real = replace(real, low=terms.low - 24, error=0 if terms.exact and count == 2 else inf)
    return _rounded(real, count - 1) if count > 1 else terms


def _product(x: Bound, y: Bound) -> Bound:
    return _rounded(Bound(x.error + y.error, False, x.low + y.low, x.high + y.high, x.signed or y.signed))


def _raised(x: Bound, exponent: float) -> Bound:
    low, high = sorted((x.low * exponent, x.high * exponent))
    error = x.error * abs(exponent) if x.error < inf else inf
    return Bound(error, False, low, high, x.signed and exponent % 2 == 1)


def propagate(graph: Graph, inputs: Sequence[Bound]) -> tuple[Bound, ...]:
    """The bound of each output. An op for which nothing can be proved is refused."""
    return interpret(graph, inputs, _step, lambda x: of_values(np.asarray(constant_data(x), np.float64)))


def _step(op: Op, operands: list[Bound]) -> Sequence[Bound]:
    if is_composite(op):
        return propagate(decomposition(op), operands)
    floats = [bound for x, bound in zip(op.operands, operands) if x.type.is_float]
    if not (floats and op.results[0].type.is_float):
        require(
            all(x.exact for x in floats), f"its result may depend on the last digits of a float64; {REMEDY}"
        )
        return [of_dtype(x.dtype) for x in op.results]
    match op.attrs.get("kind", op.kind), *floats:
        case (kind, *_) if kind in ("max", "min", "select", "cast") or (only_moves(op) and is_exact(op)):
            return [floats[0] if len(floats) == 1 else _chosen(floats)]
        case "neg" | "abs", x:
            return [replace(x, signed=op.kind == "neg", number=None)]
        case "add" | "sub", x, y:
            return [_total(_chosen([x, replace(y, signed=y.signed or op.kind == "sub")]), 2)]
        case "sum", x if op.kind == "reduce":
            return [_total(x, op.operands[0].shape[op.attrs["axis"]])]
        case "mul", x, y:
            return [replace(_product(x, y), signed=(x.signed or y.signed) and len(set(op.operands)) > 1)]
        case "div", x, y:
            return [_product(x, _raised(y, -1))]
        case "sqrt", x:
            return [_rounded(_raised(x, 0.5))]
        case "pow", x, Bound(number=float(exponent)):
            return [_rounded(_raised(x, exponent), 2)]  # it may be off by a whole last place
    raise NpusimError(f"on float64 it is only supported where it depends on no input's values; {REMEDY}")
