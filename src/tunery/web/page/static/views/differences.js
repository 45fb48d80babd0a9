// Sets trials or sweeps side by side, and shows what differs between them.
import { swatch } from "../chart.js";
import { settingToggle } from "../controls.js";
import { card, fill, h, scroller } from "../dom.js";
import * as format from "../format.js";

const DECIMAL = /^-?\d*\.\d+(e[-+]?\d+)?$|^-?\d+e[-+]?\d+$/;

/** `show(items)` takes items with a `heading`, a `tint` and `sections`. A section is its title and
 * pairs of a name and a text. `onclick` gets the clicks in the table. */
export function differencesCard(onclick) {
  const [note, table, empty] = [h("span"), h("table.differences", { onclick }), h("p.empty")];
  const all = settingToggle("Show all", "same");

  function show(items) {
    const isWhole = all.read() || items.length === 1;
    const sections = items.map((item) => new Map(item.sections.map(([title, pairs]) => [title, new Map(pairs)])));
    const keysOf = (maps) => [...new Set(maps.flatMap((map) => [...(map?.keys() ?? [])]))];
    let same = 0;
    const bodies = keysOf(sections).map((title) => {
      const parts = sections.map((each) => each.get(title));
      const rows = keysOf(parts).map((name) => ({ name, texts: parts.map((part) => part?.get(name)) }));
      const shown = rows.filter(({ texts }) => isWhole || differ(texts));
      same += rows.length - shown.length;
      return shown.length > 0 && h("tbody", h("tr.section", h("th", { colspan: items.length + 1, scope: "rowgroup" }, title)), shown.map(row));
    });
    fill(table, h("thead", h("tr", h("td"), items.map(({ heading, tint }) => h("th", { scope: "col" }, swatch(tint), heading)))), bodies);
    fill(note, same > 0 && `${format.counted(same, "value")} ${same === 1 ? "is" : "are"} the same in all, and left out`);
    fill(empty, !bodies.some(Boolean) && "Nothing differs.");
  }

  return { element: card("Differences", { note, tools: all }, scroller("Table of differences", table), empty), show };
}

const differ = (texts) => new Set(texts).size > 1;

function row({ name, texts }) {
  const rounded = texts.map((text) => (DECIMAL.test(text) && !Number.isInteger(Number(text)) ? format.number(Number(text), 5) : text));
  // Rounding must not make different values look the same.
  const shown = new Set(rounded).size === new Set(texts).size ? rounded : texts;
  const cell = (text, place) => h(text === undefined ? "td.quiet" : "td", { title: text !== shown[place] && text }, format.clipped(shown[place] ?? "–", 300));
  return h(differ(texts) ? "tr" : "tr.quiet", h("th", { scope: "row" }, name), texts.map(cell));
}
