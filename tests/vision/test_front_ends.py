"""The server and the commands give the model the image that Python does."""

import json

import httpx2
import numpy as np
import pytest
from PIL import Image

from outrider import Engine, Sampling
from outrider.server.access import Caller
from outrider.server.apis import store
from tests import scripted
from tests.cli.test_commands import invoke
from tests.seeing import asking, bodies, in_base64, noise

ONE, OTHER = noise(0), noise(1)
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def client(sees):
    with (
        scripted.served_here(Engine(sees, threads=1)) as url,
        httpx2.Client(
            base_url=url, headers={"x-api-key": "sesame"}, timeout=300, trust_env=False
        ) as client,
    ):
        yield client


@pytest.fixture
def answer(engine):
    def answer(image):
        return engine.generate(asking(image, "What?"), Sampling(max_tokens=16)).text

    assert answer(ONE) != answer(OTHER)
    return answer


def test_all_apis_take_an_image(client, answer):
    for path, (body, text_of) in bodies(in_base64(ONE), "What?").items():
        assert text_of(client.post(path, json=body).json()).strip() == answer(ONE).strip()
    assert "vision" in client.get("/v1/models").json()["data"][0]["capabilities"]


def test_so_does_a_tools_result(client):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(ONE)}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}

    def count(*content):
        result = {"type": "tool_result", "tool_use_id": "a", "content": list(content)}
        turns = [("user", "Look"), ("assistant", [call]), ("user", [result])]
        body = {"model": "m", "messages": [{"role": r, "content": c} for r, c in turns]}
        return client.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    assert count({"type": "image", "source": source}) > count() + 5 * 16


def test_the_server_reads_no_path_and_fetches_no_address(client, tmp_path):
    ONE.save(path := tmp_path / "one.png")
    for named in (str(path), path.as_uri(), str(client.base_url.join("/health"))):
        for part in (
            {"type": "image_url", "image_url": {"url": named}},
            {"type": "image", "source": {"type": "url", "url": named}},
            {"type": "image", "path": named, "image": named},
        ):
            reply = client.post(CHAT, json={"messages": [{"role": "user", "content": [part]}]})
            assert reply.status_code == 400 and "reads no path" in reply.text
        reply = client.post("/api/generate", json={"model": "m", "prompt": "a", "images": [named]})
        assert reply.status_code == 400 and "reads no path" in reply.text


def test_a_photo_may_be_larger_than_a_text(client):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), np.uint8))
    assert client.post(CHAT, json=bodies(in_base64(photo), "What?")[CHAT][0]).status_code == 200
    reply = client.post(CHAT, json=bodies(in_base64(ONE), "word " * 900_000)[CHAT][0])
    assert reply.status_code == 413 and "Without its images" in reply.text


def test_generate_and_chat_take_a_file(sees, answer, tmp_path):
    ONE.save(path := tmp_path / "my photo.PNG")
    options = "--max-tokens", 16, "--drafters", "none"
    result = invoke("generate", sees, "What?", "--image", path, "--json", *options)
    assert json.loads(result.stdout)["text"] == answer(ONE)
    shown = invoke("generate", sees, "What?", "--image", path, *options).stdout
    for dropped in (f"'{path}'", str(path).replace(" ", r"\ "), path.as_uri()):
        assert invoke("chat", sees, *options, stdin=f"{dropped} What?").stdout == shown


def test_batch_takes_a_column_of_paths(sees, answer, tmp_path):
    ONE.save(tmp_path / "one.png")
    OTHER.save(tmp_path / "other.png")
    (tmp_path / "in.csv").write_text("Photo,n\none.png,1\n other.png,2\ngone.png,3\n,4\n")
    options = "--image-column", "photo", "--question", "What?", "--max-tokens", 16
    invoke("batch", sees, tmp_path / "in.csv", tmp_path / "out.jsonl", *options)
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
    assert [row["text"] for row in rows[:2]] == [answer(ONE), answer(OTHER)]
    assert "no image file" in rows[2]["error"] and "nothing in photo" in rows[3]["error"]


def test_a_response_that_is_too_large_to_keep_pushes_no_other_out(monkeypatch):
    monkeypatch.setattr(store, "LARGEST_STORE", 2000)
    kept, caller = store.ItemStore(), Caller(*[""] * len(Caller._fields))
    kept.put(caller, "text", store.Stored([{"content": "Hi"}]))
    kept.put(caller, "photo", store.Stored([{"image_url": in_base64(noise(0, 200, 200))}]))
    assert kept.get(caller, "text") and not kept.get(caller, "photo")


def test_the_turns_of_a_stored_conversation_share_its_image(monkeypatch):
    photo, caller = {"image_url": in_base64(noise(0, 200, 200))}, Caller((), "", "")
    monkeypatch.setattr(store, "LARGEST_STORE", 3 * len(photo["image_url"]) // 2)
    kept = store.ItemStore()
    kept.put(caller, "text", store.Stored([{"content": "Hi"}]))
    turns = [store.Stored([photo, {"content": str(n)}], {"output": []}) for n in range(9)]
    for number, turn in enumerate(turns):
        kept.put(caller, str(number), turn)
    kept.delete_response(caller, "0")
    assert [kept.get(caller, str(number)) for number in range(9)] == [None, *turns[1:]]
    assert kept.get(caller, "text")
    kept.put(Caller((), "another", ""), "0", turns[0])  # whose copy needs the room of all nine
    assert not kept.get(caller, "8") and kept.get(caller, "text")
