"""The playground in a browser, and what a user does with it."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}
ATTACK = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"

on_both_screens = pytest.mark.parametrize("screen", SCREENS)


class ChatPage:
    def __init__(self, page):
        self.page, self.find = page, page.locator
        self.message = page.get_by_label("Message", exact=True)
        self.answer = page.locator(".answer").last
        self.status = page.locator(".status").last
        self.byline = page.locator(".byline").last
        self.questions, self.paragraphs = page.locator(".question"), page.locator(".answer p")
        self.editor = page.get_by_label("Edit the question")
        self.titles = page.locator("#entries a")
        self.alerts = page.locator("[role=alert]:visible")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def log_in(self, key):
        self.page.get_by_label("API key").fill(key)
        expect(self.page.get_by_label("API key")).to_be_hidden()

    def set(self, label, value):
        self.button("Settings").click()
        field = self.page.get_by_label(label)
        is_menu = field.evaluate("field => field.tagName") == "SELECT"
        field.select_option(label=value) if is_menu else field.fill(value)
        self.page.keyboard.press("Escape")

    def send(self, text, button="Send"):
        self.message.fill(text)
        self.button(button).click()

    def ask(self, text, button="Send"):
        self.send(text, button)
        expect(self.message).to_be_empty()
        self.wait()

    def wait(self):
        expect(self.button("Send")).to_be_visible()

    def edit(self, turn, text):
        self.find(".turn").nth(turn).get_by_role("button", name="Edit", exact=True).click()
        self.editor.fill(text)

    def show_list(self):
        if not self.find("#chats").is_visible():
            self.button("Chats").click()

    def open(self, title):
        self.show_list()
        self.page.get_by_role("link", name=title, exact=True).click()

    def choose(self, title, option):
        """Choose from the menu of a conversation in the list."""
        self.show_list()
        self.button(f"Options for {title}").click()
        self.button(option).click()

    def export(self, title, option):
        """Return the file's name and its text."""
        with self.page.expect_download() as download:
            self.choose(title, option)
        return download.value.suggested_filename, Path(download.value.path()).read_text()

    def delete(self, title):
        self.page.once("dialog", lambda dialog: dialog.accept())
        self.choose(title, "Delete")

    def until(self, condition):
        for _ in range(1000):
            if condition():
                return
            self.page.wait_for_timeout(20)
        raise AssertionError("It never happened.")

    def scrolled(self):
        """Return the pixels of the conversation above the screen, and below it."""
        return self.find("#scroller").evaluate(
            "s => [s.scrollTop, s.scrollHeight - s.clientHeight - s.scrollTop].map(Math.round)"
        )

    def fits_the_screen(self):
        """Whether neither the page nor the conversation scrolls sideways, and the page not down."""
        return self.page.evaluate(
            """({width, height}) => {
                const page = document.documentElement;
                const chat = document.getElementById("scroller");
                return page.scrollWidth <= width && page.scrollHeight <= height
                    && chat.scrollWidth <= chat.clientWidth;
            }""",
            self.page.viewport_size,
        )


def on_screen(locator):
    expect(locator).to_be_in_viewport(ratio=0.99)
