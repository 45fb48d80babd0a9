"""Runs real Chromium in a network with only loopback, and acts on the dashboard's page in it.

Playwright is imported late, since only the services' environment has it.
"""

import os
import shlex
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from support import debian
from support.project import wait_until

PATIENCE_MS = 90_000
_OPTION_OF = """async (chart) => {
    const name = `${location.protocol === "file:" ? "" : "/"}vendor/echarts.esm.min.js`;
    const echart = (await import(name)).getInstanceByDom(chart.querySelector(".plot"));
    return echart && JSON.parse(JSON.stringify(echart.getOption()));
}"""


@contextmanager
def chromium(network):
    """Yield a browser that can reach only the servers in `network`."""
    import playwright
    from playwright import sync_api

    if not shutil.which("chromium"):
        debian.install("chromium")
    sync_api.expect.set_options(timeout=PATIENCE_MS)
    # Playwright's driver starts the browser, and speaks to the test through pipes.
    node, driver = Path(playwright.__file__).parent / "driver/node", network.home / "node"
    driver.write_text(f'#!/bin/sh\nexec {shlex.join(network.command(node))} "$@"\n')
    driver.chmod(0o755)
    with mock.patch.dict(os.environ, PLAYWRIGHT_NODEJS_PATH=str(driver)):
        started = sync_api.sync_playwright().start()
    try:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = started.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser
        browser.close()
    finally:
        started.stop()


@contextmanager
def visiting(browser, url, *expected_errors, **options):
    """Yield a page at `url`, and then check that no tab logged an error or asked another site.

    `expected_errors` are parts of what Chromium logs for requests that the test makes fail.
    """
    home = url.partition("#")[0].partition("?")[0]
    errors, requests = [], []
    with browser.new_context(**{"viewport": {"width": 1280, "height": 900}} | options) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("console", lambda each: each.type == "error" and errors.append(each.text))
        context.on("weberror", lambda each: errors.append(each.error.stack))
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        try:
            yield page
        finally:
            print(*errors, sep="\n")
        assert page.locator("body img, body script").count() == 0, "users' text became markup"
    assert [text for text in errors if not any(part in text for part in expected_errors)] == []
    assert [each for each in requests if not each.startswith((home, "data:", "blob:"))] == []


def expect(subject):
    from playwright import sync_api

    return sync_api.expect(subject)


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def open_view(page, name):
    tab = page.get_by_role("navigation").get_by_role("link", name=name)
    tab.click()
    expect(tab).to_have_attribute("aria-current", "page")
    expect(page.locator(".view:visible")).to_have_count(1)


def listed(page):
    """Return the links that hold the ids in the table of trials."""
    return page.locator(".trials td.id a")


def expect_texts(locator, texts):
    """Wait for exactly these texts. Playwright's own wait pauses for longer between its looks."""
    with suppress(AssertionError):
        wait_until(lambda: locator.all_text_contents() == texts, PATIENCE_MS / 1000)
    assert locator.all_text_contents() == texts


def expect_listed(page, ids):
    expect_texts(listed(page), [str(id) for id in ids][:25])


def column(page, key):
    return page.locator(f".trials td[data-key='{key}']")


def drawn(region, holds=lambda option: True, place=0):
    """Wait until a chart in `region` has drawn what `holds` accepts, and return its option."""
    chart = region.locator(".chart[data-drawn]").nth(place)
    return wait_until(
        lambda: (option := chart.evaluate(_OPTION_OF)) and holds(option) and option,
        PATIENCE_MS / 1000,
    )


def curves_in(option):
    """Return the points of each curve in a chart by trial, without any faint unsmoothed one."""
    lines = (each for each in option["series"] if each and each["type"] == "lines")
    items = (item for each in lines if not each.get("silent") for item in each["data"])
    return {item["trial"]: item["coords"] for item in items}


def downloaded(page, name):
    """Press a button, and return the download that it starts."""
    with page.expect_download() as download:
        press(page, name)
    return download.value


def brush_first_axis(page, top, bottom):
    """Drag along the first parallel axis. The shares are of its length, from its top."""
    chart = page.locator(".chart.parallel[data-drawn]")
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    x, y, length = box["x"] + 44, box["y"] + 34, box["height"] - 44
    drag(page, (x, y + top * length), (x, y + bottom * length))


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def hover_until(page, chart, x, text):
    """Move down the chart, `x` pixels from its left, until a tooltip has the text."""
    chart.scroll_into_view_if_needed()
    box, tip = chart.bounding_box(), chart.locator(".tooltip")
    for y in range(20, int(box["height"]), 3):
        page.mouse.move(box["x"] + x, box["y"] + y)
        if text in "".join(tip.all_text_contents()):
            break
    expect(tip).to_contain_text(text)
