// Suggests the name that was meant, as model/errors.py does with Python's difflib.

const LEAST_LIKENESS = 0.6;

/** Returns the known name that is most like `name`, or undefined if none is close. */
export function nearest(name, known) {
  const wanted = name.toLowerCase();
  const rated = known.map((each) => ({ each, likeness: (2 * shared(each.toLowerCase(), wanted)) / (each.length + wanted.length) }));
  const close = rated.filter(({ likeness }) => likeness >= LEAST_LIKENESS);
  return close.sort((a, b) => b.likeness - a.likeness || (a.each < b.each ? 1 : -1))[0]?.each;
}

export function unknown(kind, name, known) {
  const match = nearest(name, known);
  return `unknown ${kind} '${name}'. ${match ? `Did you mean '${match}'?` : `Use one of: ${known.join(", ")}.`}`;
}

/** Counts the characters in the longest piece that two texts share, and those on its two sides. */
function shared(a, b) {
  let [size, inA, inB] = [0, 0, 0];
  for (let i = 0; i < a.length; i++) {
    for (let j = 0; j < b.length; j++) {
      let run = 0;
      while (i + run < a.length && a[i + run] === b[j + run]) run++;
      if (run > size) [size, inA, inB] = [run, i, j];
    }
  }
  return size && size + shared(a.slice(0, inA), b.slice(0, inB)) + shared(a.slice(inA + size), b.slice(inB + size));
}
