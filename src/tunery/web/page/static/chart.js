// ECharts in the page's style. Labels come from functions and tooltips are nodes, never templates
// or HTML, and no text style is `rich`: so users' names and values stay text.
import { badge, facts, fill, h } from "./dom.js";
import * as format from "./format.js";
import { go } from "./route.js";
import { own } from "./sweep.js";
import { colour } from "./theme.js";
import { init, registerUpdateLifecycle } from "./vendor/echarts.esm.min.js";

const charts = new Set();

// When ECharts 6.1 redraws a parallel axis, it makes its brushes opaque, and has no option for that.
registerUpdateLifecycle("afterupdate", (model, api) => {
  model.eachComponent("parallelAxis", (each) => {
    for (const brush of api.getViewOfComponentModel(each)._brushController._covers) {
      brush.childAt(0).setStyle((brush.__brushOption.brushStyle = each.getAreaSelectStyle()));
    }
  });
});

export class Chart {
  #plot = h(".plot");
  #empty = h("p.empty");
  #echart;
  #listeners = [];
  #latest;
  #pixel = [0, 0];
  #isHeld = false;
  /** It was out of sight when last drawn, as when the theme changes under another view. */
  #isBehind = false;
  /** It is called after each drawing, to restore what ECharts keeps outside its options. */
  ondrawn;
  #observer = new ResizeObserver(() => (this.#isBehind || (this.#echart && this.#echart.getWidth() !== this.element.clientWidth)) && this.redraw());

  /** `kind` is a class that gives it its height. A click on an item with a `trial` opens that. */
  constructor(label, kind = "plain") {
    this.element = h(`.chart.${kind}`, { role: "img", "aria-label": label }, this.#plot, this.#empty);
    this.on("click", ({ data }) => data?.trial && go({ trial: data.trial }));
    this.#plot.addEventListener("pointermove", ({ offsetX, offsetY }) => (this.#pixel = [offsetX, offsetY]), true);
    this.#plot.addEventListener("pointerdown", () => this.#hold(), true);
    // A chart that was first drawn out of sight has no ECharts yet, and must still catch up.
    this.#observer.observe(this.element);
    this.#plot.addEventListener("mouseleave", () => this.#echart?.dispatchAction({ type: "hideTip" }));
  }

  on(event, listener) {
    this.#listeners.push([event, listener]);
  }

  /** Where it is, along the two axes. */
  get pointer() {
    return this.#echart.convertFromPixel("grid", this.#pixel);
  }

  dispatch(action, options) {
    if (!this.#isHeld) this.#echart?.dispatchAction(action, options);
  }

  /** `build(width)` gives the option, or a sentence that says why there is nothing to draw. */
  draw(build) {
    this.#latest = build;
    const { clientWidth: width, clientHeight: height } = this.element;
    this.#isBehind = !width;
    if (this.#isHeld || !width) return;
    const option = build(width);
    const isEmpty = typeof option === "string";
    this.element.classList.toggle("is-empty", isEmpty);
    fill(this.#empty, isEmpty && option);
    if (isEmpty) return;
    this.#echart ??= this.#start();
    if (width !== this.#echart.getWidth() || height !== this.#echart.getHeight()) this.#echart.resize();
    this.#echart.setOption({ ...defaults(), ...option }, { replaceMerge: ["series"] });
    this.element.dataset.drawn = "";
    this.ondrawn?.();
  }

  redraw() {
    if (this.#latest) this.draw(this.#latest);
  }

  #start() {
    const echart = init(this.#plot);
    for (const [event, listener] of this.#listeners) echart.on(event, listener);
    charts.add({ chart: this, dispose: () => (this.#observer.disconnect(), echart.dispose()) });
    return echart;
  }

  /** Drawing in the middle of a drag would end it. */
  #hold() {
    const before = this.#latest;
    const listening = new AbortController();
    const release = () => {
      listening.abort();
      this.#isHeld = false;
      setTimeout(() => this.#latest !== before && this.redraw());
    };
    this.#isHeld = true;
    for (const event of ["pointerup", "pointercancel"]) addEventListener(event, release, { signal: listening.signal });
  }
}

/** Returns a function that gives the small chart for a name. It adds a new one to `figures`. */
export function smallCharts(figures, labelOf) {
  const byName = new Map();
  return (name) => {
    if (!byName.has(name)) {
      byName.set(name, new Chart(labelOf(name), "small"));
      figures.append(h("figure", h("figcaption", name), byName.get(name).element));
    }
    return byName.get(name);
  };
}

export function redrawCharts() {
  for (const { chart } of charts) chart.redraw();
}

/** Frees those that have left the page. */
export function disposeCharts() {
  for (const entry of charts) {
    if (entry.chart.element.isConnected) continue;
    charts.delete(entry);
    entry.dispose();
  }
}

function defaults() {
  return {
    animation: false,
    textStyle: { fontFamily: getComputedStyle(document.body).fontFamily, fontSize: 11 },
    grid: { left: 4, right: 16, top: 14, bottom: 4, outerBoundsMode: "same", outerBoundsContain: "all" },
  };
}

export function tooltip(content, more) {
  return {
    className: "tooltip",
    confine: true,
    transitionDuration: 0,
    padding: [8, 10],
    backgroundColor: colour("surface"),
    borderColor: colour("line-strong"),
    textStyle: { color: colour("text"), fontSize: 12 },
    formatter: content,
    ...more,
  };
}

const MOST_IN_TIP = 8;

export function trialTip(sweep, id, first = []) {
  const trial = sweep.trial(id);
  const scores = sweep.about.objectives.map(({ metric }, place) => [metric, format.score(trial.scores[place])]);
  const values = sweep.parameters.map(({ name }) => [name, own(trial.values, name)]);
  const active = values.filter(([, value]) => value !== undefined).slice(0, MOST_IN_TIP);
  const note = sweep.annotations.notes.get(id);
  const pairs = [...first, ...scores, ...active.map(([name, value]) => [name, format.value(value)]), ...(note ? [["note", note]] : [])];
  return h("div", h(".tip-title", h("b", `Trial ${id}`), badge(trial.status)), facts(pairs.map((pair) => pair.map((text) => format.clipped(text, 32)))));
}

/** An axis for a scale of scales.js. */
export function axis(scale, { name, isX, ...more } = {}) {
  const marks = { customValues: scale.ticks };
  return {
    type: "value",
    min: scale.min,
    max: scale.max,
    name: name && format.clipped(name, 40),
    nameLocation: "middle",
    nameGap: isX ? 26 : 44,
    nameTextStyle: { color: colour("muted"), fontSize: 11 },
    axisLine: { show: Boolean(isX), onZero: false, lineStyle: { color: colour("line-strong") } },
    axisTick: { show: false, ...marks },
    axisLabel: { color: colour("muted"), fontSize: 11, hideOverlap: true, formatter: (at) => scale.label(at), ...marks },
    splitLine: { show: !isX, lineStyle: { color: colour("line") } },
    ...more,
  };
}

export function dots(data, tint, more) {
  return { type: "scatter", data, symbolSize: 7, progressive: 0, itemStyle: { color: colour(tint), opacity: 0.75 }, ...more };
}

/** Many lines as one series, which is far quicker than a series for each. An item has `coords`. */
export function paths(data, more) {
  return { type: "lines", coordinateSystem: "cartesian2d", polyline: true, progressive: 0, data, emphasis: { lineStyle: { width: 3.5, opacity: 1 } }, ...more };
}

/** The best trial's dot. */
export function star(data) {
  return dots(data, "best", { symbolSize: 11, z: 9, itemStyle: { color: colour("best"), borderColor: colour("surface"), borderWidth: 2, opacity: 1 } });
}

/** The colours that tell compared trials or sweeps apart. */
export const SERIES_TINTS = Array.from({ length: 10 }, (_, place) => `series-${place + 1}`);

export const swatch = (tint) => h("i.swatch", { style: { background: `var(--${tint})` } });

export const dotSize = (amount) => (amount > 600 ? 4 : amount > 100 ? 6 : 8);

/** Pairs of a colour's name, or `ramp` for those of `rankColours`, and what it means. */
export function legend(...entries) {
  const key = ([tint, label]) => h("li", tint === "ramp" ? h("i.swatch.ramp") : swatch(tint), label);
  return h("ul.legend", entries.filter(Boolean).map(key));
}

/** Gives the colour for a share of the ranking, 0 being the best. */
export function rankColours() {
  const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
  const [good, poor] = [channels(colour("accent")), channels(colour("faint"))];
  return (share) => `rgb(${good.map((from, at) => Math.round(from + (poor[at] - from) * Math.min(1, 1.6 * share) ** 0.6))})`;
}
