"""The package works outside the checkout, with only what it declares."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from outrider import Sampling

pytestmark = pytest.mark.full

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_generate_works_from_a_fresh_install(way, target, plain, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    run(sys.executable, "-m", "venv", "fresh")
    source = f"git+{CHECKOUT.as_uri()}"
    if way == "wheel":
        run("fresh/bin/pip", "wheel", "--no-deps", CHECKOUT)
        (source,) = tmp_path.glob("*.whl")
    run("fresh/bin/pip", "install", source)
    assert b"torch" not in run("fresh/bin/pip", "list")
    output = run(
        "fresh/bin/outrider", "generate", target, "Hi", "--raw", "--json", "--max-tokens", "9"
    )
    assert json.loads(output)["tokens"] == plain.generate("Hi", Sampling(max_tokens=9)).tokens
    for shipped in ("py.typed", "_core.pyi", "jobs/prompts.jsonl", "pairing/pairs.tsv"):
        assert list(tmp_path.glob(f"fresh/lib/*/site-packages/outrider/{shipped}"))
