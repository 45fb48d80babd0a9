// The trials that no other beats on every objective, seen on any two of them.
import { Chart, axis, dotSize, dots, legend, tooltip, trialTip } from "../chart.js";
import { settingToggle } from "../controls.js";
import { card, fill, h, picker } from "../dom.js";
import * as format from "../format.js";
import { numberScale, scoreScale } from "../scales.js";
import { hasScore, sample } from "../sweep.js";
import { colour } from "../theme.js";

const MOST_DOTS = 1500;

export function paretoCard(sweep) {
  const { objectives } = sweep.about;
  const names = objectives.map(({ metric }) => metric);
  const chart = new Chart("The Pareto front");
  const [note, key] = [h("span"), h("div")];
  const pickers = ["Across", "Up"].map((label) => picker(label, () => chart.redraw()));
  pickers.forEach((each, place) => each.offer(names, names[place]));
  const filter = settingToggle("Completed only", "completed");

  function build(width) {
    const front = sweep.state.front.map(([id, ...scores]) => ({ id, scores }));
    const about = `${front.length ? format.counted(front.length, "trial") : "The trials"} that no other beats on every objective`;
    fill(note, about);
    const isFiltered = filter.read();
    filter.hidden = !isFiltered && sweep.ranked.every(({ status }) => status === "completed");
    if (!front.length) return "No trial has a score on every objective yet.";
    const places = pickers.map(({ value }) => names.indexOf(value));
    const isWanted = (trial) => places.every((place) => hasScore(trial, place)) && (!isFiltered || trial.status === "completed");
    const others = sample(sweep.ranked.filter(isWanted), MOST_DOTS, MOST_DOTS / 3);
    const [x, y] = places.map((place, side) => scaleFor(front, others, place, objectives[place].goal, side ? 5 : width / 110));
    const points = (trials) => trials.map(({ id, scores }) => ({ value: [x.at(scores[places[0]]), y.at(scores[places[1]])], trial: id }));
    const isOutside = ({ value: [across, up] }) => across < x.min || across > x.max || up < y.min || up > y.max;
    const outside = points(others).filter(isOutside).length;
    if (outside) fill(note, `${about}. ${format.counted(outside, "poor one")} ${outside === 1 ? "is" : "are"} off the plot`);
    const [completed, cut] = [true, false].map((is) => others.filter(({ status }) => (status === "completed") === is));
    const [across, up] = places.map((place) => format.aim([objectives[place]]));
    const symbolSize = dotSize(others.length);
    fill(key, legend(["best", "on the front"], completed.length && ["accent", "completed"], cut.length && ["faint", "not completed"]));
    // With more objectives, the front is no line in the plane of two.
    const stairs = { type: "line", step: "end", silent: true, symbol: "none", lineStyle: { color: colour("best"), width: 1.5 }, data: names.length === 2 ? points(front) : [] };
    return {
      xAxis: axis(x, { isX: true, name: across }),
      yAxis: axis(y, { name: up }),
      tooltip: tooltip(({ data }) => trialTip(sweep, data.trial)),
      series: [
        dots(points(cut), "faint", { symbolSize }),
        dots(points(completed), "accent", { symbolSize }),
        stairs,
        dots(points(front), "best", { symbolSize: 10, z: 6, itemStyle: { color: colour("best"), borderColor: colour("surface"), borderWidth: 1.5, opacity: 1 } }),
      ],
    };
  }

  return { element: card("Pareto front", { note, tools: [names.length > 2 && pickers, filter], wide: true }, chart.element, key), update: () => chart.draw(build) };
}

/** Outliers may leave the plot, unless they are on the front. */
function scaleFor(front, others, place, goal, ticks) {
  const scores = (trials) => trials.map((trial) => trial.scores[place]);
  const { min, max } = scoreScale(scores([...front, ...others]), goal, { pad: 0 });
  return numberScale([min, max, ...scores(front)], { ticks });
}
