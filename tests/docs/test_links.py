"""Every link to the manual or from it leads to a file and a heading that exist."""

import re

import pytest

from support.manual import PAGES, REPO, prose

FOLDERS = ("benchmarks", "charts", "cli", "crds", "examples", "hack", "operator", "trainer_image")
SUFFIXES = (".py", ".sh", ".tpl", ".txt", ".yaml")


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", prose(page.read_text(encoding="utf-8")))
    return [link for link in found if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_pages_that_code_and_charts_name_exist():
    files = [file for folder in FOLDERS for file in (REPO / folder).rglob("*") if file.suffix in SUFFIXES]
    named = {link for file in files for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text("utf-8"))}

    assert named
    assert [link for link in named if not resolves(link, REPO / "README.md")] == []


def test_the_readme_lists_every_page():
    listed = {REPO / link for link in links(REPO / "README.md")}

    assert set(PAGES) - listed == {REPO / "README.md"}
