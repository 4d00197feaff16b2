/** Which charts a task has, and what goes into each. */

import { Chart } from "./chart.js";
import { answer } from "./digits.js";
import { byId } from "./dom.js";
import { isSwamped, percentEstimate } from "./evaluations.js";
import { count, decimal, percent, seconds } from "./format.js";
import { isTrained } from "./history.js";

/** @import { Series } from "./chart.js" */
/** @import { Evaluation, Round, Version } from "./openapi.js" */
/** @typedef {import("./chart.js").Options & { series: Series[] }} Curves */

const SHARES = { tickformat: ".4~%", autorangeoptions: { clipmin: -0.01, clipmax: 1.02 } };

/**
 * @template {{ version: number }} Row
 * @param {string} name
 * @param {Row[]} rows
 * @param {(row: Row) => number | null | undefined} read
 * @returns {Series}
 */
function series(name, rows, read) {
  const points = new Map();
  for (const row of rows) {
    const value = read(row);
    if (typeof value === "number") points.set(row.version, value);
  }
  return { name, points };
}

/**
 * One series for each key that any row has.
 * @template {{ version: number }} Row
 * @param {Row[]} rows
 * @param {(row: Row) => Record<string, number> | undefined} read
 */
function seriesByKey(rows, read) {
  const keys = new Set(rows.flatMap((row) => Object.keys(read(row) ?? {})));
  return [...keys].map((key) => series(key, rows, (row) => read(row)?.[key]));
}

/**
 * Leaves out the figures that noise swamps.
 * @param {Evaluation[]} evaluations
 * @param {"loss" | "accuracy"} key
 * @returns {Series}
 */
function evaluated(evaluations, key) {
  const known = evaluations.filter((evaluation) => !isSwamped(evaluation, key));
  const errors = series("", known, ({ standard_errors }) => standard_errors?.[key]).points;
  return { ...series("evaluated by clients", known, (evaluation) => evaluation[key]), errors };
}

/**
 * @param {Round[]} rounds
 * @param {Version[]} versions
 * @param {Evaluation[]} evaluations
 * @param {boolean} hasHelper
 * @returns {Curves[]}
 */
function curves(rounds, versions, evaluations, hasHelper) {
  const trained = versions.filter(isTrained);
  const pushed = versions.filter((version) => !isTrained(version));
  const byVersion = new Map(evaluations.map((evaluation) => [evaluation.version, evaluation]));
  const ofRun = versions.flatMap(({ version }) => byVersion.get(version) ?? []);
  /** @param {"loss" | "accuracy"} key */
  const learning = (key) => [
    series("training", rounds, (round) => round[key]),
    series("test set", trained, (version) => version[`test_${key}`]),
    series("test set, after a push", pushed, (version) => version[`test_${key}`]),
    evaluated(ofRun, key),
  ];
  // A batch has none of a cohort's steps, but earlier rounds of the run may have been cohorts.
  const applies = (/** @type {Series} */ { points }) => !hasHelper || [...points.values()].some(Boolean);
  const dropouts = seriesByKey(rounds, (round) => ({ ...round.dropped_by_step })).filter(applies);
  const phases = seriesByKey(rounds, (round) => ({ ...round.seconds }))
    .filter(applies)
    .map((phase) => (hasHelper && phase.name === "unmask" ? { ...phase, name: "release" } : phase));
  const clients = [
    series("counted", rounds, (round) => round.clients),
    ...(hasHelper ? [series("rejected", rounds, (round) => round.rejected)] : []),
    ...dropouts.map(({ name, points }) => ({ name: `left at ${name}`, points })),
  ];
  return [
    { title: "Loss", format: decimal, estimate: answer, series: learning("loss") },
    {
      title: "Accuracy",
      format: percent,
      estimate: percentEstimate,
      axis: SHARES,
      series: learning("accuracy"),
    },
    {
      title: hasHelper ? "Reports" : "Clients and dropouts",
      format: count,
      stacked: true,
      axis: { nticks: 4 },
      series: clients,
    },
    { title: "Time by phase", format: seconds, stacked: true, axis: { ticksuffix: " s" }, series: phases },
    { title: "Privacy spent", format: decimal, series: [series("ε", rounds, (round) => round.epsilon)] },
    ...seriesByKey(versions, (version) => version.metrics).map((metric) => ({
      title: `Trainer: ${metric.name}`,
      format: decimal,
      series: [metric],
    })),
  ];
}

/** @type {Map<string, Chart>} By title. A chart outlives a poll, and keeps its cursor and the focus. */
let charts = new Map();

/**
 * @param {Round[]} rounds
 * @param {Version[]} versions
 * @param {Evaluation[]} evaluations
 * @param {boolean} hasHelper
 */
export function showCurves(rounds, versions, evaluations, hasHelper) {
  const last = rounds.at(-1)?.round ?? 0;
  const first = Math.max(0, last + 1 - Number(/** @type {HTMLSelectElement} */ (byId("span")).value));
  const wanted = curves(rounds, versions, evaluations, hasHelper).filter(({ series }) =>
    series.some(({ points }) => points.size),
  );
  const before = charts;
  charts = new Map(wanted.map((each) => [each.title, before.get(each.title) ?? new Chart(each)]));
  for (const [title, chart] of before) if (!charts.has(title)) chart.close();
  if (String([...charts.keys()]) !== String([...before.keys()])) {
    byId("charts").replaceChildren(...[...charts.values()].map((chart) => chart.element));
  }
  for (const { title, series } of wanted) {
    // A round may be followed by many pushes. Each has a step of its own in the charts that it has a figure for.
    const steps = versions.filter(
      (each) =>
        each.round >= first && (isTrained(each) || series.some(({ points }) => points.has(each.version))),
    );
    charts.get(title)?.set(series, steps);
  }
}
