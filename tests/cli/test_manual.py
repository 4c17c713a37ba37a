"""The manual holds together: its links lead somewhere, and its generated page is current."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [(file, at) for file, at in links(page) if not file.exists() or (at and at not in anchors(file))]
    assert not broken


def test_the_readme_names_every_page():
    assert set(PAGES) - {file for file, _ in links(README)} == {README}


def test_the_table_of_operators_is_current():
    # In a process of its own, because other tests register operators.
    program = "from scripts.list_operators import page; print(page(), end='')"
    fresh = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    stored = (ROOT / "docs/operators.md").read_text(encoding="utf-8")
    if len({re.search(r"that of onnx [\d.]+", text)[0] for text in (fresh, stored)}) > 1:
        # Each release of onnx has its own list of the operators that Strop has no rule for.
        fresh, stored = (re.sub(r"The standard's other.*?\n## ", "", text, flags=re.S) for text in (fresh, stored))
    assert stored == fresh, "Run: python -m scripts.list_operators"
