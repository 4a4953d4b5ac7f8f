import gc
import os
import shutil
import sys

import hypothesis
import pytest

from outrider import Engine, _core, stored
from outrider.models.gguf import llama_library
from outrider.runners import runtime
from outrider.runners.hardware import threads
from tests import sweeps
from tests.hub import Hub, running

# Tests start many processes, and each would otherwise compile all of Outrider again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Two workers share the cores, so libraries' own threads would only take them from each other.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# Otherwise each of the many new caches would hold a trial of the kernel sets.
os.environ.setdefault("OUTRIDER_ISA", _core.kernel_sets()[0])
# Importing torch and transformers makes a million objects, and hardly any garbage.
gc.set_threshold(100_000)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# Workers take files in order. Long ones go first and short ones last, so that they end together.
LONGEST = ("tests/full/", "tests/released/", "tests/server/", "tests/test_real_models.py")
SHORTEST = ("tests/core/", "tests/files/")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    sweeps.mark_all_but_a_sample(items)
    items.sort(key=lambda item: item.nodeid.startswith(SHORTEST) - item.nodeid.startswith(LONGEST))


def pytest_collection_finish():
    gc.freeze()  # or every collection walks through all of torch and transformers


def is_only_in_full_suite(item):
    return item.get_closest_marker("full") and not item.get_closest_marker("sweep")


@pytest.hookimpl(tryfirst=True)  # before the fixtures of any scope
def pytest_runtest_setup(item):
    """A second thread cannot speed up a tiny model, and spins on the other worker's core."""
    may_be_real = item.get_closest_marker("download") or is_only_in_full_suite(item)
    runtime.default_threads = threads.default_threads if may_be_real else lambda cache: 1


@pytest.fixture(scope="module", autouse=True)
def late_imports():
    """Large libraries that a file's tests have imported are kept from the collector too."""
    before = len(sys.modules)
    yield
    if len(sys.modules) > before + 500:
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session")
def tiny():
    """The module is imported only by tests that need a model, as it needs torch."""
    from tests import tiny

    return tiny


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    shared, tidy = tmp_path_factory.mktemp("cache"), stored.tidy
    os.environ["OUTRIDER_CACHE"] = str(shared)
    os.environ["OLLAMA_MODELS"] = str(tmp_path_factory.mktemp("ollama"))
    with pytest.MonkeyPatch.context() as patch:
        # It gets the files of hundreds of models, and each engine would look through them all.
        patch.setattr(stored, "tidy", lambda cache: None if cache == shared else tidy(cache))
        yield


@pytest.fixture(autouse=True)
def without_llama_cpp(request, monkeypatch):
    """Only `make test-full` installs it, and the other tests must not depend on whether it has."""
    if not is_only_in_full_suite(request.node):
        monkeypatch.setattr(llama_library, "is_installed", lambda: False)


@pytest.fixture(scope="session")
def target(tiny, tmp_path_factory):
    return tiny.save(tiny.random_llama(), tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tiny, tmp_path_factory):
    """Close enough to the target to be right about half the time."""
    return tiny.save(tiny.random_llama(noise=0.12), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def plain(target):
    return Engine(target, drafters="none", threads=1)


@pytest.fixture
def folder(target, tmp_path):
    """A copy of the target that a test may change or damage."""
    return shutil.copytree(target, tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_api  # slow to import, and workers wait for this file

    (folder / "training_args.bin").write_bytes(b"never needed")
    hub = Hub()
    hub.repositories["us/tiny"] = folder
    with running(hub) as hub.address:
        url = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(hf_api.api, "endpoint", hub.address)
        monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "ours"))
        yield hub


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Let the torch backend do on the CPU all that it does on a GPU, except to capture graphs."""
    from outrider.runners.transformers.device.logits import Reader
    from outrider.runners.transformers.probe import probe_fixed_step
    from outrider.runners.transformers.runner import TransformersRunner

    def start(runner, *arguments, start=TransformersRunner.__init__):
        start(runner, *arguments)
        runner.reader = Reader()
        if runner.compatibility.trees:
            runner.fixed_step = runner.fixed_step or probe_fixed_step(runner._network)

    monkeypatch.setattr(TransformersRunner, "__init__", start)


@pytest.fixture(scope="session")
def deep_model(tiny):
    """Its later layers change little, so that it can draft for itself."""
    model = tiny.rounded(tiny.random_llama(num_hidden_layers=6)).requires_grad_(False)
    for layer in model.model.layers[2:]:
        layer.self_attn.o_proj.weight /= 4
        layer.mlp.down_proj.weight /= 4
    return model


@pytest.fixture(scope="session")
def deep(tiny, deep_model, tmp_path_factory):
    return tiny.save(deep_model, tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """A model for scripts, with the special tokens of every family."""
    from tests import scripted

    return scripted.save_model(tmp_path_factory.mktemp("marked"))
