import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from outrider.server.models import Models
from tests.server.chat_page import SCREENS, ChatPage
from tests.server.unreliable import KEY, UnreliableServer


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")  # without one, Playwright starts its own
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def screen():
    return "desktop"


@pytest.fixture
def context(browser, screen):
    """One browser profile, whose tabs share its storage."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(**SCREENS[screen], permissions=permissions) as context:
        yield context


@pytest.fixture
def visit(context):
    """Open the page in a new tab. It must never fail, nor ask anything of another host."""
    requests, errors, servers = [], [], []
    context.on("request", lambda request: requests.append(request.url))
    context.on("weberror", lambda error: errors.append(error.error))

    def visit(url, key=KEY):
        servers.append(url.partition("#")[0])
        chat = ChatPage(context.new_page())
        chat.page.goto(url)
        if key:
            chat.log_in(key)
        return chat

    yield visit
    assert not errors and all(url.startswith(tuple(servers)) for url in requests)


@pytest.fixture
def models(engine):
    engine.forget()
    return Models.of(engine, ["m"])


@pytest.fixture
def front(models):
    server = UnreliableServer(models)
    yield server
    server.vanish()


@pytest.fixture
def chat(front, visit):
    return visit(front.url)
