// Defines the columns of the table of trials.
import { badge, h, trialLink } from "../dom.js";
import * as format from "../format.js";
import { currentRoute } from "../route.js";
import { own } from "../sweep.js";
import { silenceTag, silenceText } from "./health.js";

const USUAL_METRICS = 4;
const MOST_RUNS = 6;

/** Returns the columns that the address names, or else the usual ones. The first is always shown. */
export function chosenColumns(columns) {
  const keys = currentRoute().columns;
  return columns.filter(({ key, isUsual }, place) => !place || (keys.length ? keys.includes(key) : isUsual));
}

/** Returns all the columns. If `isGrouped`, a row stands for all the runs of a config.
 *
 * Each has a `key`, a `name`, a `group`, `get(trial)`, and `text(value)` or else `draw(trial)`. `cell`
 * is the server's name for its exact values, and if it `isFetched`, the trial's row lacks them. */
export function columnsOf(sweep, isGrouped) {
  const { about, state, annotations } = sweep;
  const words = { isNumeric: false, text: (value) => value ?? "" };
  const isNumeric = ({ kind, low, choices }) => kind === "number" || low !== undefined || Boolean(choices?.every((choice) => typeof choice === "number"));
  const parameter = (each) =>
    column("parameter", each.name, ({ values }) => own(values, each.name), { key: `config.${each.name}`, cell: `config.${each.name}`, isNumeric: isNumeric(each) });
  const all = [
    column("id", "trial", ({ id }) => id, { isNumeric: false, draw: (trial) => [trialLink(trial.id, String(trial.id)), tagsOf(sweep, trial)] }),
    sweep.objective && column("score", "rank", (trial) => sweep.rankOf(trial), { sortBy: (trial) => sweep.standingOf(trial)?.place, isQuiet: true, title: "Trials that went further rank first, and then those with a better score" }),
    state.confirmation?.winner && column("score", "confirmed", (trial) => confirmedScore(sweep, trial), { text: format.score, goal: sweep.objective.goal, title: "What the config is worth on fresh seeds" }),
    about.objectives.map((objective, place) => (isGrouped ? meanColumns(sweep, objective, place) : scoreColumn(objective, place))),
    isGrouped ? runsColumn(sweep) : column("fact", "status", ({ status }) => status, { isNumeric: false, draw: (trial) => [badge(trial.status), silenceTag(sweep, trial)] }),
    column("fact", "step", ({ step }) => step, { isQuiet: true }),
    column("fact", "code", (trial) => sweep.codeOf(trial), { isUsual: state.codes.length > 1, text: (number) => (number ? `version ${number}` : "–"), forCsv: ({ code }) => code }),
    column("fact", "note", ({ id }) => annotations.notes.get(id) || undefined, { ...words, isUsual: [...annotations.notes.values()].some(Boolean) }),
    sweep.parameters.map(parameter),
    !isGrouped && runColumns(sweep),
    !isGrouped && column("fact", "reason", ({ reason }) => reason || undefined, { ...words, cell: "trial.reason", isQuiet: true, isWide: true }),
  ];
  return all.flat(Infinity).filter(Boolean);
}

function column(group, name, get, more) {
  return { group, name, key: name, get, text: format.value, isNumeric: true, isUsual: true, ...more };
}

/** NaN and infinity come as text. */
const asNumber = (score) => (score === null || score === undefined ? undefined : Number(score));

function scoreColumn({ metric, goal }, place) {
  return column("score", metric, ({ scores }) => asNumber(scores[place]), { key: `scores.${metric}`, text: format.score, goal });
}

function meanColumns(sweep, objective, place) {
  const single = scoreColumn(objective, place);
  const mean = (trial) => sweep.repeatsOf(trial)?.means[place] ?? single.get(trial);
  const deviation = (trial) => sweep.repeatsOf(trial)?.deviations[place] ?? undefined;
  const text = (value) => (value === undefined ? "–" : `± ${format.number(value, 3)}`);
  return [
    { ...single, name: `mean ${objective.metric}`, get: mean },
    column("score", "sd", deviation, { key: `sd.${objective.metric}`, text, isQuiet: true, title: `The standard deviation of ${objective.metric} between the runs` }),
  ];
}

function runsColumn(sweep) {
  const draw = (trial) => {
    const { runs = [trial.id], counted = runs } = sweep.repeatsOf(trial) ?? {};
    const links = runs.slice(0, MOST_RUNS).map((id) => h(`span.status.${sweep.trial(id).status}`, { title: sweep.trial(id).status }, trialLink(id, String(id)), silenceTag(sweep, sweep.trial(id))));
    return h(".links", h("span.quiet", `${counted.length} of ${runs.length}`), links, runs.length > MOST_RUNS && "…");
  };
  return column("fact", "runs", (trial) => sweep.repeatsOf(trial)?.counted.length ?? 1, { isNumeric: false, draw, title: "The runs in the mean, which are those that went furthest" });
}

/** Returns the columns that differ between the runs of one config. */
function runColumns(sweep) {
  const { about, state, cells } = sweep;
  const fetched = (group, name, cell, more) => column(group, name, (trial) => cells.get(cell, trial), { key: cell, cell, isFetched: true, isUsual: false, isQuiet: true, ...more });
  const objectives = about.objectives.map(({ metric }) => metric);
  const others = state.metrics.filter((name) => !objectives.includes(name));
  const latest = about.scoreMode === "last" ? [] : objectives;
  const time = (trial) => (trial.attempts ? sweep.secondsOf(trial) : undefined);
  const silence = (trial) => sweep.silenceOf(trial);
  return [
    latest.map((name) => fetched("metric", `latest ${name}`, `metrics.${name}`, { text: format.metric })),
    others.map((name, place) => fetched("metric", name, `metrics.${name}`, { text: format.metric, isUsual: place < USUAL_METRICS })),
    state.notes.map((name) => fetched("noted", name, `notes.${name}`, { isNumeric: false })),
    column("fact", "time", time, { isQuiet: true, text: (seconds) => (seconds === undefined ? "–" : format.duration(seconds)) }),
    column("fact", "silent", (trial) => silence(trial)?.seconds, { isUsual: state.phase === "running", isQuiet: true, draw: (trial) => (silence(trial) ? silenceText(silence(trial)) : "–") }),
    column("fact", "attempts", ({ attempts }) => attempts, { isUsual: false, isQuiet: true }),
    column("fact", "parent", ({ parent }) => parent, { isUsual: state.children > 0, draw: ({ parent }) => (parent ? trialLink(parent, String(parent)) : "–") }),
    fetched("fact", "seed", "trial.seed", { text: (seed) => String(seed ?? "–") }),
  ];
}

function confirmedScore(sweep, trial) {
  const { winner, score } = sweep.state.confirmation;
  const finalist = (trial.origin !== "confirm" || sweep.rankOf(trial)) && trial.origin !== "longer" && sweep.finalistOf(trial);
  return finalist ? ((finalist.trial === winner ? score : finalist.mean) ?? undefined) : undefined;
}

/** Marks the best trial, the Pareto front, a rerun, and a trial that has a name. */
export function tagsOf({ state }, { id, name, origin, source }) {
  return [
    id === state.best?.id ? h("span.tag.best", "best") : state.front.some(([member]) => member === id) && h("span.tag.best", "front"),
    source && h("span.tag", `${origin === "confirm" ? "fresh" : "longer"} run of ${source}`),
    name && h("span.tag", name),
  ];
}
