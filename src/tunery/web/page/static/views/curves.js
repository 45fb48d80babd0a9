// Draws learning curves of any metrics, against steps or time, with the scheduler's rungs.
import { Chart, axis, dots, legend, paths, tooltip, trialTip } from "../chart.js";
import { settingPicker, settingSlider, settingToggle } from "../controls.js";
import { card, fill, h } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, keep } from "../route.js";
import { numberScale, scoreScale, timeScale } from "../scales.js";
import { hasScore, sample } from "../sweep.js";
import { oneAtATime } from "../tasks.js";
import { colour } from "../theme.js";

const MOST_POINTS = 600;
const MOST_METRICS = 8;
const MOST_IN_REQUEST = 100;
const MOST_SAMPLED = 80;
const MOST_RUNNING = 24;
const LEADING = 12;
const MOST_ANCESTORS = 40;
/** Width, opacity and layer. */
const WEIGHTS = { running: [1.5, 0.9, 5], best: [1.25, 0.7, 4], accent: [1.25, 0.55, 4] };
const BY_STATUS = [
  ["running", "running", "running"],
  ["accent", "completed", "completed"],
  ["faint", "stopped or paused", "stopped", "paused", "pending"],
  ["failed", "failed", "failed"],
];

/** Returns text that changes with the settings of the curves. */
export function curveSettings() {
  const { metrics, x, smooth, log } = currentRoute();
  return JSON.stringify([metrics, x, smooth, log]);
}

/** `choose()` gives a `note` and `groups`, each with its `trials`, a `tint`, a `label`, and whether
 * it `isMarked`. A marked one is a line of descent, oldest first, and is drawn as one curve.
 * A brief card has one metric, by step and unsmoothed. */
export function curvesCard(sweep, choose, { title = "Learning curves", isBrief = false } = {}) {
  const [note, key, figures] = [h("span"), h("div"), h(isBrief ? "div" : ".multiples.large")];
  const metricControl = isBrief ? settingPicker("Metric", "metrics") : metricList();
  const [across, smoothing, logToggle] = [settingPicker("Horizontal axis", "x"), settingSlider("Smoothing", "smooth", 0.98, 0.02), settingToggle("Log scale", "log")];
  /** By metric: its `chart`, the `figure` around that, and the `curves` by trial. */
  const plots = new Map();

  const update = oneAtATime(async () => {
    if (element.hidden) return;
    const chosen = choose();
    const metrics = [metricControl.read(sweep.source.curveMetrics ?? sweep.metrics) ?? []].flat();
    const isByTime = !isBrief && across.read([["step", "By step"], ["time", "By time"]]) === "time";
    const settings = { isByTime, weight: isBrief ? 0 : smoothing.read(), log: logToggle.read() };
    const trials = [...new Set(chosen.groups.flatMap((group) => group.trials))];
    arrange(metrics.length ? metrics : [""]);
    fill(note, chosen.note);
    const hasCurve = ({ id }) => metrics.some((metric) => plots.get(metric).curves.get(id).points.length);
    for (const [metric, plot] of plots) plot.curves = await caughtUp(sweep.source, metric, trials, plot.curves);
    fill(key, legend(...chosen.groups.filter((group) => group.label && group.trials.some(hasCurve)).map(({ tint, label }) => [tint, label])));
    for (const [metric, { chart, curves }] of plots) chart.draw((width) => option(sweep, chart, { ...settings, groups: chosen.groups, curves, metric }, width));
  });

  function arrange(metrics) {
    for (const [metric, { figure }] of plots) if (!metrics.includes(metric)) plots.delete(metric) && figure.remove();
    for (const metric of metrics.filter((each) => !plots.has(each))) {
      const chart = new Chart(`Curves of ${metric}`);
      plots.set(metric, { chart, figure: h("figure", !isBrief && h("figcaption", metric), chart.element), curves: new Map() });
      figures.append(plots.get(metric).figure);
    }
  }

  const tools = isBrief ? [metricControl, logToggle] : [metricControl, across, smoothing, logToggle];
  const element = card(title, { note, tools }, metricControl.chips, figures, key);
  return { element, update };
}

/** Makes the control for several metrics: a list to add from, and its `chips`, which remove one. */
function metricList() {
  let shown = [];
  const chips = h(".tools.chips", { onclick: ({ target }) => target.value && remove(target.value) });
  const adder = h("select", { "aria-label": "Add a metric", onchange: () => adder.value && keep({ metrics: [...shown, adder.value] }) });

  function remove(metric) {
    keep({ metrics: shown.filter((each) => each !== metric) });
    adder.focus();
  }

  function read(names) {
    const given = [...new Set(currentRoute().metrics)].filter((name) => names.includes(name)).slice(0, MOST_METRICS);
    shown = given.length ? given : names.slice(0, 1);
    const others = shown.length < MOST_METRICS ? names.filter((name) => !shown.includes(name)) : [];
    fill(chips, shown.length > 1 && shown.map((name) => h("button.chip", { type: "button", value: name, "aria-label": `Remove ${name}` }, format.clipped(name, 32))));
    fill(adder, h("option", { value: "" }, "Add a metric"), others.map((value) => h("option", { value }, value)));
    adder.value = "";
    adder.hidden = names.length < 2;
    return shown;
  }

  return Object.assign(adder, { chips, read });
}

/** Returns the trial after its ancestors, as a marked group takes them. */
export function lineOfDescent(sweep, trial) {
  return sweep.ancestryOf(trial).map((each) => each.trial).filter(({ id }) => sweep.source.hasInFull(id)).slice(-MOST_ANCESTORS);
}

/** Chooses the running, the best, and an even spread of the others. It changes little as trials come. */
export function sampleOfCurves(sweep, trials) {
  const reported = trials.filter((trial) => trial.step > 0 || hasScore(trial));
  const all = new Set(reported.filter(({ id }) => sweep.source.hasInFull(id)));
  const running = sample([...all].filter(({ status }) => status === "running"), MOST_RUNNING);
  const line = all.has(sweep.best) ? lineOfDescent(sweep, sweep.best) : [];
  const chosen = new Set([...(line.length ? [sweep.best] : []), ...running, ...sweep.ranked.filter((trial) => all.has(trial)).slice(0, LEADING)]);
  // Most trials stop early, so those of each length get a share of their own.
  const lengths = [...Map.groupBy(all, ({ step }) => Math.floor(Math.log2(step || 1))).values()].sort((a, b) => a.length - b.length);
  lengths.forEach((alike, done) => {
    const share = all.size <= MOST_SAMPLED ? Infinity : Math.floor((MOST_SAMPLED - chosen.size) / (lengths.length - done));
    const stride = 2 ** Math.ceil(Math.log2(Math.max(1, alike.length / share)));
    if (share > 0) alike.forEach((trial, place) => place % stride || chosen.add(trial));
  });
  const part = `${chosen.size} of ${format.count(reported.length)} trials: the best, ${running.length ? "the running, " : ""}and a spread of the rest`;
  const others = [...chosen].filter((trial) => trial !== sweep.best);
  const groups = BY_STATUS.map(([tint, label, ...statuses]) => ({ tint, label, trials: others.filter(({ status }) => statuses.includes(status)) }));
  const best = { tint: "best", label: line.length > 1 ? "best, and its ancestors" : "best", trials: line, isMarked: true };
  return { note: chosen.size < reported.length ? part : chosen.size > 0 && format.counted(chosen.size, "trial"), groups: [best, ...groups] };
}

/** Asks only for the steps that are new. Another attempt may have done some again. */
async function caughtUp(source, metric, trials, known) {
  const curves = new Map(trials.map(({ id }) => [id, known.get(id)]));
  const behind = trials.filter((trial) => curves.get(trial.id)?.trial !== trial);
  const kept = behind.map(({ id, attempts }) => {
    const curve = curves.get(id);
    return curve?.trial.attempts === attempts && curve.points.length < MOST_POINTS ? curve.points : [];
  });
  const wanted = behind.map(({ id }, place) => ({ id, step: kept[place].at(-1)?.[0] ?? 0 }));
  const news = [];
  while (news.length < wanted.length) news.push(...(await source.curves(metric, wanted.slice(news.length, news.length + MOST_IN_REQUEST))));
  behind.forEach((trial, place) => curves.set(trial.id, { trial, points: [...kept[place].slice(0, -1), ...news[place]] }));
  return curves;
}

function option(sweep, chart, { groups, curves, metric, isByTime, weight, log }, width) {
  const lines = groups.flatMap((group) => linesOf(group, curves, isByTime, weight)).filter(({ points }) => points.length);
  const all = lines.flatMap(({ points }) => points);
  if (!all.length) return sweep.isLive && !sweep.trials.some(({ step }) => step) ? "Curves appear as trials report." : "There is no curve to show.";
  if (!all.some(({ value }) => typeof value === "number" && (value > 0 || !log))) return `No value of ${metric} is a ${log ? "positive" : "finite"} number.`;
  const [places, steps] = [all.map(({ at }) => at), isByTime ? [] : sweep.state.rungs];
  const x = isByTime
    ? timeScale(0, 1.02 * places.reduce((a, b) => Math.max(a, b)) || 1, width / 90)
    : numberScale([...places, ...steps], { whole: places.every(Number.isInteger), pad: 0.015, ticks: width / 80 });
  const y = scaleFor(lines, sweep.about.objectives.find((each) => each.metric === metric)?.goal, log);
  return {
    xAxis: axis(x, { isX: true, name: isByTime ? "the trial’s training time" : "step" }),
    yAxis: axis(y),
    tooltip: tooltip(({ data: { trial } }) => {
      const { step, raw, value } = nearest(lines.findLast(({ id }) => id === trial).points, chart.pointer[0]);
      return trialTip(sweep, trial, [[`at step ${format.number(step)}`, format.metric(raw)], ...(weight ? [["smoothed", format.metric(value)]] : [])]);
    }),
    series: [rungs(steps, x, width), ...groups.flatMap((group) => seriesOf(group, lines.filter((line) => line.group === group), y, weight))],
  };
}

/** A child's line begins at its parent's checkpoint. In a marked group, the parent's ends there. */
function linesOf(group, curves, isByTime, weight) {
  let smooth = smoother(weight);
  let joint = [];
  return group.trials.map((trial, place) => {
    const asPoint = ([step, raw, seconds]) => ({ step, at: isByTime ? seconds : step, raw, value: smooth(raw) });
    if (!group.isMarked) {
      smooth = smoother(weight);
      joint = (curves.get(trial.parent)?.points ?? []).filter(([step]) => step === trial.start).map(asPoint);
    }
    const until = (group.isMarked && group.trials[place + 1]?.start) || Infinity;
    const points = [...joint, ...curves.get(trial.id).points.filter(([step]) => step <= until).map(asPoint)];
    joint = points.slice(-1);
    return { id: trial.id, group, points };
  });
}

/** Returns a function that gives the moving average of its values. Older ones fade by `weight`. */
function smoother(weight) {
  let [sum, total] = [0, 0];
  return (value) => {
    if (typeof value !== "number") return value;
    [sum, total] = [weight * sum + value, weight * total + 1];
    return sum / total;
  };
}

/** Curves that diverge may leave the plot, but a marked one is shown whole. */
function scaleFor(lines, goal, log) {
  const valuesOf = (some) => some.flatMap(({ points }) => points.map(({ value }) => value));
  const [all, whole] = [valuesOf(lines), valuesOf(lines.filter(({ group }) => group.isMarked))];
  const { isUsual } = scoreScale(all, goal, { log });
  return numberScale([...all.filter(isUsual), ...whole], { log, ticks: 6 });
}

const nearest = (points, at) => points.reduce((found, point) => (Math.abs(point.at - at) < Math.abs(found.at - at) ? point : found));

/** A curve breaks where a value has no place, and each piece ends in a dot. */
function seriesOf({ tint, isMarked }, lines, y, weight) {
  const [width, opacity, z] = isMarked ? [2, 1, tint === "best" ? 7 : 6] : (WEIGHTS[tint] ?? [1, 0.9, 3]);
  const piecesOf = (kind) => lines.flatMap(({ id, points }) => unbroken(points, kind, y).map((coords) => ({ coords, trial: id })));
  const isLine = ({ coords }) => coords.length > 1;
  const pieces = piecesOf("value");
  const ends = pieces.map(({ coords, trial }) => ({ value: coords.at(-1), trial }));
  return [
    ...(weight && isMarked ? [paths(piecesOf("raw").filter(isLine), { z: 2, silent: true, lineStyle: { color: colour(tint), width: 1, opacity: 0.25 } })] : []),
    paths(pieces.filter(isLine), { z, lineStyle: { color: colour(tint), width, opacity } }),
    dots(ends, tint, { z, symbolSize: isMarked ? 7 : 5, itemStyle: { color: colour(tint), opacity } }),
  ];
}

function unbroken(points, kind, y) {
  // A canvas draws no line to a point that is absurdly far off.
  const far = 100 * (y.max - y.min);
  const pieces = [[]];
  for (const point of points) {
    const up = y.at(point[kind]);
    if (Number.isNaN(up)) pieces.push([]);
    else pieces.at(-1).push([point.at, Math.min(Math.max(up, y.min - far), y.max + far)]);
  }
  return pieces.filter(({ length }) => length);
}

function rungs(steps, x, width) {
  const hasRoom = (step, place) => !place || ((step - steps[place - 1]) / (x.max - x.min)) * width > 32;
  return {
    id: "rungs",
    type: "line",
    data: [],
    markLine: {
      silent: true,
      symbol: "none",
      lineStyle: { color: colour("muted"), opacity: 0.55, type: [3, 4] },
      label: { color: colour("muted"), opacity: 1, fontSize: 10, distance: 2, formatter: ({ value }) => `${value === steps[0] ? "rung " : ""}${format.number(value)}` },
      data: steps.map((step, place) => ({ xAxis: step, label: { show: hasRoom(step, place) } })),
    },
  };
}
