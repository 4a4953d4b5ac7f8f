import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.decoding.stops import TextStream
from outrider.models.tokenizer import Tokenizer
from tests import tiny


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def test_streamed_text_equals_the_tokenizers_own_decoding(make, tmp_path):
    reference = make()
    reference.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")

    @given(st.text() | st.text("a é漢😀\ufffd\n"))
    def check(text):
        tokens, stream = tokenizer.encode(text), TextStream([], tokenizer.pads_first_word)
        pieces = [stream.add(tokenizer.bytes_of(token)) for token in tokens]
        assert "".join(pieces) == reference.decode(tokens)

    check()
