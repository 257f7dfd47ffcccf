"""The command line. Each command is the function of its own name in the module of that name.

Those modules import the rest of npusim inside their functions, so that `--help` stays quick.
"""

import atexit
import gc
import sys
from importlib import import_module
from io import TextIOWrapper

import typer

from npusim.cli.console import fail
from npusim.errors import OUT_OF_MEMORY, NpusimError
from npusim.files import command

COMMANDS = (
    "run",
    "estimate",
    "lower",
    "verify",
    "generate",
    "compare",
    "diff",
    "sweep",
    "calibrate",
    "targets",
    "warm",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"npusim {version('npusim')}")
        raise typer.Exit


app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


@app.callback()
def _npusim(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Run a model on an NPU that you do not have: its values and its cycles."""


for _name in COMMANDS:
    app.command(_name)(getattr(import_module(f"npusim.cli.{_name}"), _name))


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 on success, 1 when a check fails, and 2 for bad input."""
    if isinstance(sys.stdout, TextIOWrapper):
        # JSON and IR text are UTF-8 whatever the locale, and whatever bytes a file's name has.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    gc.set_threshold(200_000)  # a command builds many small objects and frees few, so looking is wasted
    atexit.register(gc.freeze)  # and so is the last look, when the process ends
    try:
        with command():
            app(arguments, prog_name="npusim")
    except (NpusimError, OSError) as error:
        fail(str(error))
        sys.exit(2)
    except MemoryError:
        fail(OUT_OF_MEMORY)
        sys.exit(2)
