import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def accepted(example, *arguments):
    return int(re.search(r"(\d+) guesses accepted", run(EXAMPLES / example, *arguments))[1])


def test_the_loop_of_ones_own():
    assert accepted("own_loop.py") > 100


@pytest.mark.download
def test_the_transformers_adapter():
    assert accepted("with_transformers.py") > 0


@pytest.mark.full
def test_the_llama_cpp_adapter():
    from benchmarks.gguf_files import gguf_file
    from benchmarks.setting import DRAFT

    assert accepted("with_llama_cpp.py", gguf_file(DRAFT, "q8")) > 0


@pytest.mark.download
def test_an_installed_package_registers_its_drafter(target, tmp_path, monkeypatch):
    source = shutil.copytree(EXAMPLES / "counting_drafter", tmp_path / "source")
    run("-m", "pip", "install", "--quiet", "--target", tmp_path / "site", source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert "counting" in run("-m", "outrider", "generate", "--help")
    flags = ["--drafters", "counting(order=1)", "--draft-tokens", 2, "--max-tokens", 200, "--json"]
    metrics = json.loads(run("-m", "outrider", "generate", target, "Hi", *flags))["metrics"]
    assert 0 < metrics["accepted_by_drafter"]["counting"] < metrics["drafted"]
