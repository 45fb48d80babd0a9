// Compares the selected trials: their curves overlaid, and what differs between them.
import { SERIES_TINTS } from "../chart.js";
import { button, fill, h, notice, trialLink } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, keep, keepListed, linkTo } from "../route.js";
import { onChange, oneAtATime } from "../tasks.js";
import { tagsOf } from "./columns.js";
import { curveSettings, curvesCard, lineOfDescent } from "./curves.js";
import { differencesCard } from "./differences.js";

const LEADERS = 4;

/** Returns the ids of the finalists, or of trials along the Pareto front, or of the best configs. */
export function leadersOf({ state: { confirmation, front, leaders } }, most = LEADERS) {
  if (confirmation || front.length < 2) return leaders.slice(0, confirmation?.finalists.length ?? most);
  const count = Math.min(front.length, most);
  return Array.from({ length: count }, (_, place) => front[Math.round((place * (front.length - 1)) / (count - 1))][0]);
}

export function comparisonView(sweep) {
  const compared = () => sweep.selected.slice(0, SERIES_TINTS.length);
  const curves = curvesCard(sweep, () => curvesOf(sweep, compared()));
  const differences = differencesCard(({ target }) => target.value && keepListed("selected", [target.value], false));
  const [help, surplus] = [h("p"), h("p.note")];
  const best = button("Compare the best", () => keep({ selected: leadersOf(sweep) }), "primary");
  const starred = button("Compare the starred", () => keep({ selected: [...sweep.annotations.stars] }));
  const empty = notice("No trial is selected", help, h(".tools", best, starred));
  /** By id, the row of a trial and the details that were fetched for it. */
  const known = new Map();

  const drawDifferences = oneAtATime(async () => {
    const trials = compared();
    const behind = trials.filter((trial) => known.get(trial.id)?.trial !== trial);
    await Promise.all(behind.map(async (trial) => known.set(trial.id, { trial, details: await sweep.source.trial(trial.id) })));
    const hasDetails = trials.every(({ id }) => known.get(id).details);
    const remove = (id) => h("button.remove", { type: "button", value: id, "aria-label": `Remove trial ${id}` }, "×");
    const item = (trial, place) => ({
      heading: [trialLink(trial.id, `Trial ${trial.id}`), tagsOf(sweep, trial), remove(trial.id)],
      tint: SERIES_TINTS[place],
      sections: sectionsOf(sweep, trial, hasDetails ? known.get(trial.id).details : undefined),
    });
    if (trials.length) differences.show(trials.map(item));
  });
  const draw = onChange(() => {
    curves.update();
    drawDifferences();
  });

  return {
    element: h(".view", empty, surplus, curves.element, differences.element),
    update() {
      const { length } = sweep.selected;
      fill(help, "Tick trials in ", h("a", { href: linkTo({ view: "trials" }) }, "the table"), " to see their curves overlaid, and what differs between them.");
      fill(surplus, length > SERIES_TINTS.length && `These are the first ${SERIES_TINTS.length} of the ${length} selected trials.`);
      [empty.hidden, best.hidden, starred.hidden] = [length > 0, !sweep.best, !sweep.annotations.stars.size];
      [differences.element.hidden, curves.element.hidden] = [!length, !length || !sweep.hasCurves];
      draw(sweep.version, sweep.annotations.version, String(currentRoute().selected), currentRoute().same, curveSettings());
    },
  };
}

function curvesOf(sweep, trials) {
  const missing = trials.filter(({ id }) => !sweep.source.hasInFull(id)).map(({ id }) => id);
  const groups = trials.map((trial, place) => ({ tint: SERIES_TINTS[place], label: `trial ${trial.id}`, trials: missing.includes(trial.id) ? [] : lineOfDescent(sweep, trial), isMarked: true }));
  return { groups, note: missing.length > 0 && `The report leaves out the curves of these trials: ${missing.join(", ")}` };
}

/** A report has no `details` for some trials, and then only their rows are compared. */
function sectionsOf(sweep, trial, details) {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const texts = (pairs) => pairs.filter(([, value]) => value !== undefined).map(([name, value]) => [name, text(value)]);
  const objectives = sweep.about.objectives.map(({ metric }) => metric);
  const [repeats, finalist, code] = [sweep.repeatsOf(trial), sweep.finalistOf(trial), sweep.codeOf(trial)];
  const result = [
    ["status", trial.status],
    ["rank", sweep.rankOf(trial)],
    ...objectives.map((metric, place) => [metric, trial.scores[place] ?? undefined]),
    ["mean of its repeats", repeats?.means[0]],
    ["mean of its fresh runs", finalist?.mean ?? undefined],
    ["step", trial.step],
  ];
  const run = [["time", format.duration(sweep.secondsOf(trial))], ["code", code && `version ${code}`], ["seed", details?.seed ?? undefined], ["attempts", trial.attempts], ["parent", trial.parent]];
  const isNew = ([name]) => sweep.about.scoreMode !== "last" || !objectives.includes(name);
  return [
    ["result", texts(result)],
    ["config", details?.config ?? texts(Object.entries(trial.values))],
    ["latest metrics", texts((details?.metrics ?? []).filter(isNew))],
    ["from tn.note", details?.notes ?? []],
    ["run", texts([...run, ["note", sweep.annotations.notes.get(trial.id) || undefined]])],
  ];
}
