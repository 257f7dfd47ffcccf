"""One on-chip memory: what each range of bytes holds, and who last used it."""

from dataclasses import dataclass, field
from typing import Any

from npusim.errors import HazardError
from npusim.runtime.strict.order import Issued
from npusim.tiles import Place


@dataclass(slots=True)
class _Span:
    """Bytes that one instruction wrote. They hold its `label` and `data` until another writes over any."""

    start: int
    stop: int
    writer: Issued | None
    """None if they were there before the run."""
    label: object
    data: Any
    users: dict[tuple[int, str], Issued] = field(default_factory=dict)  # the last of each core's queues

    @property
    def accesses(self) -> list[Issued]:
        return [*self.users.values(), *filter(None, [self.writer])]


def _describe(place: Place) -> str:
    return f"bytes {place.start:,} to {place.stop:,} of the {place.memory}"


class Contents:
    def __init__(self, size: int, reach: int) -> None:
        """`reach` is the most steps that any instruction runs ahead."""
        self._size, self._reach = size, reach
        self._spans: list[_Span] = []

    def preload(self, place: Place, label: object) -> None:
        if place.stop > self._size or any(x.start < place.stop and place.start < x.stop for x in self._spans):
            raise HazardError(f"overrun: an input is kept in {_describe(place)}, which are not free")
        self._spans.append(_Span(place.start, place.stop, None, label, None))

    def write(self, event: Issued, place: Place, label: object, data: Any = None) -> None:
        if place.start < 0 or place.stop > self._size:
            raise HazardError(f"overrun: {event} writes {_describe(place)}, which has {self._size:,}")
        kept = []
        for span in self._spans:
            if span.stop <= place.start or place.stop <= span.start:
                kept.append(span)
                continue
            for user in span.accesses:
                event.must_follow(user, _describe(place))
            # What is left on either side is of no use to a reader, but a later write may still race there.
            for start, stop in ((span.start, place.start), (place.stop, span.stop)):
                if start < stop and not self._long_done(span, event):
                    kept.append(_Span(start, stop, span.writer, None, None, span.users))
        self._spans = [*kept, _Span(place.start, place.stop, event, label, data)]

    def read(self, event: Issued, place: Place, label: object) -> Any:
        """The data that the last write left here, which must have had this label."""
        found = [span for span in self._spans if span.start < place.stop and place.start < span.stop]
        for span in found:
            if span.writer:
                event.must_follow(span.writer, _describe(place))
        return self._use(event, place, label, found).data

    def share(self, event: Issued, place: Place, label: object) -> None:
        """Notes one of the many writes that fill a tensor, which need no order among themselves."""
        self._use(
            event, place, label, [s for s in self._spans if s.start < place.stop and place.start < s.stop]
        )

    def _use(self, event: Issued, place: Place, label: object, found: list[_Span]) -> _Span:
        for span in found:
            if span.label == label:
                span.users[event.instruction.core, event.instruction.queue] = event
                return span
        if not found:
            raise HazardError(
                f"unwritten memory: {event} reads {_describe(place)}, which nothing has written"
            )
        writer = max(
            (x.writer for x in found if x.writer), key=lambda x: x.instruction.index, default="an input"
        )
        raise HazardError(
            f"overwritten memory: {event} uses {_describe(place)}, which hold other data, from {writer}"
        )

    def _long_done(self, span: _Span, event: Issued) -> bool:
        """Whether every use is so far back that not even a prefetch could overlap it."""
        return all(user.instruction.step < event.instruction.step - self._reach for user in span.accesses)
