"""Object code on disk.

Importing Numba and loading from its own cache takes most of a second, and that cache misses edits to
callees in other files. So we keep plain object files, named by everything that went into them.
"""

import os
import re
import sys
import tempfile
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import llvmlite

from npusim.kernels.isa import current_isa, host

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^ *from npusim\.kernels([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_BYTES = sha256().digest_size


def key(name: str, source: str) -> str:
    """The file name for a kernel: it changes with the CPU and with any kernel source that it imports."""
    digest = sha256(f"{name} {_surroundings(source)}".encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:80].strip('-')}-{digest[:24]}.o"


def find(key: str) -> Path | None:
    """The file that holds a kernel, if one is whole. LLVM would abort on a damaged one."""
    for folder in folders():
        with suppress(OSError):
            data = (folder / key).read_bytes()
            if sha256(data[_DIGEST_BYTES:]).digest() == data[:_DIGEST_BYTES]:
                return folder / key
    return None


def read(key: str) -> bytes | None:
    path = find(key)
    return path.read_bytes()[_DIGEST_BYTES:] if path else None


def write(key: str, code: bytes) -> None:
    """Stores `code` if any folder is writable. Other processes see all of it or none."""
    with suppress(OSError), _workshop() as private:
        draft = Path(private, key)
        draft.write_bytes(sha256(code).digest() + code)
        draft.replace(Path(private).with_name(key))


def is_writable() -> bool:
    with suppress(OSError), _workshop():
        return True
    return False


def _workshop() -> tempfile.TemporaryDirectory[str]:
    """A private folder inside the first writable one."""
    for folder in folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            return tempfile.TemporaryDirectory(dir=folder)
    raise PermissionError


def folders() -> list[Path]:
    """Where object code is kept, in order of preference."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "npusim")]
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    user = Path(os.environ.get(variable) or os.path.expanduser("~/.cache"), "npusim")
    return [folder for folder in (user, _PACKAGE / "__pycache__") if folder.is_absolute()]


@cache
def _surroundings(source: str) -> str:
    """All that decides the code of a file's kernels."""
    found, pending = {Path(source)}, [Path(source)]
    while pending:
        new = _scan(pending.pop())[1] - found
        found |= new
        pending += new
    machine = [str(current_isa()), host.triple(), host.cpu_name(), host.feature_flags()]
    return " ".join([llvmlite.__version__, *machine, *sorted(_scan(path)[0] for path in found)])


@cache
def _scan(source: Path) -> tuple[str, set[Path]]:
    """A file's digest, and the kernel files that it imports."""
    text = source.read_text(encoding="utf-8")
    imported = set()
    for module, names in _IMPORT.findall(text):
        base = _PACKAGE.joinpath(*module.split("."))
        imported |= {base.with_suffix(".py"), base / "__init__.py"}
        if base.is_dir():
            imported |= {base / f"{name}.py" for name in re.findall(r"\w+", names)}
    return sha256(text.encode()).hexdigest(), {path for path in imported if path.is_file()}
