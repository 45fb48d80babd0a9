// Holds the page's copy of a sweep, and keeps it current from the server's changes.
import { Annotations } from "./annotations.js";
import { Cells } from "./cells.js";
import { TrialFilter } from "./filter.js";
import * as format from "./format.js";
import { rankingOf } from "./ranking.js";
import { currentRoute } from "./route.js";
import { oneAtATime } from "./tasks.js";

const ANALYSIS_PAUSE = 3000;

export class Sweep {
  cursor = "";
  /** It grows with each change, so that a view can tell whether it is behind. */
  version = 0;
  annotations = new Annotations(this);
  #ranking;
  #analyses;

  /** `redraw()` shows the page again, and `refreshNow()` first asks the server for changes. */
  constructor(source, { redraw, refreshNow }) {
    Object.assign(this, { source, redraw, refreshNow });
  }

  /** Returns whether the sweep was replaced, so that what was made of the old one must go. */
  async refresh() {
    const { cursor, now, about, parameters, state, leads, trials, annotations } = await this.source.changes(this.cursor);
    Object.assign(this, { cursor, now });
    if (about) {
      Object.assign(this, { about, trials: [], leads: [], cells: new Cells(this), filter: new TrialFilter(this) });
      this.#analyses = new Map();
    }
    if (parameters) this.allParameters = parameters;
    if (annotations) this.annotations.take(annotations);
    if (state) {
      this.state = state;
      this.leads = this.leads.concat(leads);
      for (const trial of trials) this.trials[trial.id - 1] = trial;
      this.#ranking = undefined;
      this.version += 1;
    }
    return Boolean(about);
  }

  /** Returns the latest result of a slow analysis, or undefined before the first. */
  analysis(name) {
    return this.#analyses.get(name)?.result;
  }

  /** Says why an analysis has no result yet. */
  whyNoAnalysis(name) {
    const problem = this.#analyses.get(name)?.problem;
    return problem ? format.sentence(problem) : "Working it out…";
  }

  /** Asks for an analysis if it is out of date, and has the page redrawn when it comes. */
  analyse(name) {
    if (!this.#analyses.has(name)) {
      const known = { due: 0 };
      known.ask = oneAtATime(async () => {
        const { version } = this;
        if (known.version === version || performance.now() < known.due) return;
        known.due = performance.now() + ANALYSIS_PAUSE;
        const { result = known.result, stale = true, message } = await this.source.analysis(name).catch((error) => error);
        Object.assign(known, { result, problem: message, version: stale ? undefined : version });
        this.redraw();
      });
      this.#analyses.set(name, known);
    }
    this.#analyses.get(name).ask();
  }

  trial(id) {
    return this.trials[id - 1];
  }

  get isLive() {
    return this.state.phase === "running" && !this.source.isReport;
  }

  get canEditSpace() {
    return this.isLive && !this.about.isPopulation;
  }

  /** Trials that give their result at once have no curves. */
  get hasCurves() {
    return !this.objective || Boolean(this.about.maxSteps) || this.trials.some(({ step }) => step > 1);
  }

  get objective() {
    return this.about.objectives[0];
  }

  get best() {
    return this.state.best && this.trial(this.state.best.id);
  }

  /** The parameters that trials may differ in. `allParameters` has the constants too. */
  get parameters() {
    return this.allParameters.filter(({ kind }) => kind !== "constant");
  }

  /** The metrics' names, objectives first. */
  get metrics() {
    return [...new Set([...this.about.objectives.map(({ metric }) => metric), ...this.state.metrics])];
  }

  /** The trials that have a rank, best first. */
  get ranked() {
    return (this.#ranking ??= rankingOf(this)).ranked;
  }

  /** The trial's `rank`, which it may share, and its `place` in `ranked`. */
  standingOf(trial) {
    return (this.#ranking ??= rankingOf(this)).standings.get(trial.id);
  }

  rankOf(trial) {
    return this.standingOf(trial)?.rank;
  }

  /** The trials that the user has selected, in the order of selection. */
  get selected() {
    return [...new Set(currentRoute().selected.map((id) => this.trial(id)))].filter(Boolean);
  }

  /** The `runs` of the trial's config under `repeats`, and the `means` of those that are `counted`. */
  repeatsOf(trial) {
    return this.trial(trial.firstRun)?.repeats;
  }

  /** The finalist whose config the trial trains, if the sweep has a confirmation. */
  finalistOf(trial) {
    const ids = [trial.id, trial.source, ...(this.repeatsOf(trial)?.runs ?? [])];
    return this.state.confirmation?.finalists.find((finalist) => ids.includes(finalist.trial));
  }

  /** The number of the trial's version of the code, from 1. It is undefined if there is only one. */
  codeOf({ code }) {
    const { codes } = this.state;
    return (codes.length > 1 && codes.findIndex((each) => each.code === code) + 1) || undefined;
  }

  /** For a running trial: the `seconds` since it was last heard, its `usual` wait, and `isLong`. */
  silenceOf({ status, pace }) {
    if (status !== "running" || !pace) return undefined;
    const seconds = Math.max(0, this.now - pace.heard);
    return { seconds, usual: pace.usual, isLong: pace.limit !== null && seconds > pace.limit };
  }

  secondsOf(trial) {
    return trial.status === "running" ? Math.max(trial.seconds, this.now - trial.runsSince) : trial.seconds;
  }

  /** The trials whose weights led to this one, oldest first, each with the step that it led up to. */
  ancestryOf(trial) {
    const line = [{ trial, until: trial.step }];
    for (let each = trial; each.start; ) {
      each = this.trial(each.parent);
      const until = line[0].trial.start;
      if ((each.start ?? 0) < until) line.unshift({ trial: each, until });
    }
    return line;
  }
}

export const hasScore = (trial, place = 0) => typeof trial.scores[place] === "number";
export const hasEnded = (trial) => ["completed", "stopped", "failed"].includes(trial.status);

/** A parameter's or a metric's name may be one that every object has, such as `constructor`. */
export const own = (values, name) => (Object.hasOwn(values, name) ? values[name] : undefined);

/** At most `most` of the items: the first `leading`, and the others evenly. */
export function sample(items, most, leading = 0) {
  if (items.length <= most) return items;
  const stride = (items.length - leading) / (most - leading);
  const at = (place) => (place < leading ? place : leading + Math.floor((place - leading) * stride));
  return Array.from({ length: most }, (_, place) => items[at(place)]);
}
