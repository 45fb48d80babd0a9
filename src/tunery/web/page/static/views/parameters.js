// Shows which parameters mattered to each objective, and the score against one or two of them.
import { axis, dotSize, dots, legend, smallCharts, star, tooltip, trialTip } from "../chart.js";
import { settingPicker, settingToggle } from "../controls.js";
import { card, fill, h } from "../dom.js";
import * as format from "../format.js";
import { currentRoute } from "../route.js";
import { parameterScale, scoreScale } from "../scales.js";
import { hasScore, own, sample } from "../sweep.js";
import { onChange } from "../tasks.js";
import { contourCard } from "./contour.js";

const MOST_DOTS = 700;
const MOST_SLICES = 36;
const LISTED_ANYWAY = 8;
const FEW_TRIALS = 30;

export function parametersView(sweep) {
  const [shares, caveat, note, key] = [h("div"), h("span"), h("span"), h("div")];
  const names = sweep.about.objectives.map(({ metric }) => metric);
  const [figures, empty] = [h(".multiples"), h("p.empty")];
  const chartOf = smallCharts(figures, (name) => `The score against ${name}`);
  const [objective, filter] = [settingPicker("Objective", "objective"), settingToggle("Completed only", "completed")];
  const contour = contourCard(sweep);

  function drawPlots() {
    const [place, isFiltered] = [names.indexOf(objective.read(names)), filter.read()];
    const scored = sweep.ranked.filter((trial) => hasScore(trial, place) && (!isFiltered || trial.status === "completed"));
    contour.draw(scored, place, (sweep.analysis("importance")?.[place] ?? []).map(([name]) => name));
    const trials = sample(scored, MOST_DOTS, MOST_DOTS / 4);
    const y = scoreScale(trials.map(({ scores }) => scores[place]), sweep.about.objectives[place].goal, { ticks: 4 });
    const slices = sweep.parameters.slice(0, MOST_SLICES);
    const cuts = [
      trials.length < scored.length && `for ${trials.length} of ${format.count(scored.length)} trials`,
      slices.length < sweep.parameters.length && `for the first ${slices.length} parameters`,
      y.beyond && `with ${format.counted(y.beyond, "outlier")} at the edge`,
    ];
    fill(note, [`${names[place]} against each parameter`, ...cuts].filter(Boolean).join(", "));
    fill(empty, !trials.length && (isFiltered ? "No completed trial has a score." : "No trial has a score yet."));
    fill(key, trials.length > 0 && legend(["best", "best"], ["accent", "completed"], trials.some(({ status }) => status !== "completed") && ["faint", "not completed"]));
    figures.hidden = !trials.length;
    filter.hidden = !isFiltered && scored.every(({ status }) => status === "completed");
    for (const parameter of slices) chartOf(parameter.name).draw((width) => slice(sweep, parameter, trials, place, y, width));
  }

  const draw = onChange(drawPlots);
  return {
    element: h(
      ".view",
      card("Importance", { note: ["Each parameter’s share in the differences between the scores", caveat] }, shares),
      h(".tools.plot-tools", objective, filter),
      contour.element,
      card("Slices", { note }, figures, empty, key),
    ),
    update() {
      sweep.analyse("importance");
      const [{ length }, found, route] = [sweep.ranked, sweep.analysis("importance"), currentRoute()];
      const figure = (name, place) => h("figure", { "aria-label": name }, h("figcaption", name), importance(found[place]));
      fill(shares, found ? h(".multiples", names.map(figure)) : h("p.empty", sweep.whyNoAnalysis("importance")));
      fill(caveat, found?.some((each) => each.length) && length < FEW_TRIALS && `. From only ${format.counted(length, "trial")}, so a rough guide`);
      draw(sweep.version, found, route.objective, route.completed, route.across, route.up);
    },
  };
}

function importance(shares) {
  if (!shares.length) return h("p.empty", "Too few trials differ in their scores to tell.");
  const most = shares[0][1];
  const row = ([name, share]) => [h("dt", { title: name }, name), h("dd", h("i", { style: { width: `${(85 * share) / most}%` } }), format.percent(share))];
  const listed = shares.filter(([, share], place) => place < LISTED_ANYWAY || share >= 0.01);
  const rest = shares.length - listed.length;
  return [h("dl.shares", listed.map(row)), rest > 0 && h("p.legend", `${format.counted(rest, "more parameter")}, each under 1%`)];
}

function slice(sweep, parameter, trials, place, y, width) {
  const active = trials.filter(({ values }) => Object.hasOwn(values, parameter.name));
  if (!active.length) return "Inactive in all of these trials.";
  const isSmallWhole = parameter.whole && !parameter.log && parameter.high - parameter.low <= 12;
  const x = parameterScale(parameter, active, { ticks: width / 70, pad: isSmallWhole ? 0.3 / (parameter.high - parameter.low || 1) : undefined });
  const isDiscrete = x.isCategorical || isSmallWhole;
  // Trials with the same value are spread out, each always to the same place.
  const spread = (id) => (isDiscrete && active.length > 12 ? 0.4 * (((id * 0.618034) % 1) - 0.5) : 0);
  const points = (some) => some.map(({ id, values, scores }) => ({ value: [x.at(own(values, parameter.name)) + spread(id), y.at(scores[place])], trial: id }));
  const symbolSize = Math.min(7, dotSize(2 * trials.length));
  return {
    xAxis: axis(x, { isX: true }),
    yAxis: axis(y),
    tooltip: tooltip(({ data }) => trialTip(sweep, data.trial), { confine: false }),
    series: [
      dots(points(active.filter(({ status }) => status !== "completed")), "faint", { symbolSize, clip: false }),
      dots(points(active.filter(({ status }) => status === "completed")), "accent", { symbolSize, clip: false }),
      star(points(active.filter((trial) => trial === sweep.best))),
    ],
  };
}
