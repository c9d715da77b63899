"""Every relative link in the manual, and every path under docs/ that the source names, exists."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = "benchmarks cli cmake ctest examples fixtures harness kernels properties python reference"
SOURCES += " regressions runner .ci .github"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


def broken(links, folder, page=None):
    for link in links:
        path, _, anchor = link.partition("#")
        target = folder / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def broken_links(page):
    links = re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return list(broken(links, page.parent, page))


def test_the_links_of_the_manual_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    assert {str(x): links for x in pages if (links := broken_links(x))} == {}


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# `run.json`, again\n[1](#runjson-again) [2](a.md#b) [3](b.md) [4](https://c)")
    assert broken_links(page) == ["a.md#b", "b.md"]


def test_the_pages_that_the_source_names_exist():
    files = [*ROOT.iterdir(), *(x for name in SOURCES.split() for x in (ROOT / name).rglob("*"))]
    named = {
        (path, str(x.relative_to(ROOT)))
        for x in files
        if x.is_file() and x.suffix != ".pyc"
        for path in re.findall(r"docs/[\w/-]+\.\w+(?:#[\w-]+)?", x.read_text(errors="ignore"))
    }
    assert ("docs/gate.md", "action.yml") in named
    assert [(path, file) for path, file in sorted(named) if any(broken([path], ROOT))] == []
