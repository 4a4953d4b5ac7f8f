"""Images in chats, in the caches and beside other requests."""

import gc
import threading
import weakref

import pytest

from outrider import Engine, OutriderError, Sampling
from outrider.engine.request import Request
from outrider.files.images import Picture
from outrider.image_tokens import spans_in
from outrider.vision.on_torch import TorchEncoder
from tests.seeing import asking, noise, saved_as, seeing_model
from tests.tiny import edit_json

FEW = Sampling(max_tokens=8, min_tokens=8, logprobs=0)
ONE, OTHER = noise(0), noise(1)


@pytest.fixture
def encoded(monkeypatch):
    images, encode = [], TorchEncoder.encode
    monkeypatch.setattr(TorchEncoder, "encode", lambda e, i: images.append(i) or encode(e, i))
    return images


def test_every_way_to_give_an_image_gives_the_same_answer(engine, tmp_path):
    ONE.save(path := tmp_path / "one.png")
    chats = [asking(each, "What?") for each in (ONE, path, saved_as(ONE))]
    chats += [[{"role": "user", "content": "What?", "images": [p]}] for p in (path, str(path))]
    first, *others = (each.logprobs for each in engine.generate_many(chats, FEW))
    assert others == [first] * 4 != [engine.generate(asking(OTHER, "What?"), FEW).logprobs] * 4
    assert "user\n<image>What?<|end|>" in engine.render(chats[0])
    assert engine.context(chats[0]).generate(FEW).logprobs == first


def test_a_second_question_reads_only_its_own_tokens(engine, encoded):
    chat = asking(ONE, "What is it?")
    first = engine.generate(chat, FEW, read_ahead=False)
    chat += [{"role": "assistant", "content": "A cat."}, {"role": "user", "content": "Sure?"}]
    assert engine.generate(chat, FEW).metrics.cached_tokens >= first.metrics.prompt_tokens
    engine.generate([{"role": "system", "content": "Be brief."}, *chat], FEW)
    assert len(encoded) == 1
    assert engine.generate(asking(OTHER, "What is it?"), FEW).metrics.cached_tokens < 12
    engine.generate(chat, FEW, cache_salt="a stranger")
    assert len(encoded) == 3


def test_the_disk_tells_images_apart_and_spares_the_encoder(sees, encoded):
    chats = [asking(image, "word " * 70) for image in (ONE, OTHER)]
    expected = Engine(sees, drafters="none").generate(chats[1], FEW).logprobs
    with Engine(sees, drafters="none", prompt_cache=0.1) as engine:
        engine.generate(chats[0], FEW)
    encoded.clear()
    with Engine(sees, drafters="none", prompt_cache=0.1) as engine:
        assert engine.generate(chats[0], FEW).metrics.cached_tokens > 256 and not encoded
        assert engine.generate(chats[1], FEW).logprobs == expected


def test_an_image_is_read_ahead(engine, encoded):
    engine.prefill(asking(ONE, "Wh")).wait()
    metrics = engine.generate(asking(ONE, "What?"), FEW).metrics
    assert metrics.prompt_tokens - metrics.cached_tokens < 20 and len(encoded) == 1


def test_others_are_answered_while_an_image_is_encoded_and_if_that_fails(engine, monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(TorchEncoder, "encode", lambda *_: go_on.wait(60) and 1 / 0)
    waiting = engine.stream(asking(ONE, "What?"), FEW)
    assert len(engine.generate("Hello", FEW).tokens) == 8
    go_on.set()
    with pytest.raises(OutriderError, match="cannot read this image: division by zero"):
        waiting.result()


def test_a_busy_encoder_holds_up_no_known_image_and_queues_no_cancelled_one(engine, monkeypatch):
    engine.generate(asking(ONE, "What?"), FEW)
    begun, go_on, images, encode = threading.Event(), threading.Event(), [], TorchEncoder.encode

    def slowly(encoder, image):
        images.append(image)
        begun.set()
        assert go_on.wait(20)
        return encode(encoder, image)

    monkeypatch.setattr(TorchEncoder, "encode", slowly)
    slow = engine.stream(asking(OTHER, "What?"), FEW)
    assert begun.wait(20)
    given_up = engine.stream(asking(noise(2), "What?"), FEW)
    engine.generate(asking("Look: ", ONE, "What?"), FEW)
    given_up.cancel()
    engine.generate("Hello", FEW)
    go_on.set()
    slow.result()
    engine.generate(asking(noise(3), "What?"), FEW)
    assert images == [OTHER, noise(3)]


def test_tokens_keep_no_picture_once_it_is_encoded(engine):
    picture = Picture.of(ONE)
    tokens, kept = engine.encode(asking(picture, "What?")), weakref.ref(picture)
    del picture
    engine.generate(tokens, FEW)
    gc.collect()
    assert kept() is None


def test_neither_drafters_nor_reading_ahead_keep_the_vectors_of_old_images(sees):
    with Engine(sees, drafters=["lookahead", "lookup", "recycle"]) as engine:
        kept = []
        for seed in range(6):
            engine.prefill(tokens := engine.encode(asking(noise(seed), "?"))).wait()
            engine.generate(tokens, Sampling(max_tokens=30, min_tokens=30))
            kept.append(weakref.ref(next(spans_in(tokens))[1].vectors))
        gc.collect()
        assert [each() for each in kept[:-1]] == [None] * 5


def test_a_draft_model_skips_images(sees, engine):
    guessing = Engine(sees, drafters=[f"model:{sees}", "self", "lookahead"], draft_tokens=3)
    chat, sampling = asking(ONE, "What?"), Sampling(max_tokens=60, min_tokens=60)
    assert guessing.generate(chat, sampling).tokens == engine.generate(chat, sampling).tokens
    assert 0 < guessing.metrics.accepted < guessing.metrics.drafted


def test_a_bad_image_is_refused_in_the_question_and_left_out_before_it(engine):
    for bad, cause in [
        (b"text", "damaged"),
        ("none.png", "no image file"),
        ("https://example.invalid/a.png", "fetches no address"),
        (3, "must be a path"),
    ]:
        with pytest.raises(OutriderError, match=f"Message 1: .*{cause}"):
            engine.generate([{"role": "user", "content": "What?", "images": [bad]}], FEW)
    later = [{"role": "assistant", "content": "No."}, {"role": "user", "content": "And?"}]
    assert "image here was left out" in engine.render([*asking(b"text"), *later])
    with pytest.raises(OutriderError, match="101 images"):
        engine.generate(asking(*[ONE] * 101), FEW)
    with pytest.raises(OutriderError, match="only a part of an image"):
        engine.generate([*engine.encode(asking(ONE))[:15], 5], FEW)


def test_text_is_never_taken_for_an_image(engine):
    tokens = engine.encode(asking(ONE, "<image>"))
    assert tokens.count(engine.tokenizer.special_token("<image>")) == 0


def test_truncation_counts_the_rows_of_images(tmp_path):
    seeing_model("idefics3", tmp_path, max_position_embeddings=8192)
    edit_json(tmp_path / "processor_config.json", image_seq_len=200)
    engine, chat = Engine(tmp_path, drafters="none"), []
    for seed in range(8):
        chat += [*asking(noise(seed), "What?"), {"role": "assistant", "content": "A cat."}]
    tokens = engine.prompt_tokens(Request(chat[:-1], FEW, truncation="auto"))
    assert 8192 // 2 < len(tokens) < 8192 < len(engine.encode(chat[:-1]))
