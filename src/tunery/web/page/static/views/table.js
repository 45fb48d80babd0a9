// Shows trials in a table that sorts and pages, and in which they are selected and starred.
import { button, fill, h, scroller } from "../dom.js";
import * as format from "../format.js";
import { currentRoute, keep, keepListed } from "../route.js";
import { chosenColumns } from "./columns.js";
import { starButton } from "./notes.js";

const PAGE = 25;

export function trialTable(sweep) {
  const [head, body, empty, range] = [h("tr"), h("tbody"), h("p.empty"), h("span.note")];
  const [back, on] = [button("Previous", () => turn(-1)), button("Next", () => turn(1))];
  const pager = h(".pager", range, back, on);
  let [rows, visible, columns, order, page] = [[], [], [], undefined, 1];

  head.addEventListener("click", ({ target }) => {
    if (target.type === "checkbox") return keepListed("selected", visible.map(({ id }) => id), target.checked);
    const column = columns.find(({ key }) => key === target.closest("th")?.dataset.key);
    if (!column) return;
    const isDescending = column.key === order.column.key ? order.sign > 0 : column.goal === "maximize";
    keep({ sort: `${isDescending ? "-" : ""}${column.key}`, page: undefined });
  });
  body.addEventListener("click", ({ target }) => {
    const id = Number(target.closest("tr")?.dataset.trial);
    if (target.type === "checkbox") keepListed("selected", [id], target.checked);
    else if (target.closest("button.star")) sweep.annotations.toggleStar(id);
  });

  function turn(by) {
    keep({ page: page + by > 1 ? page + by : undefined });
    // A button that is disabled would drop the keyboard's focus.
    if ((by > 0 ? on : back).disabled) (by > 0 ? back : on).focus();
  }

  function show(trials, all, whyEmpty) {
    const route = currentRoute();
    const pages = Math.ceil(trials.length / PAGE);
    [columns, order] = [chosenColumns(all), orderOf(route.sort, all)];
    page = Math.max(1, Math.min(Math.trunc(route.page) || 1, pages));
    rows = sorted(trials, order);
    visible = rows.slice((page - 1) * PAGE, page * PAGE);
    const isSelected = ({ id }) => route.selected.includes(String(id));
    const box = (label, checked) => h("label.select", h("input", { type: "checkbox", "aria-label": label, checked }));
    const row = (trial) => {
      const marks = h("td.marks", box(`Select trial ${trial.id}`, isSelected(trial)), starButton(sweep, trial.id));
      return h(`tr${isSelected(trial) ? ".selected" : ""}`, { "data-trial": trial.id }, marks, columns.map((column) => cell(column, trial)));
    };
    fill(head, h("td.marks", box("Select this page", visible.length > 0 && visible.every(isSelected))), columns.map((column) => heading(column, order)));
    fill(body, visible.map(row));
    fill(empty, !trials.length && whyEmpty);
    fill(range, `${format.count((page - 1) * PAGE + 1)}–${format.count((page - 1) * PAGE + visible.length)} of ${format.count(trials.length)}`);
    [pager.hidden, back.disabled, on.disabled] = [pages < 2, page === 1, page >= pages];
  }

  return {
    element: h("div", scroller("Table of trials", h("table.trials", h("thead", head), body)), empty, pager),
    show,
    /** The trials of all pages, in order. */
    rows: () => rows,
    /** The names of the cells that the table needs from the server. */
    fetched: () => [...new Set([...columns, order.column].filter(({ isFetched }) => isFetched).map(({ cell }) => cell))],
  };
}

/** A key that begins with a minus sorts downward. Without a key, the order is the sweep's ranking. */
function orderOf(key = "", columns) {
  const named = (wanted) => columns.find((column) => column.key === wanted);
  const column = named(key.replace(/^-/, ""));
  return column ? { column, sign: key.startsWith("-") ? -1 : 1 } : { column: named("rank") ?? columns[0], sign: 1 };
}

/** Numbers come before text. Either way, the trials with no value come last. */
function sorted(trials, { column, sign }) {
  const keyOf = (trial) => {
    const value = (column.sortBy ?? column.get)(trial);
    if (typeof value === "number" || typeof value === "bigint") return Number.isNaN(value) ? undefined : Number(value);
    return value === undefined ? value : format.value(value);
  };
  const compare = (a, b) => {
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    if (typeof a !== typeof b) return typeof a === "number" ? -sign : sign;
    return sign * (typeof a === "number" ? a - b || 0 : format.inOrder(a, b));
  };
  return trials.map((trial) => [keyOf(trial), trial]).sort(([a], [b]) => compare(a, b)).map(([, trial]) => trial);
}

const classesOf = ({ group, isNumeric, isWide }) => `.${group}${isNumeric ? ".number" : ""}${isWide ? ".reason" : ""}`;

function heading(column, order) {
  const direction = column.key === order.column.key && (order.sign > 0 ? "ascending" : "descending");
  const attributes = { scope: "col", "aria-sort": direction, "data-key": column.key };
  return h(`th${classesOf(column)}`, attributes, h("button", { type: "button", title: column.title ?? column.key }, column.name));
}

function cell(column, trial) {
  const value = column.get(trial);
  const selector = `td${classesOf(column)}${value === undefined || column.isQuiet ? ".quiet" : ""}`;
  if (column.draw) return h(selector, { "data-key": column.key }, column.draw(trial));
  const text = column.text(value);
  const title = value === undefined ? column.group === "parameter" && "inactive" : text.length > 20 && text;
  return h(selector, { title, "data-key": column.key }, format.clipped(text, 200));
}
