// Makes the controls for a trial's star and its note. In a report they only show what there is.
import { button, card, fill, h } from "../dom.js";
import * as format from "../format.js";

const MOST_CHARACTERS = 10_000;

/** Whoever holds the button listens for its clicks. */
export function starButton({ annotations, source }, id) {
  const isStarred = annotations.stars.has(id);
  if (source.isReport) return h("span.star", isStarred ? { role: "img", "aria-label": `Trial ${id} is starred` } : {}, isStarred && "★");
  return h("button.star", { type: "button", "aria-label": `Star trial ${id}`, "aria-pressed": String(isStarred) }, isStarred ? "★" : "☆");
}

export function noteCard(sweep, id) {
  const { annotations, source } = sweep;
  if (source.isReport) {
    const text = annotations.notes.get(id);
    return { element: text && card("Note", {}, h("p.written", text)), update() {} };
  }
  /** The saved note that the field was last given. */
  let given;
  const oninput = () => {
    annotations.edit(id, field.value, given);
    update();
  };
  const field = h("textarea", { "aria-label": "Note", placeholder: "Add a note", rows: 2, maxlength: MOST_CHARACTERS, oninput, onblur: () => annotations.save(id) });
  const [state, problem] = [h("p.note", { role: "status" }), h(".stack", { role: "alert" })];
  const discard = () => {
    annotations.discard(id);
    sweep.redraw();
  };
  const choices = h(".tools", button("Save mine", () => annotations.overwrite(id)), button("Discard mine", discard));

  function update() {
    if (annotations.isSaved(id) && document.activeElement !== field) annotations.discard(id);
    const [draft, saved] = [annotations.drafts.get(id), annotations.notes.get(id) ?? ""];
    if (!draft) given = saved;
    if (field.value !== (draft?.text ?? saved)) field.value = draft?.text ?? saved;
    const error = draft?.problem;
    fill(state, draft && !error && (annotations.isSaved(id) ? "Saved" : "Saving…"));
    fill(problem, error && [h("p.problem", format.sentence(error.message)), error.status === 409 && h("p.written.callout.paused", saved || "It is empty now.")]);
    choices.hidden = !error;
  }

  return { element: h(".note-editor", field, state, problem, choices), update };
}
