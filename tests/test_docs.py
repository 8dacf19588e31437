"""The manual's links lead somewhere, and the code that it names is there."""

import re

import pytest

from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SERVICE = ROOT / "service/warmkiln_service"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_architecture_page_has_each_class_in_its_file():
    text = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"\*\*`(\w+)[\w.]*`\*\*\s+\(`([\w/.]+)`\)", text)
    assert len(named) > 15
    for name, path in named:
        assert f"class {name}" in (SERVICE / path).read_text(), name
    assert [p for p in re.findall(r"`(\w+/[\w/]+\.py)`", text) if not (SERVICE / p).exists()] == []
