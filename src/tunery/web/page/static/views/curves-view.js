// Shows the curves of the trials that pass the filter.
import { h } from "../dom.js";
import { onChange } from "../tasks.js";
import { curveSettings, curvesCard, sampleOfCurves } from "./curves.js";
import { filterBar } from "./filter-bar.js";

export function curvesView(sweep) {
  const filters = filterBar(sweep);
  const curves = curvesCard(sweep, () => sampleOfCurves(sweep, sweep.filter.kept));
  const draw = onChange(curves.update);
  return {
    element: h(".view", filters.element, curves.element),
    update() {
      draw(sweep.filter.update(), curveSettings());
      filters.update(sweep.filter.isOn);
    },
  };
}
