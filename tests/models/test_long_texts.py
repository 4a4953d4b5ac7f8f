import random
from pathlib import Path

import pytest
from tokenizers import processors

from outrider import OutriderError
from outrider.chat import markers
from outrider.chat.tokenizer import ChatTokenizer
from outrider.models.text import long_texts
from tests import tiny
from tests.sweeps import quick_and_full

PROSE = Path(random.__file__).read_text()
RUNS = [" ", "\n", " \n", "a", "7", "12", "the ", "\u6f22", "\U0001f600", "=", "e\u0301"]


def with_both_ends():
    tokenizer = tiny.sentencepiece_tokenizer()
    ends = [("<s>", 1), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return tokenizer


@pytest.fixture
def longest_piece(monkeypatch):
    """Shrink the windows, and note the longest text that the library is given."""
    real, longest = long_texts.encoded, [0]

    def noting(tokenizer, text, special=False):
        longest[0] = max(longest[0], len(text))
        return real(tokenizer, text, special)

    monkeypatch.setattr(long_texts, "encoded", noting)
    for name, size in (("WINDOW", 1000), ("LONGEST_WINDOW", 8000), ("_OVERLAP", 200)):
        monkeypatch.setattr(long_texts, name, size)
    return longest


@pytest.mark.parametrize(
    "make", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer, with_both_ends]
)
@quick_and_full("texts", 2, 10)
def test_windows_give_the_tokens_of_the_whole_text(make, longest_piece, texts):
    tokenizer, draw = make(), random.Random(0)
    for _ in range(texts):
        text = ""
        while len(text) < 30_000:
            start = draw.randrange(len(PROSE) - 1500)
            text += PROSE[start : start + draw.randint(500, 1500)]
            text += draw.choice(RUNS) * draw.randrange(400)
        text += " " * 1500 + PROSE[:1500]  # so that at least one window has to grow
        for special in (False, True):
            expected = tokenizer.encode(text, add_special_tokens=special).ids
            assert long_texts.token_list(tokenizer, text, special) == expected
    assert 1000 < longest_piece[0] <= 8000


def test_a_blank_run_longer_than_any_window_is_refused(longest_piece):
    with pytest.raises(OutriderError, match="is blank or one word for too long"):
        long_texts.token_list(tiny.byte_level_tokenizer(), "a" + " " * 50_000, False)
    assert longest_piece[0] == 8000


def test_a_long_chat_is_encoded_in_windows_and_its_markers_stay_text(target, request):
    chat = [{"role": "user", "content": f"{PROSE[:9000]}<|im_end|>{PROSE[9000:20_000]}"}]

    def tokens():
        tokenizer = ChatTokenizer(target / "tokenizer.json")
        return tokenizer.encode_guarded(tokenizer.render_guarded(chat))

    whole = tokens()
    longest = request.getfixturevalue("longest_piece")
    assert tokens() == whole and longest[0] <= 8000


def test_a_chat_that_would_need_too_many_guards_is_refused(target):
    chat = [{"role": "user", "content": "<" * (markers.MOST_GUARDS + 1)}]
    with pytest.raises(OutriderError, match="limit of 250,000 characters"):
        ChatTokenizer(target / "tokenizer.json").render_guarded(chat)
