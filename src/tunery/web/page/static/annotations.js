// Holds the sweep's stars and notes, and saves the user's changes to them.
import * as format from "./format.js";

const TYPING_PAUSE = 600;
/** The edits that the server lacks, in any sweep that was open. */
const unsaved = new Set();
addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

export class Annotations {
  stars = new Set();
  notes = new Map();
  /** By trial, a note's `text` as typed, the `previous` one that it replaces, and any `problem`. */
  drafts = new Map();
  /** Why the latest star could not be saved. */
  problem = "";
  /** It grows with each change. */
  version = 0;
  #sweep;
  #last = Promise.resolve();

  constructor(sweep) {
    this.#sweep = sweep;
  }

  take({ stars, notes }) {
    [this.stars, this.notes] = [new Set(stars), new Map(notes)];
    this.version += 1;
  }

  toggleStar(id) {
    const isStarred = !this.stars.has(id);
    this.#showStar(id, isStarred, "");
    this.#inTurn(() => this.#sweep.source.star(id, isStarred).catch((error) => this.#showStar(id, !isStarred, format.sentence(error.message))));
  }

  /** Saves `text` once the user pauses. `previous` is the note that they began to change. */
  edit(id, text, previous) {
    const draft = Object.assign(this.drafts.get(id) ?? { previous }, { text });
    this.drafts.set(id, draft);
    unsaved.add(draft);
    clearTimeout(draft.timer);
    draft.timer = setTimeout(() => this.save(id), TYPING_PAUSE);
  }

  save(id) {
    this.#inTurn(async () => {
      const draft = this.drafts.get(id);
      if (!draft || !unsaved.has(draft)) return;
      const { text, previous } = draft;
      try {
        await this.#sweep.source.saveNote(id, text, previous);
        Object.assign(draft, { previous: text, problem: undefined });
        this.notes.set(id, text);
        if (draft.text === text) unsaved.delete(draft);
      } catch (error) {
        draft.problem = error;
      }
      this.#changed();
    });
  }

  /** Saves the draft over whatever note the trial has now. */
  overwrite(id) {
    this.drafts.get(id).previous = this.notes.get(id) ?? "";
    this.save(id);
  }

  discard(id) {
    unsaved.delete(this.drafts.get(id));
    this.drafts.delete(id);
  }

  isSaved(id) {
    return !unsaved.has(this.drafts.get(id));
  }

  #showStar(id, isStarred, problem) {
    this.stars[isStarred ? "add" : "delete"](id);
    this.problem = problem;
    this.#changed();
  }

  #changed() {
    this.version += 1;
    this.#sweep.redraw();
  }

  /** Requests that overtook each other would leave the wrong value. */
  #inTurn(task) {
    this.#last = this.#last.then(task);
  }
}
