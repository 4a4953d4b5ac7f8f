"""The playground in a browser, and what a user does with it."""

from playwright.sync_api import expect

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}


class ChatPage:
    def __init__(self, page):
        self.page, self.find = page, page.locator
        self.message = page.get_by_label("Message", exact=True)
        self.answer = page.locator(".answer").last
        self.status = page.locator(".status").last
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
        self.wait()

    def wait(self):
        expect(self.button("Send")).to_be_visible()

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
