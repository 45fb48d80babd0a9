// Makes forms and their fields. A field has a `name`, an `element`, and `read()`, which is undefined if it is empty.
import { button, fill, h } from "../dom.js";
import * as format from "../format.js";

/** Opens a form. It stays open, with the cause, if `send` is refused. */
export function ask({ title, about, fields = [], verb, kind = "primary", send }, onsent) {
  const [problem, submit] = [h("p.problem", { role: "alert" }), h(`button.${kind}`, verb)];
  const onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true;
    try {
      await send();
      dialog.close();
      onsent?.();
    } catch (error) {
      fill(problem, error.message);
      submit.disabled = false;
      submit.focus();
    }
  };
  const foot = h(".tools", button("Cancel", () => dialog.close()), submit);
  const form = h("form", { onsubmit }, h("h2", title), h("p.note", about), fields.length > 0 && h(".fields", fields.map(({ element }) => element)), problem, foot);
  const dialog = h("dialog.form", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}

export function field(name, hint, control, parse) {
  control.ariaLabel = name;
  return {
    name,
    element: h("label.field", h("span", h("b", name), hint && h("small", hint)), control),
    read: () => (control.value === "" ? undefined : parse(control.value)),
  };
}

/** The server checks the values, and says what is wrong with one. */
export function fieldFor(parameter) {
  const { name, kind, choices, when, spelled = {} } = parameter;
  const hint = [describe(parameter), when && `when ${when}`].filter(Boolean).join(", ");
  if (kind === "choice") {
    const options = choices.map((choice, place) => h("option", { value: place }, spelled[place] ?? format.clipped(format.value(choice), 80)));
    // As a number, 1.0 would be sent as 1, which is another choice.
    const chosen = (place) => (place in spelled ? JSON.rawJSON(spelled[place]) : choices[place]);
    return field(name, hint, h("select", h("option", { value: "" }, "Any"), options), chosen);
  }
  const input = h("input", { placeholder: "Any", autocomplete: "off", spellcheck: "false" });
  return field(name, hint, input, { number: asNumber, list: (text) => asList(name, text) }[kind] ?? String);
}

function describe({ kind, low, high, step, log, whole }) {
  if (kind !== "number") return { list: "a list, as in [1, 2]", file: "a file’s path" }[kind];
  const range = low === undefined ? (log ? "above 0" : "a number") : `${format.number(low)} to ${format.number(high)}`;
  return step && !(whole && step === 1) ? `${range} in steps of ${format.number(step)}` : range;
}

const asNumber = (text) => (text.trim() && Number.isFinite(Number(text)) ? Number(text) : text);

function asList(name, text) {
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${name}: write the list as JSON, as in [1, 2] or ["a", "b"].`);
  }
}
