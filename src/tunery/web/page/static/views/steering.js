// The buttons that change a live sweep, and their forms.
import { button, h } from "../dom.js";
import * as format from "../format.js";
import { go } from "../route.js";
import { ask, field, fieldFor } from "./forms.js";
import { spaceForm } from "./space-form.js";

export function steering(sweep) {
  const opens = (label, form, kind) => button(label, () => ask(form(sweep), sweep.refreshNow), kind);
  const edit = opens("Edit space", spaceForm);
  const element = h(".tools", !sweep.source.isReport && [opens("Add trial", addTrial, "primary"), edit, opens("Budget and workers", settings), opens("Stop sweep", stopSweep, "danger")]);
  return { element, update: () => ([element.hidden, edit.hidden] = [!sweep.isLive, !sweep.canEditSpace]) };
}

function addTrial(sweep) {
  const fields = sweep.parameters.filter(({ kind }) => kind !== "removed" && kind !== "fixed").map(fieldFor);
  const name = field("Name", "optional, to know it by", h("input", { maxlength: 200 }), (text) => text);
  return {
    title: "Add a trial",
    about: "It runs next. Whatever you leave empty is drawn from the space.",
    fields: [...fields, name],
    verb: "Add",
    async send() {
      const given = fields.map((each) => [each.name, each.read()]).filter(([, value]) => value !== undefined);
      const { id } = await sweep.source.addTrial(Object.fromEntries(given), name.read());
      go({ trial: id });
    },
  };
}

function settings({ state, about, source }) {
  const whole = (label, hint, value, min) => field(label, hint, h("input", { type: "number", step: 1, min, value }), Number);
  const canGrow = state.budget !== null && !about.isPopulation;
  const trials = canGrow && whole("Trials", `in all; ${format.count(state.budget)} or more`, state.budget, state.budget);
  const workers = whole("Workers", "trials at once", state.workers, 1);
  const changed = (each, old) => (each && each.read() !== old ? each.read() : undefined);
  return {
    title: "Budget and workers",
    about: "The change is recorded with the sweep, and takes effect at once.",
    fields: [trials, workers].filter(Boolean),
    verb: "Apply",
    async send() {
      const news = { trials: changed(trials, state.budget), workers: changed(workers, state.workers) };
      if (news.trials || news.workers) await source.update(news);
    },
  };
}

function stopSweep({ source }) {
  return { title: "Stop the sweep?", about: "Running trials save first. Running the sweep again goes on from there.", verb: "Stop", kind: "danger", send: source.stop };
}
