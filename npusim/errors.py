"""The errors that npusim raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

OUT_OF_MEMORY = "this machine has too little memory for that; try smaller shapes, or `estimate`"


class NpusimError(Exception):
    """Base of every refusal. The message says where the fault is and what to do about it."""


class MissingWeights(NpusimError):
    """A constant's values were needed, but its file is absent. Estimates never raise it."""


class HazardError(NpusimError):
    """A strict run found that a tile program is unsafe. The message names the instructions."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known name, or else all of them."""
    names = sorted(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"did you mean '{nearest[0]}'?"
    return f"choose from {', '.join(names[:20])}{', ...' * (len(names) > 20)}" if names else "there are none"
