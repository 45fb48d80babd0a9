// All about one trial, in a panel over the view.
import { badge, button, card, facts, fill, h, trialLink } from "../dom.js";
import * as format from "../format.js";
import { go } from "../route.js";
import { hasEnded } from "../sweep.js";
import { onChange, oneAtATime } from "../tasks.js";
import { curvesCard } from "./curves.js";
import { logCard } from "./log.js";

const MOST_ANCESTORS = 40;

export function trialPanel(sweep, refreshNow) {
  const close = () => go({ trial: undefined });
  const element = h("dialog.panel", { "aria-label": "Trial", onclick: ({ target }) => target === element && close() });
  element.addEventListener("cancel", (event) => {
    event.preventDefault();
    close();
  });
  let current;
  return {
    element,
    show(id) {
      if (!sweep.trial(id)) {
        current = undefined;
        element.close();
        return element.replaceChildren();
      }
      if (current?.id !== id) {
        current = { id, ...trialSheet(sweep, id, close, refreshNow) };
        element.replaceChildren(current.element);
        if (!element.open) element.showModal();
        current.element.focus();
      }
      current.update();
    },
  };
}

function trialSheet(sweep, id, close, refreshNow) {
  const [title, summary, values, attempts, problem] = [h(".name"), h(".stack"), h(".pair"), h("div"), h("p.problem", { role: "alert" })];
  const isInFull = sweep.source.hasInFull(id);
  const curves = curvesCard(sweep, () => curvesOf(sweep, id));
  const log = logCard(sweep, id);
  const command = commandCard();
  let details;

  const stop = button("Stop trial", async () => {
    stop.disabled = true;
    fill(problem);
    await sweep.source.stopTrial(id).catch((error) => {
      fill(problem, format.sentence(error.message));
      stop.disabled = false;
    });
    refreshNow();
  }, "danger");

  function draw() {
    const trial = sweep.trial(id);
    stop.hidden = !sweep.isLive || hasEnded(trial);
    fill(title, h("h1", `Trial ${id}`), badge(trial.status), trial === sweep.best && h("span.tag.best", "best"), trial.name && h("span.tag", trial.name));
    const reason = details?.reason.startsWith(trial.reason) ? trial.reason && details.reason : trial.reason;
    fill(summary, reason && h(`p.callout.${trial.status}`, reason), figures(sweep, trial, details), details?.error && h("pre.traceback", { tabindex: 0 }, details.error));
    const config = details?.config ?? Object.entries(trial.values).map(([name, value]) => [name, format.value(value)]);
    const metrics = (details?.metrics ?? Object.entries(trial.metrics)).map(([name, value]) => [name, format.number(value, 6)]);
    fill(values, listing("Config", config), listing("Latest metrics", metrics), listing("Notes", details?.notes ?? []));
    fill(attempts, details?.attempts.length > 0 && attemptsCard(details.attempts, sweep.now));
    command.show(details?.command);
    log.offerRanks(Math.max(1, ...(details?.attempts ?? []).map(({ replicas }) => replicas)));
  }

  const load = oneAtATime(async () => {
    details = await sweep.source.trial(id);
    draw();
  });
  const loadAll = onChange(() => {
    curves.element.hidden = sweep.trial(id).step <= 1;
    load();
    curves.update();
  });

  const closer = Object.assign(button("×", close, "square"), { ariaLabel: "Close", title: "Close" });
  const rest = isInFull ? [curves.element, values, attempts, log.element, command.element] : [values, h("p.empty", "The report leaves out this trial’s curves, attempts and log.")];
  return {
    element: h(".sheet", { tabindex: -1 }, h("header", title, h(".tools", stop, closer)), problem, summary, rest),
    update() {
      draw();
      if (!isInFull) return;
      loadAll(sweep.trial(id));
      log.update();
    },
  };
}

function curvesOf(sweep, id) {
  const { best, source } = sweep;
  const line = sweep.ancestryOf(sweep.trial(id)).map(({ trial }) => trial).filter((trial) => source.hasInFull(trial.id)).slice(-MOST_ANCESTORS);
  const rival = best && source.hasInFull(best.id) && !line.includes(best) ? [best] : [];
  const label = line.length > 1 ? "this trial and its ancestors" : "this trial";
  return { groups: [{ tint: "accent", label, trials: line, isMarked: true }, { tint: "best", label: `the best, trial ${best?.id}`, trials: rival }] };
}

function figures(sweep, trial, details) {
  const { objectives } = sweep.about;
  const maxSteps = trial.maxSteps ?? sweep.about.maxSteps;
  const pairs = [
    ...objectives.map(({ metric }, place) => [metric, format.score(trial.scores[place])]),
    ["Step", format.number(trial.step) + (maxSteps ? ` of ${maxSteps}` : "")],
    ["Time", format.duration(sweep.secondsOf(trial))],
    trial.parent && ["Copy of", trialLink(trial.parent, `Trial ${trial.parent}`)],
    details && ["Seed", details.seed],
  ];
  return h("dl.strip", pairs.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

const listing = (title, pairs) => pairs.length > 0 && card(title, {}, facts(pairs));

function attemptsCard(attempts, now) {
  const hasReplicas = attempts.some(({ replicas }) => replicas > 1);
  const names = ["Began at", "Took", "From step", hasReplicas && "Replicas"].filter(Boolean);
  const row = ({ start, end, from, replicas, outcome, reason }) => {
    const cells = [format.duration(start), format.duration((end ?? now) - start), format.number(from ?? 0), hasReplicas && String(replicas)].filter(Boolean);
    return h("tr", h("td", badge(outcome ?? "running")), cells.map((text) => h("td.number", text)), h("td.reason", { title: reason }, reason));
  };
  const head = h("tr", h("th", "Outcome"), names.map((name) => h("th.number", name)), h("th.reason", "Reason"));
  return card("Attempts", {}, h(".scroller", h("table", h("thead", head), h("tbody", attempts.map(row)))));
}

function commandCard() {
  const text = h("pre.command", { tabindex: 0 });
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(text);
    // Without HTTPS or loopback there is no clipboard, and the selection has to do.
    await navigator.clipboard?.writeText(text.textContent).then(() => fill(copy, "Copied"), () => {});
  });
  const element = card("Reproduce", { note: "Runs this trial again by itself", tools: copy }, text);
  return {
    element,
    show(command) {
      element.hidden = !command;
      fill(text, command);
    },
  };
}
