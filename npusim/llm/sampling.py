"""Choosing the next token from its logits."""

from math import inf, isfinite

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, require


class Sampler:
    """Greedy at temperature 0. Otherwise it draws from the `top_k` likeliest tokens, cut to a mass of `top_p`."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int) -> None:
        require(0 <= temperature < inf, f"the temperature is {temperature}, but must be 0 or more")
        require(top_k is None or top_k >= 1, f"top_k is {top_k}, but must be at least 1")
        require(0 < top_p <= 1, f"top_p is {top_p}, but must be above 0 and at most 1")
        require(seed >= 0, f"the seed is {seed}, but must be 0 or more")
        require(temperature or (top_k, top_p) == (None, 1), "top_k and top_p need a temperature above 0")
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # which is the first NaN, if there is one
        if not isfinite(logits[best]):
            raise NpusimError(
                f"a logit is {logits[best]}: the model overflows in these types, or its weights are damaged; "
                "`npusim verify` names the op"
            )
        if self._random is None:
            return best
        ranked = np.argsort(-logits, kind="stable")[: self.top_k]
        with np.errstate(over="ignore"):
            mass = np.cumsum(np.exp((logits[ranked].astype(np.float64) - logits[best]) / self.temperature))
        kept = mass[np.searchsorted(mass, self.top_p * mass[-1])]
        return int(ranked[np.searchsorted(mass, self._random.random() * kept)])
