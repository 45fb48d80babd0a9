// Keeps where the user is and what they have chosen in the address, so that it survives a reload.

/** These keys hold lists. The address repeats the key for each item. */
const LISTS = ["sweeps", "selected", "columns", "metrics", "brush"];

export function currentRoute() {
  const given = new URLSearchParams(location.hash.slice(1));
  return { ...Object.fromEntries(given), ...Object.fromEntries(LISTS.map((key) => [key, given.getAll(key)])) };
}

export function linkTo(changes, from = currentRoute()) {
  const pairs = Object.entries({ ...from, ...changes }).flatMap(([key, value]) => [value].flat().map((item) => [key, item]));
  return `#${new URLSearchParams(pairs.filter(([, value]) => value !== undefined && value !== ""))}`;
}

/** Goes to another place, from which Back returns. */
export function go(changes) {
  location.hash = linkTo(changes);
}

/** Changes a setting, without adding to the browser's history. */
export function keep(changes) {
  history.replaceState(null, "", linkTo(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** Adds `items` to one of the lists, or takes them out of it. */
export function keepListed(key, items, isListed) {
  const changed = items.map(String);
  const others = currentRoute()[key].filter((item) => !changed.includes(item));
  keep({ [key]: isListed ? [...others, ...changed] : others });
}

/** Links to the table of trials, with only these filters. */
export const linkToTrials = (filters) =>
  linkTo({ view: "trials", trial: undefined, where: undefined, status: undefined, starred: undefined, brush: [], page: undefined, ...filters });
