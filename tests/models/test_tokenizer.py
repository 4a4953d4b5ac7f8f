import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, normalizers, processors

from outrider import Engine, Model
from outrider.chat.tokenizer import ChatTokenizer
from outrider.convert.job import write_gguf
from outrider.sampling.stops import TextStream
from tests import tiny


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def test_streamed_text_equals_the_tokenizers_own_decoding(make, tmp_path):
    reference = make()
    reference.save(str(tmp_path / "tokenizer.json"))
    tokenizer = ChatTokenizer(tmp_path / "tokenizer.json")

    @given(st.text() | st.text("a é漢😀\ufffd\n"))
    def check(text):
        tokens, stream = tokenizer.encode(text), TextStream([], tokenizer.pads_first_word)
        pieces = [stream.add(tokenizer.bytes_of(token)) for token in tokens]
        assert "".join(pieces) == reference.decode(tokens)

    check()


def gemma_tokenizer():
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in ("\u2581" * 4, "\n\n", "<b>")])
    return tokenizer


def with_decoder(decoder, *added):
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.decoder = decoder
    tokenizer.add_tokens(list(added))
    return tokenizer


def byte_level_with_added():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(["\u0120\u0120x", "a b", "na\u00efve \u6f22"])
    return tokenizer


def assert_every_token_decodes_as_in(reference, bytes_of):
    first = reference.token_to_id("a")
    for token in range(reference.get_vocab_size()):
        ours = b"a" + bytes_of(token) + bytes_of(first)
        assert ours.decode(errors="replace") == reference.decode([first, token, first])


@pytest.mark.parametrize(
    "reference",
    [
        gemma_tokenizer(),
        byte_level_with_added(),
        with_decoder(decoders.Metaspace(), "\u2581\u2581x"),
        with_decoder(decoders.WordPiece(cleanup=False), "##ing"),
        with_decoder(decoders.BPEDecoder(), "cat</w>"),
    ],
)
def test_every_token_has_the_text_that_the_tokenizer_decodes(reference, tmp_path):
    reference.save(str(tmp_path / "tokenizer.json"))
    assert_every_token_decodes_as_in(reference, ChatTokenizer(tmp_path / "tokenizer.json").bytes_of)


@pytest.mark.parametrize("make", [gemma_tokenizer, byte_level_with_added])
def test_every_token_keeps_its_text_through_convert(make, tmp_path):
    tiny.save(tiny.random_llama(vocab_size=328), tmp_path, reference := make())
    write_gguf(Model(tmp_path), tmp_path / "m.gguf")
    engine = Engine(tmp_path / "m.gguf")
    assert_every_token_decodes_as_in(reference, engine.bytes_of)
    assert engine.bytes_of(327) == b""  # padding


@pytest.mark.parametrize(
    ("make", "piece"), [(gemma_tokenizer, "<a\u2581b>"), (byte_level_with_added, "café")]
)
def test_an_added_token_is_still_found_in_a_text_after_convert(make, piece, tmp_path):
    (reference := make()).add_tokens([AddedToken(piece, normalized=False)])
    write_gguf(
        Model(tiny.save(tiny.random_llama(vocab_size=328), tmp_path, reference)),
        tmp_path / "m.gguf",
    )
    assert Engine(tmp_path / "m.gguf").encode(piece) == [reference.token_to_id(piece)]


def test_a_prompt_has_one_begin_token_whether_or_not_it_spells_one(tmp_path):
    reference = tiny.byte_level_tokenizer()
    reference.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", 0)]
    )
    tiny.save(tiny.random_llama(), tmp_path, reference)
    tiny.edit_json(tmp_path / "tokenizer_config.json", bos_token="<|start|>")
    write_gguf(Model(tmp_path), tmp_path / "m.gguf")
    expected = reference.encode("Hi").ids
    for engine in map(Engine, (tmp_path, tmp_path / "m.gguf")):
        assert engine.encode("Hi") == engine.encode("<|start|>Hi") == expected
        assert engine.encode("<|start|>") == [0]
        assert engine.encode("<|start|><|start|>Hi") == [0, *expected]
