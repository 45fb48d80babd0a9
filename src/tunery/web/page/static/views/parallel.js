// Draws parallel coordinates of the trials that pass the filter. A brush is tested against every trial, drawn or not.
import { Chart, axis, legend, rankColours, tooltip, trialTip } from "../chart.js";
import { settingToggle } from "../controls.js";
import { card, fill, h, scroller } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, keep } from "../route.js";
import { parameterScale, scoreScale, withGap } from "../scales.js";
import { own, sample } from "../sweep.js";
import { onChange } from "../tasks.js";
import { colour } from "../theme.js";

const MOST_LINES = 600;
const LEADING = 40;
const LEAST_SPACING = 104;

/** Returns the brushes in the address, as intervals by axis. Each is written `low~high~axis`. */
function currentBrushes() {
  const found = currentRoute().brush.map((text) => text.match(/^([^~]+)~([^~]+)~(.*)$/s)).filter(Boolean);
  const byAxis = Map.groupBy(found, ([, , , id]) => id);
  return new Map([...byAxis].map(([id, alike]) => [id, alike.map(([, low, high]) => [Number(low), Number(high)])]));
}

export function parallelCard(sweep) {
  const chart = new Chart("Parallel coordinates of the trials", "parallel");
  const [note, key] = [h("span"), h("div")];
  let axes = [];
  let brushed = [];
  const makeAxes = onChange(() => (axes = axesOf(sweep)));

  chart.on("axisareaselected", ({ parallelAxisId, intervals }) => {
    const all = currentBrushes().set(parallelAxisId, intervals);
    const written = ([id, some]) => some.map((ends) => [...ends.map((end) => Number(end.toPrecision(8))), id].join("~"));
    keep({ brush: [...all].flatMap(written), page: undefined });
  });
  chart.ondrawn = () => {
    const brushes = currentBrushes();
    const ids = axes.map(({ id }) => id).filter((id) => brushes.has(id) || brushed.includes(id));
    for (const id of ids) chart.dispatch({ type: "axisAreaSelect", parallelAxisId: id, intervals: brushes.get(id) ?? [] }, { silent: true });
    brushed = [...brushes.keys()];
  };

  function build(width) {
    const kept = new Set(sweep.filter.kept);
    fill(note, "Drag along an axis to filter the table");
    if (!kept.size) return sweep.trials.length ? "No trial passes the filters." : "Each trial will be a line through its values.";
    const ranked = new Set(sweep.ranked.filter((trial) => kept.has(trial)));
    const trials = sample([...new Set([...ranked, ...kept])], MOST_LINES, LEADING);
    const ranks = new Map(trials.filter((trial) => ranked.has(trial)).map((trial, rank, all) => [trial, rank / all.length]));
    const part = trials.length < kept.size ? `. ${trials.length} trials are drawn: the best, and a spread of the rest` : "";
    fill(note, `Drag along an axis to filter the table${part}`);
    const hasFailed = trials.some(({ status }) => status === "failed");
    fill(key, legend(kept.has(sweep.best) && ["best", "best"], ranks.size > 1 && ["ramp", "better to worse"], hasFailed && ["failed", "failed"]));
    const tint = rankColours();
    const [strong, weak] = trials.length > 300 ? [0.5, 0.18] : trials.length > 30 ? [0.8, 0.4] : [1, 1];
    const style = (trial) => {
      if (trial === sweep.best) return { color: colour("best"), width: 2.5, opacity: 1 };
      const share = ranks.get(trial) ?? (sweep.objective ? 1 : 0);
      const color = trial.status === "failed" ? colour("failed") : tint(share);
      return { color, width: share < 0.1 || trials.length <= 30 ? 1.4 : 1, opacity: share < 0.1 ? strong : weak };
    };
    const spacing = (width - 110) / Math.max(1, axes.length - 1);
    const names = axes.map(({ name }) => format.wrapped(name, Math.floor(Math.min(spacing, 105) / 7), 3));
    return {
      parallel: { left: 44, right: 72, top: 20 + 14 * Math.max(...names.map(({ length }) => length)), bottom: 10 },
      parallelAxis: axes.map((each, dim) => parallelAxis(each, dim, names[dim].join("\n"))),
      tooltip: tooltip(({ data }) => trialTip(sweep, data.trial)),
      series: {
        id: "lines",
        type: "parallel",
        smooth: 0.12,
        progressive: 0,
        inactiveOpacity: 0.04,
        activeOpacity: 0.85,
        emphasis: { lineStyle: { width: 3, opacity: 1 } },
        data: trials.toReversed().map((trial) => ({ id: trial.id, value: axes.map(({ at }) => at(trial)), trial: trial.id, lineStyle: style(trial) })),
      },
    };
  }

  const fold = settingToggle("Hide", "folded");
  const body = h("div", scroller("Plot of parallel coordinates", chart.element), key);
  const element = card("Parallel coordinates", { note, tools: fold }, body);
  return {
    element,
    /** Returns a function that tells whether a trial is within the brushes. */
    keeps() {
      const brushes = currentBrushes();
      if (brushes.size) makeAxes(sweep.version);
      const tests = axes.filter(({ id }) => brushes.has(id));
      return (trial) => tests.every(({ id, at }) => brushes.get(id).some(([low, high]) => low <= at(trial) && at(trial) <= high));
    },
    update() {
      makeAxes(sweep.version);
      element.hidden = axes.length < 2;
      body.hidden = note.hidden = fold.read();
      chart.element.style.minWidth = sweep.trials.length ? `${axes.length * LEAST_SPACING}px` : "";
      chart.draw(build);
    },
  };
}

function axesOf({ parameters, about, trials, isLive }) {
  const make = (name, get, scale, hasGap, ...gap) => {
    const whole = hasGap || trials.some((trial) => Number.isNaN(scale.at(get(trial)))) ? withGap(scale, ...gap) : scale;
    return { name, scale: whole, at: (trial) => whole.at(get(trial)) };
  };
  const given = parameters.map((each) => make(each.name, ({ values }) => own(values, each.name), parameterScale(each, trials, { pad: 0.02 }), false, "inactive"));
  // Trials without a score come and go in a live sweep, and the axis must not jump with them.
  const scored = about.objectives.map(({ metric, goal }, place) => {
    const get = ({ scores }) => scores[place];
    return { ...make(metric, get, scoreScale(trials.map(get), goal, { pad: 0.02 }), isLive, "no score", goal === "minimize" ? "max" : "min"), isScore: true };
  });
  return [...given, ...scored].map((each) => ({ ...each, id: `${each.isScore ? "scores" : "config"}.${each.name}` }));
}

function parallelAxis({ id, scale, isScore }, dim, name) {
  const plain = axis(scale);
  return {
    ...plain,
    id,
    dim,
    name,
    nameLocation: "end",
    nameGap: 14,
    nameTextStyle: { color: colour("text"), fontSize: 12, lineHeight: 14, fontWeight: isScore ? 600 : 500 },
    realtime: false,
    splitLine: { show: false },
    axisLine: { show: true, lineStyle: { color: colour("muted"), opacity: 0.7 } },
    axisTick: { ...plain.axisTick, show: true, length: 4, lineStyle: { color: colour("muted") } },
    axisLabel: { ...plain.axisLabel, color: colour("text"), textBorderColor: colour("surface"), textBorderWidth: 3 },
    areaSelectStyle: { width: 22, color: colour("accent"), borderColor: colour("accent"), opacity: 0.25 },
  };
}
