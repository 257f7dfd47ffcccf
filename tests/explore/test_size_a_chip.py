import re

from tests.guides import ROOT, follow

GUIDE = "docs/guides/size-a-chip.md"


def test_the_sweep_gives_the_answer_of_the_guide(tmp_path):
    assert follow(GUIDE, tmp_path) == [0]
    assert (tmp_path / "size.png").read_bytes().startswith(b"\x89PNG")
    printed, concluded = re.findall(r"about [\d.]+ mm2 and [\d.]+ W", (ROOT / GUIDE).read_text("utf-8"))
    assert printed == concluded
