import pytest

from outrider import Engine
from tests.seeing import seeing_model


@pytest.fixture(scope="session")
def sees(tmp_path_factory):
    seeing_model("idefics3", folder := tmp_path_factory.mktemp("sees"))
    return folder


@pytest.fixture
def engine(sees):
    with Engine(sees, drafters="none") as engine:
        yield engine
