// Ranks the trials as the library does. The server gives the order of the leaders, so that its
// exceptions, such as a confirmation, hold here too.

/** Returns the trials that have a rank, best first, and each one's rank and place in that list.
 * The runs of one config share a rank. */
export function rankingOf({ about, state, trials }) {
  const sign = about.objectives[0]?.goal === "maximize" ? -1 : 1;
  const configOf = (trial) => trial.firstRun ?? trial.id;
  const originalOf = (trial) => (trial.source ? originalOf(trials[trial.source - 1]) : configOf(trial));
  // A leader's shorter and longer runs take its place with it.
  const places = new Map(state.leaders.map((id, place) => [originalOf(trials[id - 1]), place]).reverse());
  const competes = (trial) => !trial.source || (trial.origin === "longer" && trial.status === "completed") || state.leaders.includes(trial.id);

  function entryOf(trial) {
    const repeats = trials[configOf(trial) - 1].repeats;
    const first = trials[repeats?.counted[0] - 1] ?? trial;
    const isThrough = first.status === "completed" || about.scoreMode === "best";
    const reach = isThrough ? Number.MAX_VALUE : first.step / (about.hasLengths ? (first.maxSteps ?? about.maxSteps) : 1);
    const [runs, loss] = [Math.min(repeats?.counted.length ?? 1, about.repeats), sign * (repeats?.means[0] ?? trial.scores[0])];
    const place = places.get(originalOf(trial));
    const config = place === undefined ? configOf(trial) : originalOf(trial);
    return { trial, config, place: place ?? state.leaders.length, reach, runs, loss, isLeader: state.leaders.includes(trial.id) };
  }

  const entries = trials.filter((trial) => typeof trial.scores[0] === "number" && trial.status !== "failed" && competes(trial)).map(entryOf);
  entries.sort((a, b) => a.place - b.place || b.isLeader - a.isLeader || b.reach - a.reach || b.runs - a.runs || a.loss - b.loss || a.config - b.config);
  let rank = 0;
  const standings = new Map(entries.map(({ trial, config }, place) => [trial.id, { place, rank: (rank += config !== entries[place - 1]?.config) }]));
  return { ranked: entries.map(({ trial }) => trial), standings };
}
