"""The list of conversations, the versions of a turn, and several tabs."""

import json
import math

import pytest
from playwright.sync_api import expect

from tests.server.chat_page import ATTACK, on_both_screens

pytestmark = pytest.mark.download

# The list


@on_both_screens
def test_each_conversation_is_listed_and_has_its_address_and_draft(chat, front, writes):
    writes("One.", "Two.")
    chat.ask("First")
    first = chat.page.url
    chat.message.fill("Not sent")
    chat.button("New chat").click()
    expect(chat.message).to_be_empty()
    chat.ask("Second")
    assert front.said == ["Second"] and chat.page.url != first
    chat.page.reload()
    expect(chat.titles).to_have_text(["Second", "First"])
    chat.open("First")
    expect(chat.paragraphs).to_have_text(["One."])
    expect(chat.message).to_have_value("Not sent")
    assert chat.page.url == first and chat.fits_the_screen()
    chat.page.go_back()
    expect(chat.paragraphs).to_have_text(["Two."])


def test_an_answer_goes_on_while_another_conversation_is_open(chat, front, writes):
    writes("abcdefghij", "Ok")
    front.steps_allowed = 4
    chat.send("Slow")
    expect(chat.paragraphs).to_have_text(["abcd"])
    chat.button("New chat").click()
    chat.ask("Quick")
    front.steps_allowed = math.inf
    expect(chat.paragraphs).to_have_text(["Ok"])
    chat.open("Slow")
    expect(chat.paragraphs).to_have_text(["abcdefghij"])


@on_both_screens
def test_a_conversation_is_renamed_found_exported_and_deleted_as_text(chat, writes):
    writes("<think>Hm.</think>A *walrus*.", "A seal.", "Two.")
    chat.ask(f"(a+ {ATTACK}")
    chat.button("Regenerate").click()
    expect(chat.paragraphs).to_have_text(["A seal."])
    chat.button("Previous version").click()
    chat.button("New chat").click()
    chat.ask("Other")
    chat.choose(f"(a+ {ATTACK}", "Rename")
    title = "../<b>Zoo</b> & 世"
    chat.page.get_by_label("Title").fill(title)
    chat.page.keyboard.press("Enter")
    expect(chat.titles).to_have_text(["Other", title])
    chat.page.reload()
    chat.show_list()
    search = chat.page.get_by_label("Search conversations")
    found = {"(A+": [title], "other": ["Other"], "SEAL": [title], "<i>.*": [], "<b>zoo": [title]}
    for query, titles in found.items():
        search.fill(query)
        expect(chat.titles).to_have_text(titles)
    assert chat.find("#chats :is(b, i, img, script)").count() == 0

    text = f"{title}\n\nYou:\n(a+ {ATTACK}\n\nm, thinking:\nHm.\n\nm:\nA *walrus*.\n"
    assert chat.export(title, "Export text") == ("b-Zoo-b-世.txt", text)
    whole = json.loads(chat.export(title, "Export JSON")[1])
    assert [turn["answer"]["content"] for turn in whole["turns"]] == ["A *walrus*.", "A seal."]
    assert whole["version"] == 2 and whole["turns"][0]["steps"]["answer"]

    chat.choose(title, "Delete")  # and the question whether to is answered with no
    search.fill("")
    expect(chat.titles).to_have_count(2)
    chat.delete(title)
    expect(chat.titles).to_have_text(["Other"])
    chat.page.reload()
    expect(chat.titles).to_have_text(["Other"])


def test_an_unknown_address_says_so_and_starts_a_new_conversation(visit, front, writes):
    writes("One.")
    chat = visit(f"{front.url}/#%zz<b>")
    expect(chat.find("#notices")).to_contain_text("no conversation at that address")
    chat.ask("First")
    chat.page.reload()
    expect(chat.paragraphs).to_have_text(["One."])


# Versions


def test_an_edit_is_a_version_and_the_other_keeps_its_later_turns(chat, front, writes):
    writes("One.", "Two.", "Uno.", "Three.")
    chat.ask("First")
    chat.ask("Second")
    chat.edit(0, "Primero")
    chat.page.keyboard.press("Enter")
    expect(chat.paragraphs).to_have_text(["Uno."])
    assert front.said == ["Primero"]
    chat.button("Previous version").click()
    expect(chat.paragraphs).to_have_text(["One.", "Two."])
    expect(chat.find(".versions").first).to_contain_text("1/2")
    chat.page.reload()
    chat.ask("Third")
    assert front.said == ["First", "One.", "Second", "Two.", "Third"]
    chat.button("Next version").click()
    expect(chat.questions).to_have_text(["Primero"])


def test_a_stopped_regeneration_and_a_refused_edit_destroy_nothing(chat, front, writes):
    writes("Finished.", "Never seen.")
    chat.ask("First")
    front.steps_allowed = 0
    chat.button("Regenerate").click()
    expect(chat.paragraphs).to_have_count(0)
    chat.page.keyboard.press("Escape")
    expect(chat.paragraphs).to_have_text(["Finished."])
    chat.edit(0, "word " * 1000)
    chat.button("Send again").click()
    expect(chat.status).to_contain_text("too long")
    chat.page.reload()
    chat.button("Previous version").click()
    chat.page.keyboard.press("Enter")  # the focus has stayed on that button
    expect(chat.paragraphs).to_have_text(["Finished."])


@on_both_screens
def test_an_open_edit_is_kept_until_it_is_sent_or_cancelled(chat, writes):
    writes("One.", "Uno.")
    chat.ask("First")
    chat.edit(0, "Primero")
    chat.button("New chat").click()
    chat.open("First")
    expect(chat.editor).to_have_value("Primero", timeout=5000)
    chat.page.reload()
    expect(chat.editor).to_have_value("Primero")
    chat.button("Send again").click()
    expect(chat.paragraphs).to_have_text(["Uno."])
    chat.button("Previous version").click()
    expect(chat.questions).to_have_text(["First"])
    chat.edit(0, "Dropped")
    chat.button("Cancel").click()
    chat.page.reload()
    expect(chat.questions).to_have_text(["First"])


# Tabs


def test_a_second_tab_asks_while_the_first_is_still_being_answered(chat, visit, front, writes):
    writes("abcdefghij", "Ok")
    front.steps_allowed = 4
    chat.send("First")
    expect(chat.paragraphs).to_have_text(["abcd"])
    other = visit(chat.page.url)
    expect(other.paragraphs).to_have_text(["abcd"])
    expect(other.status).to_contain_text("Another tab")
    expect(other.button("Continue")).to_be_hidden()
    other.ask("Second")
    front.steps_allowed = math.inf
    for tab in (chat, other):
        expect(tab.paragraphs).to_have_text(["abcdefghij", "Ok"])
    chat.page.reload()
    expect(chat.paragraphs).to_have_text(["abcdefghij", "Ok"])


def test_a_second_tab_asks_while_the_first_has_an_edit_open(chat, visit, writes):
    writes("One.", "Two.", "Uno.")
    chat.ask("First")
    chat.edit(0, "Primero")
    other = visit(chat.page.url)
    other.ask("Second")
    expect(chat.paragraphs).to_have_text(["One.", "Two."])
    expect(chat.editor).to_have_value("Primero")
    chat.button("Send again").click()
    expect(chat.paragraphs).to_have_text(["Uno."])
    expect(other.find(".versions").first).to_contain_text("1/2")
    expect(other.paragraphs).to_have_text(["One.", "Two."])


def test_a_new_chat_in_a_second_tab_leaves_the_first_alone(chat, visit, front, writes):
    writes("One.", "Other.", "Two.")
    chat.ask("First")
    other = visit(chat.page.url)
    chat.message.fill("Mine")
    other.message.fill("Theirs")
    other.button("New chat").click()
    other.ask("Elsewhere")
    expect(chat.titles).to_have_text(["Elsewhere", "First"])
    chat.page.reload()
    chat.button("Send").click()
    expect(chat.paragraphs).to_have_text(["One.", "Two."])
    assert front.said == ["First", "One.", "Mine"]


def test_two_tabs_that_continue_one_answer_at_once_make_two_versions(chat, visit, front, writes):
    writes("abcdef", " left", " right")
    chat.set("Most tokens", "3")
    chat.ask("First")
    chat.set("Most tokens", "")
    # So that the second tab has not heard of the first one's click when it makes its own.
    chat.page.evaluate("() => { BroadcastChannel.prototype.postMessage = () => {}; }")
    other = visit(chat.page.url)
    expect(other.paragraphs).to_have_text(["abc"])
    for tab, text in ((chat, "abc left"), (other, "abc right")):
        tab.button("Continue").click()
        expect(tab.paragraphs).to_have_text([text])
    for tab in (chat, other):
        expect(tab.find(".versions")).to_contain_text("/2")
    chat.page.reload()
    expect(chat.paragraphs).to_have_text(["abc right"])
    chat.find(".versions button:enabled").click()
    expect(chat.paragraphs).to_have_text(["abc left"])


def test_deleting_in_one_tab_stops_the_answer_in_another_and_keeps_its_draft(
    chat, visit, front, writes
):
    writes("abcdefghij")
    front.steps_allowed = 4
    chat.send("First")
    expect(chat.paragraphs).to_have_text(["abcd"])
    chat.message.fill("Typed meanwhile")
    visit(front.url).delete("First")
    expect(chat.find("#notices")).to_contain_text("was deleted")
    expect(chat.message).to_have_value("Typed meanwhile")
    chat.until(lambda: front.hang_ups)
    chat.page.reload()
    expect(chat.find("#no-entries")).to_contain_text("will be listed")


def test_a_setting_in_one_tab_leaves_the_system_prompt_of_another(chat, visit, front):
    other = visit(front.url)
    chat.set("System prompt", "Be brief.")
    other.set("Temperature", "1")
    chat.page.reload()
    expect(chat.page.get_by_label("System prompt")).to_have_value("Be brief.", timeout=5000)
    expect(chat.page.get_by_label("Temperature")).to_have_value("1")
