"""Walks through the dashboard in Firefox. Give it geckodriver's path and the dashboard's URL."""

import csv
import shutil
import sys
import tarfile
from pathlib import Path

from selenium import webdriver
from selenium.common.exceptions import WebDriverException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import tunery as tn

from support.dashboard_sweeps import MARKUP

DOWNLOADS = Path("downloads").absolute()
VIEW = ".view:not([hidden])"


def start(driver):
    options = webdriver.FirefoxOptions()
    options.binary_location = str(Path(shutil.which("firefox-esr")).resolve())
    options.add_argument("--headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(DOWNLOADS))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    options.enable_bidi = True
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


def until(condition):
    wait = WebDriverWait(firefox, 60, 0.05, ignored_exceptions=[WebDriverException])
    return wait.until(lambda _: condition())


def shown(selector):
    return [each for each in firefox.find_elements("css selector", selector) if each.is_displayed()]


def find(selector):
    return until(lambda: shown(selector))[0]


def texts(selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
    return firefox.execute_script(script, selector)


def expect(selector, text):
    until(lambda: any(text in each for each in texts(selector)))


def press(name):
    def found():
        every = firefox.find_elements("xpath", f"//*[self::button or self::a][text()='{name}']")
        return [each for each in every if each.is_displayed()]

    until(found)[0].click()


def saved(name):
    file = DOWNLOADS / name
    until(lambda: file.exists() and file.stat().st_size and not list(DOWNLOADS.glob("*.part")))
    return file


def read_a_sweep():
    """Take the paths that the dashboard and a report share."""
    sweep = tn.load("runs/halving")
    expect("[aria-label='Best config']", f"Trial {sweep.best.id}")
    expect("[aria-label='Failures']", MARKUP)
    until(lambda: len(shown(f"{VIEW} [data-drawn]")) == 2)
    press("Conclusions")
    expect(".conclusions", sweep.explain().findings[0].text.replace("`", ""))
    for view in ("Curves", "Parameters", "Timeline", "Trials"):
        press(view)
        expect("[aria-current]", view)
        find(f"{VIEW} [data-drawn]")

    find("input[type=search]").send_keys("lr = 1")
    expect(f"{VIEW} .mistake", "Write == to compare")
    find("input[type=search]").send_keys(Keys.BACKSPACE * 3, "< 0.01 and status != 'failed'")
    press("lr")
    kept = [t for t in sweep.trials if t.config["lr"] < 0.01 and t.status != "failed"]
    ids = [str(trial.id) for trial in sorted(kept, key=lambda trial: trial.config["lr"])]
    until(lambda: texts("td.id a") == ids[:25])
    for id in ids[:2]:
        find(f"[aria-label='Select trial {id}']").click()
    firefox.refresh()
    until(lambda: texts("td.id a") == ids[:25])
    press("CSV")
    with saved("halving.csv").open(encoding="utf-8-sig") as file:
        assert [row["trial"] for row in csv.DictReader(file)] == ids
    (DOWNLOADS / "halving.csv").unlink()
    press("Compare 2")
    expect(".differences", f"Trial {ids[1]}")
    Select(find("[aria-label='Add a metric']")).select_by_index(1)
    until(lambda: len(shown(f"{VIEW} [data-drawn]")) == 2)
    assert not texts("body img")


def annotate_and_export():
    press("Trials")
    plot = find(".parallel[data-drawn]")
    before = texts(f"{VIEW} [role=status]")
    drag = ActionChains(firefox).move_to_element_with_offset(plot, 44 - plot.size["width"] // 2, 70)
    drag.click_and_hold().move_by_offset(0, 15).move_by_offset(0, 25).release().perform()
    until(lambda: texts(f"{VIEW} [role=status]") != before)
    id = texts("td.id a")[0]
    find("td.id a").send_keys(Keys.ENTER)
    find("dialog button.star").click()
    find("textarea").send_keys(MARKUP)
    expect(".note-editor", "Saved")
    press("Export")
    with tarfile.open(saved(f"halving-trial-{id}.tar")) as archive:
        assert f"halving-trial-{id}/config.json" in archive.getnames()
    return id


def use_a_bookmark(home, id):
    firefox.switch_to.new_window("tab")
    firefox.get(f"{home}#sweep=halving&view=trials&starred=1")
    until(lambda: texts("td.id a") == [id] and texts("td[data-key=note]") == [MARKUP])
    firefox.get(f"{home}#sweep=confirmed&view=conclusions")
    expect(".intervals", "winner")
    firefox.get(f"{home}#sweep=pbt&view=population")
    find("[aria-label='Lines of descent'] [data-drawn]")
    press("All sweeps")
    for name in ("halving", "vision/cnn/full"):
        find(f"[aria-label='Select {name}']").click()
    press("Compare 2")
    expect(".differences", "fifo")
    find("[data-drawn]")


def edit_a_live_space(home):
    with tn.Oracle({"x": tn.Float(0, 1)}, minimize="loss", path="runs/live") as oracle:
        firefox.get(f"{home}#sweep=live")
        press("Edit space")
        for end, value in (("from", "5"), ("to", "6")):
            find(f"[aria-label='x {end}']").clear()
            find(f"[aria-label='x {end}']").send_keys(value)
        press("Apply")
        until(lambda: not shown("dialog.form"))
        assert 5 <= oracle.ask().config["x"] <= 6
        expect("[aria-label='Trials']", "1 running")


driver, url = sys.argv[1:]
errors = []
with start(driver) as firefox:
    firefox.script.add_javascript_error_handler(errors.append)
    firefox.set_window_size(1280, 1100)
    firefox.get(f"{url}#sweep=halving")
    read_a_sweep()
    use_a_bookmark(url.partition("?")[0], annotate_and_export())
    edit_a_live_space(url.partition("?")[0])
    firefox.get(Path("report.html").absolute().as_uri())
    read_a_sweep()
assert not errors, errors
