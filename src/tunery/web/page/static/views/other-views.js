// Gathers the parts of a sweep's page that load after its overview.
export { comparisonView } from "./comparison.js";
export { conclusionsView } from "./conclusions.js";
export { curvesView } from "./curves-view.js";
export { parametersView } from "./parameters.js";
export { populationView } from "./population.js";
export { steering } from "./steering.js";
export { timelineView } from "./timeline.js";
export { trialPanel } from "./trial.js";
export { trialsView } from "./trials.js";
