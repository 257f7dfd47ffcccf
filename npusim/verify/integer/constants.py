"""Finds the rounded form in which a quantised region holds each constant of the source."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from npusim.ir import Array, Op, Shape, Value, definition
from npusim.ir.walk import cone
from npusim.ops.bounds import real
from npusim.quant import Quantised
from npusim.verify.graphs import run
from npusim.verify.measure import HUGE, rms, sketch
from npusim.verify.params import is_code
from npusim.verify.rounding import groupings, is_dequantised, is_groupwise_rounding, is_rounding
from npusim.verify.weights import coarsest

HALF_STEP = 1.02 / 254  # of 8-bit codes, as a part of the largest value
_PARAMETERS = ("scale", "scales", "shift", "x_shift", "zero", "x_zero", "w_zero")


@dataclass(frozen=True, eq=False)
class Stored:
    """A constant of the lowering: real numbers, or codes with any zero point that is known taken off."""

    value: Value
    reader: Op

    @staticmethod
    def among(op: Op, varying: Container[Value]) -> Iterator["Stored"]:
        """The operands that could stand for constants of the source. Those that describe codes cannot."""
        count = len(op.operands)
        describing = definition(op.kind).places(count, *_PARAMETERS)
        for x in (op.operands[place] for place in range(count) if place not in describing):
            if x not in varying and (is_code(x) or x.type.is_float or x.type.quantised):
                yield Stored(x, op)

    @property
    def is_codes(self) -> bool:
        return is_code(self.value)

    def array(self) -> Array:
        x, op = self.value, self.reader
        data = constant_array(x)
        for place in definition(op.kind).places(len(op.operands), "w_zero") if x in op.operands[1:2] else ():
            zero = constant_array(op.operands[place])
            data = data - (zero.reshape(-1, *[1] * (x.rank - 1)) if "strides" in op.attrs else zero)
        return data


@dataclass(frozen=True, eq=False)
class Rounded:
    """A constant of the source as the lowering has it."""

    values: Array
    uncertainty: Array
    """How far off its scales may be, relatively, if they had to be fitted."""
    stored: Stored
    error: float = 0.0


def constant_array(x: Value) -> Array:
    return real(run(cone([x]), {})[0]).astype(np.float64, copy=False)


def rounded_form(weights: Array, candidates: Sequence[Stored]) -> Rounded | None:
    """The first candidate that is a rounding of the weights, in any layout and with any factor for each channel."""
    if not weights.size or not (np.abs(weights).max() < HUGE):
        return None
    arrays = [(stored, stored.array()) for stored in candidates]
    forms = [(stored, x) for stored, data in arrays for x in _layouts(data, weights)]
    with np.errstate(all="ignore"):
        near = [(np.abs(x - weights).max(), x, stored) for stored, x in forms if not stored.is_codes]
        for error, x, stored in sorted(near, key=lambda each: np.nan_to_num(each[0], nan=np.inf)):
            if error <= HALF_STEP * np.abs(weights).max() or _is_quantisation(x, weights, stored):
                return Rounded(x, np.zeros(()), stored)
        best, least = None, np.inf
        for stored, x in forms:
            for axes in groupings(weights.shape):
                found, exact = _scaled(x, weights, axes, stored)
                if exact:
                    return found
                # More scales always fit a little better, so they must fit clearly better.
                if found and (error := rms(found.values - weights)) < 0.8 * least:
                    best, least = found, error
    return best


def _layouts(data: Array, weights: Array) -> list[Array]:
    """The two orders of axes in which the sizes of the elements are most like those of the weights."""
    data, shape = data.squeeze(), weights.squeeze().shape
    orders = permutations(range(data.ndim)) if data.ndim <= 5 else ()
    turned = [x for order in orders if (x := data.transpose(order)).shape == shape] or [data]
    if turned[1:]:
        sizes = np.abs(sketch(weights))
        turned.sort(key=lambda x: -np.abs(sketch(x)) @ sizes / (np.linalg.norm(sketch(x)) or 1))
    return [x.reshape(weights.shape) for x in turned[:2]]


def _is_quantisation(values: Array, weights: Array, stored: Stored) -> bool:
    """For real numbers that are further from the weights than the nearest of 256 codes would be."""
    recipe = stored.value.recipe
    if recipe and isinstance(packed := coarsest(recipe).read(), Quantised):
        shaped = (x for x in (weights, weights.T) if x.shape == packed.shape)
        return any(is_groupwise_rounding(packed, x) for x in shaped) and rms(values - weights) < rms(weights)
    return is_dequantised(values, weights)


def _scaled(data: Array, weights: Array, axes: Shape, stored: Stored) -> tuple[Rounded | None, bool]:
    """The data times a factor for each group, and whether each is then the nearest code. The factor may be a
    scale, or a batch norm that was folded in."""

    def total(x: Array) -> Array:
        return np.asarray(x.sum(axes, keepdims=True))

    def peak(x: Array) -> Array:
        return np.asarray(np.abs(x).max(axes, keepdims=True))

    for codes in _centred(data, weights, axes, stored):
        norm = np.sqrt(total(codes * codes))
        # A factor that turns the weights into the codes is unbiased even where most codes are 0.
        fitted = np.nan_to_num(total(weights * weights) / total(weights * codes), posinf=0, neginf=0)
        # Most quantisers give the largest weight the largest code, which tells the scale exactly.
        usual = np.nan_to_num(np.copysign(peak(weights) / peak(codes), fitted), posinf=0, neginf=0)
        step = np.ones(()) if stored.is_codes else 2 * HALF_STEP * np.abs(codes).max()
        exact = peak(codes * usual - weights) <= 0.501 * np.abs(usual) * step
        factor = np.where(exact, usual, fitted)
        uncertainty = np.where(norm > 0, np.minimum(step / norm, 1), 0)
        # A group of weights far smaller than the others may be all zeros, and then has no scale.
        lost, errors = norm == 0, codes * factor - weights
        steps = np.abs(factor) * step * (1 + 2 * uncertainty * peak(codes) / step)
        if (
            np.any(lost & (peak(weights) > 2 * HALF_STEP * np.abs(weights).max()))
            or rms(errors) > rms(weights) / 2
        ):
            continue
        if is_rounding(np.where(lost, 0, errors), steps, weights, axes):
            return Rounded(codes * factor, uncertainty, stored), bool(exact.all())
    return None, False


def _centred(data: Array, weights: Array, axes: Shape, stored: Stored) -> Iterator[Array]:
    """The data, and then codes less the one zero point that suits them best."""
    yield data
    if stored.is_codes and len(axes) == weights.ndim and weights.std():
        slope = np.mean(data * (weights - weights.mean())) / weights.var()
        if zero := np.rint(data.mean() - slope * weights.mean()):
            yield data - zero
