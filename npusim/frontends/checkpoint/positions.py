"""How a decoder knows where a token is: rotary embeddings with their scalings, and ALiBi."""

from math import ceil, floor, log, pi, sqrt
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from npusim.ir import Array
from npusim.limits import MAX_TOKENS

Size = Annotated[int, Meta(ge=1, le=2**24)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """The `rope_parameters` of config.json, with the meanings that transformers gives them."""

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = "default"
    rope_theta: Annotated[float, Meta(gt=1, le=1e30)] = 10000.0
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, Meta(ge=2, le=2**24)] = 2048
    attention_factor: Positive | None = None
    mscale: Annotated[float, Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, Meta(ge=0)] = 0.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    def __post_init__(self) -> None:
        if self.factor is None and self.rope_type in ("linear", "dynamic", "llama3"):
            raise ValueError(f"{self.rope_type} scaling needs a `factor`")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("`high_freq_factor` must exceed `low_freq_factor`")

    @property
    def switch(self) -> int | None:
        """The length past which LongRoPE turns every position by its second set of frequencies."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None

    def reach(self, stated: int) -> int:
        """The number of usable positions. Some scalings stretch the number that the config states."""
        if self.rope_type == "dynamic":
            return MAX_TOKENS
        if self.rope_type in ("linear", "yarn") and self.factor:
            return max(stated, int(self.original_max_position_embeddings * self.factor))
        return stated

    def table(self, turn: np.ufunc, pairs: int, positions: int, stated: int, rows: slice) -> Array:
        """Rows of the cosines or sines, `[positions, pairs]`. A second set of frequencies adds as many rows."""
        stretch = self.factor or stated / self.original_max_position_embeddings
        sets, places = np.divmod(np.arange(rows.start, rows.stop), positions)
        if self.rope_type == "dynamic":
            frequencies = self.dynamic_frequencies(pairs, stated, rows)
        else:
            frequencies = self._frequencies(pairs, stretch).astype(np.float32).reshape(-1, pairs)[sets]
        # Models are trained with angles rounded to float32, which shows at late positions.
        angles = places.astype(np.float32)[:, None] * frequencies
        return np.asarray(self._amplitude(stretch) * turn(angles.astype(np.float64)), np.float32)

    def dynamic_frequencies(self, pairs: int, stated: int, last: slice) -> Array:
        """A row of frequencies for each last position of a context. The base grows past the stated length."""
        excess = np.maximum(np.arange(last.start, last.stop) + 1 - stated, 0) / stated
        bases = self.rope_theta * (1 + (self.factor or 1) * excess) ** (pairs / (pairs - 1))
        return np.asarray(bases[:, None] ** -(np.arange(pairs) / pairs), np.float32)

    def _frequencies(self, pairs: int, stretch: float) -> Array:
        plain: Array = self.rope_theta ** -(np.arange(pairs) / pairs)
        match self.rope_type:
            case "longrope":
                return np.asarray(plain / np.array([self.short_factor, self.long_factor]))
            case "linear":
                slowed = np.ones(pairs)
            case "llama3":
                turns = self.original_max_position_embeddings * plain / (2 * pi)
                slowed = (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
            case "yarn":
                slowed = self._yarn_ramp(pairs)
            case _:
                return plain
        share = np.clip(slowed, 0, 1)
        return np.asarray(plain * (1 - share + share / stretch))

    def _yarn_ramp(self, pairs: int) -> Array:
        first, last = (
            pairs * log(self.original_max_position_embeddings / (2 * pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = floor(first), ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return (np.arange(pairs) - first) / (last - first or 0.001)

    def _amplitude(self, stretch: float) -> float:
        growth = log(max(stretch, 1))
        match self.rope_type:
            case "yarn" if self.mscale and self.mscale_all_dim and not self.attention_factor:
                return (1 + 0.1 * self.mscale * growth) / (1 + 0.1 * self.mscale_all_dim * growth)
            case "yarn":
                return self.attention_factor or 1 + 0.1 * growth
            case "longrope":
                return self.attention_factor or sqrt(1 + growth / log(self.original_max_position_embeddings))
        return 1.0


def alibi_slopes(heads: int) -> Array:
    """A geometric series for a power of two of the heads. The others fall between its terms."""
    power = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return np.asarray(2.0 ** (-8 * steps / power), np.float32)
