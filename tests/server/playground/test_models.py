"""Which model wrote an answer, and what happens when its context is full."""

import json
import math

import pytest
from playwright.sync_api import expect

from outrider import Engine
from outrider.server.models import Entry, Models
from tests.server.unreliable import CHAT, UnreliableServer

pytestmark = pytest.mark.download


@pytest.fixture
def models(engine):
    """Two names for the scripted model, which holds 4,096 tokens of one byte each."""
    return Models([Entry([name], lambda: engine) for name in ("us/one", "us/two")], memory=10**9)


def pick(chat, name):
    chat.page.get_by_label("Model", exact=True).select_option(label=name)


def test_an_answer_names_its_models_however_it_ended(chat, front, writes):
    writes("<think>abcdefghij", "efgh</think>Yes")
    front.steps_allowed = 5
    chat.send("Hello")
    expect(chat.paragraphs).to_have_text(["abcd"])
    chat.button("Stop").click()
    expect(chat.status).to_have_text("Stopped.")
    expect(chat.byline).to_contain_text("one · 5 tokens")
    front.steps_allowed = math.inf
    pick(chat, "two")
    chat.set("Most tokens", "6")
    chat.button("Continue").click()
    expect(chat.status).to_contain_text("Cut off")
    chat.page.reload()
    expect(chat.paragraphs).to_have_text(["abcdefgh", "Y"])
    expect(chat.byline).to_contain_text("one, continued by two · 11 tokens")


def test_only_models_that_can_chat_are_offered(chat, front):
    def listed(**capabilities):
        cards = [{"id": name, "capabilities": each} for name, each in capabilities.items()]
        front.replies["/v1/models"] = 200, json.dumps({"data": cards})
        chat.page.reload()

    listed(embeds=["embedding"], chats=["completion", "vision"], untold=None)
    expect(chat.find("#model option")).to_have_text(["chats", "untold"])
    listed(embeds=["embedding"])
    expect(chat.alerts).to_contain_text("no model that can chat")


def test_a_full_context_goes_on_without_the_oldest_turns_and_says_so(chat, front, writes):
    writes("A.", "B.", "C.", "D.")
    chat.set("System prompt", "Be brief.")
    for letter in "abc":
        chat.ask(letter * 1100)
    assert front.said == ["Be brief.", "b" * 1100, "B.", "c" * 1100]  # with room for the answer
    chat.ask("d" * 1000)
    assert front.said == ["Be brief.", "c" * 1100, "C.", "d" * 1000]
    chat.page.reload()
    expect(chat.paragraphs).to_have_text(["A.", "B.", "C.", "D."])
    notes = [
        f"The context is full, so the oldest {n} left out." for n in ("turn is", "2 turns are")
    ]
    expect(chat.find(".left-out:visible")).to_have_text(notes)


def test_turns_are_also_left_out_when_the_servers_memory_holds_less(visit, marked, writes):
    writes.answer = lambda prompt: "B." if "bbb" in prompt else "A."
    with Engine(marked, drafters="none", threads=1, kv_memory=500_000) as engine:
        front = UnreliableServer(Models.of(engine, ["m"]))
        try:
            chat = visit(front.url)
            chat.ask("a" * 1200)
            chat.ask("b" * 1200)
            expect(chat.paragraphs).to_have_text(["A.", "B."])
            assert [len(body["messages"]) for body in front.bodies[CHAT]] == [1, 3, 1]
        finally:
            front.vanish()


def test_a_system_prompt_that_is_too_long_is_named(chat, writes):
    writes("Fine.")
    chat.set("System prompt", "rule " * 1000)
    chat.ask("Hello")
    chat.page.reload()
    expect(chat.status).to_contain_text("The system prompt is too long")
    expect(chat.button("Edit message")).to_be_hidden()
    chat.button("Edit system prompt").click()
    expect(chat.page.get_by_label("System prompt")).to_be_focused()
    chat.page.get_by_label("System prompt").fill("Be brief.")
    chat.page.keyboard.press("Escape")
    chat.button("Try again").click()
    expect(chat.paragraphs).to_have_text(["Fine."])


def test_an_answer_that_fills_the_context_can_be_continued_only_by_another_model(chat, writes):
    writes("word " * 40)
    chat.ask("a" * 4040)
    expect(chat.status).to_have_text("The answer has filled the model's context.")
    expect(chat.button("Continue")).to_be_hidden()
    pick(chat, "two")
    chat.button("Continue").click()  # but this one is no larger
    expect(chat.button("Continue")).to_be_hidden()
    expect(chat.status).to_have_text("The answer has filled the model's context.")
    expect(chat.answer).to_contain_text("word word")
