// Fetches the columns that the trials' rows lack, such as metrics, and keeps them current.
import { oneAtATime } from "./tasks.js";

/** A number that JSON can't hold comes as `{$number: text}`. */
export function decoded(cell) {
  const text = cell?.$number;
  return typeof text !== "string" ? cell : /^-?\d+$/.test(text) ? BigInt(text) : Number(text);
}

export class Cells {
  /** It grows whenever cells have come. */
  version = 0;
  #sweep;
  #columns = new Map();
  #wanted = [];

  constructor(sweep) {
    this.#sweep = sweep;
  }

  get(name, { id }) {
    return this.#columns.get(name)?.cells[id - 1] ?? undefined;
  }

  /** Fetches whatever has changed in these columns, and then has the page redrawn. */
  follow(names) {
    this.#wanted = names;
    this.#catchUp();
  }

  #catchUp = oneAtATime(async () => (await this.fetch(this.#wanted)) && this.#sweep.redraw());

  /** Brings these columns up to date. Returns whether any was behind. */
  async fetch(names) {
    const versionOf = (name) => this.#columns.get(name)?.version ?? 0;
    const behind = names.filter((name) => versionOf(name) < this.#sweep.state.version);
    if (!behind.length) return false;
    const { version, ids, cells } = await this.#sweep.source.cells(behind, Math.min(...behind.map(versionOf)));
    behind.forEach((name, place) => {
      const column = { cells: this.#columns.get(name)?.cells ?? [], version };
      ids.forEach((id, row) => (column.cells[id - 1] = decoded(cells[place][row])));
      this.#columns.set(name, column);
    });
    this.version += 1;
    return true;
  }
}
