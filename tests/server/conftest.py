import pytest

from tests import tiny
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
