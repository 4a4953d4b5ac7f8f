import os
import shutil

import hypothesis
import pytest
import torch

from outrider import Engine
from tests import tiny

torch.set_num_threads(1)  # two workers share the cores
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["OUTRIDER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save(tiny.random_llama(), tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    """Close enough to the target to be right about half the time."""
    return tiny.save(tiny.random_llama(noise=0.12), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def plain(target):
    return Engine(target, drafters="none", threads=1)


@pytest.fixture
def folder(target, tmp_path):
    """A copy of the target that a test may change or damage."""
    return shutil.copytree(target, tmp_path / "model")
