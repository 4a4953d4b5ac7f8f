"""The prompt cache on the disk. Each new engine stands for a restart."""

import shutil

import pytest

from outrider import Engine, Model, Sampling
from outrider.stored import prompts_folder
from tests import shipped, tiny
from tests.cli.test_commands import invoke

PROMPT = [5 + (7 * n) % 300 for n in range(300)]
ANSWER = Sampling(max_tokens=8, min_tokens=8, logprobs=0)


@pytest.fixture
def files(tmp_path):
    return lambda: sorted(prompts_folder(tmp_path).iterdir())


@pytest.fixture
def restart(tmp_path):
    def answer(model, prompt=PROMPT, size=1, salt=None, drafters="none", **options):
        source = Model(model, cache_dir=tmp_path, **options)
        with Engine(source, prompt_cache=size, drafters=drafters, draft_tokens=2) as engine:
            return engine.generate(prompt, ANSWER, cache_salt=salt)

    return answer


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    model = tiny.random_llama(max_position_embeddings=1024)
    folder = tiny.save(model, tmp_path_factory.mktemp("roomy"))
    shipped.save_mtp(folder / "mtp", model)
    return folder


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text", "lfm2"])
def test_a_prompt_is_read_once_and_gives_the_same_bits(restart, tmp_path, family):
    model = tiny.save(tiny.RANDOM_MODELS[family](max_position_embeddings=1024), tmp_path / "model")
    cold, warm = restart(model), restart(model)
    assert cold.logprobs == warm.logprobs
    assert (cold.metrics.cached_tokens, warm.metrics.cached_tokens >= 288) == (0, True)
    longer = [*PROMPT, *[9] * 40]
    found = restart(model, longer)
    assert found.metrics.cached_tokens >= 288
    assert found.logprobs == restart(model, longer, size=None).logprobs


def test_a_learned_drafter_guesses_after_a_restart(restart, roomy):
    cold, warm = (restart(roomy, drafters=f"mtp:{roomy / 'mtp'}") for _ in range(2))
    assert warm.metrics.cached_tokens == 288 and warm.metrics.drafted == cold.metrics.drafted > 0


def test_salts_formats_and_models_are_kept_apart(restart, roomy, tmp_path):
    restart(roomy, salt="a")
    other = tiny.save(
        tiny.random_llama(noise=0.1, max_position_embeddings=1024), tmp_path / "other"
    )
    strangers = [restart(roomy, salt="b"), restart(roomy), restart(other, salt="a")]
    strangers += [restart(roomy, salt="a", weights="q4"), restart(roomy, salt="a", kv_bits=8)]
    assert not any(result.metrics.cached_tokens for result in strangers)
    assert restart(roomy, salt="a").metrics.cached_tokens == 288


@pytest.mark.parametrize("fault", ["cut", "flipped", "swapped", "version"])
def test_damaged_or_foreign_files_are_skipped_and_replaced(restart, roomy, files, fault):
    cold, first = restart(roomy), files()[0].read_bytes()
    for file in files()[1:]:
        data = file.read_bytes()
        damaged = {"cut": data[:-1], "flipped": data[:-1] + bytes([data[-1] ^ 1]), "swapped": first}
        file.write_bytes(damaged.get(fault, data.replace(b"cache 1", b"cache 2", 1)))
    found = restart(roomy)
    assert found.logprobs == cold.logprobs and found.metrics.cached_tokens <= 32
    assert restart(roomy).metrics.cached_tokens == 288


def test_it_is_bounded_and_private_and_keeps_the_start_of_the_newest(restart, roomy, files):
    restart(roomy)
    size = 6.5 * files()[0].stat().st_size
    restart(roomy, PROMPT[::-1], size / 1e9)
    assert sum(file.stat().st_size for file in files()) <= size
    assert not any(path.stat().st_mode & 0o077 for path in (*files(), files()[0].parent))
    assert restart(roomy, PROMPT[::-1], size / 1e9).metrics.cached_tokens == 6 * 32


def test_it_can_be_removed_under_a_running_engine(roomy, tmp_path, files):
    engine = Engine(Model(roomy, cache_dir=tmp_path), prompt_cache=1)
    engine.generate(PROMPT, ANSWER)
    assert "Removed 1" in invoke("cache", "remove", "prompts", "--cache-dir", tmp_path).stderr
    assert engine.generate(PROMPT, ANSWER).tokens and len(files()) == 9
    shutil.rmtree(prompts_folder(tmp_path))
    prompts_folder(tmp_path).touch()  # so that nothing can be written
    assert engine.generate(PROMPT[::-1], ANSWER).tokens
