// Shows which running trials have gone silent, and why trials have failed.
import { button, card, fill, h, scroller, trialLink } from "../dom.js";
import * as format from "../format.js";
import { linkToTrials } from "../route.js";

const MOST_RUNNING = 8;
const CAUSES_AT_FIRST = 6;

const briefly = (seconds) => format.duration(seconds < 1 ? Math.max(seconds, 0.01) : Math.round(seconds));

/** Says how long a running trial has been silent, beside its usual pace. */
export function silenceText(silence) {
  const usual = silence.usual === null ? "no usual pace yet" : `usually ${briefly(silence.usual)}`;
  return `${format.duration(Math.round(silence.seconds))}, ${usual}`;
}

/** Marks a trial that has been silent for far longer than usual. */
export function silenceTag(sweep, trial) {
  const silence = sweep.silenceOf(trial);
  return silence?.isLong && h("span.tag.warning", { title: `Silent for ${silenceText(silence)}` }, `silent ${briefly(silence.seconds)}`);
}

export const silentTrials = (sweep) => sweep.trials.filter((trial) => trial.pace && sweep.silenceOf(trial)?.isLong);

export function runningCard(sweep) {
  const running = sweep.trials.filter(({ status }) => status === "running");
  if (!running.length) return null;
  const shown = [...new Set([...silentTrials(sweep), ...running])].slice(0, MOST_RUNNING);
  const row = (trial) => {
    const [silence, maxSteps] = [sweep.silenceOf(trial), trial.maxSteps ?? sweep.about.maxSteps];
    const state = !silence ? "waits for the scheduler" : silence.isLong && h("span.tag.warning", "may be hung");
    return h(
      "tr",
      h("td", trialLink(trial.id, String(trial.id))),
      h(`td.number${silence?.isLong ? ".problem" : ""}`, silence ? format.duration(Math.round(silence.seconds)) : "–"),
      h("td.number.quiet", silence && silence.usual !== null ? briefly(silence.usual) : "–"),
      h("td.number", format.number(trial.step) + (maxSteps ? ` of ${maxSteps}` : "")),
      sweep.objective && h("td.number", format.score(trial.scores[0])),
      h("td.quiet", state),
    );
  };
  const numbers = (...names) => names.filter(Boolean).map((name) => h("th.number", name));
  const head = h("tr", h("th", "Trial"), numbers("Silent for", "Usual wait", "Step", sweep.objective?.metric), h("td"));
  const tools = shown.length < running.length && h("a.more", { href: linkToTrials({ status: "running" }) }, `All ${format.count(running.length)}`);
  const table = h("table", h("thead", head), h("tbody", shown.map(row)));
  return card("Running", { note: "The time since each trial’s last report, and its usual wait between two", tools }, scroller("Running trials", table));
}

export function failuresCard(sweep) {
  const list = h("ul.sentences");
  let isWhole = false;
  const more = button("", () => {
    isWhole = !isWhole;
    update();
  });

  function entry({ kind, reason, count, trials }) {
    const what = kind === "retried" ? `${format.counted(count, "trial")}, tried again:` : `${format.counted(count, "trial")}:`;
    const all = kind === "retried" ? { where: "attempts > 1" } : { status: kind, sort: "reason" };
    const rest = count > trials.length && h("a", { href: linkToTrials(all) }, "more");
    return h("li", h("p.reason", reason), h("p.note.links", what, trials.map((id) => trialLink(id)), rest));
  }

  function update() {
    const { failures } = sweep.state;
    // NaN is always listed, however rare it is.
    const first = failures.filter(({ kind }, place) => place < CAUSES_AT_FIRST || kind === "diverged");
    [element.hidden, more.hidden] = [!failures.length, first.length === failures.length];
    fill(more, isWhole ? "Show fewer" : `Show all ${failures.length} causes`);
    fill(list, (isWhole ? failures : first).map(entry));
  }

  const element = card("Failures", { note: "By cause, the most common first", tools: more }, list);
  return { element, update };
}
