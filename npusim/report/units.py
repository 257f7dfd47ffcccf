"""Numbers and names in a form that people can read."""

from collections.abc import Sequence
from math import floor, log10


def _scaled(value: float, digits: int, units: Sequence[str], base: int = 1000) -> str:
    """In the first unit that leaves at most three digits before the point."""
    for unit in units:
        if abs(value) < 999.5 or unit == units[-1]:
            break
        value /= base
    return (f"{value:.{digits}g}" if abs(value) < 999.5 else f"{value:,.0f}") + unit


def count(value: float, digits: int = 3) -> str:
    return _scaled(value, digits, ("", "k", "M", "G", "T", "P"))


def size(value: float, digits: int = 3) -> str:
    return _scaled(value, digits, (" B", " KiB", " MiB", " GiB", " TiB"), 1024)


def duration(seconds: float, digits: int = 3) -> str:
    return _scaled(seconds * 1e9, digits, (" ns", " us", " ms", " s"))


def energy(joules: float, digits: int = 3) -> str:
    return _scaled(joules * 1e12, digits, (" pJ", " nJ", " uJ", " mJ", " J"))


def power(watts: float, digits: int = 3) -> str:
    return _scaled(watts * 1e6, digits, (" uW", " mW", " W", " kW"))


def area(mm2: float, digits: int = 3) -> str:
    return f"{mm2:,.{max(digits - 1 - floor(log10(abs(mm2) or 1)), 0)}f} mm2"


def frequency(hertz: float, digits: int = 3) -> str:
    return _scaled(hertz, digits, (" Hz", " kHz", " MHz", " GHz"))


def bandwidth(bytes_per_second: float, digits: int = 3) -> str:
    return _scaled(bytes_per_second, digits, (" B/s", " kB/s", " MB/s", " GB/s", " TB/s"))


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Text from a user's file, with the characters that a terminal would obey spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
