// Answers the questions that end a sweep: which config, whether it is real, and what to try next.
import { button, card, fill, h, scroller, sentences, trialLink } from "../dom.js";
import * as format from "../format.js";
import { go } from "../route.js";
import { bestConfig, bestNote } from "./best.js";
import { leadersOf } from "./comparison.js";
import { exportButton } from "./export.js";
import { ask } from "./forms.js";
import { finalistsTable, repeatsTable } from "./intervals.js";
import { spaceForm } from "./space-form.js";

const MOST_RIVALS = 5;

export function conclusionsView(sweep) {
  const [note, best, real, mattered, next] = [h("span"), h("div"), h("div"), h("div"), h("div")];
  const exporter = exportButton(sweep, () => sweep.best.id);
  const compare = button("Compare the best", () => go({ view: "compare", selected: leadersOf(sweep) }));
  const apply = button("Apply these ranges", () => ask(spaceForm(sweep, new Map(sweep.analysis("explanation").entries)), sweep.refreshNow), "primary");
  const actions = h(".tools.actions", exporter.element, compare);
  const cards = [
    card("Which config", { note }, best, actions, exporter.outcome),
    card("Is it real", {}, real),
    card("What mattered", {}, mattered),
    card("What next", { tools: apply }, next),
  ];
  return {
    element: h(".view", h(".conclusions", cards)),
    update() {
      sweep.analyse("explanation");
      const explanation = sweep.analysis("explanation");
      const on = (...topics) => (explanation?.findings ?? []).filter(({ topic }) => topics.includes(topic)).map(({ text }) => text);
      const orEmpty = (parts) => (parts.flat().some(Boolean) ? parts : h("p.empty", explanation ? "The trials say nothing about this." : sweep.whyNoAnalysis("explanation")));
      [actions.hidden, apply.hidden] = [!sweep.best, !(sweep.canEditSpace && explanation?.changes.length)];
      fill(note, sweep.best && bestNote(sweep));
      fill(best, sweep.best ? [bestScore(sweep), bestConfig(sweep)] : h("p.empty", "No trial has a score."));
      fill(real, orEmpty([evidence(sweep), sentences([...(sweep.state.confirmation?.sentences ?? []), ...on("gain", "noise")]), howToConfirm(sweep)]));
      fill(mattered, orEmpty([sentences(on("parameters", "failures", "early_stopping"))]));
      fill(next, orEmpty([sentences([...on("bounds", "budget"), ...budgetOf(sweep)]), nextRanges(sweep, explanation)]));
    },
  };
}

function bestScore({ state: { best, confirmation }, objective }) {
  const interval = best.isConfirmed && confirmation.interval;
  const within = interval && h("span.note", `${format.percent(confirmation.confidence)} interval ${format.range(interval)}`);
  return h("p.best-score", h("span.value", format.score(best.score), h("small", objective.metric)), within);
}

function evidence(sweep) {
  const { confirmation } = sweep.state;
  return confirmation ? finalistsTable(confirmation) : sweep.about.repeats > 1 ? repeatsTable(sweep) : rivalsTable(sweep);
}

/** Shows how close the next best trials came, or what the Pareto front offers instead. */
function rivalsTable(sweep) {
  const trials = leadersOf(sweep, MOST_RIVALS).map((id) => sweep.trial(id));
  if (trials.length < 2) return null;
  const numbers = (selector, texts) => texts.map((text) => h(`${selector}.number`, text));
  const head = h("tr", h("th", sweep.state.front.length > 1 ? "On the Pareto front" : "The best trials"), numbers("th", [...sweep.about.objectives.map(({ metric }) => metric), "Step", "Time"]));
  const row = (trial) =>
    h("tr", h("td", trialLink(trial.id, `Trial ${trial.id}`)), numbers("td.score", trial.scores.map(format.score)), numbers("td.quiet", [format.number(trial.step), format.duration(sweep.secondsOf(trial))]));
  return scroller("The best trials", h("table", h("thead", head), h("tbody", trials.map(row))));
}

const command = (why, text) => h(".suggestion", h("p.note", why), h("pre.command", { tabindex: 0 }, text));

function howToConfirm({ state, about, best }) {
  if (state.confirmation || !best || !about.canRerun || about.isPopulation) return null;
  const when = state.phase === "running" ? "Once the sweep has ended, this runs" : "This runs";
  return command(`${when} the best configs on fresh seeds, and gives their scores with intervals:`, `tunery confirm ${about.location}`);
}

function budgetOf({ state }) {
  const left = Object.entries(state.balances ?? {}).map(([unit, { spent, limit }]) => `${format.amount(spent)} of ${format.amount(limit)} ${format.BUDGET_UNITS[unit]}`);
  return left.length ? [`The sweep has spent ${left.join(", and ")}.`] : [];
}

function nextRanges({ about }, explanation) {
  if (!explanation?.changes.length) return null;
  const how = command("This writes a sweep with these ranges, which starts from what this one found:", `tunery explain ${about.location} --next next.yaml`);
  return [h("h3", "Suggested for the next sweep"), sentences(explanation.changes), how];
}
