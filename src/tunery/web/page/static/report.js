// Starts the page in a report. Its sources answer as the server would, from the data in the file.
import { start } from "./app.js";
import { decoded } from "./cells.js";
import { matching } from "./condition.js";

const sweeps = new Map(JSON.parse(document.getElementById("data").textContent).map((data) => [data.changes.about.name, data]));

function sourceOf({ changes, summary, table, analyses, timeline, curveMetrics, trials, note }) {
  const cells = table.cells.map((column) => column.map(decoded));
  const columns = new Map(table.names.map(([name, place]) => [name, cells[place]]));
  const ids = changes.trials.map(({ id }) => id);
  return {
    isReport: true,
    note,
    curveMetrics,
    hasInFull: (id) => id in trials,
    changes: async (cursor) => (cursor ? { cursor, now: changes.now } : changes),
    summary: async () => summary,
    analysis: async (name) => ({ ...analyses[name], stale: false }),
    timeline: async () => timeline,
    trial: async (id) => trials[id]?.details,
    curves: async (metric, wanted) => wanted.map(({ id }) => new Map(trials[id]?.curves).get(metric) ?? []),
    log: async (id) => trials[id].log,
    filter: async (where) => matching(where, { ...table, columns, ids }),
    cells: async (names) => ({ version: changes.state.version, ids, cells: names.map((name) => columns.get(name) ?? []) }),
  };
}

start({ isReport: true, names: async () => [...sweeps.keys()], open: (name) => sourceOf(sweeps.get(name)) });
