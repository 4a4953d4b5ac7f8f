"""The sdist and the wheel work outside the checkout, with only what each extra declares."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from outrider import Sampling
from tests.serving import serving

pytestmark = pytest.mark.full

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes the sdist first, and the wheel from that alone."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    assert list(folder.glob("*.tar.gz"))
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("extra", ["", "server", "parquet", "torch", "cluster"])
def test_each_extra_works_alone(extra, wheel, target, plain, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    run(sys.executable, "-m", "venv", "--without-pip", "fresh")
    python, outrider = tmp_path / "fresh/bin/python", [tmp_path / "fresh/bin/outrider"]
    wanted = [f"{wheel}[{extra}]" if extra else wheel, *["torch==2.13.0"] * (extra == "torch")]
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *wanted)
    (site,) = tmp_path.glob("fresh/lib/*/site-packages")
    assert (site / "torch").exists() == (extra == "torch") and (site / "outrider/py.typed").exists()

    expected, limit = plain.generate("Hi", Sampling(max_tokens=4)), ["--raw", "--max-tokens", "4"]
    backend = ["--backend", "torch"] * (extra == "torch")
    output = run(*outrider, "generate", target, "Hi", "--json", *limit, *backend)
    assert json.loads(output)["tokens"] == expected.tokens
    (tmp_path / "in.txt").write_text("Hi")
    name = "out.parquet" if extra == "parquet" else "out.csv"
    run(
        *outrider,
        "batch",
        target,
        "in.txt",
        name,
        *limit,
        *["--ray", "local"] * (extra == "cluster"),
    )
    assert (tmp_path / name).stat().st_size
    if extra == "server":
        with serving(target, python=python) as server:
            assert server.call("/playground/main.js").status == 200
