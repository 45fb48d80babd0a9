"""Reads ended sweeps in the dashboard and in a report, in real Chromium."""

import csv
import io
import math
import re
import statistics
from functools import partial
from types import SimpleNamespace

import pytest

import tunery as tn
from tunery.web import page_cells
from tunery.web.registry import SweepRegistry

from support import filter_cases
from support.browser import (
    brush_first_axis,
    card,
    chromium,
    column,
    curves_in,
    downloaded,
    drag,
    drawn,
    expect,
    expect_listed,
    expect_texts,
    hover_until,
    listed,
    open_view,
    press,
    visiting,
)
from support.dashboard_sweeps import CAUSES, MARKUP, simulate, simulate_all
from support.network import loopback_only
from support.project import Project, wait_until
from support.serving import serving

pytestmark = pytest.mark.services
FORMULA = '=HYPERLINK("x"),1;@y'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A browser, a dashboard on a folder of sweeps, and the report on that folder."""
    project = Project(tmp_path_factory.mktemp("site"))
    runs = project / "runs"
    simulate_all(runs)
    filter_cases.make_sweep(runs / "cases")
    best = tn.load(runs / "halving").best.id
    annotations = SweepRegistry(runs).get("halving").annotation_folder()
    annotations.set_star(best, True)
    annotations.set_note(best, MARKUP, "")
    annotations.set_note(1, FORMULA, "")
    project.tunery("report", "runs", "-o", "report.html")
    with loopback_only() as network, chromium(network) as browser:
        project.prefix = network.command()
        with serving(project, "runs", "--port", "0") as served:
            urls = {"dashboard": served.url, "report": (project / "report.html").as_uri()}
            yield SimpleNamespace(
                urls=urls, runs=runs, project=project, visit=partial(visiting, browser)
            )


@pytest.fixture(params=["dashboard", "report"])
def visit(request, site):
    """Opens an address in the dashboard, or in the report. The two must behave alike."""
    return lambda address, **options: site.visit(f"{site.urls[request.param]}#{address}", **options)


def curve_of(trial, metric="loss"):
    return [[entry["step"], entry["metrics"][metric]] for entry in trial.history]


def is_near(points, expected):
    return len(points) == len(expected) and all(
        point == pytest.approx(wanted) for point, wanted in zip(points, expected, strict=True)
    )


def test_each_sweep_has_the_views_that_apply(site, visit):
    sweep, front = tn.load(site.runs / "halving"), tn.load(site.runs / "two").pareto
    with visit("") as page:
        tabs = page.get_by_role("navigation").get_by_role("link")

        def open_sweep(name):
            page.get_by_role("link", name="All sweeps").click()
            page.get_by_role("link", name=name, exact=True).click()
            expect(page.get_by_role("heading", level=1)).to_have_text(name)

        expect(page.get_by_role("row", name="halving")).to_contain_text("60 of 60")
        page.get_by_role("link", name="halving").click()
        names = ["Overview", "Conclusions", "Trials", "Curves", "Compare", "Parameters", "Timeline"]
        expect(tabs).to_have_text(names)
        expect(card(page, "Best config")).to_contain_text(f"Trial {sweep.best.id}")
        expect(card(page, "Compute saved")).to_contain_text("%")
        expect(card(page, "Budget spent")).to_contain_text("of 50 trainings")
        expect(card(page, "Failures")).to_contain_text(MARKUP)
        press(page, "Completed only")
        expect(card(page, "Best so far").locator("li")).to_have_text(["best so far", "completed"])
        progress = card(page, "Best so far")
        progress.get_by_role("button", name="Log scale").click()
        lowest = pytest.approx(math.log10(sweep.best.score))
        drawn(
            card(page, "Best so far"), lambda option: option["series"][2]["data"][-1][1] == lowest
        )

        open_view(page, "Timeline")
        box = card(page, "Workers").locator("[data-drawn]").bounding_box()
        drag(page, (box["x"] + 300, box["y"] + 60), (box["x"] + 600, box["y"] + 60))
        expect(card(page, "Workers")).to_contain_text("Showing")
        press(page, "Reset")
        expect(card(page, "Workers")).to_contain_text("Drag to zoom")

        page.set_viewport_size({"width": 360, "height": 700})
        for name in names:
            open_view(page, name)
            assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.set_viewport_size({"width": 1280, "height": 900})

        # A chart that is out of sight takes the new theme too.
        pixels = "document.querySelector('.parallel canvas').toDataURL()"
        light = page.evaluate(pixels)
        press(page, "Switch to the dark theme")
        open_view(page, "Trials")
        wait_until(lambda: page.evaluate(pixels) != light)

        open_sweep("two")
        expect(card(page, "Pareto front")).to_contain_text(f"{len(front)} trials that no")
        curves = card(page, "Learning curves").locator("[data-drawn]")
        hover_until(page, curves, 300, "at step 5")
        page.mouse.down()
        page.mouse.up()
        expect(card(page, "Attempts")).to_contain_text("completed")
        press(page, "Close")
        open_sweep("aimless")
        expect(tabs).to_have_text(["Overview", "Trials", "Curves", "Compare", "Timeline"])


def test_selected_trials_are_overlaid_with_what_differs(site, visit):
    trials = tn.load(site.runs / "repeats").trials
    with visit("sweep=repeats&view=trials&runs=1") as page:
        rows = [int(text) for text in wait_until(listed(page).all_inner_texts)]
        for id in rows[:2]:
            page.get_by_label(f"Select trial {id}", exact=True).check()
        press(page, "Compare 2")
        wanted = {id: curve_of(trials[id - 1]) for id in rows[:2]}
        drawn(card(page, "Learning curves"), lambda option: curves_in(option) == wanted)
        names = card(page, "Differences").get_by_role("rowheader")
        expect(names).to_have_text(["result", "loss", "run", "seed"])  # They share a config.

        page.go_back()
        page.get_by_label(f"Select trial {rows[3]}", exact=True).check()
        open_view(page, "Compare")
        press(page, f"Remove trial {rows[1]}")
        cells = page.get_by_role("row", name=re.compile(r"^x ")).get_by_role("cell")
        values = [trials[id - 1].config["x"] for id in (rows[0], rows[3])]
        expect(cells).to_have_text([f"{value:.5g}" for value in values])
        expect(names.filter(has_text="status")).to_have_count(0)
        press(page, "Show all")
        expect(names.filter(has_text="status")).to_have_count(1)


def test_sweeps_in_nested_folders_are_compared_against_compute(site, visit):
    nested = "vision/cnn/full"
    sweep = tn.load(site.runs / nested)
    with visit("") as page:
        for name in (nested, "halving"):
            page.get_by_label(f"Select {name}").check()
        press(page, "Compare 2")
        best = card(page, "Best so far")
        expect(best.locator(".legend li")).to_have_text([nested, "halving"])
        steps = sum(trial.step for trial in sweep.trials)

        def ends_at(x):
            return lambda option: is_near([option["series"][0]["data"][-1]["value"]], [x])

        drawn(best, ends_at([2 * steps, sweep.best.score]))
        page.get_by_label("Compute", exact=True).select_option(label="By full trainings")
        drawn(best, lambda option: option["xAxis"][0]["name"] == "full trainings")
        page.reload()
        scheduler = card(page, "Differences").get_by_role("row", name="scheduler")
        expect(scheduler.get_by_role("cell").first).to_have_text("fifo")
        expect(page.get_by_label("Compute", exact=True)).to_have_value("trainings")


def test_curves_of_several_metrics_by_time_smoothed_and_on_a_log_scale(site, visit):
    best = tn.load(site.runs / "vision/cnn/full").best
    points = curve_of(best)
    with visit(f"sweep=vision/cnn/full&view=curves&where=id=={best.id}") as page:
        curves = card(page, "Learning curves")

        def expect_curve(wanted, place=0):
            drawn(curves, lambda o: is_near(curves_in(o).get(best.id, []), wanted), place)

        expect_curve(points)
        assert list(curves_in(drawn(curves))) == [best.id]
        curves.get_by_label("Add a metric").select_option(MARKUP)
        expect(curves.locator("figcaption")).to_have_text(["loss", MARKUP])
        expect_curve(curve_of(best, MARKUP), place=1)

        curves.get_by_label("Horizontal axis").select_option(label="By time")
        expect_curve([[2 * step, loss] for step, loss in points])
        curves.get_by_label("Smoothing").fill("0.5")
        press(page, "Log scale")
        page.reload()
        smoothed = [
            statistics.fmean([loss for _, loss in points[:step]], [2**at for at in range(step)])
            for step, _ in points
        ]
        expect_curve([[2 * step, math.log10(loss)] for step, loss in enumerate(smoothed, 1)])
        press(page, "Remove loss")
        expect(curves.locator("figcaption")).to_have_text([MARKUP])


def test_each_objective_has_its_importance_and_a_contour_finds_the_good_region(site, visit):
    with visit("sweep=two&view=parameters") as page:
        figures = card(page, "Importance").get_by_role("figure")
        expect(figures.nth(0).locator("dt")).to_have_text(
            list(tn.load(site.runs / "two").importance())
        )
        expect(figures.nth(1).locator("figcaption")).to_have_text(MARKUP)
        expect(figures.nth(1).locator("dt").first).to_have_text(re.compile("^model"))
        page.get_by_label("Objective").select_option(MARKUP)
        expect(card(page, "Contour")).to_contain_text(f"The mean {MARKUP} of nearby trials")

    # The loss is x, so the darkest band lies along the low end of that axis.
    opacities = """(canvas) => [[0.2, 0.45], [0.9, 0.45], [0.55, 0.85], [0.55, 0.1]].map(([x, y]) =>
        canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data[3])"""
    with visit("sweep=confirmed&view=parameters&across=x&up=y") as page:
        contour = card(page, "Contour")
        drawn(contour, lambda option: option["xAxis"][0]["name"] == "x")
        left, right, *_ = contour.locator("canvas").evaluate(opacities)
        assert left > right + 50
        page.get_by_label("Across").select_option("y")
        drawn(contour, lambda option: option["yAxis"][0]["name"] == "x")
        *_, low, high = contour.locator("canvas").evaluate(opacities)
        assert low > high + 50


def test_the_filter_answers_each_shared_case(site, visit):
    sweep = SweepRegistry(site.runs).get("cases")
    with visit("sweep=cases&view=trials&sort=trial") as page:
        search, mistake = page.get_by_role("searchbox"), page.locator(".mistake")
        for where, ids in filter_cases.MATCHES:
            search.fill("id == 0" if ids else "id == 1")
            expect_listed(page, [] if ids else [1])
            search.fill(where)
            expect_listed(page, ids)
        for where, _ in filter_cases.MISTAKES:
            with pytest.raises(tn.TuneryError) as raised:
                page_cells.matching(sweep, where)
            message, _, place = str(raised.value).partition("\n")
            search.fill(where)
            expect_texts(mistake, [message[0].upper() + message[1:] + place])
        expect_listed(page, ids)  # The last valid filter stays.


def test_filter_sort_columns_and_selection_survive_a_reload_and_give_the_csv(site, visit):
    trials = tn.load(site.runs / "halving").trials
    kept = [trial for trial in trials if trial.config["lr"] < 0.2 or trial.id == 1]
    kept.sort(key=lambda trial: -trial.config["lr"])
    ids = [trial.id for trial in kept]
    with visit("sweep=halving&view=trials") as page:
        page.get_by_role("searchbox").fill("lr < 0.2 or id == 1")
        press(page, "lr")
        press(page, "lr")
        expect_listed(page, ids)
        press(page, "Next")
        page.get_by_label(f"Select trial {ids[25]}", exact=True).check()
        press(page, "Columns")
        form = page.get_by_role("dialog", name="Columns")
        form.get_by_label("momentum").uncheck()
        form.get_by_label("Find a column").fill("see")
        form.get_by_label("seed").check()
        press(page, "Apply")

        page.reload()
        expect_listed(page, ids[25:])
        expect(page.get_by_role("searchbox")).to_have_value("lr < 0.2 or id == 1")
        expect(page.get_by_label(f"Select trial {ids[25]}", exact=True)).to_be_checked()
        expect(column(page, "trial.seed").first).to_have_text(re.compile(r"^\d+$"))
        expect(column(page, "config.momentum")).to_have_count(0)

        text = downloaded(page, "CSV").path().read_text(encoding="utf-8-sig")
        rows = list(csv.DictReader(io.StringIO(text)))
        assert "config.momentum" not in rows[0]
        assert [int(row["trial"]) for row in rows] == ids
        assert [float(row["config.lr"]) for row in rows] == [each.config["lr"] for each in kept]
        assert [row["config.optimizer"] for row in rows] == [t.config["optimizer"] for t in kept]
        shown = [row[f"metrics.{MARKUP}"] for row in rows]
        assert [float(cell) if cell else None for cell in shown] == [
            trial.metrics.get(MARKUP) for trial in kept
        ]
        assert rows[ids.index(1)]["note"] == "'=HYPERLINK(\"x\"),1;'@y"

        press(page, "Clear filters")
        brush_first_axis(page, 0.75, 0.999)
        count = card(page, "Trials").get_by_role("status")
        expect(count).to_contain_text("of 60 trials")
        brushed = count.inner_text()
        assert abs(int(brushed.split()[0]) - sum(t.config["lr"] < 1e-3 for t in trials)) <= 3
        page.reload()
        expect(count).to_have_text(brushed)
        press(page, "Clear filters")
        expect(count).to_have_text("60 trials")


def test_stars_and_notes_are_shown_as_text(site, visit):
    best = tn.load(site.runs / "halving").best.id
    with visit("sweep=halving&view=trials") as page:
        press(page, "Starred")
        expect_listed(page, [best])
        expect(column(page, "note")).to_have_text([MARKUP])
        drawn(page, lambda option: len(option["series"][0]["data"]) == 1)
        hover_until(page, page.locator(".chart.parallel"), 110, MARKUP[:20])
        listed(page).click()
        if page.url.startswith("file:"):
            expect(card(page, "Note")).to_contain_text(MARKUP)
            expect(page.locator("textarea, button.star, .masthead button")).to_have_count(0)
            expect(page.get_by_role("button", name="Export")).to_have_count(0)
        else:
            expect(page.get_by_role("textbox", name="Note")).to_have_value(MARKUP)


def test_the_table_and_the_overview_agree_on_the_best_and_say_why(site, visit):
    sweep = tn.load(site.runs / "lucky")
    lowest = min(sweep.trials, key=lambda trial: trial.score)
    assert lowest.id != sweep.best.id
    why = re.compile(rf"Trial {sweep.best.id} is the best. Trial {lowest.id} has a better loss")
    with visit("sweep=lucky") as page:
        expect(card(page, "Best config")).to_contain_text(why)
        open_view(page, "Trials")
        expect(listed(page).first).to_have_text(str(sweep.best.id))
        press(page, "loss")
        expect(listed(page).first).to_have_text(str(lowest.id))
        expect(card(page, "Trials")).to_contain_text(why)
        expect(card(page, "Trials")).to_contain_text("that is from step 1")


def test_the_failures_have_every_cause_and_the_nan_trials(visit):
    with visit("sweep=failing") as page:
        failures = card(page, "Failures")
        expect(failures).to_contain_text("loss was NaN")
        press(page, f"Show all {len(CAUSES) + 1} causes")
        for cause in CAUSES:
            expect(failures).to_contain_text(cause.__name__)
        open_view(page, "Trials")
        page.get_by_label("Status").select_option(label="NaN or infinite")
        expect(column(page, "scores.loss")).to_have_text(["NaN"])


def test_the_conclusions_have_the_explanation_and_the_confirmed_finalists(site, visit):
    sweep = tn.load(site.runs / "confirmed")
    found = site.project.tunery_json("status", "runs/confirmed")["confirmation"]
    with visit("sweep=confirmed") as page:
        expect(card(page, "Trials")).to_contain_text("20of 20")
        expect(card(page, "Best loss")).to_contain_text("confirmed by 4 fresh runs")
        page.get_by_role("link", name="Is it real?").click()
        rows = card(page, "Is it real").locator("tbody tr")
        expect(rows.get_by_role("link")).to_have_text(
            [f"Trial {finalist['trial']}" for finalist in found["finalists"]]
        )
        interval = "{:#.4g} to {:#.4g}".format(*found["interval"])
        expect(rows.first).to_contain_text(f"{sweep.best.score:#.4g}")
        expect(rows.first).to_contain_text(interval)
        expect(rows.last).to_contain_text(re.compile("baseline.*clearly behind"))
        expect(card(page, "Which config")).to_contain_text(f"95% interval {interval}")
        for finding in sweep.explain().findings:
            expect(page.locator(".conclusions")).to_contain_text(finding.text.replace("`", ""))
        press(page, "Compare the best")
        expect(card(page, "Differences").get_by_role("link")).to_have_count(4)
        open_view(page, "Trials")
        expect(listed(page).first).to_have_text(str(sweep.best.id))
        expect(column(page, "confirmed").first).to_have_text(f"{sweep.best.score:#.4g}")


def test_a_config_that_was_confirmed_and_then_trained_longer_keeps_one_rank(site, visit):
    best = tn.load(site.runs / "longer").best
    with visit("sweep=longer&view=trials") as page:
        expect(listed(page).nth(0)).to_have_text(str(best.id))
        expect(listed(page).nth(1)).to_have_text(str(best.source))
        assert column(page, "rank").all_inner_texts()[:4] == ["1", "1", "2", "2"]
        expect(card(page, "Trials")).to_contain_text("one run of the same config")
        open_view(page, "Conclusions")
        expect(card(page, "Is it real")).to_contain_text("a fresh run of 3 steps")


def test_repeats_are_grouped_with_their_mean_and_spread(site, visit):
    sweep = tn.load(site.runs / "repeats")
    by_x = {}
    for trial in sweep.trials:
        by_x.setdefault(trial.config["x"], []).append(trial.score)
    groups = sorted(by_x.values(), key=statistics.fmean)
    means = [f"{statistics.fmean(scores):#.4g}" for scores in groups]
    with visit("sweep=repeats&view=trials") as page:
        expect(column(page, "scores.loss")).to_have_text(means)
        expect(column(page, "sd.loss")).to_have_text(
            [f"± {statistics.stdev(scores):.3g}" for scores in groups]
        )
        expect(listed(page).first).to_have_text(str(sweep.best.id))
        press(page, "Every run")
        expect(column(page, "rank")).to_have_text([str(1 + at // 3) for at in range(18)])
        open_view(page, "Conclusions")
        expect(card(page, "Is it real").locator("td.score")).to_have_text(means)


def test_a_population_shows_its_members_as_lines_of_descent(site, visit):
    sweep = tn.load(site.runs / "pbt")
    members = [trial for trial in sweep.trials if trial.status == "completed"]
    child = next(trial for trial in members if trial.parent)
    with visit("sweep=pbt&view=population") as page:
        expect(card(page, "Members").locator("tbody tr")).to_have_count(len(members))
        row = page.get_by_role("row", name=re.compile(f"^Trial {child.id} "))
        expect(row.locator(".descent")).to_contain_text(f"{child.parent}→{child.id}")
        curves = curves_in(drawn(card(page, "Lines of descent")))
        joint, *own = curves[child.id]
        assert own == curve_of(child)
        assert joint in curve_of(sweep.trials[child.parent - 1])
        schedules = card(page, "Schedules").locator("figure:has([data-drawn])")
        expect(schedules).to_have_text(["lr"])


def test_it_can_be_used_by_keyboard_alone(site):
    def tab_to(name):
        """Press Tab until the focus is on the control with this name."""
        label = "() => (e => e.ariaLabel ?? e.textContent)(document.activeElement)"
        for _ in range(200):
            page.keyboard.press("Tab")
            if page.evaluate(label) == name:
                return
        pytest.fail(f"Tab doesn't reach {name}")

    with site.visit(f"{site.urls['dashboard']}#sweep=repeats&runs=1&sort=trial") as page:
        expect(card(page, "Best config")).to_be_visible()
        tab_to("Trials")
        page.keyboard.press("Enter")
        expect(listed(page)).to_have_count(18)
        page.keyboard.press("/")
        page.keyboard.type("id < 3")
        expect_listed(page, [1, 2])
        for name in ("Select trial 1", "Star trial 1", "Select trial 2"):
            tab_to(name)
            page.keyboard.press("Space")
        tab_to("2")
        page.keyboard.press("Enter")
        expect(card(page, "Attempts")).to_be_visible()
        tab_to("Note")
        page.keyboard.type("a/b")
        page.keyboard.press("Escape")
        expect(listed(page).last).to_be_focused()
        expect(column(page, "note")).to_have_text(["", "a/b"])
        tab_to("Compare2")
        page.keyboard.press("Enter")
        expect(card(page, "Differences")).to_be_visible()
        tab_to("Smoothing")
        page.keyboard.press("ArrowRight")
        expect(page).to_have_url(re.compile("smooth=0.02"))
    annotations = SweepRegistry(site.runs).get("repeats").annotation_folder()
    assert annotations.read()[1:] == ([1], {2: "a/b"})


def test_a_report_on_a_large_sweep_says_what_it_leaves_out(site, project):
    sweep = simulate("large", minimize="loss", trials=320)
    log = project / f"large/trials/{sweep.best.id}/log.txt"
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("early\n" + "line\n" * 5000 + MARKUP)
    project.tunery("report", "large", "-o", "report.html")

    with site.visit((project / "report.html").as_uri(), offline=True, color_scheme="dark") as page:
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        expect(page.locator(".foot")).to_contain_text("logs of 300 of the 320 trials")
        page.evaluate(f"location.hash = 'trial={sweep.best.id}'")
        expect(page.get_by_label("Output")).to_contain_text(MARKUP)
        expect(page.get_by_label("Output")).not_to_contain_text("early")
        expect(card(page, "Log")).to_contain_text("Only its end")

        in_full = page.evaluate("JSON.parse(document.getElementById('data').text)[0].trials")
        absent = next(trial.id for trial in sweep.trials if str(trial.id) not in in_full)
        page.evaluate(f"location.hash = 'view=compare&selected={sweep.best.id}&selected={absent}'")
        expect(card(page, "Learning curves")).to_contain_text(f"of these trials: {absent}")
        expect(page.get_by_role("rowheader", name="lr")).to_be_visible()
