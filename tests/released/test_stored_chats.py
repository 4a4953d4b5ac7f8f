"""The chats that an earlier release kept go on: saved ones, typed lines and the playground's."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cli.test_commands import OUTRIDER, invoke
from tests.server.chat_page import ChatPage
from tests.serving import serving
from tests.terminal import terminal

pytestmark = [pytest.mark.download, pytest.mark.usefixtures("store")]


def test_a_saved_chat_and_the_history_come_back(second, target):
    chat = ["chat", target, "--max-tokens", 6, "--drafters", "none"]
    with terminal([second.python, "-m", "outrider", *chat]) as shown:
        shown.wait_for_prompt("/help")
        lines = {"/set system Be brief.": "Set:", "/set top_k 3": "top_k 3", "Naïve?": "cut off"}
        for line, reply in (lines | {"/save then": "Saved"}).items():
            shown.type(f"{line}\r")
            shown.wait_for_prompt(reply)

    invoke("chat", target, stdin="/load then\n/save now\n")
    then, now = (json.loads(Path(f"{name}.json").read_text()) for name in ("then", "now"))
    assert now == then and len(now["messages"]) == 3 and now["settings"]["top_k"] == 3
    with terminal([*OUTRIDER, *chat]) as shown:
        shown.wait_for_prompt("/help")
        shown.type("\x1b[A" * 2)  # Up
        shown.wait_for(lambda text: text.endswith("> Naïve?"))


def test_the_playground_shows_the_same_conversation_and_goes_on(second, target):
    def visit(server, stored):
        # A browser keeps each port's storage apart, and the two servers have different ones.
        state = {"origins": [{"origin": server.url, "localStorage": stored}]}
        chat = ChatPage(browser.new_context(storage_state=state).new_page())
        chat.page.goto(server.url)
        chat.log_in(server.key)
        return chat

    def shown(chat):
        """Return each answer, and all guessed text. Stars are left out, as the release hid some."""
        answers, guessed = (chat.find(s).all_text_contents() for s in (".answer", ".answer .by"))
        return [text.replace("*", "") for text in answers], "".join(guessed).replace("*", "")

    flags = ["--drafters", "lookup", "--draft-tokens", 2, "--threads", 1]
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with serving(target, *flags, python=second.python) as server:
            chat = visit(server, [])
            chat.set("Most tokens", "24")
            chat.ask("First")
            chat.ask("Second", "Race")
            chat.message.fill("Not sent yet")
            chat.until(lambda: "Not sent" in chat.page.evaluate("JSON.stringify(localStorage)"))
            chat.page.reload()
            expect(chat.find(".unparsed:not(:empty)")).to_have_count(0)
            answers, guessed = shown(chat)
            (origin,) = chat.page.context.storage_state()["origins"]
        assert len(answers) >= 2 and all(answers) and guessed

        with serving(target, *flags) as server:
            chat = visit(server, origin["localStorage"])
            chat.until(lambda: shown(chat) == (answers, guessed))
            chat.until(lambda: chat.page.evaluate("!localStorage['outrider.turns']"))
            chat.page.reload()  # now from IndexedDB
            chat.until(lambda: shown(chat) == (answers, guessed))
            expect(chat.page.get_by_label("Most tokens")).to_have_value("24")
            expect(chat.message).to_have_value("Not sent yet")
            chat.button("Send").click()
            expect(chat.find(".answer")).to_have_count(len(answers) + 1)
            chat.wait()
            expect(chat.alerts).to_have_count(0)
