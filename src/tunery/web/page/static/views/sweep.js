// Shows one sweep: its heading, its views, and the trial that is open.
import { disposeCharts } from "../chart.js";
import { badge, fill, h, trialLink } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, linkTo } from "../route.js";
import { Sweep } from "../sweep.js";
import { overview } from "./overview.js";

/** A view is made of a sweep, and has an `element` and `update()`, which is called while it shows.
 * That may give a promise of being drawn. `make` names the view's function in other-views.js. */
const VIEWS = [
  { key: "overview", title: "Overview" },
  { key: "conclusions", title: "Conclusions", make: "conclusionsView", applies: (sweep) => sweep.objective },
  { key: "trials", title: "Trials", make: "trialsView" },
  { key: "curves", title: "Curves", make: "curvesView", applies: (sweep) => sweep.hasCurves },
  { key: "compare", title: "Compare", make: "comparisonView" },
  { key: "parameters", title: "Parameters", make: "parametersView", applies: (sweep) => sweep.objective && sweep.parameters.length },
  { key: "population", title: "Population", make: "populationView", applies: (sweep) => sweep.state.children },
  { key: "timeline", title: "Timeline", make: "timelineView" },
];

/** The modules that the overview doesn't need. They load once it is drawn, so that it comes sooner. */
let others;
let loadProblem = "";

export function sweepPage(source, refreshNow) {
  const element = h(".sweep");
  const sweep = new Sweep(source, { redraw, refreshNow });
  let parts;

  function build() {
    const [title, tabs, body] = [h(".title"), h("nav.tabs", { "aria-label": "Views" }), h(".body")];
    const [masthead, problems] = [h("header.masthead", title), h(".problems", { role: "alert" })];
    element.replaceChildren(masthead, tabs, problems, body, source.note ? h("p.foot", source.note) : "");
    parts = { masthead, title, tabs, problems, body, views: new Map() };
  }

  function redraw() {
    if (!element.isConnected) return;
    show();
    disposeCharts();
  }

  function show() {
    const route = currentRoute();
    const offered = VIEWS.filter(({ applies }) => !applies || applies(sweep));
    const current = offered.find(({ key }) => key === route.view) ?? offered[0];
    document.title = `${sweep.about.name} · Tunery`;
    fill(parts.title, heading(sweep));
    fill(parts.tabs, offered.map((view) => tab(view, view === current, sweep)));
    fill(parts.problems, problemsOf(sweep));
    if (!parts.views.has(current) && (others || !current.make)) {
      parts.views.set(current, current.make ? others[current.make](sweep) : overview(sweep));
      parts.body.append(parts.views.get(current).element);
    }
    for (const [kind, view] of parts.views) view.element.hidden = kind !== current;
    const drawing = parts.views.get(current)?.update();
    if (others) showControls(Number(route.trial));
    else Promise.resolve(drawing).then(loadOthers);
  }

  function showControls(trial) {
    if (!parts.panel) {
      Object.assign(parts, { actions: others.steering(sweep), panel: others.trialPanel(sweep) });
      parts.masthead.append(parts.actions.element);
      element.append(parts.panel.element);
    }
    parts.actions.update();
    parts.panel.show(trial);
  }

  async function loadOthers() {
    try {
      others = await import("./other-views.js");
      loadProblem = "";
    } catch (error) {
      // The server went away meanwhile. Chromium remembers that, and doesn't ask for the file again.
      if (loadProblem) return;
      loadProblem = `Part of the page did not load. Reload it. (${error.message})`;
    }
    redraw();
  }

  // Two answers to one cursor would add their changes twice.
  let last = Promise.resolve();
  const refresh = () => (last = last.catch(() => {}).then(async () => (await sweep.refresh()) && build()));

  return { element, isSweep: true, refresh, show };
}

function heading({ about, state }) {
  const method = about.search !== "imported" && `${about.search} search${about.scheduler === "fifo" ? "" : ` with ${about.scheduler}`}`;
  const parts = [about.target, format.aim(about.objectives), method];
  return [h(".name", h("h1", about.name), badge(state.phase)), h("ul.byline", parts.filter(Boolean).map((part) => h("li", part)))];
}

function tab({ key, title }, isCurrent, sweep) {
  const count = key === "compare" && sweep.selected.length;
  return h("a", { href: linkTo({ view: key, trial: undefined }), "aria-current": isCurrent && "page" }, title, count > 0 && h("span.tag", String(count)));
}

function problemsOf({ annotations: { problem, drafts } }) {
  const unsaved = [...drafts].filter(([, draft]) => draft.problem).map(([id]) => ["Your note on ", trialLink(id, `trial ${id}`), " is not saved."]);
  return [loadProblem, problem, ...unsaved].filter(Boolean).map((text) => h("p.problem", text));
}
