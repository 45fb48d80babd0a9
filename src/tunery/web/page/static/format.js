// Numbers, times and values as people read them.

export function number(value, digits = 4) {
  if (value === null || value === undefined) return "–";
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return String(value);
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e9) return value.toExponential(digits - 2).replace(/\.?0*e\+?/, "e");
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

/** With its trailing zeros, so that a column of them lines up. */
export function score(value) {
  const isPlain = typeof value === "number" && !Number.isInteger(value) && Math.abs(value) >= 1e-3 && Math.abs(value) < 9999;
  return isPlain ? value.toPrecision(4) : number(value);
}

/** A parameter's value, which is undefined where it is inactive. */
export function value(given) {
  if (given === undefined) return "–";
  if (typeof given === "number" || typeof given === "bigint") return number(given);
  return typeof given === "string" ? given || '""' : JSON.stringify(given);
}

/** A metric's value, which may be of any kind. */
export const metric = (given) => (typeof given === "number" ? score(given) : value(given));
export const range = ([low, high]) => `${score(low)} to ${score(high)}`;

export const BUDGET_UNITS = { trainings: "trainings", hours: "hours", gpu_hours: "GPU hours", cost: "in cost" };
/** An amount of a budget. */
export const amount = (given) => (given >= 100 ? count(given) : String(Number(given.toPrecision(3))));

export const count = (amount) => Math.round(amount).toLocaleString("en");
export const counted = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
export const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
/** In the middle, since paths and hosts differ at their ends. */
export const shortened = (text, most) => (text.length > most ? `${text.slice(0, most / 2 - 1)}…${text.slice(-most / 2)}` : text);
export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");
/** Compares text, with `node-2` before `node-10`. */
export const inOrder = new Intl.Collator("en", { numeric: true }).compare;
export const aim = (objectives) =>
  [...Map.groupBy(objectives, ({ goal }) => goal)].map(([goal, alike]) => `${goal} ${alike.map(({ metric }) => metric).join(" and ")}`).join(", ");

/** In lines of at most `most` characters, broken between the parts of a name where that can be. */
export function wrapped(name, most, lines) {
  const pieces = shortened(name, (most - 1) * lines).match(new RegExp(`.{1,${most}}$|.{1,${most - 1}}[./_ -]|.{1,${most}}`, "gsu")) ?? [];
  return pieces.length > lines ? [...pieces.slice(0, lines - 1), clipped(pieces.slice(lines - 1).join(""), most)] : pieces;
}

const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];

export function duration(seconds) {
  if (seconds < 9.95) return `${Number(seconds.toPrecision(2))}s`;
  const whole = Math.round(seconds);
  const place = UNITS.findIndex(([, size]) => whole >= size);
  const [[unit, size], [nextUnit, nextSize] = []] = UNITS.slice(place);
  const rest = Math.floor((whole % size) / nextSize);
  return `${Math.floor(whole / size)}${unit}${rest ? ` ${rest}${nextUnit}` : ""}`;
}
