"""How `auto` finds a draft model, and `outrider pair`."""

import json
import logging

import pytest

from outrider import Engine, Metrics, Model, OutriderError, Sampling
from outrider.cli import pair
from outrider.models.checkpoint import Checkpoint
from outrider.pairing import candidates, general, table
from tests import tiny
from tests.cli.test_commands import invoke


@pytest.fixture
def tables(monkeypatch, draft):
    found = {"pairs.tsv": [["us/base", str(draft)]], "families.tsv": [], "published.tsv": []}
    for module in (table, candidates):
        monkeypatch.setattr(module, "rows", found.get)
    return found


@pytest.fixture
def tuned(folder, tables):
    (folder / "README.md").write_text("---\nlicense: mit\nbase_model:\n- us/base\n---\nA tune.")
    return folder


def test_a_fine_tune_is_known_by_its_base_model_and_auto_says_so(tuned, draft, caplog):
    with caplog.at_level(logging.INFO, "outrider"):
        assert list(Engine(tuned).drafters) == ["lookup", f"model:{draft}(weights=q5)"]
    assert "paired with its base model, us/base" in caplog.text


@pytest.mark.parametrize("card", ["", "---\n[\n---\n", "---\nbase_model: 3\n---\n"])
def test_a_card_that_says_nothing_is_passed_over(tuned, card):
    (tuned / "README.md").write_text(card)
    assert "no draft model is known" in Engine(tuned).drafters["lookup"]


def test_the_draft_that_an_earlier_release_converted_is_replaced_once(
    tuned, draft, tmp_path, monkeypatch
):
    def formats():
        return {path.suffix for path in tmp_path.glob(f"cache/weights-v2/{draft.name}*.q?")}

    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    for left in ({".q5"}, {".q4", ".q5"}):
        Engine(draft, weights="q4", drafters="none").close()
        assert ".q4" in formats()
        Engine(tuned).generate("Hello", Sampling(max_tokens=3))
        assert formats() == left


def test_a_folder_is_known_by_its_config_if_the_tokenizers_agree(folder, draft, tables):
    tables["families.tsv"].append(["llama", "320", "64", "unused", str(draft)])
    assert "same family" in Engine(folder).drafters[f"model:{draft}(weights=q5)"]
    tiny.sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    assert list(Engine(folder).drafters) == ["lookup"]


def test_auto_goes_on_without_a_draft_that_cannot_be_had(tuned, tables, caplog):
    tables["pairs.tsv"][0][1] = "nobody/nothing"
    assert list(Engine(tuned, offline=True).drafters) == ["lookup"]
    assert "without a draft model. nobody/nothing" in caplog.text


def test_a_large_draft_is_fetched_only_after_a_yes_or_when_named(tuned, draft, monkeypatch, caplog):
    monkeypatch.setattr(Checkpoint, "download_size", lambda _: 4_000_000_000)
    assert len(Engine(tuned).drafters) == 1
    assert "a download of 4.0 GB" in caplog.text
    assert len(Engine(tuned, confirm=lambda question: "4.0 GB" in question).drafters) == 2
    assert len(Engine(tuned, drafters=f"lookup,model:{draft}").drafters) == 2
    assert "model:" in invoke("generate", tuned, "Hi", "--max-tokens", 1, "--yes").stderr


def test_pair_lists_candidates_with_their_reasons(tuned, draft):
    lines = invoke("pair", tuned, "--candidate", "nobody/nothing", "--offline").stdout.splitlines()
    cells = [cell.strip() for cell in lines[2].split("|")[1:-1]]
    assert cells == [str(draft), "1.0x", "same", "none", "paired with its base model, us/base"]
    assert "cannot be used: nobody/nothing" in lines[3]


@pytest.mark.parametrize(("bar", "drafters", "reason"), [(0, 2, "measured at"), (1e9, 1, "paid")])
def test_auto_follows_what_was_measured(tuned, monkeypatch, bar, drafters, reason):
    monkeypatch.setattr(pair, "_CLEAR_GAIN", bar)
    run = invoke("pair", tuned, "--measure", "--count", 2, "--max-tokens", 12, "--draft-tokens", 2)
    assert run.stdout.count("2 of 2") == 3
    chosen = Engine(tuned).drafters
    assert len(chosen) == drafters
    assert reason in " ".join(chosen.values())
    assert "base model" in " ".join(Engine(tuned, weights="q4").drafters.values())


def test_pair_says_how_the_chosen_backend_undoes_guesses(folder):
    native = str(Engine(folder).compatibility)
    assert native in invoke("pair", folder).stderr
    assert native not in invoke("pair", folder, "--backend", "llama.cpp").stderr


def test_pair_answers_from_the_table_alone_when_the_target_cannot_be_had():
    assert invoke("pair", "Qwen/Qwen3-32B", "--offline").stdout.split() == [
        "Qwen/Qwen2.5-0.5B-Instruct",
        "Qwen/Qwen3-0.6B",
    ]
    assert "as large" in invoke("pair", "deepseek-ai/DeepSeek-V3", "--offline").stderr


@pytest.fixture
def general_draft(monkeypatch, tmp_path):
    """A tiny model with another tokenizer stands in for it, and any target is large enough."""
    other = tiny.save(
        tiny.random_llama(noise=9), tmp_path / "general", tiny.byte_level_tokenizer("objects")
    )
    monkeypatch.setattr(general, "GENERAL_DRAFT", str(other))
    monkeypatch.setattr(general, "SMALLEST_TARGET", 1)
    monkeypatch.setattr(general, "_TRIAL_TOKENS", 100)
    return other


def test_a_model_with_no_sibling_gets_the_general_draft_until_that_has_not_paid(
    folder, general_draft, plain
):
    sampling = Sampling(max_tokens=60, min_tokens=60)
    for _ in range(2):  # the record adds up over runs
        engine = Engine(folder)
        assert "a general draft" in engine.drafters[f"model:{general_draft}(weights=q5,via=text)"]
        assert engine.generate("Hi", sampling).tokens == plain.generate("Hi", sampling).tokens
    assert Engine(folder).drafters == {"lookup": "the general draft model did not pay for model"}
    assert "a general draft" in invoke("pair", folder).stdout


def test_a_general_draft_that_has_paid_stays(folder, general_draft):
    answer = Metrics(decoded_tokens=200, steps=100, drafted=150, accepted_by_drafter={"d": 100})
    answer.plain_seconds, answer.decode_seconds, answer.checking_seconds = 20, 13, 12
    general.Trial(Checkpoint.find(Model(folder), True), Model(folder)).note(answer, {"d"})
    assert len(Engine(folder).drafters) == 3


def test_the_general_draft_stands_in_for_a_sibling_that_cannot_be_had(tuned, tables, general_draft):
    tables["pairs.tsv"][0][1] = "nobody/nothing"
    assert "a general draft" in str(Engine(tuned, offline=True).drafters)


def test_export_reads_the_size_of_a_multimodal_models_vocabulary(folder, draft):
    config = {"model_type": "llava", "text_config": {"vocab_size": 320}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "vllm serve" in invoke("pair", folder, "--export", "vllm", "--candidate", draft).stdout
    tiny.edit_json(folder / "config.json", text_config={"vocab_size": 384})
    with pytest.raises(OutriderError, match="differ by 64 rows"):
        invoke("pair", folder, "--export", "vllm", "--candidate", draft)
