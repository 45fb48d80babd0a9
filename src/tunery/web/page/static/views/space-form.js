// Makes the form that edits a live sweep's space. Entries travel as JSON text, since JavaScript
// would turn the choice 1.0 into the choice 1.
import { h } from "../dom.js";
import { field } from "./forms.js";

const KINDS = [["float", "A number"], ["log", "A number, on a log scale"], ["int", "A whole number"], ["choice", "A list of choices"]];

/** `suggested` has entries to start from, by the parameter's name. */
export function spaceForm(sweep, suggested = new Map()) {
  const parameters = sweep.allParameters.filter(({ kind }) => kind !== "removed");
  const fields = parameters.map((parameter) => entryField(parameter, suggested.get(parameter.name) ?? parameter.entry));
  const added = newParameter(parameters);
  return {
    title: "Edit the space",
    about: "New trials are drawn from the new space. Earlier trials and what they showed are kept.",
    fields: [...fields, added],
    verb: "Apply",
    async send() {
      const changes = [...fields, added].map((each) => each.read()).filter(Boolean);
      if (changes.length) await sweep.source.update(`{"space": {${changes.map(([name, entry]) => `${JSON.stringify(name)}: ${entry}`).join(", ")}}}`);
    },
  };
}

const input = (label, value = "") => h("input", { "aria-label": label, value, autocomplete: "off", spellcheck: "false" });

/** `read()` gives the name and the new entry, or nothing if the entry is as it was. */
function entryField({ name, entry, log, when }, start) {
  const [current, given] = [JSON.parse(entry), JSON.parse(start)];
  const kind = ["float", "int"].find((each) => Array.isArray(given?.[each]));
  const hint = (text) => [start !== entry && `was ${current?.[kind]?.join(" to ") ?? entry}`, text, when && `when ${when}`].filter(Boolean).join(", ");
  if (!kind) {
    const control = input(name, start);
    const { element } = field(name, hint(Array.isArray(given) ? "choices, as JSON" : "as in a sweep file, in JSON"), control);
    return { element, read: () => control.value.trim() !== entry && [name, checkedJson(name, control.value)] };
  }
  const ends = [input(`${name} from`, given[kind][0]), input(`${name} to`, given[kind][1])];
  const label = h("span", h("b", name), h("small", hint(kind === "int" ? "whole numbers" : log && "log scale")));
  return {
    element: h(".field", label, h(".range", ends[0], "to", ends[1])),
    read() {
      const range = rangeOf(name, ends);
      return String(range) !== String(current?.[kind]) && [name, JSON.stringify({ ...given, [kind]: range })];
    },
  };
}

function newParameter(parameters) {
  const [name, choices, ends] = [input("Name"), input("Choices"), [input("From"), input("To")]];
  const onchange = () => ([range.hidden, list.hidden] = [kind.value === "choice", kind.value !== "choice"]);
  const kind = h("select", { onchange }, KINDS.map(([value, label]) => h("option", { value }, label)));
  const range = h(".field", h("span", h("b", "Range")), h(".range", ends[0], "to", ends[1]));
  const list = field("Choices", 'as JSON, such as ["a", "b"]', choices).element;
  onchange();
  return {
    element: h("details", h("summary", "Add a parameter"), h(".fields", field("Name", "", name).element, field("Kind", "", kind).element, range, list)),
    read() {
      const given = name.value.trim();
      if (!given && [choices, ...ends].some(({ value }) => value.trim())) throw new Error("The new parameter has no name. Give it one.");
      if (!given) return undefined;
      if (parameters.some((each) => each.name === given)) throw new Error(`${given} is a parameter already. Change it above, or give another name.`);
      if (kind.value === "choice") return [given, checkedJson(given, choices.value)];
      return [given, JSON.stringify(kind.value === "log" ? { float: rangeOf(given, ends), log: true } : { [kind.value]: rangeOf(given, ends) })];
    },
  };
}

function rangeOf(name, ends) {
  const range = ends.map(({ value }) => (value.trim() ? Number(value) : NaN));
  if (!range.every(Number.isFinite)) throw new Error(`${name}: each end of the range must be a number, such as 0.01 or 1e-4.`);
  return range;
}

function checkedJson(name, text) {
  try {
    JSON.parse(text);
    return text;
  } catch {
    throw new Error(`${name}: this is not JSON. Write choices as in [1, 2] or ["a", "b"].`);
  }
}
