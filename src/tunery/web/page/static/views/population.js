// Population-based training: who descends from whom, and the values that the best was trained with.
import { Chart, SERIES_TINTS, axis, legend, paths, smallCharts, swatch, tooltip, trialTip } from "../chart.js";
import { badge, card, fill, h, scroller, trialLink } from "../dom.js";
import * as format from "../format.js";
import { numberScale, parameterScale } from "../scales.js";
import { own, sample } from "../sweep.js";
import { onChange } from "../tasks.js";
import { colour } from "../theme.js";
import { curveSettings, curvesCard, lineOfDescent } from "./curves.js";

const MOST_SCHEDULES = 24;
const MOST_MEMBERS = 32;
const MOST_OTHERS = 80;
const MOST_LINKS = 8;
const startOf = (trial) => trial.start ?? 0;

export function populationView(sweep) {
  const tree = new Chart("The lineage of the trials", "tall");
  const [key, figures] = [h("div"), h(".multiples")];
  const chartOf = smallCharts(figures, (name) => `${name} by step`);
  const curves = curvesCard(sweep, () => curvesOf(sweep), { title: "Lines of descent" });
  const members = h("div");
  const drawCurves = onChange(curves.update);
  const draw = onChange(() => {
    const line = sweep.best ? sweep.ancestryOf(sweep.best) : [];
    fill(members, membersCard(sweep));
    tree.draw((width) => lineage(sweep, line, width));
    fill(key, legend(winner, ["accent", "completed or training"], ["faint", "replaced"], sweep.state.counts.failed && ["failed", "failed"]));
    for (const parameter of mutated(sweep).slice(0, MOST_SCHEDULES)) chartOf(parameter.name).draw((width) => schedule(sweep, parameter, line, width));
  });
  const winner = ["best", "the best trial and its ancestors"];
  return {
    element: h(
      ".view",
      curves.element,
      members,
      card("Lineage", { note: "A trial that falls behind is replaced by a changed copy of a leader" }, tree.element, key),
      card("Schedules", { note: "The parameters that copies have changed, by step" }, figures, legend(winner, ["faint", "other trials"])),
    ),
    update() {
      drawCurves(sweep.version, curveSettings());
      draw(sweep.version);
    },
  };
}

/** Returns the trials that no copy has replaced, best first, each with the colour of its line. */
function membersOf(sweep) {
  const members = [...new Set([...sweep.ranked, ...sweep.trials])].filter((trial) => !trial.replacedBy && !trial.source);
  // The second colour is too like that of the best.
  const tints = SERIES_TINTS.toSpliced(1, 1);
  return members.map((trial, place) => ({ trial, tint: trial === sweep.best ? "best" : (tints[place] ?? "faint") }));
}

function curvesOf(sweep) {
  const members = membersOf(sweep).filter(({ tint }) => tint !== "faint");
  const groups = members.map(({ trial, tint }) => ({ tint, label: `trial ${trial.id}`, trials: lineOfDescent(sweep, trial), isMarked: true }));
  const others = sweep.trials.filter((trial) => trial.step && sweep.source.hasInFull(trial.id) && !members.some((member) => member.trial === trial));
  const note = "Each member’s curve, through the trials whose weights it inherited";
  return { note, groups: [...groups, { tint: "faint", label: "other trials", trials: sample(others, MOST_OTHERS) }] };
}

function membersCard(sweep) {
  const members = membersOf(sweep);
  const row = ({ trial, tint }) => {
    const line = sweep.ancestryOf(trial).map((each) => each.trial);
    const link = ({ id, start }, place) => [place > 0 && h("span.quiet", "→"), h("span", { title: `From step ${format.number(start ?? 0)}` }, trialLink(id, String(id)))];
    const links = line.length > MOST_LINKS ? [link(line[0], 0), h("span.quiet", `→ ${line.length - MOST_LINKS + 1} more`), line.slice(1 - MOST_LINKS).map((each) => link(each, 1))] : line.map(link);
    const figures = [format.score(trial.scores[0]), format.number(trial.step)].map((text) => h("td.number", text));
    return h("tr", h("td", swatch(tint), trialLink(trial.id, `Trial ${trial.id}`)), h("td", badge(trial.status)), figures, h("td.descent", h(".links", links)));
  };
  const head = h("tr", h("th", "Member"), h("th", "Status"), h("th.number", sweep.objective?.metric), h("th.number", "Step"), h("th.descent", "Line of descent"));
  const note = members.length > MOST_MEMBERS ? `The best ${MOST_MEMBERS} of the ${members.length} trials that have not been replaced` : "The trials that have not been replaced";
  return card("Members", { note }, scroller("Table of members", h("table", h("thead", head), h("tbody", members.slice(0, MOST_MEMBERS).map(row)))));
}

function mutated(sweep) {
  const textOf = (trial, name) => JSON.stringify(own(trial.values, name));
  const isChangedBy = (trial, name) => trial.parent && textOf(trial, name) !== textOf(sweep.trial(trial.parent), name);
  return sweep.parameters.filter(({ name }) => sweep.trials.some((trial) => isChangedBy(trial, name)));
}

/** Each trial takes the row nearest to its parent's that is free from its first step on. */
function rowsOf(trials) {
  const [rows, busyUntil] = [new Map(), []];
  for (const trial of trials.toSorted((a, b) => startOf(a) - startOf(b) || a.id - b.id)) {
    const near = rows.get(trial.parent) ?? 0;
    const free = [...busyUntil.keys()].filter((row) => busyUntil[row] <= startOf(trial));
    const row = free.sort((a, b) => Math.abs(a - near) - Math.abs(b - near))[0] ?? busyUntil.length;
    busyUntil[row] = Math.max(trial.step, startOf(trial) + 1e-9);
    rows.set(trial.id, row);
  }
  return [rows, busyUntil.length];
}

function stepScale(sweep, width) {
  return numberScale([0, sweep.about.maxSteps, ...sweep.trials.map(({ step }) => step)], { whole: true, pad: 0.015, ticks: width / 80 });
}

function lineage(sweep, line, width) {
  const [rows, count] = rowsOf(sweep.trials);
  const x = stepScale(sweep, width);
  const tintOf = ({ status }) => colour(status === "failed" ? "failed" : status === "stopped" ? "faint" : "accent");
  const bend = (x.max - x.min) * 0.03;
  // A copy that has not reported would hide the end of the trial before it in its row.
  const endOf = (trial) => Math.max(trial.step, trial.start ? trial.start + bend : 0);
  const path = (trial, until) => {
    const [start, row] = [startOf(trial), rows.get(trial.id)];
    const from = trial.start ? rows.get(trial.parent) : row;
    const run = Math.min(bend, Math.max(0, until - start));
    const curve = Array.from({ length: 13 }, (_, at) => [start + (run * at) / 12, from + ((row - from) * (1 - Math.cos((Math.PI * at) / 12))) / 2]);
    return { coords: [...curve, [Math.max(start, until), row]], trial: trial.id };
  };
  const isRoomy = width > 600 && count <= 24 && sweep.trials.length <= 120;
  const end = (trial) => ({ value: [endOf(trial), rows.get(trial.id)], trial: trial.id, itemStyle: { color: trial === sweep.best ? colour("best") : tintOf(trial) } });
  const label = { show: isRoomy, position: "left", distance: 6, padding: [0, 3], fontSize: 10, color: colour("muted"), backgroundColor: colour("surface"), formatter: ({ data }) => String(data.trial) };
  return {
    xAxis: axis(x, { isX: true, name: "step" }),
    yAxis: { type: "value", show: false, inverse: true, min: -0.6, max: count - 0.4 },
    tooltip: tooltip(({ data }) => stretchTip(sweep, data.trial)),
    series: [
      paths(sweep.trials.map((trial) => ({ ...path(trial, endOf(trial)), lineStyle: { color: tintOf(trial) } })), { lineStyle: { width: 1.5, opacity: 0.8 } }),
      paths(line.map(({ trial, until }) => path(trial, until)), { z: 4, lineStyle: { color: colour("best"), width: 3, opacity: 1 } }),
      { type: "scatter", z: 5, symbolSize: isRoomy ? 8 : 4, itemStyle: { opacity: 1 }, label, data: sweep.trials.map(end) },
    ],
  };
}

function schedule(sweep, parameter, line, width) {
  const y = parameterScale(parameter, sweep.trials, { ticks: 4 });
  const stretch = (trial, until) => [startOf(trial), until].map((step) => [step, y.at(own(trial.values, parameter.name))]);
  const active = sweep.trials.filter(({ values }) => Object.hasOwn(values, parameter.name));
  return {
    xAxis: axis(stepScale(sweep, width), { isX: true }),
    yAxis: axis(y),
    tooltip: tooltip(({ data }) => stretchTip(sweep, data.trial), { confine: false }),
    series: [
      paths(active.map((trial) => ({ coords: stretch(trial, trial.step), trial: trial.id })), { lineStyle: { color: colour("faint"), width: 1.5, opacity: 0.8 } }),
      { type: "line", z: 4, silent: true, symbol: "none", lineStyle: { color: colour("best"), width: 2.5 }, data: line.flatMap(({ trial, until }) => stretch(trial, until)) },
    ],
  };
}

function stretchTip(sweep, id) {
  const trial = sweep.trial(id);
  const steps = ["steps", `${format.number(startOf(trial))} to ${format.number(trial.step)}`];
  return trialTip(sweep, id, trial.parent ? [["copy of", `trial ${trial.parent}`], steps] : [steps]);
}
