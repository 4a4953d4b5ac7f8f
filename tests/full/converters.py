"""Other projects' programs that write GGUF."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from tests.full.fetched import cached, llama_cpp_source

# llama.cpp knows a pre-tokenizer by the tokens of a real vocabulary, so it is told a tiny one's.
# One process converts all models, as the imports take longer than the work.
_CONVERT = """
import json, sys, traceback
import convert_hf_to_gguf
from conversion.base import TextModel

for arguments, pre_tokenizer in json.loads(sys.argv[1]):
    TextModel.get_vocab_base_pre = lambda self, tokenizer: pre_tokenizer
    sys.argv[1:] = arguments
    try:
        convert_hf_to_gguf.main()
    except (Exception, SystemExit):
        traceback.print_exc()
"""


def _from_conda_forge(package, program):
    def install(folder):
        if not shutil.which("micromamba"):
            pytest.skip(f"{program} comes from conda-forge, and micromamba is not installed.")
        options = ["--yes", "--quiet", "--prefix", folder, "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, f"{package}=*=cpu*"], check=True)

    return cached(package, install) / "bin" / program


def convert_hf_to_gguf(jobs):
    """Run llama.cpp's converter for each (arguments, pre-tokenizer), and return what it logged."""
    command = [sys.executable, "-c", _CONVERT, json.dumps(jobs, default=str)]
    source = llama_cpp_source()
    return subprocess.run(command, cwd=source, check=True, capture_output=True, text=True).stderr


def llama_quantize(*arguments):
    _run([_from_conda_forge("llama.cpp", "llama-quantize"), *arguments])


def llama_imatrix(*arguments):
    _run([_from_conda_forge("llama.cpp", "llama-imatrix"), *arguments])


def _run(command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert ended.returncode == 0, ended.stderr[-2000:]


@contextlib.contextmanager
def ollama_server(home):
    """Serve on loopback, and yield the environment for its clients."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = free.getsockname()
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | {"OLLAMA_HOST": "{}:{}".format(*address)}

    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [ollama_program(), "serve"], env=environment, stdout=log, stderr=log
        )
    try:
        while not _listens(address):
            assert server.poll() is None, (home / "log").read_text()
            time.sleep(0.1)
        yield environment
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def ollama(home):
    """Yield a function that runs `ollama create`, and copies the file."""

    def create(folder, path, *options):
        (home / "Modelfile").write_text(f"FROM {folder}\n")
        _run([ollama_program(), "create", "tiny", *options], env=environment, cwd=home)
        manifest = json.loads(next(home.glob("models/manifests/*/*/tiny/latest")).read_text())
        layer = next(each for each in manifest["layers"] if each["mediaType"].endswith(".model"))
        blob = home / "models" / "blobs" / layer["digest"].replace(":", "-")
        return shutil.copy(blob, path)  # the next model takes its place

    with ollama_server(home) as environment:
        yield create


def ollama_program():
    return _from_conda_forge("ollama", "ollama")


def _listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0
