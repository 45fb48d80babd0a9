// Lists the sweeps in a folder, from which some can be selected and compared.
import { badge, button, fill, h, notice, scroller } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, go, keepListed, linkTo } from "../route.js";
import { oneAtATime } from "../tasks.js";
import { progressBar, progressOf } from "./headline.js";
import { sweepComparison } from "./sweep-comparison.js";

const ENDED_PAUSE = 15000;

export function sweepList(server) {
  const title = h(".title");
  const list = h("div", { onclick: ({ target }) => target.type === "checkbox" && keepListed("sweeps", [target.value], target.checked) });
  const compare = button("", () => go({ view: currentRoute().view === "compare" ? undefined : "compare" }));
  const comparison = sweepComparison();
  const element = h(".sweep-list", h("header.masthead", title, compare), list, comparison.element);
  const summaries = new Map();
  let names = [];
  const selected = () => [...new Set(currentRoute().sweeps)].filter((name) => names.includes(name));
  const isComparing = () => currentRoute().view === "compare" && selected().length > 0;

  // One by one, since each may have to be read first.
  const summarize = oneAtATime(async () => {
    for (const name of isComparing() ? selected() : names) {
      if (!element.isConnected) return;
      const known = summaries.get(name);
      if (known && known.state?.phase !== "running" && performance.now() < known.due) continue;
      const summary = await server.open(name).summary().catch((error) => ({ error }));
      summaries.set(name, { ...summary, name, due: performance.now() + ENDED_PAUSE });
      draw();
    }
  });

  function draw() {
    const [chosen, isShown] = [selected(), isComparing()];
    [list.hidden, comparison.element.hidden] = [isShown, !isShown];
    [compare.hidden, compare.disabled, compare.className] = [names.length < 2, !chosen.length, isShown ? "" : "primary"];
    fill(compare, isShown ? "Choose sweeps" : chosen.length ? `Compare ${chosen.length}` : "Tick sweeps to compare");
    const byline = isShown ? `Comparing ${chosen.length} of ${format.count(names.length)}` : `${format.count(names.length)} in this folder and below`;
    fill(title, names.length > 0 && [h("h1", "Sweeps"), h("p.byline", byline)]);
    if (isShown) return comparison.show(chosen.map((name) => summaries.get(name) ?? { name }));
    if (!names.length) {
      const help = h("p", "One that is started in this folder, as with ", h("code", "tunery run sweep.yaml"), ", will appear here.");
      return fill(list, notice("No sweeps yet", help));
    }
    const head = h("tr", h("td.marks"), h("th", "Sweep"), h("th", "State"), h("th.done", "Trials"), h("th.aim", "Aim"), h("th.number", "Best"), h("th.number.time", "Time"));
    const box = (name) => h("label.select", h("input", { type: "checkbox", value: name, "aria-label": `Select ${name}`, checked: chosen.includes(name) }));
    const rows = names.map((name) => h("tr", h("td.marks", box(name)), h("td.path", h("a", { href: linkTo({ sweep: name }, {}) }, name)), cells(summaries.get(name))));
    fill(list, h(".card.flush", scroller("Table of sweeps", h("table", h("thead", head), h("tbody", rows)))));
  }

  return {
    element,
    refresh: async (latest) => (names = latest),
    show() {
      document.title = "Sweeps · Tunery";
      draw();
      summarize();
    },
  };
}

function cells(summary) {
  if (!summary?.state) return h("td.quiet", { colspan: 5 }, summary ? format.sentence(summary.error.message) : "Reading…");
  const { about, state, now } = summary;
  const { done, total } = progressOf(state);
  return [
    h("td", badge(state.phase)),
    h("td.done", h(".progress-cell", progressBar(state), format.count(done) + (total ? ` of ${format.count(total)}` : ""))),
    h("td.quiet.aim", format.aim(about.objectives) || "–"),
    h("td.number", state.best?.isConfirmed && h("span.tag", "confirmed"), format.score(state.best?.score)),
    h("td.number.time", format.duration(now)),
  ];
}
