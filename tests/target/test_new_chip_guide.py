"""Follows docs/guides/new-chip.md, and the `targets` command that it uses."""

import json
import re
import runpy
import shlex
from pathlib import Path

from npusim.target import shipped_targets, target_keys

GUIDE = (Path(__file__).parents[2] / "docs/guides/new-chip.md").read_text()


def test_every_command_prints_what_the_guide_shows(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in re.findall(r"as `([\w.]+)`:\n\n```\w+\n(.*?)```", GUIDE, re.DOTALL):
        Path(name).write_text(content)
    commands = re.findall(r"^\$ (\w+) (.*)\n((?:[^$`].*\n)*)", GUIDE, re.MULTILINE)
    assert len(commands) == 4
    for program, arguments, shown in commands:
        if program == "python":
            runpy.run_path(arguments)
            continue
        code, out, err = cli(*shlex.split(arguments))
        assert code == 0, err
        assert set(shown.splitlines()) - {"..."} <= {line.rstrip() for line in out.splitlines()}


def test_targets_and_their_keys_are_listed(cli):
    assert [row["name"] for row in json.loads(cli("targets", "--json").out)] == list(shipped_targets())
    assert [row["key"] for row in json.loads(cli("targets", "--keys", "--json").out)] == list(target_keys())


def test_a_mistyped_key_exits_with_2_and_the_nearest_key(cli, tmp_path):
    (tmp_path / "chip.toml").write_text('extends = "generic"\n[matrix]\ncolums = 8\n')
    code, out, err = cli("targets", tmp_path / "chip.toml")
    assert (code, out) == (2, "")
    assert "did you mean 'matrix.columns'?" in err
