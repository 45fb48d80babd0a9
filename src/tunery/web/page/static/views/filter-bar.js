// Makes the controls that filter the trials. The views that have them share one filter.
import { settingPicker, settingToggle } from "../controls.js";
import { button, fill, h } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, keep } from "../route.js";
import { STATUSES } from "./headline.js";

const FIRST_PAGE = { page: undefined };
const OPTIONS = [["", "Any status"], ...STATUSES.map((each) => [each, each[0].toUpperCase() + each.slice(1)]), ["diverged", "NaN or infinite"]];

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select, dialog")) return;
  const input = document.querySelector(".view:not([hidden]) input[type=search]");
  if (input) event.preventDefault();
  input?.focus();
});

export function filterBar(sweep) {
  const oninput = () => keep({ where: input.value, ...FIRST_PAGE });
  const input = h("input", { type: "search", "aria-label": "Filter trials", "aria-keyshortcuts": "/", placeholder: hint(sweep), spellcheck: "false", autocomplete: "off", oninput });
  const [status, starred] = [settingPicker("Status", "status", FIRST_PAGE), settingToggle("Starred", "starred", FIRST_PAGE)];
  const clear = button("Clear filters", () => {
    keep({ where: undefined, status: undefined, starred: undefined, brush: [], ...FIRST_PAGE });
    input.focus();
  });
  const mistake = h(".mistake", { role: "alert" });
  return {
    element: h(".filters", { role: "search" }, h(".tools", input, status, starred, clear), mistake),
    update(isOn) {
      const { where = "" } = currentRoute();
      const [message, ...place] = sweep.filter.mistake.split("\n");
      if (input.value !== where) input.value = where;
      status.read(OPTIONS);
      starred.read();
      clear.disabled = !isOn;
      input.ariaInvalid = String(Boolean(message));
      fill(mistake, message && [h("p.problem", format.sentence(message)), place.length > 0 && h("pre", place.join("\n"))]);
    },
  };
}

function hint(sweep) {
  const { name, low, high, log } = sweep.parameters.find((each) => each.high !== undefined && /^[\w.]{1,16}$/.test(each.name)) ?? {};
  const middle = log ? Math.sqrt(low * high) : (low + high) / 2;
  const range = name ? `${format.number(low)} <= ${name} < ${format.number(Number(middle.toPrecision(1)))} and ` : "";
  return `Filter, as in ${range}status != 'failed'`;
}
