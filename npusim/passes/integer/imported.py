"""Brings a model that came quantised into the form that an NPU's toolchain gives it, before it becomes integer."""

from math import inf
from typing import NamedTuple

from npusim.ir import F32, I8, I16, I32, U8, U16, Builder, Op, Value, decomposition
from npusim.ir.rewrite import Match, constant, either, number, op, rule
from npusim.ir.traits import is_composite, only_chooses
from npusim.passes.base import Context
from npusim.passes.integer.linear import codes_of, sums_elements
from npusim.passes.integer.tables import function_of, works_by_element
from npusim.passes.simplify import absorbed, pads_image

_SIGNED = {U8: I8, U16: I16}


def takes_fixed_point(context: Context) -> bool:
    """A quantised model keeps its float arithmetic, and so its bits, only where the target's is the same."""
    types = context.target.types
    return bool(context.options.static) or types.requantise != "float" or not types.has(F32)


def _is_code(m: Match) -> bool:
    to, zero = m.root.result.dtype, m.get("zero")
    if not (to.is_integer and 8 <= to.bits <= 16):
        return False
    point = number(zero) if zero else 0
    return point is not None and to.range[0] <= point <= to.range[1] and point == int(point)


_STEPS = op("round", op("rescale", shared=True).named("steps"))


@rule(op("cast", either(op("add", _STEPS, constant("zero")), _STEPS)).given(_is_code))
def find_quantiser(b: Builder, m: Match) -> Value:
    """An operator on codes rounds its scaled sums itself, which is a quantiser with a step of 1."""
    zero = b.scalar(int(m.number("zero")), m.root.result.dtype)
    return b.quantize_linear(m["steps"], b.scalar(1, F32), zero)


def _lowered(b: Builder, zero: Value) -> Value:
    return b.cast(b.sub(b.cast(zero, to=I32), 1 << zero.dtype.bits - 1), to=_SIGNED[zero.dtype])


def _quantiser_of(codes: Value) -> Op | None:
    """If its parameters are constants."""
    made = codes.producer
    if not (made and made.kind == "quantize_linear" and made.operands[0].shape == made.result.shape):
        return None
    return made if all(x.recipe for x in made.operands[1:]) else None


def _route(codes: Value) -> list[Op]:
    """A quantiser, and then the ops that only move or pick its codes on their way here. Empty if there is none."""
    moves: list[Op] = []
    while (made := codes.producer) and len(made.operands) == 1 and only_chooses(made):
        moves.append(made)
        codes = made.operands[0]
    quantiser = _quantiser_of(codes)
    return [quantiser, *reversed(moves)] if quantiser else []


def _reads_unsigned(reader: Op) -> bool:
    codes = reader.operands[0]
    return codes.dtype in _SIGNED and all(x.recipe for x in reader.operands[2:3]) and bool(_route(codes))


@rule(op(("dequantize_linear", "conv_integer", "matmul_integer")).where(_reads_unsigned))
def signed_codes(b: Builder, m: Match) -> Value:
    """Codes that stay inside the network are made signed, as products take them, so that no op has to shift them."""
    codes, second, *rest = m.root.operands
    made, *moves = _route(codes)
    x, scale, point = made.operands
    signed = b.emit(
        made.kind, (x, scale, _lowered(b, point)), {}, name=made.name, sources=made.sources
    ).result
    for move in moves:
        signed = b.emit(move.kind, (signed,), move.attrs, name=move.name, sources=move.sources).result
    zero = _lowered(b, rest[0] if rest else b.scalar(0, codes.dtype))
    return b.emit(m.root.kind, (signed, second, zero, *rest[1:]), m.root.attrs).result


class _RoundTrip(NamedTuple):
    """A tensor that is quantised, and at once decoded with the same step and zero point."""

    x: Value
    step: Value
    point: Value

    @staticmethod
    def of(decoded: Value) -> "_RoundTrip | None":
        reader = decoded.producer
        if not (
            reader and reader.kind == "dequantize_linear" and (made := _quantiser_of(reader.operands[0]))
        ):
            return None
        trip, (step, *point) = _RoundTrip(*made.operands), map(number, reader.operands[1:])
        same = (step, *(point or [0])) == (number(trip.step), number(trip.point))
        usable = step is not None and 0 < step < inf and None not in point
        return trip if same and usable and trip.x.type == decoded.type else None


def _padding(decoded: Value) -> Op | None:
    concat = (trip := _RoundTrip.of(decoded)) and trip.x.producer
    return concat if concat and concat.kind == "concat" and pads_image(concat) else None


@rule(op("conv", "x", "w").given(lambda m: _padding(m["x"])))
def absorb_coded_padding(b: Builder, m: Match) -> Value:
    """Zero has a code of its own, so padding may as well follow the quantiser, as a part of the convolution."""
    trip, concat = _RoundTrip.of(m["x"]), _padding(m["x"])
    assert trip and concat
    image, attrs = absorbed(b, concat, m.root)
    decoded = b.dequantize_linear(b.quantize_linear(image, *trip[1:]), *trip[1:])
    return b.emit("conv", (decoded, m["w"]), attrs).result


def _averages_codes(op: Op) -> bool:
    """Whether an op is a composite that sums windows of codes, as an average pool does."""
    on_codes = is_composite(op) and "window" in op.attrs and codes_of(op.operands[0]) is not None
    return on_codes and any(map(sums_elements, decomposition(op).ops))


@rule(op("quantize_linear", op(None).where(_averages_codes).named("pooled"), "scale", "zero"))
def open_average(b: Builder, m: Match) -> Value:
    """Its steps have an integer form."""
    (pooled,) = b.inline(decomposition(m.op("pooled")), m.op("pooled").operands)
    return b.quantize_linear(pooled, m["scale"], m["zero"])


def _sources(x: Value) -> list[Value]:
    """The decoded tensors that `x` is a function of, nearest first."""
    trip = _RoundTrip.of(x)
    function = function_of(trip.x if trip else x)
    return [*([x] if codes_of(x) else []), *([function.source] if function else [])]


def _continues_function(m: Match) -> bool:
    """Whether `inner` is a function of some codes, and so is all else that the last op reads."""
    trip = _RoundTrip.of(m["inner"])
    function = trip and function_of(trip.x)
    others = [x for x in m.op("last").operands if not x.recipe]
    return bool(function and m["inner"].dtype is F32 and all(function.source in _sources(x) for x in others))


_INNER = op("dequantize_linear").named("inner")
_LAST = either(op(None, _INNER), op(None, _INNER, "other"), op(None, "other", _INNER)).where(works_by_element)


@rule(op("quantize_linear", _LAST.named("last"), "scale", "zero").given(_continues_function))
def join_functions(b: Builder, m: Match) -> Value:
    """A quantiser within a function of one tensor, as in `x * sigmoid(x)`, becomes a step of one table."""
    trip, last = _RoundTrip.of(m["inner"]), m.op("last")
    assert trip
    low, high = (end - int(number(trip.point) or 0) for end in trip.point.dtype.range)
    rounded = b.mul(b.min(b.max(b.round(b.div(trip.x, trip.step)), low), high), trip.step)
    operands = [rounded if x is m["inner"] else x for x in last.operands]
    y = b.emit(last.kind, operands, last.attrs, name=last.name, sources=last.sources).result
    return b.quantize_linear(y, m["scale"], m["zero"])


FOR_FIXED_POINT = (find_quantiser, signed_codes, open_average)
