/** A task's tables: its latest rounds, evaluations and failures. */

import { byId, latest, show } from "./dom.js";
import { evaluationTables } from "./evaluations.js";
import { NONE, bytes, count, decimal, percent, seconds, when } from "./format.js";

/** @import { Column } from "./dom.js" */
/** @import { Failure, Round, TaskStatus } from "./openapi.js" */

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
  { title: "Rejected", kind: "number", cell: ({ rejected }) => count(rejected) },
  { title: "Diverged", kind: "number", cell: diverged },
  { title: "Outliers", kind: "number", cell: outliers },
  { title: "Examples", kind: "number", cell: ({ examples }) => count(examples) },
  { title: "Loss", kind: "number", cell: ({ loss }) => decimal(loss) },
  { title: "Accuracy", kind: "number", cell: ({ accuracy }) => percent(accuracy) },
  { title: "Upload", kind: "number", cell: (round) => bytes(round.upload_bytes) },
  { title: "Precision", cell: ({ precision }) => precision },
];

/** @type {Column<Failure>[]} */
const FAILURES = [
  { title: "Round", cell: ({ kind, round }) => (kind === "train" ? count(round) : "evaluation") },
  { title: "Failed", cell: ({ time }) => when(time) },
  { title: "Cause", kind: "prose", cell: ({ cause }) => cause },
];

/**
 * @param {TaskStatus} status
 * @param {Round[]} rounds
 */
export function showTables(status, rounds) {
  const { task, failures } = status;
  // Nobody drops out of a batch, and a cohort has no reports to reject.
  const columns = ROUNDS.filter(({ title }) => title !== (task.helper ? "Dropped" : "Rejected"));
  show(byId("rounds"), ...latest("Latest rounds", columns, rounds));
  show(byId("evaluations"), ...evaluationTables(status));
  show(byId("failures"), ...latest("Latest failures", FAILURES.slice(task.statistics ? 1 : 0), failures));
}
