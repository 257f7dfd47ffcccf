"""Collects all that stands in a model's way, so that one refusal can list it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from npusim.errors import NpusimError

_NAMES_SHOWN = 8


class NeedsConstants(NpusimError):
    """Something that must be known at import depends on the values of these inputs."""

    def __init__(self, message: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs = frozenset(inputs)


def listed(names: Sequence[str]) -> str:
    """Names from a model, quoted so that their control characters stay text."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")


class Problems:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._needed: set[str] = set()

    def add(self, what: str, name: str, reason: NpusimError | str) -> None:
        """`what` is a noun such as "Conv node". Those that fail for one reason share a line."""
        self._places[what if what.isprintable() else repr(what), str(reason)].append(name)
        if isinstance(reason, NeedsConstants):
            self._needed |= reason.inputs

    def __bool__(self) -> bool:
        return bool(self._places)

    def extend(self, other: "Problems") -> None:
        for kind, names in other._places.items():
            self._places[kind] += names
        self._needed |= other._needed

    def raise_any(self, advice: Sequence[str] = ()) -> None:
        lines = [
            f"{what}{'s' * (len(names) > 1)} {listed(names)}: {reason}"
            for (what, reason), names in self._places.items()
        ]
        if lines:
            message = lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} problems", *lines])
            if self._needed and len(advice) > 1:
                advice = [*advice, "to take the part between those two, fix its inputs with --constant"]
            message = "\n  ".join([message, *advice])
            raise NeedsConstants(message, self._needed) if self._needed else NpusimError(message)


@contextmanager
def refusing(model: str) -> Iterator[None]:
    """Names the model in any refusal that is raised inside."""
    try:
        yield
    except NeedsConstants as error:
        raise NeedsConstants(f"cannot load {model}: {error}", error.inputs) from None
    except NpusimError as error:
        raise NpusimError(f"cannot load {model}: {error}") from None
