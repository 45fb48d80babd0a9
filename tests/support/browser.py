"""Real Chromium, in which a page may log no error and ask no other place than its own."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support import debian

PATIENCE_MS = 90_000


@contextmanager
def chromium():
    if not shutil.which("chromium"):
        debian.install("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser
        browser.close()


@contextmanager
def visiting(browser, url, expected_errors=(), **options):
    """Yield a page at `url`, and then check that it logged no error and asked no other site.

    `expected_errors` are parts of what Chromium logs for requests that the test makes fail.
    """
    home = url if url.startswith("file:") else url.partition("?")[0]
    errors, requests = [], []
    with browser.new_context(**{"viewport": {"width": 1280, "height": 900}} | options) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", lambda each: each.type == "error" and errors.append(each.text))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        try:
            yield page
        finally:
            print(*errors, sep="\n")
    assert [text for text in errors if not any(part in text for part in expected_errors)] == []
    assert [each for each in requests if not each.startswith((home, "data:"))] == []
