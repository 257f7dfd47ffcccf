"""Float arithmetic on codes as a sum of scaled integer tensors, and that sum in fixed point."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import I16, I32, I64, Array, Builder, DType, Op, Value
from npusim.ops.fixed_point import Rounding, guard_bits
from npusim.ops.folding import is_zero
from npusim.ops.idioms import reduced
from npusim.passes.integer.lazy import Lazy

MAX_TERMS = 4
_TERM_LIMIT = 2.0**28  # so that all terms and an offset add up within i32


class Codes(NamedTuple):
    """An integer tensor that stands for `(values - zero) * scale`."""

    values: Value
    scale: Lazy
    zero: Value | None = None

    @property
    def per_tensor(self) -> bool:
        return prod(self.scale.shape) == 1 and (self.zero is None or self.zero.type.size == 1)

    @property
    def reach(self) -> int:
        """The most that a code can differ from the zero point."""
        low, high = self.values.dtype.range
        return int(high - low if self.zero else max(-low, high))

    def centred(self, b: Builder) -> Value:
        wide = b.convert(self.values, I32)
        return b.sub(wide, b.convert(self.zero, I32)) if self.zero else wide


def codes_of(x: Value) -> Codes | None:
    """The codes that a float tensor was made from, with constant parameters."""
    if x.producer is None or not x.type.is_float or x.producer.kind not in ("dequantize_linear", "cast"):
        return None
    values, *parameters = x.producer.operands
    if not (values.dtype.is_integer and 8 <= values.dtype.bits <= 16 and values.shape == x.shape):
        return None
    if not all(parameter.recipe for parameter in parameters):
        return None
    zeros = [zero for zero in parameters[1:] if not is_zero(zero)]
    return Codes(values, Lazy.of(parameters[0] if parameters else 1), *zeros)


@dataclass(frozen=True)
class Term:
    """An integer tensor, less a zero point, times a scale."""

    make: Callable[[Builder], Value]
    scale: Lazy
    codes: Codes | None = None
    """What `make` gives, if it gives codes as they are."""
    reduces: bool = False


@dataclass(frozen=True)
class Linear:
    terms: tuple[Term, ...]
    offset: Lazy | None = None
    takes_bias: bool = False
    """Whether it is the sums of a product, whose steps are fine enough to hold an offset."""
    biased: bool = True
    """Whether the offset, if any, is such a bias."""

    def times(self, factor: Lazy) -> "Linear":
        terms = tuple(replace(term, scale=term.scale * factor) for term in self.terms)
        return Linear(terms, self.offset and self.offset * factor, biased=self.biased)

    def plus(self, other: "Linear") -> "Linear":
        offsets = [x.offset for x in (self, other) if x.offset]
        offset = reduce(Lazy.__add__, offsets) if offsets else None
        bias = any(x.takes_bias and not y.terms for x, y in ((self, other), (other, self)))
        return Linear(self.terms + other.terms, offset, bias, bias)


def linear_form(x: Value, depth: int = 32) -> Linear | None:
    """`x` as a sum of scaled integer tensors and a constant, if the ops that make it amount to that."""
    if x.recipe is not None:
        return Linear((), Lazy.of(x)) if x.type.is_float else None
    if codes := codes_of(x):
        return Linear((Term(lambda b: codes.values, codes.scale, codes),))
    op = x.producer
    if op is None or op.host or not depth or op.kind not in _FORMS or not x.type.is_float:
        return None
    form = _FORMS[op.kind](op, lambda operand: linear_form(operand, depth - 1))
    return form if form and len(form.terms) <= MAX_TERMS else None


_Inner = Callable[[Value], Linear | None]


def _sums(op: Op, inner: _Inner) -> Linear | None:
    sums, *scales = op.operands
    if not all(scale.recipe for scale in scales):
        return None
    return Linear((Term(lambda b: sums, reduce(Lazy.__mul__, map(Lazy.of, scales))),), takes_bias=True)


def _sum(op: Op, inner: _Inner) -> Linear | None:
    if not ((x := inner(op.operands[0])) and (y := inner(op.operands[1]))):
        return None
    return x.plus(y if op.kind == "add" else y.times(Lazy.of(-1)))


def _negation(op: Op, inner: _Inner) -> Linear | None:
    return (x := inner(op.operands[0])) and x.times(Lazy.of(-1))


def _product(op: Op, inner: _Inner) -> Linear | None:
    for x, factor in (op.operands, op.operands[::-1]):
        if factor.recipe:
            return (form := inner(x)) and form.times(Lazy.of(factor))
    left, right = map(codes_of, op.operands)
    if not (left and right) or left.reach * right.reach > I32.range[1]:
        return None
    return Linear((Term(lambda b: b.mul(left.centred(b), right.centred(b)), left.scale * right.scale),))


def _quotient(op: Op, inner: _Inner) -> Linear | None:
    x, divisor = op.operands
    if divisor.recipe:
        return (form := inner(x)) and form.times(Lazy.of(1) / divisor)
    top, bottom = map(codes_of, op.operands)
    if not (top and bottom):
        return None
    places = 31 - top.reach.bit_length()
    scale = top.scale / bottom.scale / 2**places
    return Linear((Term(lambda b: b.div(b.shift_left(top.centred(b), places), bottom.centred(b)), scale),))


def _total(op: Op, inner: _Inner) -> Linear | None:
    x, attrs = op.operands[0], op.attrs
    codes = codes_of(x)
    if not (codes and codes.per_tensor and sums_elements(op)):
        return None
    count = prod(attrs["window"]) if "window" in attrs else x.type.size // max(op.result.type.size, 1)
    if count * codes.reach > I32.range[1]:
        return None
    if op.kind == "mean":
        term = Term(lambda b: reduced(b, codes.centred(b), "sum", attrs["axes"]), codes.scale / count)
    else:
        term = Term(lambda b: b.emit(op.kind, [codes.centred(b)], attrs).result, codes.scale)
    return Linear((replace(term, reduces=True),))


def sums_elements(op: Op) -> bool:
    whole = not (op.attrs.get("raw") or op.attrs.get("resume"))
    return _FORMS.get(op.kind) is _total and op.attrs.get("kind", "sum") == "sum" and whole


_FORMS: dict[str, Callable[[Op, _Inner], Linear | None]] = {
    "rescale": _sums,
    "add": _sum,
    "sub": _sum,
    "neg": _negation,
    "mul": _product,
    "div": _quotient,
    "mean": _total,
    "reduce": _total,
    "pool": _total,
}


def requantised(b: Builder, form: Linear, scale: Lazy, zero: Value, rounding: Rounding, name: str) -> Value:
    """The codes of a linear form, at a scale and a zero point."""
    if len(form.terms) == 1 and (form.biased or not form.offset):
        (term,) = form.terms
        x, ratio = term.codes.centred(b) if term.codes else term.make(b), term.scale / scale
        if form.offset:
            bias = _bias(form.offset / term.scale, ratio, x.dtype, zero.dtype, name)
            x = b.add(x, bias.constant(b, x.dtype, f"{name}.bias"))
        return b.requantize(x, *_multiplier(b, ratio, x.dtype, name), zero, rounding=rounding)

    # Terms of different scales meet in steps that are finer than the result's, and round to it once.
    step = scale / 2 ** guard_bits(zero.dtype)
    parts, offsets = [], [form.offset / step] if form.offset else []
    for term in form.terms:
        x, ratio = term.make(b), term.scale / step
        if term.codes:  # a step of the term beyond this limit saturates the result anyway
            ratio = clipped(ratio, _TERM_LIMIT / 2**x.dtype.bits)
            offsets += [ratio * term.codes.zero * -1] if term.codes.zero else []
        parts.append(b.apply_scale(x, *_multiplier(b, ratio, x.dtype, name), rounding=rounding))
    if offsets:
        parts.append(clipped(reduce(Lazy.__add__, offsets), 3 * _TERM_LIMIT).constant(b, I32, f"{name}.bias"))
    return b.requantize(reduce(b.add, parts), *(step / scale).fixed_point(b, name), zero, rounding=rounding)


def clipped(x: Lazy, limit: float) -> Lazy:
    return Lazy(lambda values: np.clip(values, -limit, limit), x)


def _multiplier(b: Builder, ratio: Lazy, of: DType, name: str) -> tuple[Value, Value]:
    """A wide accumulator leaves 16 bits of a 64-bit product for its multiplier."""
    return ratio.fixed_point(b, name, I16.bits if of is I64 else I32.bits)


def bias_limit(accumulator: DType) -> float:
    """Half of what an accumulator holds. A wide one has 48 bits."""
    return 2.0 ** (46 if accumulator is I64 else 30)


def _bias(steps: Lazy, ratio: Lazy, accumulator: DType, codes: DType, name: str) -> Lazy:
    limit = bias_limit(accumulator)

    def fitted(steps: Array, ratio: Array) -> Array:
        steps = np.where(ratio == 0, 0, steps)
        # A bias may be cut short where even then it saturates every code.
        if np.any((np.abs(steps) > limit) & (np.abs(ratio) * limit < 4 << codes.bits)):
            raise NpusimError(
                f"the bias of '{name}' does not fit {accumulator} at the scales of its input and its weights; "
                "quantise the float model with --activations int8:static, which leaves room for it"
            )
        return np.clip(steps, -limit, limit)

    return Lazy(fitted, steps, ratio)
