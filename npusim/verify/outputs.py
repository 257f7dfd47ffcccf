"""Looks for the cause of outputs that are far off although every region has passed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npusim.ir import BF16, F16, Data, Graph, Op, decomposition, interpret
from npusim.ir.recipes import Cast
from npusim.ir.traits import is_composite, is_matrix
from npusim.ops.bounds import real, roundoff
from npusim.ops.reference import constant_data, evaluate_op, round_to
from npusim.verify.graphs import Held, rounded_step, run
from npusim.verify.measure import HUGE, relative_error, rms_error
from npusim.verify.sampled import Sampler, Spread

RUINED = 0.25  # an output with an error of this size is of no use
UNSTABLE = 2.0**-7  # an error of this size needs a declared loss to explain it
_ERASED = 0.1  # a half type must cost less than a hundredth of this


@dataclass(frozen=True)
class BadCast:
    op: Op
    reason: str
    error: float


def is_far(got: Sequence[Data], want: Sequence[Data], limit: float = RUINED) -> bool:
    return any(relative_error(x, y) > limit for x, y in zip(got, want))


def is_beyond_rounding(source: Graph, inputs: Held, outputs: Mapping[str, Data]) -> bool:
    """Whether outputs are further off than the source's own arithmetic could leave them."""
    sampler, given = Sampler(), [Spread.exactly(inputs[x]) for x in source.inputs.values()]
    spreads = interpret(source, given, sampler, Spread.of_constant)
    return any(
        spread.excess(real(outputs[name]), roundoff(sampler.held_in(x))[0]).any()
        for (name, x), spread in zip(source.outputs.items(), spreads)
    )


def bad_cast(lowered: Graph, inputs: Held, want: Sequence[Data]) -> BadCast | None:
    """The first half type that cannot hold its tensor, if the outputs are fine but for such types' range."""
    found: list[BadCast] = []

    def step(op: Op, operands: Sequence[Data], owner: Op | None = None) -> Sequence[Data]:
        if is_composite(op):
            return interpret(decomposition(op), operands, lambda x, y: step(x, y, owner or op), constant_data)
        operands = list(operands)
        for place, x in enumerate(op.operands):
            if isinstance(x.recipe, Cast) and x.dtype is F16:
                exact = real(x.recipe.source.array())
                # Other constants may be masks, which saturate without harm.
                if (is_matrix(op) or np.abs(exact).max(initial=0) < 1) and (
                    lost := list(_losses(owner or op, exact, "its weights"))
                ):
                    operands[place] = exact
                    found.extend(lost)
        results, result = evaluate_op(op, operands), op.results[0]
        dtype = F16 if op.attrs.get("acc") is F16 else result.type.element
        if dtype not in (F16, BF16):
            return results
        values = real(results[0])
        if op.kind == "cast" and op.operands[0].dtype.is_integer:
            found.extend(_merged(owner or op, op, values))
            return results
        found.extend(_losses(owner or op, values, "its values") if dtype is F16 else ())
        fraction, exponent = np.frexp(values)
        return np.ldexp(round_to(fraction, F16 if dtype is F16 else BF16), exponent), *results[1:]

    return None if is_far(run(lowered, inputs, step), want) else next(iter(found), None)


def _losses(op: Op, values: np.ndarray, what: str) -> Iterator[BadCast]:
    sizes = np.abs(values)
    peak, greatest = float(sizes.max(initial=0, where=sizes < HUGE)), F16.range[1]
    if np.isinf(round_to(np.array(peak), F16)):
        harm = f"overflows f16: {what} reach {peak:.4g}, and f16 ends at {greatest:.5g}"
    elif rms_error(round_to(values, F16), values) > _ERASED and peak < 1:
        harm = f"underflows f16: {what} reach only {peak:.4g}, and f16 has steps of {roundoff(F16)[1]:.2g}"
    else:
        return
    factor = -int(np.frexp(peak)[1]) + 14 * (peak > 1)
    yield BadCast(
        op, f"it {harm}. Keep it in f32 or bf16, or scale it by 2^{factor}", np.inf if peak > 1 else 1.0
    )


def _merged(owner: Op, cast: Op, values: np.ndarray) -> Iterator[BadCast]:
    dtype = cast.result.dtype
    held = round_to(values, dtype)
    if (held != values).any():
        at, exact = np.argmax(held != values), round(1 / roundoff(dtype)[0])
        reason = (
            f"it turns the integer {values.flat[at]:.0f} into {held.flat[at]:.0f}: {dtype} holds every integer only "
            f"up to {exact:,}, and these reach {np.abs(values).max():,.0f}. Keep them in i32"
        )
        yield BadCast(owner, reason, relative_error(held, values))


def ruined_as_written(source: Graph, inputs: Held, want: Sequence[Data]) -> bool:
    """Whether the source's own types ruin its outputs, which is then no fault of a lowering."""
    return is_far(run(source, inputs, rounded_step), want)
