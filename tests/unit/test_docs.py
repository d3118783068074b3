"""The manual's links lead somewhere."""

import re
from pathlib import Path

_TOP = Path(__file__).parents[2]
_PAGES = [*_TOP.glob("*.md"), *_TOP.glob("docs/**/*.md")]


def _prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def _anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in _anchors(target))


def test_every_link_has_its_page_and_heading():
    links = [
        (page, link) for page in _PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", _prose(page))
    ]
    assert len(links) > 100
    assert [f"{page.name}: {link}" for page, link in links if not _leads_somewhere(page, link)] == []
