"""The manual's links lead somewhere, and the code that it names is there."""

import re
import tomllib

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


def test_the_architecture_page_has_the_layers_that_are_enforced():
    text = (ROOT / "docs/architecture.md").read_text()
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layered = [each for each in contracts["contracts"] if "containers" in each]
    assert len(layered) == 6
    for contract in layered:
        package = contract["containers"][0].partition(".")[2]
        heading = f"### The layers of `{package}/`" if package else "### The layers of the service"
        section = text.partition(heading)[2].partition("\n#")[0]
        rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
        assert [" | ".join(re.findall(r"`(\w+)", row)) for row in rows] == contract["layers"]
