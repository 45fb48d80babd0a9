// Describes the best trial, and why it is the best, in the same words in every view.
import { facts, h, trialLink } from "../dom.js";
import * as format from "../format.js";
import { own } from "../sweep.js";

/** Says what the best score rests on, as in ", after 9 steps". */
export function basisOf({ state: { best }, best: trial }) {
  if (best.isConfirmed) return `, confirmed by ${format.counted(best.runs, "fresh run")}`;
  if (best.runs > 1) return `, as the mean of ${best.runs} runs`;
  return trial.step > 1 && `, after ${format.counted(trial.step, "step")}`;
}

export function bestNote(sweep) {
  const { best, about } = sweep;
  return [trialLink(best.id, `Trial ${best.id}`), about.objectives.length > 1 && ` by ${about.objectives[0].metric}`, basisOf(sweep)];
}

/** Says why a trial with a better score is not the best, if there is one. */
export function whyBest({ state, objective }) {
  if (!state.best?.why) return null;
  const { id, why: { rival, score, text } } = state.best;
  const lead = [trialLink(id, `Trial ${id}`), " is the best. ", trialLink(rival, `Trial ${rival}`), ` has a better ${objective.metric}, ${format.score(score)}, but ${text}.`];
  return h("p.note.why", lead);
}

export function bestConfig(sweep) {
  const pairs = sweep.parameters.map(({ name }) => [name, own(sweep.best.values, name)]).filter(([, value]) => value !== undefined);
  return [facts(pairs.map(([name, value]) => [name, format.value(value)])), whyBest(sweep)];
}
