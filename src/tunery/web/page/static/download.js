// Saves files from the page, and writes tables as CSV.

/** Where a spreadsheet would begin a formula. The same rule is in cli/output.py. */
const BEFORE_FORMULA = /^(?=[\t\r\n])|(?:^|(?<=[;\t]))(?=[ "]*[=+@\uff1d\uff0b\uff20\uff0d-])/g;
const KEPT_FOR = 60_000;

export function download(name, blob) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT_FOR);
}

/** The byte order mark makes Excel read it as UTF-8. */
export const csvOf = (rows) => new Blob(["\ufeff", ...rows.map((row) => `${row.map(csvCell).join(",")}\r\n`)], { type: "text/csv" });

function csvCell(value) {
  if (value === undefined || value === null) return "";
  if (typeof value !== "string" && typeof value !== "object") return String(value);
  const text = (typeof value === "string" ? value : JSON.stringify(value)).replace(BEFORE_FORMULA, "'");
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}
