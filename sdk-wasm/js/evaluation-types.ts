/** The types of federated evaluation's results. */

import type { WindowResults } from "./statistics-types.js";

/** How a call of `client.evaluate` ended. */
export interface EvaluateResult {
  /** Whether this call's counts are in the version's results. */
  counted: boolean;
  /** Why it ended. Later releases may add reasons. */
  reason: "done" | "already-evaluated" | "max-wait" | "unconfirmed" | "save-data" | "barred";
  /** The version that it was to score, or 0 if it heard of none. */
  version: number;
}

/** How one version did on the held-out data of all the clients that scored it. */
export interface Evaluation {
  /** The version that was scored. */
  version: number;
  /** The cohorts that are added up. */
  cohorts: number;
  /** The clients in their sums. */
  clients: number;
  /** Those clients' rows. */
  examples: number;
  /** The task's loss, as the weighted mean over all labels. */
  loss: number;
  /** From 0 to 1. Absent where the loss has no classes. */
  accuracy?: number;
  /** `confusion[label][prediction]`, for up to 100 classes. */
  confusion?: number[][];
  /** The area under the ROC curve. With more than two classes, the mean of `classAuc`. */
  auc?: number;
  /** The exact AUC is at most this far from `auc`, which comes from histograms. */
  aucError?: number;
  /** For each class against the rest, or null if no label or every label was of that class. */
  classAuc?: (number | null)[];
}

/** What `client.status` gives. */
export interface Status {
  /** Later releases may add states. */
  state: "running" | "paused" | "ended";
  /** The rounds that have been committed. */
  round: number;
  /** The latest version. */
  version: number;
  /** The version that `client.model` gives, if one is published. */
  published?: number;
  /** Of the 20 highest versions that have results, lowest first. Present only with `evaluate.public`. */
  evaluations?: Evaluation[];
  /** Of up to 20 of the latest windows that have results, oldest first. Only with `statistics.public`. */
  statistics?: WindowResults[];
}
