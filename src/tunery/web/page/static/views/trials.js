// Shows every trial: a table, which the filters and the brushes of the parallel coordinates narrow.
import { settingToggle } from "../controls.js";
import { button, card, fill, h } from "../dom.js";
import { csvOf, download } from "../download.js";
import * as format from "../format.js";
import { currentRoute, go, keep } from "../route.js";
import { onChange } from "../tasks.js";
import { whyBest } from "./best.js";
import { chosenColumns, columnsOf } from "./columns.js";
import { filterBar } from "./filter-bar.js";
import { ask } from "./forms.js";
import { parallelCard } from "./parallel.js";
import { trialTable } from "./table.js";

const TYPING_PAUSE = 250;

export function trialsView(sweep) {
  const [filters, parallel, table] = [filterBar(sweep), parallelCard(sweep), trialTable(sweep)];
  const [note, why, problem] = [h("span", { role: "status" }), h("div"), h("p.problem", { role: "alert" })];
  const everyRun = settingToggle("Every run", "runs", { page: undefined });
  const compare = button("", () => go({ view: "compare" }), "primary");
  const unselect = button("Unselect", () => keep({ selected: [] }));
  const chooser = button("Columns", () => ask(columnForm(columns)));
  const csv = button("CSV", () => saveCsv().then(() => fill(problem), (error) => fill(problem, format.sentence(error.message))));
  const isNarrowed = () => sweep.filter.isOn || currentRoute().brush.length > 0;
  let columns, timer;

  function drawTable() {
    const isGrouped = sweep.about.repeats > 1 && !everyRun.read();
    const kept = sweep.filter.kept.filter(parallel.keeps());
    const rows = isGrouped ? oneForEachConfig(sweep, kept) : kept;
    columns = columnsOf(sweep, isGrouped);
    const counts = `${isNarrowed() ? `${format.count(kept.length)} of ` : ""}${format.counted(sweep.trials.length, "trial")}`;
    fill(note, counts, isGrouped && `, in ${format.counted(rows.length, "row")} by config`);
    const whyEmpty = sweep.filter.isPending ? "Filtering…" : sweep.trials.length ? "No trial passes the filters." : "No trial has begun.";
    table.show(rows, columns, whyEmpty);
    csv.disabled = !rows.length;
  }

  /** Saves the rows of all pages, in their order, with the chosen columns and unrounded values. */
  async function saveCsv() {
    const shown = chosenColumns(columns);
    await sweep.cells.fetch(shown.map(({ cell }) => cell).filter(Boolean));
    const valuesOf = (trial) => shown.map(({ cell, get, forCsv = get }) => (cell ? sweep.cells.get(cell, trial) : forCsv(trial)));
    const rows = table.rows().map((trial) => [...valuesOf(trial), sweep.annotations.stars.has(trial.id)]);
    download(`${sweep.about.name.replace(/[\\/]/g, "-")}.csv`, csvOf([[...shown.map(({ key }) => key), "starred"], ...rows]));
  }

  const [drawParallel, drawRows] = [onChange(parallel.update), onChange(drawTable)];
  everyRun.hidden = sweep.about.repeats === 1;
  const list = card("Trials", { note, tools: [compare, unselect, everyRun, chooser, csv] }, h(".inset", why, problem), table.element);
  list.classList.add("flush");
  return {
    element: h(".view", filters.element, parallel.element, list),
    update() {
      const { brush, sort, page, runs, folded, selected, columns: keys } = currentRoute();
      const { length } = sweep.selected;
      const filtered = sweep.filter.update();
      drawRows(filtered, JSON.stringify([brush, sort, page, runs, selected, keys]), sweep.now, sweep.cells.version);
      sweep.cells.follow(table.fetched());
      filters.update(isNarrowed());
      fill(why, whyBest(sweep));
      fill(compare, `Compare ${length}`);
      compare.hidden = unselect.hidden = !length;
      // The plot is slower than the table, so it waits for a pause in the typing.
      clearTimeout(timer);
      timer = setTimeout(() => drawParallel(filtered, String(brush), folded), document.activeElement.type === "search" ? TYPING_PAUSE : 0);
    },
  };
}

/** Gives each config the first of its runs that count toward its mean. */
function oneForEachConfig(sweep, trials) {
  const standsFor = (trial) => {
    const repeats = sweep.repeatsOf(trial);
    return !repeats ? trial : repeats.runs.includes(sweep.best?.id) ? sweep.best : sweep.trial(repeats.counted[0] ?? trial.firstRun);
  };
  return [...new Set(trials.map(standsFor))];
}

const GROUPS = { score: "Scores", parameter: "Parameters", metric: "Metrics", noted: "From tn.note", fact: "The trial" };

function columnForm(columns) {
  const chosen = chosenColumns(columns);
  const boxes = new Map(columns.slice(1).map((column) => [column, h("input", { type: "checkbox", checked: chosen.includes(column) })]));
  const labels = new Map([...boxes].map(([column, box]) => [column, h("label", box, column.name)]));
  const group = ([kind, title]) => {
    const members = [...labels].filter(([column]) => column.group === kind).map(([, label]) => label);
    return members.length > 0 && h("fieldset.choices", h("legend", title), members);
  };
  const oninput = ({ target }) => labels.forEach((label, { name }) => (label.hidden = !name.toLowerCase().includes(target.value.toLowerCase())));
  const reset = button("Reset", () => boxes.forEach((box, column) => (box.checked = column.isUsual)));
  return {
    title: "Columns",
    about: "Your choice is kept in the address.",
    fields: [{ element: h(".inline", h("input", { "aria-label": "Find a column", placeholder: "Find a column", oninput }), reset) }, { element: Object.entries(GROUPS).map(group) }],
    verb: "Apply",
    send() {
      const isUsual = [...boxes].every(([column, box]) => box.checked === column.isUsual);
      keep({ columns: isUsual ? [] : columns.filter((column) => boxes.get(column)?.checked ?? true).map(({ key }) => key) });
    },
  };
}
