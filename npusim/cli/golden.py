"""Comparing outputs with stored ones, for `run --expect`."""

from collections.abc import Mapping

import numpy as np

from npusim.errors import NpusimError, suggest
from npusim.ir import Array, DType, Graph, require
from npusim.verify.params import code_step

_MASK_SIZE, _MASK_GAP = 1000, 64  # a value this large, and this many times the next smaller one, is a mask


def steps_of(graph: Graph, codes: int) -> dict[str, Array]:
    """What so many codes are worth in each output that has codes, or that is made from them."""
    steps = {}
    for name, x in graph.outputs.items() if codes else ():
        if (step := code_step(x)) is not None:
            steps[name] = codes * step
    require(
        steps or not codes, "--codes: no output holds codes, or comes straight from them; use --tolerance"
    )
    return steps


def mismatches(
    outputs: Mapping[str, Array], golden: Mapping[str, Array], tolerance: float, steps: Mapping[str, Array]
) -> list[str]:
    """A line for each stored array that its output does not match. `steps` are allowed besides the tolerance."""
    if list(golden) == [""] and len(outputs) == 1:  # an .npy file has no name
        golden = dict(zip(outputs, golden.values()))
    found = []
    for name, expected in golden.items():
        if name not in outputs:
            raise NpusimError(f"--expect has an array '{name}', which is no output; {suggest(name, outputs)}")
        if expected.dtype.kind not in "biuf":
            raise NpusimError(f"--expect holds {expected.dtype} for '{name}'; save it as floats or integers")
        if difference := _difference(outputs[name], expected, tolerance, steps.get(name, 0.0)):
            found.append(f"the output '{name}' {difference}")
    return found


def _typical(sizes: Array) -> float:
    """What an element near zero is judged against, since it may be a difference of ordinary ones."""
    sizes = np.unique(np.append(sizes, 0))
    jumps = np.flatnonzero((sizes[1:] >= _MASK_SIZE) & (sizes[1:] / _MASK_GAP > sizes[:-1]))
    ordinary = sizes[1 : jumps[0] + 1 if jumps.size else None]
    return float(max(ordinary[ordinary.size // 2], ordinary[-1] / 100)) if ordinary.size else 0.0


def _difference(got: Array, expected: Array, tolerance: float, step: Array | float) -> str | None:
    if got.shape != expected.shape:
        return f"has the shape {list(got.shape)}; expected {list(expected.shape)}"
    ours, theirs = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
    gaps = np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, gaps)
    if DType.of(got.dtype).is_float:
        sizes = np.nan_to_num(np.abs(theirs), posinf=0)
        wrong = gaps > step + tolerance * np.maximum(sizes, _typical(sizes))
    else:
        wrong = gaps > step if np.any(step) else got != expected
    if not wrong.any():
        return None
    worst = np.unravel_index(np.argmax(np.where(wrong, gaps, -1)), got.shape)
    return (
        f"differs in {wrong.sum():,} of {got.size:,} elements, most at {list(map(int, worst))}: "
        f"{got[worst]} where {expected[worst]} is expected"
    )
