import re

import pytest

from docs.generate import current
from tests.guides import ROOT, follow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_parts_are_current_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert current(text) == text, "run `make docs`"
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_architecture_page_lists_the_layout():
    layout = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("## Layout")[1].split("\n## ")[0]
    listed = {
        name for row in re.findall(r"^\| (`.*?) \|", layout, re.MULTILINE) for name in re.findall(r"\w+", row)
    }
    assert listed == {path.stem for path in (ROOT / "npusim").iterdir() if path.suffix in ("", ".py")} - {
        "__init__",
        "__main__",
        "__pycache__",
    }


def test_the_example_of_the_ir_page_is_the_stored_sample():
    assert (ROOT / "tests" / "samples" / "program-v1.mlir").read_text() in (
        ROOT / "docs" / "ir.md"
    ).read_text("utf-8")


def test_the_readme_shows_what_its_commands_print(tmp_path):
    assert follow("README.md", tmp_path) == [0, 0]
