"""A real headless Chromium, which fails a test on a console error or a network request."""

import shutil
from contextlib import contextmanager
from importlib.util import find_spec

from tests.support.tools import require

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    require(program and find_spec("playwright"), "Chromium and playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(browser, path, width=1280, **settings):
    problems = []
    address = path.resolve().as_uri()
    with browser.new_context(viewport={"width": width, "height": 900}, **settings) as context:
        page = context.new_page()
        page.on("console", lambda message: problems.append(f"console: {message.text}"))
        page.on("pageerror", lambda error: problems.append(f"error: {error}"))
        page.on("request", lambda sent: sent.url == address or problems.append(sent.url))
        page.goto(address)
        yield page
    assert not problems


def column(page, heading):
    """The texts under a heading of the first ranking, as they stand now."""
    table = page.locator(".ranking").first
    place = table.locator("thead th").all_text_contents().index(heading) + 1
    cells = table.locator(f"> div > table > tbody > tr:not(.opened) > td:nth-child({place})")
    return [text.strip() for text in cells.all_text_contents()]
