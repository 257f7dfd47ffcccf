"""Options of the form `name=value`."""

from collections.abc import Iterable

from npusim.errors import NpusimError


def pairs(texts: Iterable[str] | None, option: str, example: str) -> list[tuple[str, str]]:
    """The two sides of each `name=value`."""
    found = []
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise NpusimError(f"{option} {text}: expected a name and a value, as in {example}")
        found.append((name.strip(), value.strip()))
    return found
