"""Follows docs/guides/new-chip.md, and the `targets` command that it uses."""

import json

from npusim.target import shipped_targets, target_keys
from tests.guides import follow


def test_every_command_prints_what_the_guide_shows(tmp_path):
    assert follow("docs/guides/new-chip.md", tmp_path) == [0, 0, 0, 0]


def test_targets_and_their_keys_are_listed(cli):
    assert [row["name"] for row in json.loads(cli("targets", "--json").out)] == list(shipped_targets())
    assert [row["key"] for row in json.loads(cli("targets", "--keys", "--json").out)] == list(target_keys())


def test_a_mistyped_key_exits_with_2_and_the_nearest_key(cli, tmp_path):
    (tmp_path / "chip.toml").write_text('extends = "generic"\n[matrix]\ncolums = 8\n')
    code, out, err = cli("targets", tmp_path / "chip.toml")
    assert (code, out) == (2, "")
    assert "did you mean 'matrix.columns'?" in err
