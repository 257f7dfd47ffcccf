"""Files whose weights are read long after a model is loaded, and which must not change meanwhile."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.files import note_input

Buffer = bytes | mmap.mmap


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int

    @staticmethod
    def of(path: Path) -> "_Stamp":
        status = path.stat()
        return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


class WeightFile:
    """A file as it was when this was made, so make it before reading the file's header."""

    def __init__(self, path: Path) -> None:
        note_input(path)
        self.path, self._stamp = path.absolute(), _Stamp.of(path)
        self.size = self._stamp.size

    def check(self, held_open: bool = False) -> None:
        """Refuses a file that has changed. One that is held open outlives its deletion or replacement."""
        try:
            now = _Stamp.of(self.path)
        except OSError:
            now = None
        if now != self._stamp and not (held_open and (now is None or now.inode != self._stamp.inode)):
            raise NpusimError(f"{self.path} has changed since it was loaded; load the model again")

    @contextmanager
    def unchanged(self, held_open: bool = False) -> Iterator[None]:
        """Goes around a read. Touching a mapping past the end of a file that was cut short kills the process."""
        self.check(held_open)
        yield
        self.check(held_open)

    def mapped(self) -> Buffer:
        try:
            with self.unchanged(), self.path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""
        except OSError as error:
            raise NpusimError(f"cannot read {self.path}: {error.strerror}") from None
