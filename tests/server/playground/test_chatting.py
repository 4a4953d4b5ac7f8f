import json
import math
import re
import signal
import time

import pytest
from playwright.sync_api import expect

from outrider import Engine
from outrider.errors import OutriderError
from outrider.server.models import Entry, Models
from tests.inside import runner_of
from tests.server.chat_page import ATTACK, on_both_screens, on_screen
from tests.server.unreliable import CHAT, MARKDOWN, UnreliableServer
from tests.serving import serving

# The browser is a download too.
pytestmark = pytest.mark.download

LINES = "".join(f"Line {number}\n\n" for number in range(90))
RICH = """# Title

Some **bold words**, `code` and a [link](https://example.com/a).

3. bold words
4. more words
   - inside

| Left | Right |
|---|--:|
| bold words | 1 |

```python
def words():
    return "bold words, and then a line that is much too long for the screen of any phone"
```

> The end."""


# What an answer looks like


@on_both_screens
def test_markdown_is_rendered_and_keeps_its_colours_and_steps(chat, writes):
    writes(RICH)
    chat.ask("Hello")
    shown = {"h1": "Title", "strong": "bold words", "p code": "code", "li[value='4'] ul": "inside"}
    shown |= {"th:last-child": "Right", "blockquote": "The end.", "pre .syntax-name": "words"}
    for selector, text in shown.items():
        expect(chat.answer.locator(selector)).to_have_text(text)
    expect(chat.answer.get_by_role("link")).to_have_attribute("href", "https://example.com/a")
    for inside in ("li", "td", "pre"):
        guessed = chat.answer.locator(f"{inside} .by").filter(has_text=re.compile("[a-z]")).first
        guessed.click()
        expect(guessed).to_have_class(re.compile("chosen"))
        assert guessed.inner_text() in chat.find("#tree .accepted code").all_inner_texts()
    assert chat.fits_the_screen()
    chat.button("Copy code").click()
    assert chat.page.evaluate("navigator.clipboard.readText()") == RICH.split("```")[1][7:-1]
    chat.button("Copy").click()
    assert chat.page.evaluate("navigator.clipboard.readText()") == RICH


def test_every_token_has_the_step_and_colour_that_the_server_gave_it(chat, front, writes):
    def words(tokens):
        return [token for token in tokens if re.fullmatch("[a-z😀]", token[0])]

    writes("<think>😀 to be or</think>😀 *to be* or `to be`\n\n- 😀 to be or not")
    chat.ask("Hello")
    expect(chat.answer.locator("li")).to_have_text("😀 to be or not")
    sent = words(
        [piece["text"], step, bool(piece["drafter"])]
        for step, event in enumerate(front.steps)
        for piece in event["step"]["pieces"]
    )
    shown = "all => all.map(s => [s.textContent, Number(s.dataset.step), s.matches('.by')])"
    chat.until(lambda: words(chat.find("[data-step]").evaluate_all(shown)) == sent)
    assert any(guessed for *_, guessed in sent)


def test_an_answer_parsed_step_by_step_equals_one_parsed_at_once(chat, front, writes):
    text = "A\n\nB\n\n1. a\n\n2. b\n\nC\n=\n\n```\nx\n\ny\n```\n\n**D**"
    writes(text, text)
    front.steps_allowed = 0
    chat.send("Hello")
    while chat.button("Stop").is_visible():
        front.steps_allowed += 1
        chat.page.wait_for_timeout(100)
    assert not front.bodies[MARKDOWN][-1]["text"].startswith("A")  # settled blocks are not sent
    front.steps_allowed = math.inf
    chat.ask("Again")
    expect(chat.find(".answer strong")).to_have_text(["D", "D"])
    first, second = (
        re.sub(r"</?span[^>]*>", "", answer.inner_html()) for answer in chat.find(".answer").all()
    )
    assert first == second and first.count("<ol") == 1


@on_both_screens
def test_sums_names_and_paths_are_whole_and_formulas_and_addresses_are_set(chat, writes):
    literal = r"2*3*4 = 24 in C:\src\__init__.py, at https://example.com/a_b_."
    wide = r"\boxed{" + " + ".join([r"\frac{a}{b}"] * 30) + "}"
    writes(f"<think>So \\(y_1\\)</think>{literal}\n\n\\(x^2\\) \\(\\odd\\)\n\\[\n{wide}\n\\]")
    chat.ask("Hello")
    expect(chat.answer.locator("mfrac")).to_have_count(30)
    expect(chat.paragraphs.nth(1)).to_have_text(literal)
    expect(chat.answer.get_by_role("link")).to_have_attribute("href", "https://example.com/a_b_")
    expect(chat.answer.locator(".thinking msub")).to_have_text("y1")
    expect(chat.answer).to_contain_text(r"\(\odd\)")
    base, power = (each.bounding_box() for each in chat.find("msup > *").all())
    assert power["y"] < base["y"] and power["x"] > base["x"]
    assert chat.fits_the_screen()
    guessed = chat.find(".displayed .by").first
    guessed.dispatch_event("click")
    expect(guessed).to_have_class(re.compile("chosen"))


def test_markup_from_the_model_stays_text(chat, writes):
    links = "[a](javascript:window.hacked=1) <data:text/html,b> ![c](https://example.com/c.png)"
    writes(f"<think>{ATTACK}</think>{ATTACK}\n\n{links}\n\n```<img/src=x>\n{ATTACK}\n```")
    chat.ask(ATTACK)
    expect(chat.answer.locator("pre")).to_have_text(ATTACK)
    expect(chat.answer).to_contain_text("[a](javascript:window.hacked=1) <data:text/html,b> c")
    assert chat.find("main a").evaluate_all("all => all.map(a => a.href)") == [links[-26:-1]]
    assert chat.find("body script, body img").count() == 0
    assert chat.page.evaluate("window.hacked") is None


@on_both_screens
def test_thinking_is_open_while_it_runs_and_then_folds(chat, front, writes):
    writes("<think>Let me *ponder* that for a good while.</think>Four.")
    front.steps_allowed = 20
    chat.send("2 + 2?")
    expect(chat.find(".thinking em")).to_be_visible()
    front.steps_allowed = math.inf
    expect(chat.answer).to_have_text(re.compile(r"^Thought.*\s+Four.$"), use_inner_text=True)
    chat.find("summary").click()
    on_screen(chat.find(".thinking em"))


@pytest.mark.parametrize(
    ("first", "rest", "begun", "whole"),
    [
        ("One two three", " three", "One two", ["One two three"]),
        ("One tw世", "世", "One tw", ["One tw世"]),
        ("<think>Hm, so it", " it is</think>Yes", "<think>Hm, so", ["Hm, so it is", "Yes"]),
    ],
)
def test_an_answer_that_was_cut_off_says_so_and_continues(chat, writes, first, rest, begun, whole):
    writes(first, rest)
    chat.set("Most tokens", "7")
    chat.ask("Count")
    expect(chat.status).to_contain_text("Cut off")
    chat.set("Most tokens", "")
    chat.button("Continue").click()
    expect(chat.answer.locator("p")).to_have_text(whole)
    assert writes.prompts[-1].endswith(f"assistant: {begun}")
    expect(chat.button("Continue")).to_be_hidden()


# The tree


@on_both_screens
def test_trees_open_by_mouse_and_keyboard_and_a_legend_names_the_colours(visit, server):
    chat = visit(server.url)
    chat.set("Most tokens", "40")
    chat.ask("the type")
    on_screen(chat.find("#tree .accepted").first)  # with no click
    guessed = chat.answer.locator(".by:visible").first
    guessed.click()
    colour = re.search(r"by\d", guessed.get_attribute("class"))[0]
    on_screen(chat.find(f"#legend .{colour}"))
    expect(chat.find("#legend")).to_contain_text(
        re.compile("lookup.*model:.*not guessed.*rejected")
    )
    chat.page.keyboard.press("Home")
    chat.page.keyboard.press("ArrowRight")
    expect(chat.find("#step-title")).to_contain_text("Step 2 of")
    expect(chat.find("#step-summary")).to_contain_text("of 3 guesses")
    chat.button("Next step").click()
    expect(chat.find("#step-title")).to_contain_text("Step 3 of")
    expect(chat.find("#acceptance")).to_contain_text("%")


@on_both_screens
def test_the_largest_tree_stays_legible_and_scrolls(visit, marked, writes):
    sentence = "The quick brown fox jumps over the lazy dog, packs my box with five dozen jugs. "
    writes(sentence * 3)
    with Engine(marked, drafters="lookup", draft_tokens=64, threads=1) as engine:
        front = UnreliableServer(Models.of(engine, ["m"]))
        try:
            chat = visit(front.url)
            chat.ask("Hello")
            assert chat.find("#tree .accepted").count() > 30
            sizes = "all => all.map(each => parseFloat(getComputedStyle(each).fontSize))"
            assert min(chat.find("#tree :is(code, small)").evaluate_all(sizes)) >= 12
            chat.find("#tree .token").last.scroll_into_view_if_needed()
            on_screen(chat.find("#tree .token").last)
            on_screen(chat.button("Next step"))
            on_screen(chat.message)
            assert chat.fits_the_screen()
        finally:
            front.vanish()


def test_one_tree_shows_several_drafters_each_in_its_colour(visit, marked, writes):
    writes("<think>to be or not to be or</think>to be or not to be")
    with Engine(marked, drafters=f"lookup,model:{marked}", draft_tokens=12, threads=1) as engine:
        front = UnreliableServer(Models.of(engine, ["m"]))
        try:
            chat = visit(front.url)
            chat.ask("to be or not")
            trees = [[node["drafter"] for node in each["step"]["tree"]] for each in front.steps]
            mixed = next(number for number, tree in enumerate(trees) if len(set(tree)) > 1)
            chat.page.reload()
            expect(chat.find("#step-title")).to_contain_text(f"of {len(trees)}")
            chat.find("#step").fill(str(mixed))
            colours = "all => all.map(each => each.className.match(/by\\d/)[0])"
            shown = chat.find("#tree .by").evaluate_all(colours)
            assert len(shown) == len(trees[mixed])
            assert set(shown) == set(chat.find("#legend .by").evaluate_all(colours))
            assert len(set(shown)) == 2
        finally:
            front.vanish()


def test_parts_of_a_character_are_shown_as_bytes(chat, writes):
    writes("世界 世界 世界 世界")
    chat.ask("Hello")
    expect(chat.answer.locator("p")).to_have_text("世界 世界 世界 世界")
    chat.answer.get_by_text("世").last.click()
    expect(chat.find("#tree")).to_contain_text("\\x96")
    assert "\ufffd" not in chat.find("body").inner_text()


# While an answer runs


@on_both_screens
def test_it_scrolls_with_the_answer_unless_the_reader_has_scrolled_up(chat, front, writes):
    writes(LINES)
    front.steps_allowed = 130
    chat.send("Hello")
    chat.until(lambda: chat.scrolled()[0] > 250 and chat.scrolled()[1] <= 1)
    on_screen(chat.button("Stop"))
    chat.find("#scroller").hover()
    chat.page.mouse.wheel(0, -10_000)
    chat.until(lambda: chat.scrolled()[0] == 0)
    front.steps_allowed = 200
    expect(chat.answer).to_contain_text("Line 50")
    assert chat.scrolled()[0] == 0
    on_screen(chat.button("Stop"))
    chat.button("↓ Latest").click()
    front.steps_allowed = math.inf
    on_screen(chat.answer.locator("p", has_text="Line 89"))


@on_both_screens
def test_what_is_typed_during_an_answer_is_never_erased(chat, front, writes):
    writes("A slow answer.")
    front.steps_allowed = 0
    chat.send("Same")
    chat.message.fill("Same")
    chat.page.keyboard.press("Enter")
    front.steps_allowed = math.inf
    chat.wait()
    chat.page.reload()
    expect(chat.message).to_have_value(re.compile(r"^Same\n?$"))
    expect(chat.find(".question")).to_have_text(["Same"])


def test_a_double_click_on_send_does_not_stop_the_answer(chat, front, writes):
    writes("All of it.")
    front.steps_allowed = 0
    chat.message.fill("Hello")
    chat.button("Send").dblclick()
    front.steps_allowed = math.inf
    expect(chat.answer.locator("p")).to_have_text("All of it.")


# A slow, a failing and a vanished server


@on_both_screens
def test_stop_keeps_what_a_slow_server_wrote_and_hangs_up(chat, front, writes):
    writes("**abcdefghij**", "Next.")
    front.steps_allowed, front.hanging = 5, {MARKDOWN}
    chat.send("Hello")
    expect(chat.find(".unparsed").last).to_have_text("**abc")
    chat.button("Stop").click()
    expect(chat.status).to_have_text("Stopped.")
    chat.until(lambda: front.hang_ups)
    front.steps_allowed, front.hanging = math.inf, set()
    chat.ask("More")
    assert front.said == ["Hello", "**abc", "More"]


@on_both_screens
def test_stop_works_while_a_real_server_hangs_and_its_death_is_told(visit, roomy):
    with serving(roomy, "--threads", 1) as server:
        chat = visit(server.url)
        server.process.send_signal(signal.SIGSTOP)
        try:
            chat.send("the type")
            expect(chat.status).to_contain_text("Waiting for the server")
            chat.button("Stop").click()
            expect(chat.status).to_contain_text("Not answered")
            chat.button("Try again").click()
        finally:
            server.process.kill()
        expect(chat.alerts).to_contain_text("The server cannot be reached")
        on_screen(chat.alerts)


def test_escape_stops_even_before_the_models_are_known(chat, front):
    front.hanging = {"/v1/models"}
    chat.page.reload()
    chat.message.fill("Hello")
    chat.page.keyboard.press("Enter")
    expect(chat.button("Stop")).to_be_visible()
    chat.page.keyboard.press("Escape")
    expect(chat.status).to_contain_text("Not answered")


@on_both_screens
def test_a_vanished_server_is_told_and_the_answer_goes_on_when_it_is_back(chat, front, writes):
    writes("# abcdefghij", "efghij")
    front.steps_allowed = 6
    chat.send("Hello")
    expect(chat.answer.locator("h1")).to_have_text("abcd")
    front.vanish()
    expect(chat.alerts).to_contain_text(re.compile("server was lost|server cannot be reached"))
    on_screen(chat.alerts)
    front.steps_allowed = math.inf
    front.start()
    expect(chat.alerts).to_have_count(0)
    chat.button("Continue").click()
    expect(chat.answer.locator("h1")).to_have_text("abcdefghij")


@on_both_screens
@pytest.mark.parametrize(
    ("status", "text", "told"),
    [
        (429, '{"error": {"message": "The queue is full."}}', "The queue is full."),
        (200, ': keep-alive\n\ndata: {"error": {"message": "No memory."}}\n\n', "No memory."),
        (502, "<html>Bad Gateway</html>", "it answered with status 502"),
        (200, ": keep-alive\n\n", "lost before the answer ended"),
        (200, "data: {half\n\n", "could not be read"),
    ],
)
def test_a_failure_stays_on_its_turn_until_it_is_mended(chat, front, writes, status, text, told):
    writes("Mended.")
    front.replies[CHAT] = status, text
    chat.ask("Hello")
    expect(chat.status).to_contain_text(told)
    on_screen(chat.status)
    chat.page.reload()
    expect(chat.status).to_contain_text(told)
    expect(chat.button("Edit message")).to_be_hidden()
    front.replies.clear()
    chat.button("Try again").click()
    expect(chat.answer.locator("p")).to_have_text("Mended.")
    expect(chat.alerts).to_have_count(0)
    expect(chat.find(".question")).to_have_text(["Hello"])


@on_both_screens
def test_a_prompt_that_is_too_long_can_be_edited_and_sent_again(chat, front, writes):
    writes(LINES, "Better.")
    chat.ask("Hello")
    chat.ask("word " * 1000)
    expect(chat.status).to_have_text(re.compile("This message is too long.*Shorten it by"))
    on_screen(chat.status)
    expect(chat.button("Try again")).to_be_hidden()
    chat.message.fill("Typed meanwhile")
    chat.button("Edit message").click()
    editor = chat.page.get_by_label("Edit the question")
    expect(editor).to_have_value("word " * 1000)
    editor.fill("word")
    chat.button("Send again").click()
    on_screen(chat.answer.locator("p", has_text="Better."))
    assert front.said == ["Hello", LINES, "word"]
    expect(chat.message).to_have_value("Typed meanwhile")


@on_both_screens
def test_a_wrong_key_is_told_until_it_is_right_and_loses_nothing(chat, front, writes):
    writes("**Kept**")
    chat.ask("Hello")
    expect(chat.answer.locator("strong")).to_be_visible()
    front.vanish()
    front.start(key="another")
    chat.page.reload()
    expect(chat.alerts).to_have_text("That API key is wrong.")
    on_screen(chat.alerts)
    expect(chat.answer).to_contain_text("**Kept**")
    chat.page.get_by_label("API key").fill("")
    expect(chat.alerts).to_have_text("This server needs an API key.")
    chat.page.get_by_label("API key").fill("世")
    expect(chat.alerts).to_have_text("That API key is wrong.")
    chat.log_in(" another ")
    expect(chat.answer.locator("strong")).to_have_text("Kept")
    expect(chat.alerts).to_have_count(0)


def test_an_answer_too_long_for_one_request_is_parsed_in_parts(chat, front):
    text = ("word " * 2000 + "\n\n") * 6 + "**End**"
    step = {"seconds": 0, "pieces": [], "checked": 0, "tree": []}
    event = {"step": step, "choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}
    front.replies[CHAT] = 200, f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n"
    chat.ask("Hello")
    expect(chat.answer.locator("strong")).to_have_text("End")
    expect(chat.paragraphs).to_have_count(7)


def test_text_that_could_not_be_parsed_is_shown_and_parsed_later(chat, front, writes):
    writes("**Late**")
    front.replies[MARKDOWN] = 500, ""
    chat.ask("Hello")
    expect(chat.find(".unparsed").last).to_have_text("**Late**")
    front.replies.clear()
    chat.page.reload()
    expect(chat.answer.locator("strong")).to_have_text("Late")
    expect(chat.find(".unparsed").last).to_be_empty()


# The conversation


@on_both_screens
def test_a_race_confirms_equal_text_and_is_part_of_the_conversation(chat, front, writes):
    light = chat.page.evaluate("getComputedStyle(document.body).backgroundColor")
    chat.page.emulate_media(color_scheme="dark")
    assert chat.page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    writes(*["to be or not to be or not"] * 2, "Yes.")
    chat.ask("Hello", "Race")
    chat.page.reload()
    expect(chat.find(".verdict")).to_contain_text("The text is equal.")
    expect(chat.paragraphs).to_have_count(2)
    lanes = chat.find(".lanes .answer").all()
    assert [bool(lane.locator(".by").count()) for lane in lanes] == [False, True]
    assert chat.fits_the_screen()
    chat.ask("Sure?")
    assert front.said == ["Hello", "to be or not to be or not", "Sure?"]


def test_a_race_whose_texts_differ_says_so(chat, writes):
    writes("One.", "Another.")
    chat.ask("Hello", "Race")
    expect(chat.find(".verdict")).to_contain_text("The text differs!")


@on_both_screens
def test_a_reload_keeps_the_conversation_even_within_an_answer(chat, front, writes):
    writes("to be or not to be", "abcdefghij", "efghij")
    chat.ask("First")
    front.steps_allowed = 4
    chat.send("Second")
    expect(chat.answer.locator("p")).to_have_text("abcd")
    chat.page.reload()
    expect(chat.find(".answer p")).to_have_text(["to be or not to be", "abcd"])
    chat.find(".answer .by").last.click()
    on_screen(chat.find("#tree .accepted").first)
    front.steps_allowed = math.inf
    chat.button("Continue").click()
    expect(chat.answer.locator("p")).to_have_text("abcdefghij")
    assert front.said == ["First", "to be or not to be", "Second", "abcd"]


# Settings


@on_both_screens
def test_settings_reach_the_model_and_outlast_a_reload(chat, front, writes):
    writes("Arr.")
    chat.set("System prompt", "Be a pirate.")
    chat.set("Thinking", "Off")
    chat.set("Temperature", "2.5")
    chat.send("Hello")
    expect(chat.alerts).to_contain_text("from 0 to 2")
    on_screen(chat.alerts)
    chat.page.get_by_label("Temperature").fill("0.75")
    expect(chat.alerts).to_have_count(0)
    chat.page.reload()
    chat.button("Send").click()
    expect(chat.answer.locator("p")).to_have_text("Arr.")
    assert front.said == ["Be a pirate.", "Hello"]
    assert front.bodies[CHAT][-1].items() >= {"temperature": 0.75, "enable_thinking": False}.items()


class TestSeveralModels:
    @pytest.fixture
    def models(self, engine):
        def fail():
            raise OutriderError("Its files are gone.")

        entries = [Entry(["us/broken"], fail), Entry(["us/sound"], lambda: engine)]
        return Models(entries, memory=10**9)

    @on_both_screens
    def test_the_picker_chooses_the_model_and_is_remembered(self, chat, front, writes):
        writes("Here.")
        picker = chat.page.get_by_label("Model", exact=True)
        chat.ask("Hello")
        expect(chat.status).to_contain_text("us/broken could not be loaded. Its files are gone.")
        picker.select_option(label="sound")
        chat.page.reload()
        expect(picker).to_have_value("us/sound")
        chat.button("Try again").click()
        expect(chat.answer.locator("p")).to_have_text("Here.")
        assert front.bodies[CHAT][-1]["model"] == "us/sound"


def test_a_draft_is_read_before_it_is_sent_and_a_long_prompt_shows_its_progress(
    chat, engine, writes, monkeypatch
):
    writes("One.", "Two.")
    before = engine.metrics
    chat.message.fill("tide " * 100)
    chat.until(lambda: engine.metrics.read_ahead_tokens > before.read_ahead_tokens + 500)
    chat.ask("tide " * 100 + "?")
    assert engine.metrics.used_ahead_tokens > before.used_ahead_tokens + 500
    forward = runner_of(engine).forward
    monkeypatch.setattr(
        runner_of(engine), "forward", lambda feeds: time.sleep(0.2) or forward(feeds)
    )
    chat.send("moon " * 300)
    expect(chat.status).to_have_text(re.compile(r"Reading [\d,]+ of 2,0\d\d tokens…"))
    chat.wait()
