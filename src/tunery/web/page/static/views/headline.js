// The few figures that say how a sweep stands.
import { h, trialLink } from "../dom.js";
import * as format from "../format.js";

export const STATUSES = ["completed", "stopped", "failed", "paused", "running", "pending"];

/** A child under PBT stands in for a member that has ended. */
export function progressOf({ counts, children, expected }) {
  const sum = (statuses) => statuses.reduce((total, status) => total + (counts[status] ?? 0), 0);
  const made = sum(STATUSES) - children;
  const done = Math.max(0, sum(["completed", "stopped", "failed"]) - children) + (children ? 0 : sum(["paused"]));
  return { done, total: expected === null ? null : Math.max(expected, made) };
}

export function progressBar(state) {
  const { counts, children } = state;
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

function progress({ state }) {
  const { done, total } = progressOf(state);
  const tally = STATUSES.filter((status) => state.counts[status]).map((status) => h(`span.status.${status}`, `${format.count(state.counts[status])} ${status}`));
  const label = state.children ? "Members done" : "Trials";
  return figure(label, format.count(done), total && `of ${format.count(total)}`, progressBar(state), h("p.note.tally", tally.length ? tally : "None has begun"));
}

const UNITS = { trainings: "trainings", hours: "hours", gpu_hours: "GPU hours", cost: "in cost" };
const amount = (value) => (value >= 100 ? format.count(Math.round(value)) : String(Number(value.toPrecision(3))));
const shareOf = ({ spent, limit }) => Math.min(1, spent / limit);

/** Show the limit that is nearest to its end, and what is left of each. */
function budget(balances) {
  const limits = Object.entries(balances).sort(([, a], [, b]) => shareOf(b) - shareOf(a));
  const [unit, nearest] = limits[0];
  const bar = h(".progress", h("i.completed", { style: { width: `${100 * shareOf(nearest)}%` } }));
  const left = nearest.left ? `Left: ${limits.map(([name, each]) => `${amount(each.left)} ${UNITS[name]}`).join(", ")}` : "None is left";
  return figure("Budget spent", amount(nearest.spent), `of ${amount(nearest.limit)} ${UNITS[unit]}`, bar, h("p.note", left));
}

function best({ objective, state, isLive, best: trial }) {
  const label = `Best ${objective.metric}`;
  if (!trial) return figure(label, "–", null, h("p.note", `No trial has a score${isLive ? " yet" : ""}`));
  const how = state.best.runs > 1 ? `, as the mean of ${state.best.runs} runs` : trial.step > 1 && `, after ${format.counted(trial.step, "step")}`;
  return figure(label, format.score(state.best.score), null, h("p.note", trialLink(trial.id, `Trial ${trial.id}`), how));
}

function time({ now, state }) {
  const { done, total } = progressOf(state);
  const share = Math.max(total ? done / total : 0, ...Object.values(state.balances ?? {}).map(shareOf));
  const canTell = state.phase === "running" && done >= 3 && share > 0 && share < 1;
  const left = canTell && `About ${format.duration(Math.max(1, Math.round((now / share) * (1 - share))))} left`;
  const workers = state.workers && format.counted(state.workers, "worker");
  const note = state.reason ? format.sentence(state.reason).slice(0, -1) : [left, workers].filter(Boolean).join(", with ");
  return figure("Running time", format.duration(Math.round(now)), null, h("p.note", note));
}

function savings({ ran, would }) {
  const note = `By early stopping: ${format.count(would - ran)} of ${format.counted(would, "step")}`;
  return figure("Compute saved", format.percent(1 - ran / would), null, h("p.note", note));
}
