"""Measures of a language model's predictions."""

import msgspec
import numpy as np

from npusim.ir import Array

_BLOCKS = 16  # stretches of a text that a confidence interval takes as independent


class Interval(msgspec.Struct, frozen=True):
    """A mean with its 95% confidence interval."""

    value: float
    low: float
    high: float


def log_probabilities(logits: Array) -> Array:
    shifted: Array = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def divergence(truth: Array, guess: Array) -> Array:
    """The KL divergence in nats at each token, from log-probabilities."""
    return np.asarray((np.exp(truth) * (truth - guess)).sum(axis=1))


def geometric_mean(logarithms: Array) -> Interval:
    """Neighbouring tokens are alike, so the spread is taken between stretches of the text (batch means)."""
    from scipy.special import stdtrit

    wide = logarithms.astype(np.float64)
    means = [block.mean() for block in np.array_split(wide, min(_BLOCKS, len(wide)))]
    margin = stdtrit(len(means) - 1, 0.975) * np.std(means, ddof=1) / np.sqrt(len(means))
    return Interval(*np.exp(wide.mean() + np.array([0, -margin, margin])).tolist())
