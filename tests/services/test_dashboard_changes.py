"""Follows, steers, annotates and exports real sweeps, and signs in, in real Chromium."""

import json
import re
import subprocess
import tarfile
from contextlib import ExitStack
from functools import partial

import pytest

import tunery as tn
from tunery.web.registry import SweepRegistry

from support.browser import (
    brush_first_axis,
    card,
    chromium,
    column,
    downloaded,
    expect,
    expect_listed,
    listed,
    open_view,
    press,
    visiting,
)
from support.dashboard_sweeps import MARKUP, simulate
from support.network import loopback_only
from support.project import wait_until
from support.serving import serving

pytestmark = pytest.mark.services

# Each trial goes on by one step for each line in the file `go`. It hangs once `hang-ID` exists.
LIVE = f"""
import pathlib, time
import tunery as tn

def train(config):
    if config["kind"] != "plain":
        raise ValueError(config["kind"])
    print("began", {MARKUP!r}, flush=True)
    tn.report({{"loss": 9.0}})
    told = 0
    while True:
        lines = pathlib.Path("go").read_text().splitlines()
        for line in lines[told:]:
            print("\\x1b[32m10%\\r" + line + "\\x1b[0m", flush=True)
        told = len(lines)
        with tn.span({MARKUP!r}):
            time.sleep(0.2)
        while pathlib.Path(f"hang-{{tn.trial().id}}").exists():
            time.sleep(0.2)
        tn.report({{"loss": config["x"] + 1 / (1 + told)}})

space = {{"x": tn.Float(0, 1), "kind": ["plain", {MARKUP!r}]}}
initial = [{{"x": 0.1, "kind": "plain"}}, {{"x": 0.9, "kind": "plain"}}]
tn.run(train, space, minimize="loss", trials=2, workers=2, initial=initial, path="live", quiet=True)
"""
# Its trial draws each name in the file `go`.
DRAWING = """
import pathlib, time
import tunery as tn

def train(config):
    print("began", flush=True)
    while True:
        names = pathlib.Path("go").read_text().split()
        tn.report({"loss": sum(tn.suggest(name, tn.Float(0, 1)) for name in names)})
        time.sleep(0.2)

tn.run(train, minimize="loss", trials=1, path="live", quiet=True)
"""
TRAIN = """
import pathlib, sys
from model import OFFSET

loss = float(sys.argv[1]) + OFFSET
pathlib.Path(sys.argv[2], "weights.txt").write_text(str(loss))
print("loss =", loss)
"""
SWEEP = """
command: python train.py {x} {trial.dir}
space: {x: {float: [0, 1]}}
minimize: loss
search: random
workers: 1
"""


@pytest.fixture(scope="module")
def network():
    with loopback_only() as network:
        yield network


@pytest.fixture(scope="module")
def browser(network):
    with chromium(network) as browser:
        yield browser


@pytest.fixture
def visit(browser, network, project):
    project.prefix = network.command()
    return partial(visiting, browser)


def test_a_live_sweep_is_followed_and_steered(project, visit):
    go = project.write("go", "")
    running = project.spawn(project.write("live.py", LIVE))
    try:
        wait_until(lambda: (project / "live/trials/2/log.txt").exists())
        with serving(project, "live", "--port", "0") as served, visit(served.url, "422") as page:
            expect(card(page, "Trials")).to_contain_text("2 running")
            expect(card(page, "Best loss").locator(".value")).to_have_text("1.100")
            assert served.token not in page.url
            see_a_trial_hang(page, project)
            follow_under_a_brush(page, go)
            follow_a_log_and_stop(page, go)
            add_a_trial(page)

            open_view(page, "Timeline")
            expect(card(page, "Workers").locator(".legend")).to_contain_text("span")
            press(page, "Budget and workers")
            page.get_by_role("spinbutton", name="Workers").fill("3")
            press(page, "Apply")
            open_view(page, "Overview")
            expect(card(page, "Running time")).to_contain_text("3 workers")

            press(page, "Stop sweep")
            press(page, "Stop")
            expect(page.locator(".masthead .status")).to_have_text("stopped")
            expect(page.get_by_role("button", name="Add trial")).to_be_hidden()
        running.communicate(timeout=60)
    finally:
        running.kill()


def see_a_trial_hang(page, project):
    hang = project.write("hang-2", "")
    hung = card(page, "Running").get_by_role("row").filter(has_text="may be hung")
    expect(hung.get_by_role("link")).to_have_text(["2"])
    silent, usual = (float(cell.rstrip("s")) for cell in hung.locator("td").all_inner_texts()[1:3])
    assert silent >= 10 > usual > 0
    open_view(page, "Trials")
    expect(column(page, "status")).to_have_text(["running", re.compile(r"running\s*silent \d+s")])
    expect(column(page, "silent").last).to_contain_text("usually")
    hang.unlink()
    expect(column(page, "status")).to_have_text(["running", "running"])


def follow_under_a_brush(page, go):
    brush_first_axis(page, 0.02, 0.5)
    expect(card(page, "Trials").get_by_role("status")).to_have_text("1 of 2 trials")
    page.get_by_role("searchbox").fill("loss < 1.5")
    expect_listed(page, [])
    go.write_text("first\n")
    expect(column(page, "scores.loss")).to_have_text("1.400")
    expect_listed(page, [2])


def follow_a_log_and_stop(page, go):
    listed(page).press("Enter")
    log = page.get_by_label("Output")
    expect(log).to_have_text(f"began {MARKUP}\nfirst")
    page.get_by_role("textbox", name="Note").fill("while it runs")
    with go.open("a") as file:  # The trial reads it meanwhile, and must not find it empty.
        file.write("second\n")
    expect(log).to_have_text(f"began {MARKUP}\nfirst\nsecond")
    expect(page.get_by_role("dialog").locator(".chart[data-drawn]")).to_be_visible()
    press(page, "Stop trial")
    expect(page.locator(".sheet > header .status")).to_have_text("stopped")
    expect(page.locator(".callout")).to_have_text("stopped by the user")
    page.keyboard.press("Escape")
    press(page, "Clear filters")
    expect(column(page, "note")).to_have_text(["", "while it runs"])


def add_a_trial(page):
    press(page, "Add trial")
    form = page.get_by_role("dialog", name="Add a trial")
    form.get_by_label("x", exact=True).fill("7")
    form.get_by_label("kind").select_option(label=MARKUP)
    form.get_by_label("Name", exact=True).fill(MARKUP)
    press(page, "Add")
    expect(form.get_by_role("alert")).to_contain_text("7.0 is out of range")
    form.get_by_label("x", exact=True).fill("0.25")
    with page.expect_response(re.compile("page/changes")):
        pass  # An update must leave the form as it is.
    press(page, "Add")

    sheet = page.get_by_role("dialog", name="Trial", exact=True)
    expect(sheet.locator("header .tag")).to_have_text(MARKUP)
    expect(sheet.locator(".callout.failed")).to_contain_text(f"ValueError: {MARKUP}")
    expect(card(page, "Config").locator("dd")).to_have_text(["0.25", MARKUP])
    trial = tn.load("live").trials[2]
    assert (trial.config, trial.notes) == ({"x": 0.25, "kind": MARKUP}, {"name": MARKUP})
    press(page, "Close")


def test_the_space_is_edited_by_hand_and_as_the_explanation_suggests(project, visit):
    def space():
        with SweepRegistry("live").get().source.reading() as sweep_state:
            return sweep_state.spec.space

    first = {"lr": tn.Float(1e-3, 1e-1, log=True), "net": {"scale": [1, 1.0, 2]}}
    with (
        tn.Oracle(first, minimize="loss", search="random", seed=0, path="live") as oracle,
        serving(project, "live", "--port", "0") as served,
    ):
        for _ in range(30):
            trial = oracle.ask()
            oracle.tell(trial.id, trial.config["lr"] ** 0.2)
        suggested = oracle.sweep.explain().next_space["lr"]
        with visit(f"{served.url}#view=conclusions", "422") as page:
            form = page.get_by_role("dialog", name="Edit the space")
            press(page, "Apply these ranges")
            expect(form).to_contain_text("was 0.001 to 0.1")
            press(page, "Apply")
            expect(form).to_have_count(0)
            assert suggested.low < 1e-3
            assert space()["lr"] == {"float": [suggested.low, suggested.high], "log": True}

            expect(page.get_by_role("button", name="Apply these ranges")).to_have_count(0)
            before = space()
            press(page, "Edit space")
            form.get_by_label("lr from").fill("5")
            form.get_by_label("net.scale").fill("[1.0, 1, 4]")
            form.get_by_text("Add a parameter").click()
            form.get_by_label("Name").fill("depth")
            form.get_by_label("Kind").select_option(label="A whole number")
            form.get_by_label("From", exact=True).fill("2")
            form.get_by_label("To", exact=True).fill("6")
            press(page, "Apply")
            expect(form.get_by_role("alert")).to_contain_text("lr")
            assert space() == before
            form.get_by_label("lr to").fill("1e1")
            press(page, "Apply")
            expect(form).to_have_count(0)

            assert json.dumps(space()["net"]["group"]["scale"]) == "[1.0, 1, 4]"
            trial = oracle.ask()
            assert 5 <= trial.config["lr"] <= 10
            open_view(page, "Trials")
            page.get_by_role("searchbox").fill("depth != null")
            expect(column(page, "config.depth")).to_have_text([str(trial.config["depth"])])

            # A parameter that is fixed keeps its column, since earlier trials differ in it.
            press(page, "Edit space")
            form.get_by_label("net.scale").fill("4")
            press(page, "Apply")
            expect(form).to_have_count(0)
            oracle.ask()
            expect(column(page, "config.net.scale")).to_have_count(2)


def test_the_parameters_that_trials_draw_appear_as_they_come(project, visit):
    go = project.write("go", "")
    running = project.spawn(project.write("drawing.py", DRAWING))
    try:
        wait_until(lambda: (project / "live/trials/1/log.txt").exists())
        with serving(project, "live", "--port", "0") as served, visit(served.url) as page:
            open_view(page, "Trials")
            go.write_text("x\n")
            expect(column(page, "config.x")).to_have_count(1)
            open_view(page, "Parameters")
            slices = card(page, "Slices").locator("figcaption")
            expect(slices).to_have_text(["x"])
            go.write_text("x\nnet.y\n")
            expect(slices).to_have_text(["x", "net.y"])
            expect(card(page, "Contour")).to_be_visible()
    finally:
        running.terminate()
        running.communicate(timeout=60)


def test_a_trial_shows_its_code_runs_again_from_elsewhere_and_is_exported(project, visit):
    project.write("my project/train.py", TRAIN)
    project.write("my project/sweep.yaml", SWEEP)
    run = ("run", "my project/sweep.yaml", "--path", "sweep", "--on-change", "continue")
    for trials, offset in [(2, 10), (3, 0)]:
        project.write("my project/model.py", f"OFFSET = {offset}")
        project.tunery(*run, "--trials", trials)
    best = tn.load("sweep").best

    with serving(project, "sweep", "--port", "0") as served, visit(served.url) as page:
        expect(card(page, "Advice")).to_contain_text("1 trial ran version 2, with changes to model")
        open_view(page, "Trials")
        expect(column(page, "code")).to_have_text(["version 2", "version 1", "version 1"])
        listed(page).last.click()
        expect(card(page, "Run again")).to_contain_text("this trial ran an earlier version")
        press(page, "Close")
        listed(page).first.click()
        expect(card(page, "Run again")).to_contain_text(repr(best.config["x"]))
        command = card(page, "Run again").locator("pre").inner_text()
        again = subprocess.run(command, shell=True, cwd="/", capture_output=True, text=True)
        assert again.stdout == f"loss = {best.score}\n", again.stderr
        press(page, "Close")

        open_view(page, "Conclusions")
        expect(card(page, "Is it real")).to_contain_text(f"tunery confirm {project / 'sweep'}")
        download = downloaded(page, "Export")
        assert download.suggested_filename == "sweep-trial-3.tar"
        with tarfile.open(download.path()) as archive:
            assert json.load(archive.extractfile("sweep-trial-3/config.json")) == best.config
            assert (
                float(archive.extractfile("sweep-trial-3/files/weights.txt").read()) == best.score
            )


def test_two_browsers_share_stars_and_notes_and_neither_loses_its_text(project, visit):
    simulate("sweep", minimize="loss", trials=4)
    with serving(project, "sweep", "--port", "0") as served:
        address = f"{served.url}#view=trials&trial=1"
        with visit(address) as one, visit(address, "409") as other:
            mine, theirs = (page.get_by_role("textbox", name="Note") for page in (one, other))
            one.get_by_role("dialog").get_by_label("Star trial 1").click()
            star = other.get_by_role("dialog").get_by_label("Star trial 1")
            expect(star).to_have_attribute("aria-pressed", "true")

            theirs.fill("first")
            expect(mine).to_have_value("first")
            mine.fill("from one")
            expect(one.locator(".note-editor")).to_contain_text("Saved")
            theirs.fill("from the other")
            expect(other.locator(".note-editor")).to_contain_text("changed elsewhere")
            expect(other.locator(".note-editor .written")).to_have_text("from one")
            expect(theirs).to_have_value("from the other")
            press(other, "Save mine")
            press(one, "Close")
            expect(column(one, "note").filter(has_text="from")).to_have_text(["from the other"])
    [note] = project.folder.glob("sweep/annotations/*/1.txt")
    assert (note.read_text(), note.with_suffix(".star").exists()) == ("from the other", True)


def test_a_read_only_folder_says_why_a_star_or_a_note_is_not_kept(project, visit):
    simulate("sweep", minimize="loss", trials=4)
    mount = 'mount --bind -o ro sweep sweep && exec "$@"'
    project.prefix = [*project.prefix, "unshare", "--mount", "sh", "-c", mount, "sh"]
    with (
        serving(project, "sweep", "--port", "0") as served,
        visit(f"{served.url}#view=trials", "503") as page,
    ):
        press(page, "Star trial 1")
        expect(page.locator(".problems")).to_contain_text("can't be written to (Read-only file")
        expect(page.get_by_label("Star trial 1")).to_have_attribute("aria-pressed", "false")
        listed(page).first.click()
        page.get_by_role("textbox", name="Note").fill("kept here")
        press(page, "Close")
        expect(page.locator(".problems")).to_contain_text("is not saved")
        page.locator(".problems a").click()
        expect(page.get_by_role("textbox", name="Note")).to_have_value("kept here")


def test_only_the_browser_that_signed_in_gets_in_by_a_bookmark(project, visit):
    locked_out = "The token is missing or wrong"
    oracle = tn.Oracle({"x": tn.Float(0, 1)}, minimize="loss", path="empty")
    fixed = partial(serving, project, env={"TUNERY_TOKEN": "fixed"})
    start = partial(fixed, "empty", "--port", "8001")
    with oracle, ExitStack() as server, fixed(".", "--port", "8002") as other:
        served = server.enter_context(start())
        bookmark = served.url.partition("?")[0]
        with visit(served.url + "x", "401", "net::ERR_") as page:
            tab = page.context.new_page()
            tab.goto(bookmark)
            for each in (tab, page):
                expect(each.get_by_role("heading")).to_have_text(locked_out)
            page.get_by_label("Token").fill(served.token)
            press(page, "Open")
            for each in (page, tab):
                expect(card(each, "Best so far")).to_contain_text("This begins when a trial ends")
            oracle.tell(oracle.ask().id, 0.5)

            for address in (f"{bookmark}#view=trials", f"{bookmark}?token=stale#view=trials"):
                with page.context.new_page() as new:
                    new.goto(address)
                    expect_listed(new, [1])
            # Neither another browser nor another port gets anything, and the token is not stored.
            with visit(bookmark) as stranger, page.context.new_page() as elsewhere:
                elsewhere.goto(other.url.partition("?")[0])
                for each in (stranger, elsewhere):
                    expect(each.get_by_role("heading")).to_have_text(locked_out)
            assert page.context.cookies() == []
            assert served.token not in tab.evaluate("Object.values(localStorage)")

            [key] = tab.evaluate("Object.values(localStorage)")
            server.close()
            expect(page.locator(".banner")).to_contain_text("server does not answer")
            expect(card(page, "Best loss")).to_contain_text("0.5")
            # With no tab left that has the token, the key opens the next server with that token.
            page.goto("about:blank")
            server.enter_context(start())
            tab.reload()
            expect(card(tab, "Best loss")).to_contain_text("0.5")
            server.close()
            server.enter_context(start(env={"TUNERY_TOKEN": "another"}))
            expect(tab.get_by_role("heading", name=locked_out)).to_be_visible()
            # It doesn't open a dashboard on another folder, even one with the same token.
            tab.goto(other.url.partition("?")[0])
            tab.get_by_label("Token").fill(key)
            with tab.expect_response(lambda response: response.status == 401):
                press(tab, "Open")
            tab.goto(other.url)
            expect(card(tab, "Best loss")).to_contain_text("0.5")
