// Compares sweeps: each one's best score so far against the compute that it had used, and what differs.
import { Chart, SERIES_TINTS, axis, dots, legend, tooltip } from "../chart.js";
import { settingPicker, settingToggle } from "../controls.js";
import { card, facts, fill, h } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, linkTo } from "../route.js";
import { numberScale, scoreScale, timeScale } from "../scales.js";
import { onChange } from "../tasks.js";
import { colour } from "../theme.js";
import { differencesCard } from "./differences.js";

const MEASURES = new Map([["worker", "worker time"], ["trainings", "full trainings"], ["gpu", "GPU time"], ["clock", "running time"]]);

/** `show(summaries)` takes the server's summaries. One that has no `state` is unread or damaged. */
export function sweepComparison() {
  const [measurePicker, aimPicker, logToggle] = [settingPicker("Compute", "compute"), settingPicker("Objective", "objective"), settingToggle("Log scale", "log")];
  const chart = new Chart("Each sweep’s best score so far, against its compute", "tall");
  const [note, key, remarks] = [h("span"), h("div"), h(".problems")];
  const differences = differencesCard();
  let sweeps = [];

  const draw = onChange(() => {
    const aimOf = ({ about }) => format.aim(about.objectives.slice(0, 1));
    const aim = aimPicker.read([...new Set(sweeps.map(aimOf).filter(Boolean))]);
    const drawn = sweeps.filter((sweep) => aimOf(sweep) === aim && sweep.leads.length);
    const measures = [...MEASURES].filter(([name]) => name !== "gpu" || drawn.some(({ spent }) => spent.gpu));
    const [measure, log] = [measurePicker.read(measures.map(([name, label]) => [name, `By ${label}`])), logToggle.read()];
    const others = sweeps.filter((sweep) => !drawn.includes(sweep)).map(({ name }) => name);
    const isConfirmed = drawn.some(({ state }) => state.best?.isConfirmed);
    fill(note, aim, isConfirmed && ". A diamond is a confirmed score", others.length > 0 && aim && `. Not drawn, for lack of such a score: ${others.join(", ")}`);
    fill(key, legend(...drawn.map(({ tint, name }) => [tint, name])));
    chart.draw((width) => (drawn.length ? option(drawn, measure, log, width) : "None of these sweeps has a score."));
    const item = ({ name, tint, sections }) => ({ heading: h("a", { href: linkTo({ sweep: name }, {}) }, name), tint, sections });
    differences.element.hidden = !sweeps.length;
    differences.show(sweeps.map(item));
  });

  return {
    element: h(".view", remarks, card("Best so far", { note, tools: [aimPicker, measurePicker, logToggle] }, chart.element, key), differences.element),
    show(summaries) {
      const { compute, objective, log, same } = currentRoute();
      sweeps = summaries.slice(0, SERIES_TINTS.length).map((each, place) => ({ ...each, tint: SERIES_TINTS[place] })).filter(({ state }) => state);
      const errors = summaries.filter(({ error }) => error).map(({ name, error }) => h("p.problem", `${name}: ${error.message}`));
      fill(remarks, errors, summaries.length > SERIES_TINTS.length && h("p.note", `These are the first ${SERIES_TINTS.length} of the ${summaries.length} selected sweeps.`));
      draw(JSON.stringify(sweeps.map(({ name, state }) => [name, state.version])), compute, objective, log, same);
    },
  };
}

function option(sweeps, measure, log, width) {
  const [{ metric, goal }] = sweeps[0].about.objectives;
  const most = 1.02 * Math.max(...sweeps.map(({ spent }) => spent[measure])) || 1;
  const x = measure === "trainings" ? numberScale([0, most], { pad: 0, ticks: width / 90 }) : timeScale(0, most, width / 90);
  const scores = sweeps.flatMap(({ leads }) => leads.map(([, score]) => score));
  const finals = sweeps.flatMap(({ leads, state }) => [leads.at(-1)[1], state.best?.score]);
  const y = numberScale([...scores.filter(scoreScale(scores, goal, { log }).isUsual), ...finals], { log, ticks: 6 });
  if (!y.ticks.length) return `No value of ${metric} is positive.`;
  // A line comes in from outside the plot, rather than along its edge.
  const up = (score) => Math.min(Math.max(y.at(score), 2 * y.min - y.max), 2 * y.max - y.min);

  function seriesOf({ name, tint, leads, spent, state: { best } }) {
    const point = (id, score, used) => ({ value: [used[measure], up(score)], sweep: name, pairs: [["trial", String(id)], [metric, format.score(score)]] });
    const points = leads.map((lead) => point(...lead));
    // The best trial may be one that overtook the last leader by going on for longer.
    const end = point(...(best && !best.isConfirmed ? [best.id, best.score] : leads.at(-1).slice(0, 2)), spent);
    const solid = { color: colour(tint), opacity: 1 };
    return [
      { type: "line", step: "end", silent: true, symbol: "none", lineStyle: { color: colour(tint), width: 2 }, data: [...points, end] },
      dots([...points, end], tint, { symbolSize: 6, itemStyle: solid }),
      dots(best?.isConfirmed ? [point(best.id, best.score, spent)] : [], tint, { symbol: "diamond", symbolSize: 13, itemStyle: solid }),
    ];
  }

  return {
    xAxis: axis(x, { isX: true, name: MEASURES.get(measure) }),
    yAxis: axis(y),
    tooltip: tooltip(({ data }) => h("div", h(".tip-title", h("b", format.shortened(data.sweep, 48))), facts(data.pairs))),
    series: sweeps.flatMap(seriesOf),
  };
}
