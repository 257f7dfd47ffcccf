"""Reading users' files, and writing files so that they appear whole and never replace an input."""

import os
import stat
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from npusim.errors import NpusimError
from npusim.limits import MAX_TEXT_BYTES


@dataclass
class _Ledger:
    """The names of the files that one command reads and writes, by `_identity`."""

    inputs: dict[Hashable, str | Path] = field(default_factory=dict)
    outputs: dict[Hashable, str | Path] = field(default_factory=dict)


_PROCESS = _Ledger()  # serves the Python interface, where no command marks a start
_ledger = ContextVar("ledger", default=_PROCESS)


@contextmanager
def command() -> Iterator[None]:
    """The files that were read or reserved before the block do not count inside it."""
    token = _ledger.set(_Ledger())
    try:
        yield
    finally:
        _ledger.reset(token)


def _identity(path: str | Path) -> Hashable:
    """Equal for all links to a file and all spellings of its name. None for a pipe, a device or a folder."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return os.path.realpath(str(path).replace("\0", ""))
    # The time tells a new file from a deleted one whose inode it was given.
    return (status.st_dev, status.st_ino, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def _clash(output: str | Path, input: str | Path) -> NpusimError:
    which = "is an input" if str(output) == str(input) else f"is the same file as the input {input}"
    return NpusimError(f"cannot write {output}: it {which}; give the output another name")


def note_input(*paths: str | Path) -> None:
    """Protects files that are read, now or later. Every reader calls this, or `read_text`."""
    ledger = _ledger.get()
    for path in paths:
        if os.path.isfile(path):
            if (identity := _identity(path)) in ledger.outputs:
                raise _clash(ledger.outputs[identity], path)
            ledger.inputs[identity] = path


def reserve(*paths: str | Path | None) -> None:
    """Announces a command's outputs, so that a bad one is refused before the work starts."""
    outputs = _ledger.get().outputs
    for path in filter(None, paths):
        check_output(path)
        if (identity := _identity(path)) in outputs:
            raise NpusimError(f"{path} is named for two outputs; give each a name of its own")
        if identity:
            outputs[identity] = path


def check_output(path: str | Path, updates: bool = False) -> None:
    """Refuses a file that cannot be written, or is an input that the writer is not there to update."""
    if not updates and (input := _ledger.get().inputs.get(_identity(path))):
        raise _clash(path, input)
    final = Path(os.path.realpath(path))
    if os.path.isdir(final):
        raise NpusimError(f"cannot write {path}: it is a folder; name a file")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise NpusimError(f"cannot write {path}: it is read-only; give the output another name")
    if _identity(path) and not (os.path.isdir(final.parent) and os.access(final.parent, os.W_OK)):
        raise NpusimError(f"cannot write {path}: its folder is missing or read-only; choose another")


def check_unnamed(path: Path, is_ours: Callable[[Path], bool], purpose: str) -> None:
    """A file that the user did not name is only replaced if npusim wrote it for the same purpose."""
    if os.path.islink(path) or (os.path.exists(path) and not (path.is_file() and is_ours(path))):
        raise NpusimError(
            f"cannot write {path}: npusim did not write the file that is there as {purpose}; "
            "move it away, or give the output another name"
        )


def spell_name(name: str | Path) -> str:
    """A file's name as text that can be stored and printed, although its bytes need not be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES, protect: bool = True) -> str:
    """UTF-8 text, with or without a byte order mark, and with any kind of line ending."""
    if protect:
        note_input(path)
    try:
        if Path(path).stat().st_size > limit:
            raise NpusimError(f"{path} is past the limit of {limit:,} bytes for such a file")
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NpusimError(
            f"{path}:{line}: this is not UTF-8 text; save the file with that encoding"
        ) from None
    except OSError as error:
        raise NpusimError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def replacing(path: str | Path, updates: bool = False) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block ends without an error."""
    check_output(path, updates)
    if _identity(path) is None:
        yield Path(path)  # a pipe or a device, such as /dev/stdout, must stay what it is
        return
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".{uuid4().hex}{final.suffix}")
    try:
        draft.touch()
        mode = (final if final.exists() else draft).stat().st_mode
        yield draft
        draft.chmod(mode)  # a library may have put a private file of its own in the draft's place
        os.replace(draft, final)
    except OSError as error:
        raise NpusimError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()


def write_text(path: str | Path, text: str, updates: bool = False) -> None:
    with replacing(path, updates) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
