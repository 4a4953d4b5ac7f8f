"""A GGUF file that an earlier release wrote still means the same model, in every family."""

import pytest

from outrider import Engine
from tests import tiny
from tests.models.test_gguf import EXPRESSIBLE
from tests.released.releases import FIRST
from tests.runners.test_cpu import LONG, TOLERANCE, error, load, read

IN_THE_FIRST = "gpt2 llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 gemma3_text phi3"
SINCE_THE_SECOND = (
    "qwen3_5_text qwen3_5_moe_text qwen3_next gemma4_text gemma4_unified_text lfm2 lfm2_moe lfm3 "
    "gpt_oss ministral3 smollm3"
)
CHAT = [{"role": "user", "content": "It's 12345 naïve types;\n\n 漢"}]


@pytest.mark.full
def test_every_familys_file_has_the_logits_of_transformers(release, store, tmp_path):
    families = IN_THE_FIRST.split() + SINCE_THE_SECOND.split() * (release.commit != FIRST)
    models = {
        family: tiny.rounded(tiny.RANDOM_MODELS[family](**EXPRESSIBLE.get(family, {})))
        for family in families
    }
    folders = {family: tiny.save(models[family], tmp_path / family / "m") for family in families}
    release.outrider(
        *(["convert", folder, f"{folder}.gguf", "--weights", "bf16"] for folder in folders.values())
    )

    for family, folder in folders.items():
        file = folder.with_suffix(".gguf")
        assert error(read(load(file, None), LONG[:256]), models[family]) < TOLERANCE, family
        ours, original = (Engine(path, drafters="none") for path in (file, folder))
        assert ours.encode(CHAT) == original.encode(CHAT), family
