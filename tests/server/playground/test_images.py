"""Images in a question: attaching them, sending them and keeping them."""

import base64
import io
import json

import pytest
from PIL import Image, ImageDraw, ImageFont
from playwright.sync_api import expect

from outrider import Engine
from outrider.server.models import Entry, Models
from tests.seeing import noise, seeing_model
from tests.server.chat_page import ATTACK, on_both_screens
from tests.server.unreliable import CHAT, UnreliableServer

pytestmark = pytest.mark.download

GIVE = """(target, [type, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""
COPY = """(bytes) => {
    const image = new Blob([new Uint8Array(bytes)], { type: "image/png" });
    return navigator.clipboard.write([new ClipboardItem({ "image/png": image })]);
}"""
STORED = """async () => {
    const done = (asked) => new Promise((wake) => (asked.onsuccess = () => wake(asked.result)));
    const database = await done(indexedDB.open("outrider"));
    return done(database.transaction("images").objectStore("images").count());
}"""


def saved(image, kind="png"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


ONE, TWO, THREE = (saved(noise(seed)) for seed in range(3))


def part(data):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def attach(chat, files):
    with chat.page.expect_file_chooser() as chooser:
        chat.button("Attach images").click()
    listed = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    chooser.value.set_files(listed)


def attached(chat):
    return chat.find("#attachments li")


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    seeing_model("idefics3", folder := tmp_path_factory.mktemp("sees"))
    with Engine(folder, drafters="none", threads=1) as engine:
        yield engine


@pytest.fixture
def models(seeing, engine):
    entries = [Entry(["sees"], lambda: seeing), Entry(["blind"], lambda: engine)]
    return Models(entries, memory=10**9)


@pytest.fixture
def chat(chat):
    chat.set("Most tokens", "8")
    return chat


@on_both_screens
def test_images_are_chosen_pasted_dropped_and_sent_before_the_text(chat, front):
    attach(chat, {ATTACK: ONE, "unwanted.png": TWO})
    chat.message.evaluate(GIVE, ["paste", "pasted.png", list(TWO)])
    chat.find("main").evaluate(GIVE, ["drop", "dropped.png", list(THREE)])
    expect(attached(chat)).to_have_count(4)
    for name in ("Attach images", "Remove unwanted.png"):
        assert chat.button(name).bounding_box()["width"] >= 44
    chat.button("Remove unwanted.png").click()
    assert chat.fits_the_screen()
    chat.ask("What?")
    expect(attached(chat)).to_have_count(0)
    expect(chat.byline).to_contain_text("sees")
    expect(chat.find(".asked img").first).to_have_attribute("alt", ATTACK)
    chat.ask("And?")
    assert front.said[::2] == [[part(ONE), part(TWO), part(THREE), text("What?")], "And?"]
    assert chat.fits_the_screen() and not chat.page.evaluate("window.hacked")


def test_images_stay_through_reloads_versions_and_exports_until_deleted(chat, front, visit):
    attach(chat, {"one.png": ONE, "two.png": TWO})
    chat.until(lambda: chat.page.evaluate(STORED) == 2)
    chat.page.reload()
    expect(attached(chat)).to_have_count(2)
    chat.button("Send").click()  # with no text
    expect(chat.byline).to_contain_text("sees")
    other = visit(chat.page.url)
    expect(other.find(".asked img")).to_have_count(2)
    other.button("Regenerate").click()
    other.until(lambda: len(front.bodies[CHAT]) == 2)
    assert front.said == [[part(ONE), part(TWO)]]
    other.wait()
    other.edit(0, "Now?")
    other.button("Remove one.png").click()
    other.editor.evaluate(GIVE, ["paste", "three.png", list(THREE)])
    other.button("Send again").click()
    other.until(lambda: len(front.bodies[CHAT]) == 3)
    assert front.said == [[part(TWO), part(THREE), text("Now?")]]
    expect(attached(other)).to_have_count(0)
    assert "[Image: three.png]\nNow?" in other.export("one.png", "Export text")[1]
    turns = json.loads(other.export("one.png", "Export JSON")[1])["turns"]
    assert turns[0]["question"]["images"][0]["url"] == part(ONE)["image_url"]["url"]
    assert other.page.evaluate(STORED) == 3
    other.delete("one.png")
    other.until(lambda: other.page.evaluate(STORED) == 0)


def test_unsent_images_stay_with_their_conversation_and_are_read_ahead(chat, seeing):
    chat.ask("First")
    before = seeing.metrics.read_ahead_tokens
    attach(chat, {"new.png": saved(noise(7))})
    chat.until(lambda: seeing.metrics.read_ahead_tokens > before + 5 * 16)  # in five tiles
    chat.button("New chat").click()
    expect(attached(chat)).to_have_count(0)
    chat.open("First")
    expect(attached(chat)).to_have_count(1)
    chat.delete("First")
    expect(chat.questions).to_have_count(0)
    expect(attached(chat)).to_have_count(1)


def test_a_refused_file_is_named_and_the_draft_stays(chat):
    chat.message.fill("Draft")
    refused = {
        ATTACK: (b"Only text", "It is not a PNG"),
        "cut.png": (ONE[:20], "It is damaged"),
        "heavy.png": (ONE + bytes(30_000_000), "It is over the limit of 30 MB"),
        "vast.png": (saved(Image.new("1", (8001, 8000))), "It is over the limit of 64 million"),
    }
    good = {kind: saved(noise(0), kind) for kind in ("jpeg", "webp", "gif", "bmp", "tiff", "avif")}
    attach(chat, {name: data for name, (data, _) in refused.items()} | good)
    for name, (_, reason) in refused.items():
        expect(chat.alerts).to_contain_text(f"“{name}” was not attached. {reason}")
    expect(attached(chat)).to_have_count(len(good))
    expect(chat.message).to_have_value("Draft")
    attach(chat, {f"{number}.png": ONE for number in range(95)})
    expect(chat.alerts).to_have_text("“94.png” was not attached. A message can have 100 images.")


def test_an_image_that_only_the_server_refuses_can_be_edited_away(chat):
    attach(chat, {"cut.tiff": saved(noise(0), "tiff")[:200]})
    chat.ask("What?")
    expect(chat.status).to_contain_text("damaged")
    chat.button("Edit message").click()
    chat.button("Remove cut.tiff").click()
    chat.button("Send again").click()
    expect(chat.byline).to_contain_text("sees")


def test_a_model_that_cannot_see_is_named_once_that_is_known(chat):
    menu = chat.page.get_by_label("Model", exact=True)
    menu.select_option("blind")
    attach(chat, {"one.png": ONE})
    chat.ask("What?")  # it is not loaded yet
    expect(chat.status).to_contain_text("cannot see")
    expect(chat.button("Edit message")).to_be_visible()
    attach(chat, {"two.png": TWO})
    expect(chat.alerts).to_contain_text("blind cannot see images")
    chat.send("Kept")
    expect(chat.message).to_have_value("Kept")
    menu.select_option("sees")
    expect(chat.alerts).to_have_count(0)
    chat.button("Try again").click()
    expect(chat.byline).to_contain_text("sees")
    expect(chat.questions).to_have_text(["What?"])
    expect(attached(chat)).to_have_count(1)


def test_images_count_towards_a_full_context(chat, front):
    for question in ("First", "Second"):
        attach(chat, {f"{number}.png": ONE for number in range(6)})
        chat.ask(question)
    expect(chat.find(".left-out:visible")).to_contain_text("the oldest turn is left out")
    assert [len(body["messages"]) for body in front.bodies[CHAT]] == [1, 1]


@pytest.mark.full
def test_large_images_from_the_clipboard_and_files_stay_within_a_request(chat, front):
    heavy = ONE + bytes(23_000_000)
    chat.page.evaluate(COPY, list(ONE))
    chat.message.press("ControlOrMeta+v")
    expect(attached(chat)).to_have_count(1)
    for name in ("first.png", "second.png"):
        attach(chat, {name: heavy})
    expect(chat.alerts).to_contain_text("“second.png” was not attached. A message's images")
    chat.ask("First")
    attach(chat, {"second.png": heavy})
    chat.ask("Second")
    expect(chat.find(".left-out:visible")).to_contain_text("the oldest turn is left out")
    assert [len(body["messages"]) for body in front.bodies[CHAT]] == [1, 1]


def test_a_database_from_before_images_is_upgraded(context, front, visit):
    page = context.new_page()
    page.goto(f"{front.url}/health")
    page.evaluate("""() => new Promise((wake) => {
        const asked = indexedDB.open("outrider", 2);
        const make = (name) => asked.result.createObjectStore(name);
        asked.onupgradeneeded = () => ["headers", "turns", "steps"].forEach(make);
        asked.onsuccess = () => wake(asked.result.close());
    })""")
    chat = visit(front.url)
    attach(chat, {"one.png": ONE})
    chat.until(lambda: chat.page.evaluate(STORED) == 1)


@pytest.mark.full
def test_smolvlm_reads_a_word_from_a_picture(visit):
    picture = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(picture).text((320, 80), "HARBOUR", "black", ImageFont.load_default(80), "mm")
    with Engine("HuggingFaceTB/SmolVLM-256M-Instruct", drafters="lookup") as engine:
        front = UnreliableServer(Models.of(engine, ["m"]))
        try:
            chat = visit(front.url)
            chat.set("Most tokens", "20")
            attach(chat, {"word.png": saved(picture)})
            chat.send("What word is written in the image?")
            expect(chat.answer).to_contain_text("harbour", ignore_case=True, timeout=300_000)
            chat.wait()
        finally:
            front.vanish()
