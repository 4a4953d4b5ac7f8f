"""The sdist and the wheel work outside the checkout, with only what each extra declares."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from outrider import Sampling
from tests.serving import serving
from tests.terminal import terminal

pytestmark = pytest.mark.full

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes the sdist first, and the wheel from that alone."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    assert list(folder.glob("*.tar.gz"))
    return next(folder.glob("*.whl"))


def installed(folder, *wanted):
    """Return the folder of programs of a new environment that has these."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "fresh"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "fresh/bin/python", "install"]
    subprocess.run([*pip, "--no-compile", *wanted], check=True, cwd=folder)
    return folder / "fresh/bin"


def lowest_versions(*extras):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    listed = [project["dependencies"], *map(project["optional-dependencies"].get, extras)]
    return [each.partition(",")[0].replace(">=", "==") for some in listed for each in some]


@pytest.mark.parametrize("versions", ["newest", "lowest"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_first_example_runs(source, versions, wheel, tmp_path, monkeypatch):
    place = f"git+file://localhost{CHECKOUT}" if source == "git" else wheel.as_uri()
    pins = lowest_versions("server", "parquet") if versions == "lowest" else []
    programs = installed(tmp_path, f"outrider[server,parquet] @ {place}", *pins)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    example = re.search(r"(?m)^outrider .*", (CHECKOUT / "README.md").read_text())[0]
    commands = [
        re.sub(r"smollm2\S*", "smollm2:135m", example),
        "outrider list",
        "outrider selftest --no-timings",
        "echo Hi > in.txt",
        "outrider batch smollm2:135m in.txt out.parquet --response-format json_object"
        " --max-tokens 9",
        "outrider bench smollm2:135m --count 1 --max-tokens 9",
    ]
    for command in commands:
        run = subprocess.run(command, shell=True, cwd=tmp_path, input=b"Hi", capture_output=True)
        assert run.returncode == 0, (command, run.stderr)
    with terminal([programs / "outrider", "chat", "smollm2:135m", "--max-tokens", 40]) as shown:
        shown.wait_for_prompt("/help")
        shown.type("Write hello in Python.\r")
        shown.wait_for_prompt("per second")
    with serving("smollm2:135m", python=programs / "python") as server:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "stream": True}
        assert "[DONE]" in server.call("/v1/chat/completions", chat).text
        assert server.call("/").status == 200


def test_a_missing_compiler_is_named_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    shutil.copy(CHECKOUT / "Makefile", tmp_path)
    run = subprocess.run(["make", ".venv/tools"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode and run.stderr.startswith("Outrider needs a C++ compiler. Install g++")
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", CHECKOUT]
    run = subprocess.run(pip, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode and re.search(r"needs a C\+\+ compiler.*Install g\+\+", run.stderr)


@pytest.mark.parametrize("extra", ["", "server", "parquet", "torch", "cluster"])
def test_each_extra_works_alone(extra, wheel, target, plain, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    wanted = [f"{wheel}[{extra}]" if extra else wheel, *["torch==2.13.0"] * (extra == "torch")]
    python = installed(tmp_path, *wanted) / "python"
    outrider = [python.with_name("outrider")]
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
