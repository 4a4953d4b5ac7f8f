import httpx2
import pytest

from outrider import Engine
from tests import scripted, tiny
from tests.serving import serving


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    model = tiny.random_llama(max_position_embeddings=32768)
    return tiny.save(model, tmp_path_factory.mktemp("roomy"))


@pytest.fixture(scope="session")
def server(roomy, draft):
    flags = ["--drafters", f"lookup,model:{draft}", "--draft-tokens", 3, "--threads", 1]
    with serving(roomy, *flags, "--max-sequences", 4, "--max-queue", 2) as running:
        yield running


@pytest.fixture(scope="session")
def engine(marked):
    return Engine(marked, threads=1, draft_tokens=3)


@pytest.fixture(scope="session")
def url(engine):
    with scripted.served_here(engine) as address:
        yield address


@pytest.fixture
def writes(engine, monkeypatch):
    return scripted.Script(engine, monkeypatch)


@pytest.fixture(scope="session")
def post(url):
    with httpx2.Client(base_url=url, headers={"x-api-key": "sesame"}, trust_env=False) as client:
        yield lambda path, **body: client.post(path, json=body)
