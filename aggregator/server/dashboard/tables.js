/** A task's tables: its latest rounds, evaluations and failures. */

import { byId, html, show, table } from "./dom.js";
import { NONE, bytes, count, decimal, percent, seconds, when } from "./format.js";

/** @import { Column } from "./dom.js" */
/** @import { Evaluation, Failure, Round, TaskStatus } from "./openapi.js" */

const ROWS = 10;
/** A larger confusion matrix is not readable on a page. */
const MOST_CLASSES = 20;

/** @param {number[]} values */
const sum = (values) => values.reduce((total, value) => total + value, 0);

/**
 * Under noise it is an estimate, and unknown until it stands out.
 * @param {Round} round
 */
function diverged({ diverged, precision }) {
  if (precision !== "noised") return count(diverged);
  return diverged ? `about ${count(diverged)}` : NONE;
}

/**
 * Under noise every update is clipped, and nobody counts them.
 * @param {Round} round
 */
function outliers({ outliers, scaled_by, precision }) {
  if (precision === "noised") return NONE;
  return count(outliers) + (scaled_by ? `, mean × ${decimal(scaled_by)}` : "");
}

/** @type {Column<Round>[]} */
const ROUNDS = [
  { title: "Round", cell: ({ round }) => count(round) },
  { title: "Committed", cell: ({ time }) => when(time) },
  { title: "Took", kind: "number", cell: (round) => seconds(sum(Object.values(round.seconds ?? {}))) },
  { title: "Clients", kind: "number", cell: ({ clients }) => count(clients) },
  { title: "Dropped", kind: "number", cell: ({ dropped }) => count(dropped) },
  { title: "Diverged", kind: "number", cell: diverged },
  { title: "Outliers", kind: "number", cell: outliers },
  { title: "Examples", kind: "number", cell: ({ examples }) => count(examples) },
  { title: "Loss", kind: "number", cell: ({ loss }) => decimal(loss) },
  { title: "Accuracy", kind: "number", cell: ({ accuracy }) => percent(accuracy) },
  { title: "Upload", kind: "number", cell: (round) => bytes(round.upload_bytes) },
  { title: "Precision", cell: ({ precision }) => precision },
];

/**
 * Scores are counted in bins, which may leave the area in doubt.
 * @param {Evaluation} evaluation
 */
function area({ auc, auc_error }) {
  if (typeof auc !== "number" || typeof auc_error !== "number") return NONE;
  return [...new Set([Math.max(0, auc - auc_error), auc + auc_error].map(decimal))].join(" to ");
}

/** @type {Column<Evaluation>[]} */
const EVALUATIONS = [
  { title: "Version", cell: ({ version }) => count(version) },
  { title: "Clients", kind: "number", cell: ({ clients }) => count(clients) },
  { title: "Examples", kind: "number", cell: ({ examples }) => count(examples) },
  { title: "Loss", kind: "number", cell: ({ loss }) => decimal(loss) },
  { title: "Accuracy", kind: "number", cell: ({ accuracy }) => percent(accuracy) },
  { title: "AUC", kind: "number", cell: area },
];

/** @type {Column<Failure>[]} */
const FAILURES = [
  { title: "Round", cell: ({ kind, round }) => (kind === "train" ? count(round) : "evaluation") },
  { title: "Failed", cell: ({ time }) => when(time) },
  { title: "Cause", kind: "prose", cell: ({ cause }) => cause },
];

/**
 * A heading and a table of the last rows, newest first; nothing if there are none.
 * @template Row
 * @param {string} title
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 */
function latest(title, columns, rows) {
  return rows.length ? [html("h2", {}, title), table(title, columns, rows.slice(-ROWS).reverse())] : [];
}

/**
 * @param {Evaluation | undefined} evaluation
 * @param {string[]} classes
 */
function confusion(evaluation, classes) {
  const matrix = evaluation?.confusion;
  if (!matrix || matrix.length > MOST_CLASSES) return [];
  const labels = [...matrix.keys()];
  /** @param {number} label */
  const name = (label) => classes[label] ?? String(label);
  /** @type {Column<number>[]} */
  const predicted = labels.map((label) => ({
    title: name(label),
    kind: "number",
    cell: (truth) => html(truth === label ? "b" : "span", {}, count(matrix[truth]?.[label])),
  }));
  const title = `Predictions of version ${count(evaluation.version)}`;
  return [html("h3", {}, title), table(title, [{ title: "True class", cell: name }, ...predicted], labels)];
}

/**
 * @param {TaskStatus} status
 * @param {Round[]} rounds
 */
export function showTables({ task, failures, evaluations = [] }, rounds) {
  show(byId("rounds"), ...latest("Latest rounds", ROUNDS, rounds));
  show(
    byId("evaluations"),
    ...latest("Evaluated by clients", EVALUATIONS, evaluations),
    ...confusion(evaluations.at(-1), task.data?.classes ?? []),
  );
  show(byId("failures"), ...latest("Latest failures", FAILURES.slice(task.statistics ? 1 : 0), failures));
}
