// Decides which trials pass the filters in the address: a condition, a status and the stars.
import { currentRoute } from "./route.js";
import { oneAtATime } from "./tasks.js";

export const hasDiverged = (trial) => trial.status !== "failed" && trial.scores.some((score) => typeof score === "string");

export class TrialFilter {
  /** What is wrong with the condition. The last valid one stays in force meanwhile. */
  mistake = "";
  #sweep;
  #ids;
  #asked;
  #answers = 0;

  constructor(sweep) {
    this.#sweep = sweep;
  }

  /** Asks again if the condition or the sweep has changed. Returns text that changes with `kept`. */
  update() {
    const { status, starred } = currentRoute();
    this.#ask();
    return JSON.stringify([this.#answers, this.isPending, status, starred, this.#sweep.version, this.#sweep.annotations.version]);
  }

  get isOn() {
    const { where, status, starred } = currentRoute();
    return Boolean(where?.trim() || status || starred);
  }

  /** True until the condition with which the page was opened has its answer. */
  get isPending() {
    return !this.#answers && Boolean(currentRoute().where?.trim());
  }

  get kept() {
    const { status, starred } = currentRoute();
    const { trials, annotations } = this.#sweep;
    const hasStatus = (trial) => !status || (status === "diverged" ? hasDiverged(trial) : trial.status === status);
    const passes = (trial) => hasStatus(trial) && (!starred || annotations.stars.has(trial.id)) && (this.#ids?.has(trial.id) ?? true);
    return this.isPending ? [] : trials.filter(passes);
  }

  #ask = oneAtATime(async () => {
    const where = currentRoute().where?.trim() ?? "";
    const question = where && JSON.stringify([where, this.#sweep.version, this.#sweep.annotations.version]);
    if (question === this.#asked) return;
    const { ids, mistake = "" } = await (where ? this.#sweep.source.filter(where) : {});
    if (!mistake) this.#ids = ids && new Set(ids);
    [this.#asked, this.mistake] = [question, mistake];
    this.#answers += 1;
    this.#sweep.redraw();
  });
}
