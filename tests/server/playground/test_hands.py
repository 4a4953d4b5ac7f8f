"""The focus, the keys, and targets for a finger."""

import pytest
from playwright.sync_api import expect

from tests.server.unreliable import KEY

pytestmark = pytest.mark.download
on_a_phone = pytest.mark.parametrize("screen", ["phone"])


def test_the_focus_goes_where_typing_does_and_escape_closes_an_edit(chat, front, writes):
    writes("One.", "Two.", "Three.", "Four.")
    chat.ask("First")
    chat.button("Regenerate").click()
    expect(chat.message).to_be_focused()
    chat.wait()
    chat.button("Edit").click()
    chat.page.keyboard.type(" again")
    expect(chat.editor).to_have_value("First again")
    chat.page.keyboard.press("Escape")
    expect(chat.questions).to_have_text(["First"])
    expect(chat.message).to_be_focused()
    chat.edit(0, "Second")
    chat.page.keyboard.press("Enter")
    expect(chat.paragraphs).to_have_text(["Three."])
    expect(chat.message).to_be_focused()

    chat.edit(0, "Dropped")
    front.steps_allowed = 0
    chat.send("Third")
    chat.editor.press("Escape")
    expect(chat.editor).to_be_hidden()
    expect(chat.button("Stop")).to_be_visible()  # that Escape was for the edit alone
    chat.button("New chat").click()
    expect(chat.message).to_be_focused()


@pytest.mark.parametrize("is_taken_first", [True, False])
def test_enter_after_a_key_does_not_send_the_draft(visit, front, is_taken_first):
    chat = visit(front.url, key=None)
    key = chat.page.get_by_label("API key")
    chat.message.fill("Half a")
    key.fill(KEY)
    if is_taken_first:
        expect(key).to_be_hidden()
    chat.page.keyboard.press("Enter")
    expect(key).to_be_hidden()
    expect(chat.message).to_have_value("Half a")
    expect(chat.questions).to_have_count(0)


@on_a_phone
def test_taps_on_one_spot_step_through_trees_of_any_height(chat, writes):
    writes("<think>to be or not</think>to be or not to see or not to be")
    chat.ask("Hello")
    chat.find("#step").fill("0")
    box, heights = chat.button("Next step").bounding_box(), set()
    for step in range(2, 24):
        chat.page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(chat.find("#step-title")).to_contain_text(f"Step {step} of")
        assert chat.button("Next step").bounding_box() == box
        heights.add(chat.find("#tree").bounding_box()["height"])
    assert len(heights) > 1
    chat.button("Hide").click()
    assert chat.button("Next step").bounding_box() == box


@on_a_phone
def test_every_control_is_large_enough_for_a_finger(chat, writes):
    def too_small():
        return chat.find(
            ":is(button, select, input, textarea, summary, nav a):visible"
        ).evaluate_all(
            """all => all.filter(each => Math.min(each.offsetWidth, each.offsetHeight) < 44)
                         .map(each => each.outerHTML)"""
        )

    writes(*["<think>Hm.</think>```\ncode\n```"] * 2)
    chat.ask("Hello")
    chat.button("Regenerate").click()
    chat.wait()
    expect(chat.button("Copy code")).to_be_visible()
    chat.button("Settings").click()
    assert not too_small()
    chat.page.keyboard.press("Escape")
    chat.show_list()
    chat.button("Options for Hello").click()
    assert not too_small()
