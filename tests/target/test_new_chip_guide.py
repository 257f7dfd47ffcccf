"""Follows docs/guides/new-chip.md, and the `targets` command that it uses."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from npusim.target import shipped_targets, target_keys

ROOT = Path(__file__).parents[2]


def shell(command, folder):
    program, *arguments = shlex.split(command)
    python = [sys.executable, *{"npusim": ["-m", "npusim"], "python": []}[program]]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([*python, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def test_every_command_prints_what_the_guide_shows(tmp_path):
    guide = (ROOT / "docs/guides/new-chip.md").read_text()
    for name, content in re.findall(r"as `([\w.]+)`:\n\n```\w+\n(.*?)```", guide, re.DOTALL):
        (tmp_path / name).write_text(content)
    commands = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", guide, re.MULTILINE)
    assert len(commands) == 4
    for command, shown in commands:
        done = shell(command, tmp_path)
        assert done.returncode == 0, done.stderr
        assert set(shown.splitlines()) - {"..."} <= {line.rstrip() for line in done.stdout.splitlines()}


def test_targets_and_their_keys_are_listed(tmp_path):
    listed, keys = (json.loads(shell(f"npusim targets --json {x}", tmp_path).stdout) for x in ("", "--keys"))
    assert [row["name"] for row in listed] == list(shipped_targets())
    assert [row["key"] for row in keys] == list(target_keys())


def test_a_mistyped_key_exits_with_2_and_the_nearest_key(tmp_path):
    (tmp_path / "chip.toml").write_text('extends = "generic"\n[matrix]\ncolums = 8\n')
    done = shell("npusim targets chip.toml", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean 'matrix.columns'?" in done.stderr
