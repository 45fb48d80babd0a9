// All about one trial, in a panel over the view.
import { badge, button, card, facts, fill, h, scroller, trialLink } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, go, keepListed } from "../route.js";
import { hasEnded } from "../sweep.js";
import { onChange, oneAtATime } from "../tasks.js";
import { tagsOf } from "./columns.js";
import { curveSettings, curvesCard, lineOfDescent } from "./curves.js";
import { exportButton } from "./export.js";
import { silenceTag, silenceText } from "./health.js";
import { logCard } from "./log.js";
import { noteCard, starButton } from "./notes.js";

export function trialPanel(sweep) {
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
        current = { id, ...trialSheet(sweep, id, close) };
        element.replaceChildren(current.element);
        if (!element.open) element.showModal();
        current.element.focus();
      }
      current.update();
    },
  };
}

function trialSheet(sweep, id, close) {
  const [title, summary, values, attempts, problem] = [h(".name", { onclick: ({ target }) => target.closest("button.star") && sweep.annotations.toggleStar(id) }), h(".stack"), h(".pair"), h("div"), h("p.problem", { role: "alert" })];
  const isInFull = sweep.source.hasInFull(id);
  const curves = curvesCard(sweep, () => curvesOf(sweep, id));
  const log = logCard(sweep, id);
  const command = commandCard();
  const [note, exporter, starProblem] = [noteCard(sweep, id), exportButton(sweep, () => id), h("p.problem")];
  const isSelected = () => currentRoute().selected.includes(String(id));
  const select = button("Select to compare", () => keepListed("selected", [id], !isSelected()));
  let details;

  const stop = button("Stop trial", async () => {
    stop.disabled = true;
    fill(problem);
    await sweep.source.stopTrial(id).catch((error) => {
      fill(problem, format.sentence(error.message));
      stop.disabled = false;
    });
    sweep.refreshNow();
  }, "danger");

  function draw() {
    const trial = sweep.trial(id);
    stop.hidden = !sweep.isLive || hasEnded(trial);
    fill(title, h("h1", `Trial ${id}`), starButton(sweep, id), badge(trial.status), silenceTag(sweep, trial), tagsOf(sweep, trial));
    fill(starProblem, sweep.annotations.problem);
    select.ariaPressed = String(isSelected());
    note.update();
    const reason = details?.reason.startsWith(trial.reason) ? trial.reason && details.reason : trial.reason;
    fill(summary, reason && h(`p.callout.${trial.status}`, reason), figures(sweep, trial, details), details?.error && h("pre.traceback", { tabindex: 0 }, details.error));
    const config = details?.config ?? Object.entries(trial.values).map(([name, value]) => [name, format.value(value)]);
    const metrics = (details?.metrics ?? []).map(([name, value]) => [name, typeof value === "number" ? format.number(value, 6) : format.value(value)]);
    fill(values, listing("Config", config), listing("Latest metrics", metrics), listing("From tn.note", details?.notes ?? []), runsCard(sweep, trial));
    fill(attempts, details?.attempts.length > 0 && attemptsCard(sweep, details.attempts));
    command.show(details?.command, sweep.codeOf(trial) < sweep.state.codes.length);
    log.offerRanks(Math.max(1, ...(details?.attempts ?? []).map(({ replicas }) => replicas)));
  }

  const load = oneAtATime(async () => {
    details = await sweep.source.trial(id);
    draw();
  });
  const loadDetails = onChange(load);
  const drawCurves = onChange(() => {
    curves.element.hidden = sweep.trial(id).step <= 1;
    curves.update();
  });

  const closer = Object.assign(button("×", close, "square"), { ariaLabel: "Close", title: "Close" });
  const rest = isInFull ? [curves.element, values, attempts, log.element, command.element] : [values, h("p.empty", "The report leaves out this trial’s curves, attempts and log.")];
  return {
    element: h(".sheet", { tabindex: -1 }, h("header", title, closer), problem, starProblem, summary, h(".tools", select, exporter.element, stop), exporter.outcome, note.element, rest),
    update() {
      draw();
      if (!isInFull) return;
      loadDetails(sweep.trial(id));
      drawCurves(sweep.trial(id), curveSettings());
      log.update();
    },
  };
}

function curvesOf(sweep, id) {
  const { best, source } = sweep;
  const line = lineOfDescent(sweep, sweep.trial(id));
  const rival = best && source.hasInFull(best.id) && !line.includes(best) ? [best] : [];
  const label = line.length > 1 ? "this trial and its ancestors" : "this trial";
  return { groups: [{ tint: "accent", label, trials: line, isMarked: true }, { tint: "best", label: `the best, trial ${best?.id}`, trials: rival }] };
}

function figures(sweep, trial, details) {
  const { objectives } = sweep.about;
  const maxSteps = trial.maxSteps ?? sweep.about.maxSteps;
  const [silence, code, rank] = [sweep.silenceOf(trial), sweep.codeOf(trial), sweep.rankOf(trial)];
  const pairs = [
    ...objectives.map(({ metric }, place) => [metric, format.score(trial.scores[place])]),
    rank && ["Rank", format.count(rank)],
    ["Step", format.number(trial.step) + (maxSteps ? ` of ${maxSteps}` : "")],
    ["Time", format.duration(sweep.secondsOf(trial))],
    silence && ["Silent for", silenceText(silence)],
    trial.source ? ["Config of", trialLink(trial.source, `Trial ${trial.source}`)] : trial.parent && ["Copy of", trialLink(trial.parent, `Trial ${trial.parent}`)],
    trial.replacedBy && ["Replaced by", trialLink(trial.replacedBy, `Trial ${trial.replacedBy}`)],
    code && ["Code", h("span", { title: trial.code }, `version ${code} of ${sweep.state.codes.length}`)],
    details?.seed && ["Seed", details.seed],
  ];
  return h("dl.strip", pairs.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

const listing = (title, pairs) => pairs.length > 0 && card(title, {}, facts(pairs));

/** Lists the other runs of the trial's config: its fresh runs, or else its repeats. */
function runsCard(sweep, trial) {
  const [finalist, repeats] = [sweep.finalistOf(trial), sweep.repeatsOf(trial)];
  const runs = (finalist ?? repeats)?.runs.map((id) => sweep.trial(id)) ?? [];
  if (runs.length < 2) return null;
  const [mean, deviation] = finalist ? [finalist.mean] : [repeats.means[0], repeats.deviations[0]];
  const note = typeof mean === "number" && `Mean ${format.score(mean)}${deviation ? `, standard deviation ${format.number(deviation, 3)}` : ""}`;
  const pair = ({ id, status, scores }) => [[trialLink(id, `Trial ${id}`), status !== "completed" && `, ${status}`], format.score(scores[0])];
  return card(finalist ? "Fresh runs of this config" : "Runs of this config", { note }, facts(runs.map(pair)));
}

function attemptsCard(sweep, attempts) {
  const { now } = sweep;
  const hasEdits = new Set(attempts.map(({ code }) => code)).size > 1;
  const hasReplicas = attempts.some(({ replicas }) => replicas > 1);
  const names = ["Began at", "Took", "From step", hasReplicas && "Replicas", hasEdits && "Code"].filter(Boolean);
  const row = ({ start, end, from, replicas, outcome, reason, code }) => {
    const cells = [format.duration(start), format.duration((end ?? now) - start), format.number(from ?? 0), hasReplicas && String(replicas), hasEdits && code].filter(Boolean);
    return h("tr", h("td", badge(outcome ?? "running")), cells.map((text) => h("td.number", text)), h("td.reason", { title: reason }, reason));
  };
  const head = h("tr", h("th", "Outcome"), names.map((name) => h("th.number", name)), h("th.reason", "Reason"));
  return card("Attempts", {}, scroller("Table of attempts", h("table", h("thead", head), h("tbody", attempts.map(row)))));
}

function commandCard() {
  const text = h("pre.command", { tabindex: 0 });
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(text);
    // Without HTTPS or loopback there is no clipboard, and the selection has to do.
    await navigator.clipboard?.writeText(text.textContent).then(() => fill(copy, "Copied"), () => {});
  });
  const note = h("span");
  const element = card("Run again", { note, tools: copy }, text);
  return {
    element,
    show(command, isCodeOld) {
      fill(note, "Runs this trial by itself, from any folder", isCodeOld && ". It uses today’s code, and this trial ran an earlier version");
      element.hidden = !command;
      fill(text, command);
    },
  };
}
