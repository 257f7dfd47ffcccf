"""Reading users' text files, and writing files so that they appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from npusim.errors import NpusimError
from npusim.limits import MAX_TEXT_BYTES


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8 text, with or without a byte order mark, and with any kind of line ending."""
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
def replacing(path: str | Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block ends without an error."""
    final = Path(path).resolve()
    if Path(path).exists() and not final.is_file() and not final.is_dir():
        yield Path(path)  # a pipe or a device, such as /dev/stdout, must stay what it is
        return
    draft = final.with_name(f".{uuid4().hex}{final.suffix}")
    try:
        draft.touch()
        yield draft
        os.replace(draft, final)
    except OSError as error:
        raise NpusimError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")
