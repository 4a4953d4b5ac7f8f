import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# The browser is a download too.
pytestmark = pytest.mark.download

ATTACK = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"


@pytest.fixture
def page(server):
    chromium = shutil.which("chromium")
    assert chromium, "Install Debian's chromium."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        requests, errors = [], []
        page.goto(server.url)
        page.get_by_label("API key").fill(server.key)
        page.get_by_label("Most tokens").fill("40")
        yield page
        assert not errors and all(url.startswith(server.url) for url in requests)


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".step").first).to_be_attached()
    expect(page.locator("#send")).to_be_enabled(timeout=60_000)


def test_a_chat_is_coloured_and_its_trees_open_by_mouse_and_keyboard(page):
    ask(page, "the type")
    page.locator(".step:has(.by)").first.click()
    expect(page.locator("#tree li.accepted").first).to_be_visible()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tree")).to_contain_text("Step 2 checked 3 guesses")
    expect(page.locator("#acceptance")).to_contain_text("%")


def test_the_race_confirms_equal_text_on_a_narrow_dark_screen(page):
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.get_by_label("Message").fill("the type")
    page.get_by_label("Temperature").fill("0.5")
    page.get_by_role("button", name="Race").press("Enter")
    expect(page.get_by_role("status")).to_contain_text("The text is equal.", timeout=60_000)
    assert [bool(lane.locator(".by").count()) for lane in page.locator(".answer").all()] == [
        False,
        True,
    ]
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_markup_from_the_model_stays_text(page):
    def make_it_say_so(route):
        format = {"type": "json_schema", "json_schema": {"schema": {"const": ATTACK}}}
        more = {"response_format": format, "max_tokens": 200}
        route.continue_(post_data=route.request.post_data_json | more)

    page.route("**/chat/completions", make_it_say_so)
    ask(page, ATTACK)
    page.locator(".step").nth(1).click()
    expect(page.locator(".answer")).to_contain_text(ATTACK)
    assert page.locator("main script, main img").count() == 0
    assert page.evaluate("window.hacked") is None
