"""Measures how soon the dashboard shows and filters a large sweep, and the bytes of an update.

    python benchmarks/dashboard.py [--folder DIR]

It needs Playwright, and `chromium` on the PATH. The sweep is simulated, and is kept in DIR if that
is given, so that it is made only once.
"""

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from harness import scratch_folder
from playwright.sync_api import Browser, Page, Response, sync_playwright

import tunery as tn

TRIALS, STEPS, WORKERS = 10_000, 100, 8
SPACE = {
    "lr": tn.Float(1e-5, 1e-1, log=True),
    "optimizer": ["adam", "sgd"],
    "momentum": tn.Float(0, 0.99, when={"optimizer": "sgd"}),
    "layers": tn.Int(1, 8),
    "dropout": tn.Float(0, 0.5),
}
OPTIONS = {"minimize": "loss", "max_steps": STEPS, "search": "random", "scheduler": "fifo"}
DRAWN = "() => document.querySelectorAll('.chart[data-drawn]').length === 2"
ADVISED = "() => performance.getEntries().some(({ name }) => name.includes('/page/analysis'))"
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
FILTERS = (
    "lr < 0.001",
    "1e-4 < lr <= 0.01 and optimizer != 'sgd'",
    "loss < 0.8 or layers * dropout > 2",
    "status == 'completed' and layers in [2, 4, 8]",
)
# This times the page from the user's input until the table with the new count is painted.
FILTERED = f"""async (where) => {{
    const input = document.querySelector("input[type=search]");
    const count = document.querySelector("[role=status]");
    const [before, began] = [count.textContent, performance.now()];
    input.focus();
    input.value = where;
    input.dispatchEvent(new Event("input"));
    const isNew = () => count.textContent !== before && !count.textContent.startsWith("10,000");
    while (!isNew()) await new Promise((done) => setTimeout(done));
    await {PAINTED};
    return (performance.now() - began) / 1000;
}}"""


def curve(config: dict[str, Any]) -> Iterator[tuple[float, dict[str, float]]]:
    floor = (math.log10(config["lr"]) + 3) ** 2 / 10 + config["dropout"] + 1 / config["layers"]
    for step in range(1, STEPS + 1):
        yield config["layers"], {"loss": floor + 2 / step}


def cpu_time(browser: Browser) -> float:
    """The CPU seconds that the browser's processes have used."""
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    return sum(process["cpuTime"] for process in processes)


@contextmanager
def window(browser: Browser) -> Iterator[Page]:
    """A blank page with an empty cache, once Chromium has done with starting its own parts."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(300_000)
        before, spent = -math.inf, 0.0
        while spent - before > 0.03:
            page.wait_for_timeout(1000)
            before, spent = spent, cpu_time(browser)
        yield page


@contextmanager
def dashboard(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    """The URL of a server that has only just printed it."""
    command = [sys.executable, "-m", "tunery", "dashboard", folder, "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip(), server
        finally:
            server.terminate()


def first_page(browser: Browser, folder: Path) -> dict[str, float]:
    """Seconds until the overview is painted with both of its charts, and until a filter is."""

    def visit(page: Page, url: str) -> float:
        began = time.perf_counter()
        page.goto(url, wait_until="commit")
        page.wait_for_function(DRAWN)
        page.evaluate(PAINTED)
        return time.perf_counter() - began

    with window(browser) as page, dashboard(folder) as (url, server):
        before = cpu_time(browser)
        seconds = {"from when the URL is printed": visit(page, url)}
        seconds["the server's CPU time until then"] = sum(server.cpu_times()[:2])
        seconds["the browser's CPU time until then"] = cpu_time(browser) - before
        page.wait_for_function(ADVISED)
        page.close()
        with window(browser) as other:
            seconds["from a server that has read it"] = visit(other, url)
            other.get_by_role("link", name="Trials").click()
            other.wait_for_selector(".parallel[data-drawn]")
            times = []
            for where in FILTERS:
                other.wait_for_timeout(1000)  # The user looks at the last result.
                times.append(other.evaluate(FILTERED, where))
            seconds[f"the slowest of {len(FILTERS)} filters"] = max(times)
    return seconds


def update_sizes(browser: Browser, folder: Path) -> dict[str, int]:
    """Bytes in the bodies of the answers that the overview gets."""
    oracle = tn.Oracle(SPACE, **OPTIONS, trials=TRIALS + WORKERS, path=folder)
    for _ in range(TRIALS):
        trial = oracle.ask()
        oracle.tell(trial.id, next(curve(trial.config))[1])
    running = [oracle.ask() for _ in range(WORKERS)]
    for trial in running:
        oracle.report(trial.id, {"loss": 1.0}, step=1)

    with window(browser) as page, dashboard(folder) as (url, _):
        answers: deque[Response] = deque()
        page.on("response", lambda answer: answers.append(answer))

        def next_answer(route: str, holding: str = "") -> int:
            while True:
                while not answers:
                    page.wait_for_timeout(50)
                answer = answers.popleft()
                if f"/page/{route}?" in answer.url and holding in answer.text():
                    return len(answer.body())

        page.goto(url, wait_until="commit")
        sizes = {"the first answer": next_answer("changes")}
        sizes["no change"] = next_answer("changes")
        oracle.report(running[0].id, {"loss": 0.5}, step=2)
        changes = next_answer("changes", holding='"trials"')
        sizes["one report, with its curve"] = changes + next_answer("curves")
    oracle.close()
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--folder", type=Path, help="where the large sweep is, or is to be kept")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--no-updates", action="store_true", help="time the first page only")
    arguments = parser.parse_args()
    with scratch_folder() as scratch:
        folder = arguments.folder or Path(scratch, "large")
        if not folder.exists():
            tn.simulate(curve, SPACE, **OPTIONS, trials=TRIALS, workers=64, seed=0, path=folder)
        with sync_playwright() as playwright:
            flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
            program = shutil.which("chromium")
            browser = playwright.chromium.launch(executable_path=program, args=flags)
            runs = [first_page(browser, folder) for _ in range(arguments.runs)]
            print(f"Seconds, with {TRIALS:,} trials and {TRIALS * STEPS:,} reports:")
            print(f"  (the machine's load is {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores)")
            for what in runs[0]:
                seconds = [run[what] for run in runs]
                print(f"  {what}: median {statistics.median(seconds):.2f}, most {max(seconds):.2f}")
            if arguments.no_updates:
                return
            print(f"Bytes, with {TRIALS:,} ended trials:", flush=True)
            for what, size in update_sizes(browser, Path(scratch, "live")).items():
                print(f"  {what}: {size:,}")


if __name__ == "__main__":
    main()
