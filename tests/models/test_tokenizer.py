import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from outrider.decoding.stops import TextStream
from outrider.models.tokenizer import Tokenizer
from tests import tiny


def sentencepiece_tokenizer():
    """Built as Llama 2's is: a sign for the space, and bytes for whatever has no piece."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "a", "\u2581a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("\u2581", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, sentencepiece_tokenizer])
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
