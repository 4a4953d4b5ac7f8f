import pytest

from tests import tiny


@pytest.fixture(scope="session")
def deep_model():
    """Its later layers change little, so that it can draft for itself."""
    model = tiny.rounded(tiny.random_llama(num_hidden_layers=6)).requires_grad_(False)
    for layer in model.model.layers[2:]:
        layer.self_attn.o_proj.weight /= 4
        layer.mlp.down_proj.weight /= 4
    return model


@pytest.fixture(scope="session")
def deep(deep_model, tmp_path_factory):
    return tiny.save(deep_model, tmp_path_factory.mktemp("deep"))
