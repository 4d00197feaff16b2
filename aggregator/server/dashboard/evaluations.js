/** What clients have scored, as tables. Under noise, each figure has its standard error. */

import { answer } from "./digits.js";
import { html, latest, table } from "./dom.js";
import { NONE, count, decimal, percent } from "./format.js";

/** @import { Column } from "./dom.js" */
/** @import { Evaluation, TaskStatus } from "./openapi.js" */

/** A larger confusion matrix is not readable on a page. */
const MOST_CLASSES = 20;
/** A share of clipped losses is mentioned once it is this many of its errors. */
const SIGNIFICANT = 3;
const MOST_DECIMALS = 4;
const UNKNOWN = "unknown";

/**
 * @param {number} share
 * @param {number} error
 */
export const percentEstimate = (share, error) => `${answer(100 * share, 100 * error)}%`;

/**
 * With the decimals that the error leaves it, but at least the `fewest`.
 * @param {number} value
 * @param {number} error
 */
function toError(value, error, fewest = 0) {
  const maximumFractionDigits = Math.min(Math.max(fewest, Math.ceil(-Math.log10(error))), MOST_DECIMALS);
  return value.toLocaleString(undefined, { maximumFractionDigits });
}

/**
 * The server then gives the figure's whole range as its error.
 * @param {Evaluation} evaluation
 * @param {"loss" | "accuracy" | "auc"} key
 */
export function isSwamped({ standard_errors, limits }, key) {
  const [low = 0, high = 1] = key === "loss" ? (limits?.loss_range ?? []) : [];
  return (standard_errors?.[key] ?? -Infinity) >= high - low;
}

/**
 * @param {"loss" | "accuracy"} key
 * @param {import("./format.js").Format} exact
 * @param {(value: number, error: number) => string} estimate
 * @returns {(evaluation: Evaluation) => string}
 */
const figure = (key, exact, estimate) => (evaluation) => {
  const [value, error] = [evaluation[key], evaluation.standard_errors?.[key]];
  if (typeof value !== "number" || typeof error !== "number") return exact(value);
  return isSwamped(evaluation, key) ? UNKNOWN : estimate(value, error);
};

/**
 * Scores are counted in bins, which may leave the area in doubt.
 * @param {Evaluation} evaluation
 */
function area(evaluation) {
  const { auc, auc_error, standard_errors } = evaluation;
  if (typeof auc !== "number" || typeof auc_error !== "number") return NONE;
  if (isSwamped(evaluation, "auc")) return UNKNOWN;
  const noise = standard_errors?.auc;
  /** @param {number} value */
  const text = (value) => (noise ? toError(value, noise, 2) : decimal(value));
  const range = [...new Set([Math.max(0, auc - auc_error), Math.min(1, auc + auc_error)].map(text))];
  return range.join(" to ") + (noise ? ` ± ${text(noise)}` : "");
}

/** @param {Evaluation} evaluation */
const examples = ({ examples, standard_errors }) =>
  standard_errors ? answer(examples, standard_errors.examples) : count(examples);

/** @type {Column<Evaluation>[]} */
const COLUMNS = [
  { title: "Version", cell: ({ version }) => count(version) },
  { title: "Clients", kind: "number", cell: ({ clients }) => count(clients) },
  { title: "Examples", kind: "number", cell: examples },
  { title: "Loss", kind: "number", cell: figure("loss", decimal, answer) },
  { title: "Accuracy", kind: "number", cell: figure("accuracy", percent, percentEstimate) },
  { title: "AUC", kind: "number", cell: area },
];

/** @param {Evaluation} evaluation */
function noiseNotes({ version, standard_errors, limits, clipped }) {
  if (!standard_errors || !limits || typeof clipped !== "number") return [];
  const { max_examples, loss_range } = limits;
  const weight = max_examples > 1 ? `at most ${count(max_examples)} examples` : "one example";
  const range = loss_range.map(decimal).join(" to ");
  const bounds = `Each client counts as ${weight}, with its mean loss clipped to the range ${range}.`;
  const share = percentEstimate(clipped, standard_errors.clipped);
  const bias = `In version ${count(version)}, the loss of ${share} of the examples was clipped.`;
  return [
    html("p", { class: "note" }, `± gives the standard deviation that the noise adds. ${bounds}`),
    clipped > SIGNIFICANT * standard_errors.clipped &&
      html("p", { class: "note warning" }, `${bias} Widen `, html("code", {}, "evaluate.loss_range"), "."),
  ];
}

/**
 * @param {Evaluation} evaluation
 * @param {string[]} classes
 */
function confusion({ version, confusion: matrix, standard_errors }, classes) {
  if (!matrix || matrix.length > MOST_CLASSES) return [];
  const [labels, noise] = [[...matrix.keys()], standard_errors?.confusion];
  /** @param {number} label */
  const name = (label) => classes[label] ?? String(label);
  /** @param {number} [weight] */
  const text = (weight = 0) => (noise ? toError(weight, noise) : count(weight));
  /** @type {Column<number>[]} */
  const predicted = labels.map((label) => ({
    title: name(label),
    kind: "number",
    cell: (truth) => html(truth === label ? "b" : "span", {}, text(matrix[truth]?.[label])),
  }));
  const title = `Predictions of version ${count(version)}`;
  return [
    html("h3", {}, noise ? `${title}, each ± ${toError(noise, noise)}` : title),
    table(title, [{ title: "True class", cell: name }, ...predicted], labels),
  ];
}

/** @param {TaskStatus} status */
export function evaluationTables({ task, evaluations = [] }) {
  const [last, noised] = [evaluations.at(-1), evaluations.findLast((each) => each.standard_errors)];
  return [
    ...latest("Evaluated by clients", COLUMNS, evaluations),
    ...(noised ? noiseNotes(noised) : []),
    ...(last ? confusion(last, task.data?.classes ?? []) : []),
  ];
}
