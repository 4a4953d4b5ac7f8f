import pytest

from outrider import pick_draft_model
from outrider.pairing import table

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@pytest.mark.parametrize("name", [TARGET, TARGET.upper(), f" {TARGET}\n", f"{TARGET}@refs/pr/3"])
def test_case_spaces_and_a_revision_do_not_matter(name):
    assert pick_draft_model(name) == "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("meta-llama/Llama-3.1-405B", "meta-llama/Llama-3.2-3B"),
        ("meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-0.5B"),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3.6-27B", "Qwen/Qwen3.5-0.8B"),
        ("google/gemma-4-31B-it", "google/gemma-4-E2B-it"),
        ("google/gemma-3-12b-it", "google/gemma-3-1b-it"),
    ],
)
def test_the_usual_families_are_known(target, draft):
    assert pick_draft_model(target) == draft


@pytest.mark.parametrize(
    "name",
    [
        "",
        None,
        "nobody/nothing",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "deepseek-ai/DeepSeek-V3",
        f"https://example.com/{TARGET}",
        f"{TARGET}\0",
        f"{TARGET}@a\0",
        f"{TARGET}@{'a' * 200}",
    ],
)
def test_there_is_no_draft_for_an_unknown_or_small_target_or_for_other_text(name):
    assert pick_draft_model(name) is None


def test_every_row_of_the_table_can_be_looked_up():
    assert all(draft in table.drafts_for(target) for target, draft in table.rows("pairs.tsv"))
