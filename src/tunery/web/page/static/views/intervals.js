// Shows configs in a table, each with its runs' scores, their mean and an interval on one scale.
import { h, scroller, trialLink } from "../dom.js";
import * as format from "../format.js";
import { numberScale } from "../scales.js";

const MOST_CONFIGS = 8;

/** Shows a confirmation's finalists. The winner's figures are corrected for its having been chosen. */
export function finalistsTable({ finalists, winner, score, interval, confidence, max_steps: steps }) {
  const rows = finalists.map((finalist) => {
    const { trial, scores, failures, difference, is_baseline: isBaseline } = finalist;
    const isBest = trial === winner;
    const [mean, within] = isBest ? [score, interval] : [finalist.mean, finalist.interval];
    const verdict = difference === null || !finalist.difference_interval ? "" : finalist.is_beaten ? "clearly behind" : "too close to tell";
    const runs = `${scores.filter((each) => each !== null).length}${failures ? `, and ${failures} failed` : ""}`;
    const label = [trialLink(trial, `Trial ${trial}`), isBest && h("span.tag.best", "winner"), isBaseline && h("span.tag", "baseline")];
    return { label, isBest, scores, mean, within, cells: [within ? format.range(within) : "–", format.score(finalist.search_score), runs, verdict] };
  });
  const names = ["On fresh seeds", `${format.percent(confidence)} interval`, "In the search", "Runs", ""];
  const length = steps ? ` of ${format.counted(steps, "step")}` : "";
  return [table("Finalists", names, rows), h("p.legend", `A small dot is a fresh run${length}. The winner’s score is its mean, corrected for its having been chosen.`)];
}

/** Shows the best configs under `repeats`. */
export function repeatsTable(sweep) {
  const rows = sweep.state.leaders.slice(0, MOST_CONFIGS).flatMap((id) => {
    const { counted = [], means, deviations } = sweep.repeatsOf(sweep.trial(id)) ?? {};
    if (!counted.length) return [];
    const [[mean], [deviation], isBest] = [means, deviations, id === sweep.best.id];
    const scores = counted.map((run) => sweep.trial(run).scores[0]);
    const cells = [deviation === null ? "–" : `± ${format.number(deviation, 3)}`, String(counted.length), format.number(sweep.trial(id).step)];
    return { label: [trialLink(id, `Trial ${id}`), isBest && h("span.tag.best", "best")], isBest, scores, mean, within: deviation !== null && [mean - deviation, mean + deviation], cells };
  });
  return rows.length > 0 && [table("Best configs", ["Mean", "Spread", "Runs", "Step"], rows), h("p.legend", "A small dot is a run. A bar is one standard deviation to each side of the mean.")];
}

function table(label, [meanName, ...names], rows) {
  const scale = numberScale(rows.flatMap(({ scores, mean, within }) => [...scores, mean, ...(within || [])]), { ticks: 3 });
  const percent = (position) => (100 * (position - scale.min)) / (scale.max - scale.min);
  const at = (value) => ({ style: { left: `${percent(value)}%` } });
  const plot = ({ scores, mean, within }) => [
    within && h("i.interval", { style: { left: `${percent(within[0])}%`, right: `${100 - percent(within[1])}%` } }),
    scores.filter((score) => typeof score === "number").map((score) => h("i.run", at(score))),
    mean !== null && h("i.mean", at(mean)),
  ];
  const ticks = h(".spread", scale.ticks.map((tick) => h("span", at(tick), scale.label(tick))));
  const head = h("tr", h("th", "Config of"), h("th.number", meanName), h("th.spread-cell", { "aria-hidden": "true" }, ticks), names.map((name) => h("th.number", name)));
  const row = (each) =>
    h("tr", h("td", each.label), h("td.number.score", format.score(each.mean)), h("td.spread-cell", { "aria-hidden": "true" }, h(`.spread${each.isBest ? ".is-best" : ""}`, plot(each))), each.cells.map((text) => h("td.number.quiet", text)));
  return scroller(label, h("table.intervals", h("thead", head), h("tbody", rows.map(row))));
}
