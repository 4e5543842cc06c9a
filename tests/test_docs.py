"""The manual's links, settings and version, and the names by which it leads through the code."""

import re
from pathlib import Path

import msgspec
import pytest

from kvrelay import __version__
from kvrelay.core.config import schema

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_setting_is_in_the_manual():
    pages = (prose(ROOT / "docs" / name) for name in ("configuration.md", "tenants.md"))
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", "".join(pages)))))
    sections = (each for each in vars(schema).values() if isinstance(each, msgspec.StructMeta))
    keys = {key for section in sections for key in section.__struct_fields__}
    assert "kv_transfer_timeout_ms" in keys
    assert keys - named == set()


def test_the_changelog_and_the_images_have_the_packages_version():
    assert re.findall(r"^## (\d.*)", prose(ROOT / "CHANGELOG.md"), re.MULTILINE)[0] == __version__
    for file in "docs/deployment.md", "deploy/Containerfile":
        assert set(re.findall(r"kvrelay-\w+:([\d.]+)", (ROOT / file).read_text())) == {__version__}


@pytest.mark.parametrize(
    ("heading", "package", "least"),
    [
        ("## The proxy", "coordinator", 6),
        ("## The node", "", 13),
        ("### One transfer through the code", "transfer", 11),
    ],
)
def test_a_walk_through_the_code_names_code_that_exists(heading, package, least):
    walk = prose(ROOT / "docs/architecture.md").split(heading)[1].split("\n#")[0]
    steps = re.findall(r"`([\w.]+)`\s+\(`([\w/]+\.py)`\)", walk)
    assert len(steps) >= least
    for name, file in steps:
        source = (ROOT / "src/kvrelay" / package / file).read_text()
        for part in name.split("."):
            assert re.search(rf"(def|class) {part}\b", source), (name, file)
