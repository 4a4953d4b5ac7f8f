"""Earlier releases, built from the history so that they can write their own files."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import numpy

FIRST, SECOND = "6ab3a58", "3110427"
_ROOT = Path(__file__).parents[2]
_SOURCES = ["src", "csrc", "CMakeLists.txt", "pyproject.toml", "README.md"]
_QUICKLY = [  # unoptimised, and as one file
    "-Ccmake.build-type=None",
    "-Ccmake.define.CMAKE_UNITY_BUILD=ON",
    "-Ccmake.define.CMAKE_UNITY_BUILD_BATCH_SIZE=0",
]


class Release:
    def __init__(self, commit):
        self.commit, folder = commit, _ROOT / "build/releases" / commit
        self.python = folder / "python"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not self.python.exists():
                _build(commit, folder)

    def run(self, program, *arguments, status=0):
        """Run some lines of Python, and return the standard output."""
        command = [self.python, "-c", program, *map(str, arguments)]
        ended = subprocess.run(command, capture_output=True, text=True, umask=0o022)
        assert ended.returncode == status, ended.stderr
        return ended.stdout

    def outrider(self, *commands, after="", status=0):
        """Run commands in one process, `after` some lines of Python that change how they behave."""
        calls = [f"app({list(map(str, each))}, standalone_mode=False)" for each in commands]
        return self.run("\n".join([after, "from outrider.cli import app", *calls]), status=status)


def is_private(*paths):
    return paths and not any(Path(path).stat().st_mode & 0o077 for path in paths)


def _build(commit, folder):
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "archive", commit, *_SOURCES], cwd=_ROOT)
        subprocess.run(["tar", "x", "-C", source], input=archive, check=True)
        # An unknown processor gets only the portable kernels, which give the same bits as all.
        recipe = Path(source, "CMakeLists.txt")
        recipe.write_text(recipe.read_text().replace("${CMAKE_SYSTEM_PROCESSOR}", "unknown"))
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        options = ["--no-build-isolation", "--no-compile", *_QUICKLY, "--target", folder]
        subprocess.run([*install, *options, source], check=True)
    # It borrows our packages. With -S, it does not see the editable install of this checkout.
    path, python = f"{folder}:{Path(numpy.__file__).parents[1]}", shlex.quote(sys.executable)
    (folder / "python").touch(0o755)
    (folder / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={shlex.quote(path)} exec {python} -S "$@"\n'
    )
