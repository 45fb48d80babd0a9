// Makes controls whose values are kept in the address. Reading one also brings it up to date.
import { button, fill, h } from "./dom.js";
import { currentRoute, keep } from "./route.js";

/** `also` has other settings that a click resets. */
export function settingToggle(label, key, also) {
  const element = button(label, () => keep({ [key]: element.read() ? undefined : 1, ...also }));
  element.read = () => {
    const isOn = currentRoute()[key] === "1";
    element.ariaPressed = String(isOn);
    return isOn;
  };
  return element;
}

/** `read(options, preferred)` offers names, or pairs of a value and a label, and returns the chosen
 * value. The control is hidden while there is nothing to choose. */
export function settingPicker(label, key, also) {
  const element = h("select", { "aria-label": label, hidden: true, onchange: () => keep({ [key]: element.value, ...also }) });
  element.read = (options, preferred) => {
    const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
    const values = pairs.map(([value]) => value);
    const chosen = [[currentRoute()[key]].flat()[0], preferred, values[0]].find((value) => values.includes(value));
    fill(element, pairs.map(([value, text]) => h("option", { value }, text)));
    if (element.value !== chosen) element.value = chosen;
    element.hidden = pairs.length < 2;
    return chosen;
  };
  return element;
}

/** Its value goes from 0 to `max`. */
export function settingSlider(label, key, max, step) {
  const input = h("input", { type: "range", "aria-label": label, min: 0, max, step, oninput: () => keep({ [key]: Number(input.value) || undefined }) });
  const element = h("label.slider", label, input);
  element.read = () => (input.value = Math.min(max, Math.max(0, Number(currentRoute()[key]) || 0)));
  return element;
}
