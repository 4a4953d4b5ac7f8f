"""Fitting chats to the real templates that llama.cpp collects."""

import re

import pytest

from outrider import OutriderError
from outrider.chat.replies.forms import CALL_FORMS
from outrider.chat.template import GREETING
from tests import histories
from tests.full.fetched import llama_cpp_source

pytestmark = [pytest.mark.full, pytest.mark.download]


@pytest.fixture(scope="module")
def templates():
    files = sorted((llama_cpp_source() / "models" / "templates").glob("*.jinja"))
    return {file.stem: file.read_text() for file in files}


def is_for_chats(source):
    """Others are for speech or translation, or need variables of their own."""
    try:
        return GREETING[0]["content"] in histories.renderer(source)[0](GREETING)
    except OutriderError:
        return False


def test_every_messages_text_reaches_the_prompt_on_every_template(templates):
    for_chats = {name: source for name, source in templates.items() if is_for_chats(source)}
    print(f"{len(for_chats)} of {len(templates)} templates are for chats.")
    assert len(for_chats) > 60
    for name, source in for_chats.items():
        assert histories.lost(source, range(300)) == {}, name


@pytest.mark.parametrize(
    ("name", "form", "call"),
    [
        ("mistralai-Mistral-Nemo-Instruct-2407", "nemo", r'Look\.\[TOOL_CALLS\]\[\{"name": "tide'),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral3.2", r"Look\.\[TOOL_CALLS\]tide_table\["),
    ],
)
def test_mistrals_older_models_get_their_own_form_and_ids(templates, name, form, call):
    render, dialect = histories.renderer(templates[name])
    text = render(histories.WITH_A_CALL, histories.TOOLS)
    assert dialect.calls == CALL_FORMS[form] and re.search(call, text)
    (id,) = re.findall(r'(?:"id": "|\[CALL_ID\])([a-zA-Z0-9]{9})\b', text)
    assert text.count(id) == 2 and "[TOOL_RESULTS]" in text
