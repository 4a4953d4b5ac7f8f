import pytest

from tests import tiny


@pytest.fixture(scope="module", params=["llama", "gemma4_text", "mistral", "qwen3_5_text"])
def long_model(request, tmp_path_factory):
    """Their layers are full; full, sliding and shared; all sliding; and full and recurrent."""
    model = tiny.RANDOM_MODELS[request.param](max_position_embeddings=1024)
    return tiny.save(model, tmp_path_factory.mktemp(request.param))
