"""The manual's commands and code run, page by page, and its links lead somewhere."""

import re

import pytest

from tests.manual import CHECKOUT, is_runnable, run_page

PAGES = [CHECKOUT / name for name in ("README.md", "CONTRIBUTING.md", "csrc/README.md")]
PAGES += sorted(CHECKOUT.glob("docs/*.md"))
RUNNABLE = [page for page in PAGES if is_runnable(page.name, page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"


@pytest.mark.full
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_commands_and_code_run(page, tmp_path, monkeypatch):
    run_page(page.read_text(), tmp_path, monkeypatch)
