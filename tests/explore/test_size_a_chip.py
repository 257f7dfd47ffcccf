import csv
from pathlib import Path

from npusim.report import units
from tests.guides import follow

GUIDE = "docs/guides/size-a-chip.md"


def test_the_sweep_gives_the_answer_of_the_guide(tmp_path):
    assert follow(GUIDE, tmp_path) == [0]
    assert (tmp_path / "size.png").read_bytes().startswith(b"\x89PNG")
    rows = csv.DictReader((tmp_path / "size.csv").read_text().splitlines())
    enough = [row for row in rows if float(row["tokens_per_second"] or 0) >= 20]
    size, speed = (
        min(int(row[key]) for row in enough) for key in ("scratchpad.bytes", "dram.bytes_per_second")
    )
    guide = (Path(__file__).parents[2] / GUIDE).read_text()
    assert f"| {units.size(size)} | {units.bandwidth(speed)} |" in guide
