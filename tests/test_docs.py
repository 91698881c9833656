"""The docs say what the code does, and their links lead somewhere."""

import re
import subprocess
import sys
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from llmkern.project import scaffold
from support import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = sorted(
    [*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md"), *REPOSITORY.glob("examples/*/README.md")]
)


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    return [address for t in inline if (address := t.attrGet("href") or t.attrGet("src"))]


def anchors(page):
    """As GitHub makes them from the headings."""
    found = set()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            found.add(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return found


def leads_somewhere(page, address):
    url = urlsplit(address)
    if url.scheme:
        return True
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    return target.exists() and (not url.fragment or url.fragment in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_relative_link_and_anchor_resolves(page):
    assert [address for address in links(page) if not leads_somewhere(page, address)] == []


def test_the_readme_links_to_every_page():
    linked = {REPOSITORY / urlsplit(address).path for address in links(REPOSITORY / "README.md")}
    assert set(DOCS.rglob("*.md")) - linked == set()


def test_the_reference_is_current(tmp_path):
    def pages(folder):
        return {page.name: page.read_text() for page in folder.iterdir()}

    subprocess.run([sys.executable, REPOSITORY / "ci/reference.py", tmp_path], check=True)
    assert pages(DOCS / "reference") == pages(tmp_path), "Run ci/reference.py."


def test_the_tutorial_shows_the_files_that_init_writes(tmp_path):
    project = tmp_path / "my-kernels"
    scaffold.create(project)
    fences = [token for token in tokens(DOCS / "tutorial.md") if token.type == "fence"]
    kernel, family, function, test = (fence.content for fence in fences if fence.info != "sh")
    assert kernel == (project / "csrc/silu_and_mul.cu").read_text()
    assert family in (project / "build_matrix.toml").read_text()
    assert function == (project / "python/my_kernels/activation.py").read_text()
    assert test == (project / "tests/test_activation.py").read_text()


def test_the_layout_names_each_package_in_the_order_of_its_imports():
    layers = re.search(
        r'layers = \[\n  "cli".*?\]', (REPOSITORY / "pyproject.toml").read_text(), re.S
    )
    table = (DOCS / "developing.md").read_text().partition("| Package | Holds |")[2]
    assert re.findall(r"^\| `(\w+)` \|", table, re.M) == re.findall(r'"(\w+)"', layers[0])
