// Shows how the sweep is going, and what it has found.
import { card, fill, h, sentences } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, linkTo } from "../route.js";
import { onChange } from "../tasks.js";
import { bestConfig, bestNote } from "./best.js";
import { curvesCard, sampleOfCurves } from "./curves.js";
import { headline } from "./headline.js";
import { failuresCard, runningCard } from "./health.js";
import { paretoCard } from "./pareto.js";
import { progressCard } from "./progress.js";

export function overview(sweep) {
  const [figures, running, remarks] = [h(".figures"), h(".running-trials"), h(".remarks")];
  const curves = curvesCard(sweep, () => sampleOfCurves(sweep, sweep.trials), { isBrief: true });
  const cards = [sweep.about.objectives.length > 1 && paretoCard(sweep), sweep.objective && progressCard(sweep), curves].filter(Boolean);
  const failures = failuresCard(sweep);
  const [best, advice] = [h(".remark"), h(".remark")];
  remarks.append(best, advice, failures.element);
  let drawing;
  const drawCards = onChange(() => {
    curves.element.hidden = !sweep.hasCurves;
    // The curves first, so that the server reads them while the others are drawn.
    drawing = Promise.all([curves, ...cards.filter((each) => each !== curves)].map((each) => each.update()));
  });
  return {
    element: h(".view", figures, h(".cards", cards.map(({ element }) => element)), running, remarks),
    update() {
      const { metrics, log, logbest, completed } = currentRoute();
      fill(figures, headline(sweep));
      fill(running, runningCard(sweep));
      fill(best, bestCard(sweep));
      fill(advice, adviceCard(sweep));
      failures.update();
      drawCards(sweep.version, metrics[0], log, logbest, completed);
      if (sweep.objective) drawing.then(() => sweep.analyse("advice"));
      return drawing;
    },
  };
}

function bestCard(sweep) {
  if (!sweep.best) return null;
  const tools = h("a.more", { href: linkTo({ view: "conclusions" }) }, "Is it real?");
  return card("Best config", { note: bestNote(sweep), tools }, bestConfig(sweep));
}

function adviceCard(sweep) {
  const { awaited, phase, warnings, codes } = sweep.state;
  const waiting = awaited && phase === "running" ? [`Waiting for workers: ${awaited}`] : [];
  const texts = [...waiting, ...(codes.length > 1 ? [onCode(codes)] : []), ...(sweep.analysis("advice") ?? []), ...warnings];
  return texts.length > 0 && card("Advice", { note: "From the trials so far" }, sentences(texts));
}

function onCode(codes) {
  const edits = ({ changed }) => (changed.length ? `, with changes to ${changed.join(", ")}` : "");
  const latest = codes.map((version, place) => `${format.counted(version.count, "trial")} ran version ${place + 1}${edits(version)}.`).slice(-4);
  return `The trials ran ${codes.length} versions of the code, so their scores may not compare. ${latest.join(" ")}`;
}
