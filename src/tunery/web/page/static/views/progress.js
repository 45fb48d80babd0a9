// The best score so far over time, among the trials that it was chosen from.
import { Chart, axis, dotSize, dots, legend, star, tooltip, trialTip } from "../chart.js";
import { settingToggle } from "../controls.js";
import { card, fill, h } from "../dom.js";
import { scoreScale, timeScale } from "../scales.js";
import { sample } from "../sweep.js";
import { colour } from "../theme.js";

const MOST_DOTS = 1200;

export function progressCard(sweep) {
  const { metric, goal } = sweep.objective;
  const chart = new Chart(`The best ${metric} so far, over time`);
  const [note, key] = [h("span"), h("div")];
  const [filter, logToggle] = [settingToggle("Completed only", "completed"), settingToggle("Log scale", "logbest")];
  const aim = `${metric}, ${goal === "minimize" ? "lower" : "higher"} is better`;

  function build(width) {
    const { now, state } = sweep;
    const leads = leadsOf(sweep);
    const confirmed = state.best?.isConfirmed ? [state.best.score] : [];
    const ended = sweep.ranked.filter(({ ended, status }) => ended !== undefined && status !== "running");
    const { true: through = [], false: cut = [] } = Object.groupBy(ended, ({ status }) => status === "completed");
    const everyScore = [...ended.map(({ scores }) => scores[0]), ...leads.map(([, , score]) => score), ...confirmed];
    [filter.hidden, logToggle.hidden] = [!(through.length && cut.length), !leads.length || everyScore.some((score) => score <= 0)];
    fill(note, aim);
    if (!leads.length) return sweep.isLive ? "This begins when a trial ends or pauses with a score." : "No trial has ended with a score.";
    const isFiltered = filter.read() && !filter.hidden;
    const log = logToggle.read() && !logToggle.hidden;
    const [completed, others] = [sample(through, MOST_DOTS / 2, 50), isFiltered ? [] : sample(cut, MOST_DOTS / 2)];
    const x = timeScale(0, 1.02 * now || 1, width / 90);
    const y = scoreScale([...[...completed, ...others].map(({ scores }) => scores[0]), ...leads.slice(isFiltered ? -1 : 0).map(([, , score]) => score), ...confirmed], goal, { ticks: 6, log });
    const points = (trials) => trials.map(({ id, ended, scores }) => ({ value: [ended, y.at(scores[0])], trial: id }));
    // The line comes in from outside the plot, rather than along its edge.
    const line = leads.map(([time, trial, score]) => ({ value: [time, y.within(score, 0.1)], trial }));
    const sign = goal === "minimize" ? 1 : -1;
    const stepsBack = leads.some(([, , score], place) => place && sign * (y.within(score, Infinity) - y.within(leads[place - 1][2], Infinity)) > 0.02 * (y.max - y.min));
    fill(note, aim, stepsBack && ". Going further counts first", y.beyond > 0 && ". Outliers are at the edge");
    const symbolSize = dotSize(completed.length + others.length);
    fill(key, legend(["best", confirmed.length ? "best in the search" : "best so far"], confirmed.length && ["running", "confirmed score"], completed.length && ["accent", "completed"], others.length && ["faint", "stopped or paused"]));
    return {
      xAxis: axis(x, { isX: true, name: "running time" }),
      yAxis: axis(y),
      tooltip: tooltip(({ data }) => trialTip(sweep, data.trial)),
      series: [
        dots(points(others), "faint", { symbolSize, clip: false }),
        dots(points(completed), "accent", { symbolSize, clip: false }),
        { type: "line", step: "end", silent: true, symbol: "none", z: 5, lineStyle: { color: colour("best"), width: 2 }, data: [...line, [now, line.at(-1).value[1]]] },
        ...confirmed.map((score) => ({ type: "line", silent: true, symbol: "none", z: 5, lineStyle: { color: colour("running"), width: 2, type: [5, 4] }, data: [x.min, x.max].map((end) => [end, y.at(score)]) })),
        star(line.filter(({ trial }) => !confirmed.length && trial === state.best?.id).slice(-1)),
      ],
    };
  }

  return { element: card("Best so far", { note, tools: [filter, logToggle] }, chart.element, key), update: () => chart.draw(build) };
}

/** Returns the changes of the lead. They end with the best trial, which may have overtaken by another rule. */
function leadsOf({ leads, now, best, state }) {
  if (!leads.length || !best || state.best.isConfirmed || leads.at(-1)[1] === best.id) return leads;
  return [...leads, [Math.max(best.ended ?? now, leads.at(-1)[0]), best.id, state.best.score]];
}
