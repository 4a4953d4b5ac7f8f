"""A program that follows the released manual keeps working: its examples run on this checkout."""

import subprocess

import pytest

from tests.manual import CHECKOUT, run_page
from tests.released.releases import SECOND

# Ray, training, large downloads or minutes of answers. CI leaves these out.
SLOW = ["README", "batch", "clients", "cluster", "heads", "install", "models", "pairing", "usage"]
QUICK = ["chats", "drafters", "integration", "playground", "python", "sampling", "server", "tools"]


@pytest.mark.download
@pytest.mark.parametrize(
    "page", [*QUICK, *(pytest.param(page, marks=pytest.mark.full) for page in SLOW)]
)
def test_the_released_examples_run(page, tmp_path, monkeypatch):
    path = "README.md" if page == "README" else f"docs/{page}.md"
    text = subprocess.check_output(["git", "show", f"{SECOND}:{path}"], cwd=CHECKOUT, text=True)
    run_page(text, tmp_path, monkeypatch)
