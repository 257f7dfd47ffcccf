"""Follows a page of the manual as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
_PROGRAMS = {"npusim": ["-m", "npusim"], "pytest": ["-m", "pytest"], "python": []}


def shell(command, folder):
    program, *arguments = shlex.split(command)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    line = [sys.executable, *_PROGRAMS[program], *arguments]
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, encoding="utf-8")


def follow(page, folder):
    """Saves each block introduced by "as `name`:", and runs each `$ command`. Gives their exit codes.

    A command must print every line shown under it, apart from `...`.
    """
    codes = []
    steps = r"as `([\w.]+)`:\n\n```\w+\n((?s:.*?))```|^\$ (.*)\n((?:(?![$`]).*\n)*)"
    for name, content, command, shown in re.findall(steps, (ROOT / page).read_text("utf-8"), re.MULTILINE):
        if name:
            (folder / name).write_text(content, "utf-8")
            continue
        done = shell(command, folder)
        printed = {line.rstrip() for line in (done.stdout + done.stderr).splitlines()}
        assert set(shown.splitlines()) - {"...", ""} <= printed, f"{command}\n{done.stdout}{done.stderr}"
        codes.append(done.returncode)
    return codes
