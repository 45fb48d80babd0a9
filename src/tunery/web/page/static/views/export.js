// Makes the button that downloads a trial's export.
import { button, fill, h } from "../dom.js";
import { download } from "../download.js";
import * as format from "../format.js";

/** `idOf()` gives the trial. `outcome` is where the button says what happened. */
export function exportButton({ source }, idOf) {
  const outcome = h(".outcome", { role: "status" });
  let isBusy = false;
  const element = button("Export", async () => {
    if (isBusy) return;
    isBusy = true;
    fill(outcome, h("p.note", "Exporting…"));
    try {
      const { name, blob, remarks } = await source.export(idOf());
      download(name, blob);
      fill(outcome, [`Downloaded ${name}.`, ...remarks].map((text) => h("p.note", text)));
    } catch (error) {
      fill(outcome, h("p.problem", format.sentence(error.message)));
    }
    isBusy = false;
  });
  Object.assign(element, { hidden: Boolean(source.isReport), title: "Download its checkpoint, files, config and command" });
  return { element, outcome };
}
