// Evaluates the conditions of `tunery trials --where` in a report, which has no server to ask.
// It follows results/selection.py. One table of cases, tests/support/filter_cases.py, checks both.
import { nearest, unknown } from "./spelling.js";

const ROUNDING = 1e-13;
const MOST_LISTED = 30;
const LITERALS = new Map(Object.entries({ true: true, false: false, null: null, True: true, False: false, None: null }));
const WORDS = ["and", "or", "not", "in", "is", "if", "else", ...LITERALS.keys()];
const [WORD, START] = ["[\\p{L}\\p{N}_]", "[\\p{L}_]"];

class Mistake extends Error {}

/** Returns the `ids` of the trials for which the condition holds, or else the `mistake` in it. */
export function matching(where, table) {
  try {
    const holds = compile(where.replace(/\r?\n/g, " ").trim(), table);
    return { ids: table.ids.filter((_, row) => isTrue(holds(row))) };
  } catch (error) {
    if (error instanceof RangeError) return { mistake: "the condition is nested too deeply. Make it simpler." };
    if (error instanceof Mistake) return { mistake: error.message };
    throw error;
  }
}

// Values, which behave as in Python. Whatever can't be worked out is null.

const isNumber = (value) => typeof value === "number" || typeof value === "boolean";
const isMapping = (value) => value?.constructor === Object;
const itemsOf = (value) => (isMapping(value) ? Object.keys(value) : typeof value === "string" || Array.isArray(value) ? [...value] : null);
const isTrue = (value) => (typeof value === "object" && value ? itemsOf(value).length > 0 : Boolean(value));
const isClose = (a, b) => +a === +b || (Number.isFinite(a - b) && Math.abs(a - b) <= ROUNDING * Math.max(Math.abs(a), Math.abs(b)));

/** Returns a number below, at or above 0, or NaN for values that have no order. */
function order(a, b) {
  if (isNumber(a) && isNumber(b)) return isClose(a, b) ? 0 : a - b;
  if (typeof a === "string" && typeof b === "string") return (a > b) - (a < b);
  if (!Array.isArray(a) || !Array.isArray(b)) return NaN;
  const at = a.findIndex((item, place) => place < b.length && !equals(item, b[place]));
  return at < 0 ? a.length - b.length : order(a[at], b[at]);
}

const equals = (a, b) => order(a, b) === 0 || JSON.stringify(a) === JSON.stringify(b);
const isIn = (item, among) =>
  typeof among === "string" ? typeof item === "string" && among !== "" && among.includes(item) : Boolean(itemsOf(among)?.some((each) => equals(item, each)));
const COMPARISONS = new Map([
  ["==", equals],
  ["!=", (a, b) => !equals(a, b)],
  ["<", (a, b) => order(a, b) < 0],
  ["<=", (a, b) => order(a, b) <= 0],
  [">", (a, b) => order(a, b) > 0],
  [">=", (a, b) => order(a, b) >= 0],
  ["in", isIn],
  ["not in", (a, b) => !isIn(a, b)],
]);

const numeric = (operation) => (...values) => {
  const result = values.every(isNumber) ? operation(...values.map(Number)) : NaN;
  return Number.isFinite(result) ? result : null;
};
const snapped = (value) => (isClose(value, Math.round(value)) ? Math.round(value) : value);
const plus = (a, b) => (isClose(a, -b) ? 0 : a + b);
const floorDivide = (a, b) => Math.floor(snapped(a / b));
const halfToEven = (value) => (Math.abs(value % 1) === 0.5 ? 2 * Math.round(value / 2) : Math.round(value));
const ARITHMETIC = {
  "+": plus,
  "-": (a, b) => plus(a, -b),
  "*": (a, b) => a * b,
  "/": (a, b) => a / b,
  "//": floorDivide,
  "%": (a, b) => plus(a, -b * floorDivide(a, b)),
  "**": (a, b) => a ** b,
};

const extreme = (sign) => (...values) => {
  const items = values.length > 1 ? values : itemsOf(values[0]);
  return items?.length && items.every((item) => !Number.isNaN(order(item, items[0]))) ? items.reduce((a, b) => (sign * order(b, a) > 0 ? b : a)) : null;
};
/** Each function, with the most arguments that it takes. */
const FUNCTIONS = new Map([
  ["min", [extreme(-1), Infinity]],
  ["max", [extreme(1), Infinity]],
  ["abs", [numeric(Math.abs), 1]],
  ["len", [(value) => itemsOf(value)?.length ?? null, 1]],
  ["sum", [(value) => (Array.isArray(value) ? value.reduce((a, b) => numeric(plus)(a, b), 0) : null), 1]],
  ["round", [numeric((value, digits = 0) => halfToEven(value * 10 ** digits) / 10 ** digits), 2]],
  ["int", [numeric((value) => Math.trunc(snapped(value))), 1]],
]);

function indexed(value, index) {
  if (isMapping(value)) return typeof index === "string" && Object.hasOwn(value, index) ? value[index] : null;
  return (Number.isInteger(index) ? itemsOf(value)?.at(index) : null) ?? null;
}

// Names

/** Returns the cells of a column, or of a member of the mappings in one. */
function columnNamed(name, columns) {
  if (columns.has(name) || !name.includes(".")) return columns.get(name);
  const dot = name.lastIndexOf(".");
  const members = columnNamed(name.slice(0, dot), columns)?.map((cell) => (isMapping(cell) ? indexed(cell, name.slice(dot + 1)) : null));
  return members?.some((member) => member !== null) ? members : undefined;
}

function unknownName(written, at, text, names) {
  const [name, whole] = [written.replaceAll("`", ""), text.slice(at).match(/^[\p{L}\p{N}_./-]*/u)[0]];
  const meant = [whole, name].find((each) => each && nearest(each, names));
  const message = meant ? unknown("name", meant, names) : unknown("name", name, names.filter((each) => !each.includes(".")).slice(0, MOST_LISTED));
  return /([=!]=|[[,])\s*$/.test(text.slice(0, at)) ? `${message} If it is text, write it in quotes: '${written}'.` : message;
}

/** Splits the text into tokens. One that stands for a value has a `term`, a function of the row. */
function tokensOf(text, columns, fail) {
  const names = [...columns.keys()];
  const odd = names.filter((name) => /^[\p{L}_]\S*[^\p{L}\p{N}_.]\S*$/u.test(name)).sort((a, b) => b.length - a.length);
  const known = odd.map((name) => `${name.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")}(?!${WORD}|\\.)|`).join("");
  const kinds = [
    /(?<quoted>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")/.source,
    `(?<!${WORD}|\\.)(?<name>\`[^\`]*\`|${known}${START}${WORD}*(?:\\.${WORD}+)*)`,
    /(?<number>(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|\*\*|\/\/|[=!<>]=|\S/.source,
  ];
  return [...text.matchAll(new RegExp(kinds.join("|"), "gu"))].map(({ 0: word, index: at, groups: { quoted, name, number } }) => {
    if (quoted || number || LITERALS.has(word)) {
      const unescaped = (_, letter) => ({ n: "\n", t: "\t", "\\": "\\", "'": "'", '"': '"' })[letter] ?? `\\${letter}`;
      const value = quoted ? word.slice(1, -1).replace(/\\(.)/g, unescaped) : number ? Number(word.replaceAll("_", "")) : LITERALS.get(word);
      return { at, term: Object.assign(() => value, { constants: [{ value, at }] }) };
    }
    if (!name || WORDS.includes(word)) return { at, word };
    if (text.slice(at + word.length).trimStart().startsWith("(")) return { at, call: word };
    const cells = columnNamed(word.replaceAll("`", ""), columns) ?? fail(at, unknownName(word, at, text, names));
    const term = (row) => (typeof cells[row] === "bigint" ? Number(cells[row]) : Number.isNaN(cells[row]) ? null : cells[row]);
    return { at, term: Object.assign(term, { cells }) };
  });
}

// The grammar, from the loosest operator to the tightest.

function compile(text, { columns, allowed, statuses }) {
  const fail = (at, message) => {
    throw new Mistake(`${message}\n  ${text}\n  ${" ".repeat(at)}^`);
  };
  const tokens = [...tokensOf(text, columns, fail), { at: text.length }];
  const take = (...words) => words.includes(tokens[0].word) && tokens.shift().word;
  const invalid = ({ at } = tokens[0]) => fail(at, `this is not a valid condition. ${text[at] === "=" ? "Write == to compare." : allowed}`);
  const applied = (operation, ...terms) => (row) => operation(...terms.map((term) => term(row)));

  function expression() {
    const then = disjunction();
    if (!take("if")) return then;
    const [test, otherwise] = [disjunction(), take("else") ? expression() : invalid()];
    return (row) => (isTrue(test(row)) ? then : otherwise)(row);
  }

  const leftToRight = (operand, operations) => () => {
    let term = operand();
    for (let word; (word = take(...Object.keys(operations))); ) term = applied(operations[word], term, operand());
    return term;
  };
  const arithmetic = (...words) => Object.fromEntries(words.map((word) => [word, numeric(ARITHMETIC[word])]));
  const negation = () => (take("not") ? applied((value) => !isTrue(value), negation()) : comparison());
  const conjunction = leftToRight(negation, { and: (a, b) => (isTrue(a) ? b : a) });
  const disjunction = leftToRight(conjunction, { or: (a, b) => (isTrue(a) ? a : b) });
  const sum = leftToRight(leftToRight(signed, arithmetic("*", "/", "//", "%")), arithmetic("+", "-"));

  function comparison() {
    const [{ at }, terms, tests] = [tokens[0], [sum()], []];
    for (let word; (word = take(...COMPARISONS.keys()) || (take("not") && (take("in") ? "not in" : invalid()))); ) {
      tests.push(COMPARISONS.get(word));
      terms.push(sum());
    }
    const operator = take("is", "&", "|");
    if (operator && (take("not") || sum())) fail(at, `this is not allowed here. ${allowed}`);
    const wrong = terms[0].cells === columns.get("status") && terms[1]?.constants?.find(({ value }) => !statuses.includes(value));
    if (wrong) fail(wrong.at, unknown("status", String(wrong.value ?? "None"), statuses));
    return tests.length ? applied((...values) => tests.every((test, place) => test(values[place], values[place + 1])), ...terms) : terms[0];
  }

  function signed() {
    const sign = take("-", "+");
    if (sign) return applied(numeric((value) => (sign === "-" ? -value : value)), signed());
    let term = atom();
    while (tokens[0].word === "[") term = applied(indexed, term, enclosed("]").terms[0] ?? invalid());
    return take("**") ? applied(numeric(ARITHMETIC["**"]), term, signed()) : term;
  }

  /** Reads an opening bracket, and the terms up to its `closer`. */
  function enclosed(closer) {
    const [opener, terms] = [tokens.shift(), []];
    let hasComma = false;
    while (!take(closer)) {
      if (tokens.length === 1) invalid(opener);
      terms.push(expression());
      if (take(",")) hasComma = true;
      else if (tokens[0].word !== closer && tokens.length > 1) invalid();
    }
    return { terms, hasComma };
  }

  function atom() {
    const { term, call, word } = tokens[0];
    if (term) return tokens.shift().term;
    if (call) return called(tokens.shift().call, enclosed(")").terms);
    if (word !== "(" && word !== "[") invalid();
    const { terms, hasComma } = enclosed(word === "(" ? ")" : "]");
    if (word === "(" && terms.length === 1 && !hasComma) return terms[0];
    return Object.assign(applied((...values) => values, ...terms), { constants: terms.flatMap(({ constants }) => constants ?? []) });
  }

  function called(name, terms) {
    const [operation, most] = FUNCTIONS.get(name) ?? [];
    if (operation && terms.length && terms.length <= most) return applied(operation, ...terms);
    const cause = operation ? `${name} can't take ${terms.length} arguments. Write ${name}(x).` : unknown("function", name, [...FUNCTIONS.keys()]);
    throw new Mistake(`in ${text.includes("'") ? `"${text}"` : `'${text}'`}: ${cause}`);
  }

  const term = expression();
  return tokens.length === 1 ? term : invalid();
}
