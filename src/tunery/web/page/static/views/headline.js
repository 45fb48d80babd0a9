// The few figures that say how a sweep stands.
import { h, trialLink } from "../dom.js";
import * as format from "../format.js";
import { basisOf } from "./best.js";
import { silentTrials } from "./health.js";

export const STATUSES = ["completed", "stopped", "failed", "paused", "running", "pending"];

/** A child under PBT stands in for a member that has ended. Reruns are no part of the search. */
export function progressOf({ counts, reruns, children, expected }) {
  const sum = (statuses) => statuses.reduce((total, status) => total + (counts[status] ?? 0) - (reruns[status] ?? 0), 0);
  const made = sum(STATUSES) - children;
  const done = Math.max(0, sum(["completed", "stopped", "failed"]) - children) + (children ? 0 : sum(["paused"]));
  return { done, total: expected === null ? null : Math.max(expected, made) };
}

export function progressBar(state) {
  const { children, reruns } = state;
  const counts = Object.fromEntries(STATUSES.map((status) => [status, (state.counts[status] ?? 0) - (reruns[status] ?? 0)]));
  const made = STATUSES.reduce((total, status) => total + (counts[status] ?? 0), 0);
  const whole = Math.max(made, (progressOf(state).total ?? 0) + children);
  const part = (status) => h(`i.${status}`, { style: { width: `${(100 * counts[status]) / whole}%` } });
  return h(".progress", STATUSES.filter((status) => counts[status]).map(part));
}

export function headline(sweep) {
  return [progress(sweep), sweep.state.balances && budget(sweep.state.balances), sweep.objective && best(sweep), time(sweep), sweep.state.savings && savings(sweep.state.savings)];
}

function figure(label, value, unit, ...more) {
  return h("section.figure", { "aria-label": label }, h("h2", label), h("p.value", value, unit && h("small", unit)), more);
}

function progress(sweep) {
  const { state } = sweep;
  const { done, total } = progressOf(state);
  const searched = (status) => (state.counts[status] ?? 0) - (state.reruns[status] ?? 0);
  const tally = STATUSES.filter(searched).map((status) => h(`span.status.${status}`, `${format.count(searched(status))} ${status}`));
  const [reruns, silent] = [Object.values(state.reruns).reduce((a, b) => a + b, 0), silentTrials(sweep).length];
  const more = [reruns > 0 && h("span", `and ${format.counted(reruns, "rerun")}`), silent > 0 && h("span.tag.warning", `${silent} may be hung`)];
  const label = state.children ? "Members done" : "Trials";
  return figure(label, format.count(done), total && `of ${format.count(total)}`, progressBar(state), h("p.note.tally", tally.length ? [tally, more] : "None has begun"));
}

const shareOf = ({ spent, limit }) => Math.min(1, spent / limit);

/** Show the limit that is nearest to its end, and what is left of each. */
function budget(balances) {
  const limits = Object.entries(balances).sort(([, a], [, b]) => shareOf(b) - shareOf(a));
  const [unit, nearest] = limits[0];
  const bar = h(".progress", h("i.completed", { style: { width: `${100 * shareOf(nearest)}%` } }));
  const left = nearest.left ? `Left: ${limits.map(([name, each]) => `${format.amount(each.left)} ${format.BUDGET_UNITS[name]}`).join(", ")}` : "None is left";
  return figure("Budget spent", format.amount(nearest.spent), `of ${format.amount(nearest.limit)} ${format.BUDGET_UNITS[unit]}`, bar, h("p.note", left));
}

function best(sweep) {
  const { objective, state, isLive, best: trial } = sweep;
  const label = `Best ${objective.metric}`;
  if (!trial) return figure(label, "–", null, h("p.note", `No trial has a score${isLive ? " yet" : ""}`));
  return figure(label, format.score(state.best.score), null, h("p.note", trialLink(trial.id, `Trial ${trial.id}`), basisOf(sweep)));
}

function time({ now, state }) {
  const { done, total } = progressOf(state);
  const share = Math.max(total ? done / total : 0, ...Object.values(state.balances ?? {}).map(shareOf));
  const canTell = state.phase === "running" && done >= 3 && share > 0 && share < 1;
  const left = canTell && `About ${format.duration(Math.max(1, Math.round((now / share) * (1 - share))))} left`;
  const workers = state.workers && format.counted(state.workers, "worker");
  const note = state.reason ? format.sentence(state.reason).slice(0, -1) : [left, workers].filter(Boolean).join(", with ");
  return figure("Running time", format.duration(now), null, h("p.note", note));
}

function savings({ ran, would }) {
  const note = `By early stopping: ${format.count(would - ran)} of ${format.counted(would, "step")}`;
  return figure("Compute saved", format.percent(1 - ran / would), null, h("p.note", note));
}
