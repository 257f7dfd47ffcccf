"""The worst errors of our elementary functions against float64, in units of the last place."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import erf

from npusim.ir import Array, Builder
from npusim.runtime import Executable

BLOCK = 1 << 16
EXACT: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "log": np.log,
    "erf": erf,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "pow": np.power,
}


def patterns(step: int) -> Iterator[Array]:
    """Every `step`-th f32, in blocks, and 64 times as many of the sizes from 2**-12 to 128."""
    central = [range(sign + (115 << 23), sign + (134 << 23), max(1, step // 64)) for sign in (0, 1 << 31)]
    for wanted in (range(0, 1 << 32, step), *central):
        for first in wanted[::BLOCK]:
            yield (first + wanted.step * np.arange(BLOCK)).astype(np.uint32).view(np.float32)


def operands(kind: str, step: int) -> Iterator[list[Array]]:
    """For `pow`, each input gets an exponent that keeps most results in range."""
    rng = np.random.default_rng(0)
    for x in patterns(step):
        if kind == "pow":
            y = rng.uniform(-151, 129, BLOCK) / np.log2(np.abs(x.astype(np.float64)))
            yield [x, np.where(x < 0, np.rint(y), y).astype(np.float32)]
        else:
            yield [x]


def worst_ulps(kind: str, step: int) -> float:
    """Infinite if any result is wrongly finite, infinite or NaN."""
    b = Builder()
    names = "xy" if kind == "pow" else "x"
    executable = Executable(b.build({"z": b.op(kind, *(b.input(name, (BLOCK,)) for name in names))}))
    worst = 0.0
    with np.errstate(all="ignore"):
        for arrays in operands(kind, step):
            actual = executable.run(dict(zip(names, arrays)), threads=1)["z"]
            exact = EXACT[kind](*(array.astype(np.float64) for array in arrays))
            unit = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 24, -149))
            error = np.abs(actual - exact) / np.where(exact == 0, 2.0**-149, unit)
            nearest = exact.astype(np.float32)
            same = (actual == nearest) | (np.isnan(actual) & np.isnan(nearest))
            error[same & ~np.isfinite(nearest)] = 0
            worst = max(worst, float(np.nan_to_num(error, nan=np.inf, posinf=np.inf).max()))
    return worst


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=127, help="1 tries every input, in minutes a function")
    step = parser.parse_args().step
    for kind in EXACT:
        print(f"{kind:5}{worst_ulps(kind, step):.3f}", flush=True)
