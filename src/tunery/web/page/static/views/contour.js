// Draws a contour of the score over two parameters.
import { Chart, axis, dotSize, dots, star, tooltip, trialTip } from "../chart.js";
import { settingPicker } from "../controls.js";
import { card, fill, h } from "../dom.js";
import * as format from "../format.js";
import { parameterScale, scoreScale } from "../scales.js";
import { own, sample } from "../sweep.js";
import { colour } from "../theme.js";

const MOST_TRIALS = 1500;
const FEWEST_TRIALS = 5;
const [COLUMNS, ROWS] = [60, 40];
/** The shares of the area at which the bands end, from the best. They are narrow where it is good. */
const BANDS = [0.03, 0.08, 0.16, 0.28, 0.44, 0.62, 0.8];
/** The share of an axis beyond which a trial says nothing about a place. */
const REACH = 0.25;
const opacityOf = (band) => 0.85 - (0.79 * band) / BANDS.length;

export function contourCard(sweep) {
  const chart = new Chart("A contour of the score over two parameters", "contour");
  const pickers = [settingPicker("Across", "across"), settingPicker("Up", "up")];
  const [note, key] = [h("span"), h("div")];

  /** `byImportance` has the parameters' names, of which the first two are shown unless the user chooses. */
  function draw(scored, place, byImportance) {
    const names = sweep.parameters.map(({ name }) => name);
    element.hidden = names.length < 2;
    if (element.hidden) return;
    const preferred = [...byImportance, ...names];
    const first = pickers[0].read(names, preferred[0]);
    const second = pickers[1].read(names.filter((name) => name !== first), preferred.find((name) => name !== first));
    pickers[1].hidden = false;
    const pair = [first, second].map((name) => sweep.parameters.find((each) => each.name === name));
    const active = scored.filter(({ status, values }) => status !== "running" && pair.every(({ name }) => Object.hasOwn(values, name)));
    const trials = sample(active, MOST_TRIALS);
    const part = trials.length < active.length ? `. From ${format.count(trials.length)} of ${format.count(active.length)} trials` : "";
    const { metric } = sweep.about.objectives[place];
    const what = areComparable(trials) ? `The mean ${metric} of nearby trials` : `How nearby trials rank on ${metric}, since some were stopped early`;
    fill(note, `${what}. Their other parameters vary${part}`);
    chart.draw((width) => {
      fill(key);
      return trials.length < FEWEST_TRIALS ? `This needs ${FEWEST_TRIALS} trials that have a score and both parameters.` : option(pair, trials, place, width);
    });
  }

  function option(pair, trials, place, width) {
    const [x, y] = pair.map((parameter, side) => parameterScale(parameter, trials, { pad: 0.03, ticks: side ? 6 : width / 90 }));
    const { lossOf, labelOf } = (areComparable(trials) ? byScore : byRank)(trials, place, sweep.about.objectives[place].goal);
    const points = trials.map((trial) => ({ value: [x.at(own(trial.values, pair[0].name)), y.at(own(trial.values, pair[1].name))], loss: lossOf(trial), trial: trial.id }));
    const grid = smoothed(points, x, y);
    const known = grid.losses.filter((_, cell) => grid.gaps[cell] < REACH).sort();
    const levels = BANDS.map((share) => known[Math.floor(share * known.length)]);
    const band = (label, at) => h("li", h("i", { style: { opacity: opacityOf(at) } }), label);
    fill(key, h("ul.bands", { "aria-label": "Where each band ends" }, [...levels.map(labelOf), "worse"].map(band)));
    const renderItem = ({ coordSys: { x: left, y: top, width: across, height } }) => ({
      type: "image",
      style: { image: picture(grid, levels, Math.round(across), Math.round(height), [x, y]), x: left, y: top, width: across, height },
    });
    return {
      xAxis: axis(x, { isX: true, name: pair[0].name }),
      yAxis: axis(y, { name: pair[1].name, splitLine: { show: false } }),
      tooltip: tooltip(({ data }) => trialTip(sweep, data.trial)),
      series: [
        { type: "custom", silent: true, z: 1, data: [[x.min, y.min]], renderItem },
        dots(points, "text", { symbolSize: dotSize(4 * points.length) - 1.5, itemStyle: { color: colour("text"), opacity: points.length > 300 ? 0.25 : 0.55 } }),
        star(points.filter(({ trial }) => trial === sweep.best?.id)),
      ],
    };
  }

  const element = card("Contour", { note, tools: [pickers[0], h("span.note", "and"), pickers[1]] }, chart.element, key);
  return { element, draw };
}

const areComparable = (trials) => trials.every(({ status }) => status === "completed") || trials.every(({ step }) => step === trials[0].step);

/** Outliers are pulled in, or one diverged trial would colour all that is around it. */
function byScore(trials, place, goal) {
  const [sign, scale] = [goal === "maximize" ? -1 : 1, scoreScale(trials.map(({ scores }) => scores[place]), goal, { pad: 0 })];
  return { lossOf: ({ scores }) => sign * scale.at(scores[place]), labelOf: (loss) => format.number(sign * loss, 3) };
}

/** A score from an early step would outweigh all differences between the final ones. */
function byRank(trials, place, goal) {
  const [sign, reach] = [goal === "maximize" ? -1 : 1, ({ status, step }) => (status === "completed" ? Number.MAX_VALUE : step)];
  const ordered = trials.toSorted((a, b) => reach(b) - reach(a) || sign * (a.scores[place] - b.scores[place]));
  const shares = new Map(ordered.map((trial, rank) => [trial, (rank + 1) / trials.length]));
  return { lossOf: (trial) => shares.get(trial), labelOf: (share) => `top ${format.percent(share)}` };
}

/** Returns, for each cell of a grid from the top left, the `losses`, which are means in which nearer
 * trials count more, and the `gaps` to the nearest trial. */
function smoothed(points, x, y) {
  const shareOf = (scale, position) => (position - scale.min) / (scale.max - scale.min);
  const [across, up] = [x, y].map((scale, side) => Float64Array.from(points, ({ value }) => shareOf(scale, value[side])));
  const centre = (scale, share) => (scale.isCategorical ? shareOf(scale, Math.round(scale.min + share * (scale.max - scale.min))) : share);
  // Choices have no order, so a trial says nothing about another choice than its own.
  const [stretchX, stretchY] = [x, y].map((scale) => (scale.isCategorical ? 1e4 : 1));
  const blur = Math.max(0.08, 1.5 / Math.sqrt(points.length)) ** 2;
  const gaps = new Float64Array(COLUMNS * ROWS);
  const losses = Float64Array.from({ length: COLUMNS * ROWS }, (_, cell) => {
    const [atX, atY] = [centre(x, ((cell % COLUMNS) + 0.5) / COLUMNS), centre(y, 1 - (Math.floor(cell / COLUMNS) + 0.5) / ROWS)];
    let [sum, total, nearest] = [0, 0, Infinity];
    for (let at = 0; at < points.length; at++) {
      const offX = stretchX * (across[at] - atX);
      const offY = stretchY * (up[at] - atY);
      const squared = offX * offX + offY * offY;
      const distance = squared + blur;
      const weight = 1 / (distance * distance * distance);
      sum += weight * points[at].loss;
      total += weight;
      nearest = Math.min(nearest, squared);
    }
    gaps[cell] = Math.sqrt(nearest);
    return sum / total;
  });
  return { losses, gaps };
}

const between = (from, to, share) => from + (to - from) * share;

/** Paints the bands on a canvas. Between the cells of a numeric axis, the loss is interpolated. */
function picture(grid, levels, width, height, scales) {
  const placesAlong = (pixels, cells, { isCategorical }) =>
    Array.from({ length: pixels }, (_, pixel) => {
      const place = Math.min(Math.max(((pixel + 0.5) / pixels) * cells - 0.5, 0), cells - 1.000001);
      return isCategorical ? [Math.round(place), Math.round(place), 0] : [Math.floor(place), Math.floor(place) + 1, place % 1];
    });
  const [columns, rows] = [placesAlong(width, COLUMNS, scales[0]), placesAlong(height, ROWS, scales[1])];
  const channels = [1, 3, 5].map((at) => parseInt(colour("accent").slice(at, at + 2), 16));
  const image = new ImageData(width, height);
  const tints = new Uint32Array(Uint8ClampedArray.from([...levels, 0].flatMap((_, band) => [...channels, 255 * opacityOf(band)])).buffer);
  const pixels = new Uint32Array(image.data.buffer);
  rows.forEach(([above, below, down], row) => {
    const lineOf = (cells) => Float64Array.from({ length: COLUMNS }, (_, column) => between(cells[above * COLUMNS + column], cells[below * COLUMNS + column], down));
    const [losses, gaps] = [lineOf(grid.losses), lineOf(grid.gaps)];
    columns.forEach(([left, right, along], column) => {
      const loss = between(losses[left], losses[right], along);
      let band = 0;
      while (band < levels.length && loss > levels[band] + 1e-12 * Math.abs(loss)) band++;
      if (between(gaps[left], gaps[right], along) < REACH) pixels[row * width + column] = tints[band];
    });
  });
  const canvas = h("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
