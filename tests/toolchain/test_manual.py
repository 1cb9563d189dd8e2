"""The manual's figures are the stored reports', and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import torch_metalq as mq

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = ("csrc", "examples", "scripts", "tests", "torch_metalq")
SOURCE_SUFFIXES = (".cpp", ".h", ".metal", ".mm", ".py", ".sh")


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(ROOT / "scripts" / "write_figures.py")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


def test_the_figures_are_those_of_the_reports(script):
    pages = [page.read_text("utf-8") for page in script["PAGES"]]
    shown = [name for page in pages for name in script["MARKED"].findall(page)]
    assert sorted(shown) == sorted(script["BLOCKS"])
    for page in pages:
        assert script["with_figures"](page) == page, "run `make figures`"


def test_the_pictures_are_of_the_stored_run(script):
    """Their bytes vary with matplotlib's version, but their text names the run."""
    report = script["read"](script["GPU_REPORT"])
    speedups, bandwidths = (
        (ROOT / "docs" / "pictures" / name).read_text("utf-8")
        for name in ("speedup-by-tokens.svg", "bandwidth-by-format.svg")
    )
    assert report["machine"]["device"] in speedups
    best = max(row["gb_per_s"] for part in report["parts"] for row in part["results"])
    assert f"best read rate, {best:,.0f} GB/s" in bandwidths


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    assert links
    assert [link for link in links if not resolves(link, page)] == []


def test_the_pages_that_the_source_mentions_exist():
    mentions = {
        (str(path.relative_to(ROOT)), link)
        for folder in SOURCE_FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.suffix in SOURCE_SUFFIXES
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text("utf-8"))
    }
    assert mentions
    assert [(path, link) for path, link in mentions if not resolves(link, PAGES[0])] == []


def test_the_reference_has_every_public_name_and_format():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    names = [*mq.__all__, *mq.FORMATS]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


def test_the_files_that_the_internals_page_names_exist():
    page = prose(ROOT / "docs" / "internals.md")
    names = re.findall(r"`((?:_\w+|csrc|shaders|tests)/[\w./]*)`", page)
    assert names
    paths = [ROOT / "torch_metalq" / name if name[0] == "_" else ROOT / name for name in names]
    assert [path for path in paths if not path.exists() and path.stem != "NAME"] == []
