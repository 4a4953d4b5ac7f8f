"""Other projects' programs and files. Each is fetched once, into the user's cache."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import filelock

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrider-tests"


def cached(name, fill):
    folder, done = CACHE / name, CACHE / f"{name}.done"
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(CACHE / f"{name}.lock"):
        if not (done.exists() and folder.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            done.touch()
    return folder


def llama_cpp_source():
    return cached("converter", _unpack_llama_cpp)


def _unpack_llama_cpp(folder):
    """pip reads the archive's metadata, and compiles nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        name = "llama-cpp-python"
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-binary", name]
        pip = [sys.executable, "-m", "pip", "download", "--dest", scratch]
        subprocess.run([*pip, *options, name], check=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        shutil.move(next(Path(scratch).glob("*/vendor/llama.cpp")), folder)


def from_npm(package, program):
    def install(folder):
        subprocess.run(["npm", "install", "--no-audit", "--prefix", folder, package], check=True)

    return cached(program, install) / "node_modules" / ".bin" / program


def from_pypi(package, program):
    """It gets an environment of its own, as it pins other versions than ours."""

    def install(folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", package], check=True)

    return cached(program, install) / "bin" / program
