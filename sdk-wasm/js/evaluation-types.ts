/** The types of federated evaluation's results. */

import type { WindowResults } from "./statistics-types.js";

/** How a call of `client.evaluate` ended. */
export interface EvaluateResult {
  /** Whether this call's counts are in the version's results. */
  counted: boolean;
  /** Why it ended. Later releases may add reasons. */
  reason:
    | "done"
    | "already-evaluated"
    | "max-wait"
    | "unconfirmed"
    | "save-data"
    | "barred"
    | "not-asked"
    | "budget-spent"
    | "cohorts-failed";
  /** The version that it was to score, or 0 if it heard of none. */
  version: number;
}

/**
 * The standard deviation that the noise gives to each figure of an `Evaluation`. An error as wide as
 * the figure's whole range, such as 1 for the accuracy, says that the noise swamps the figure.
 */
export interface StandardErrors {
  examples: number;
  loss: number;
  clipped: number;
  accuracy?: number;
  /** Of each cell. */
  confusion?: number;
  auc?: number;
}

/**
 * How one version did on the held-out data of all the clients that scored it. With
 * `standardErrors`, every figure from `examples` on is an estimate.
 */
export interface Evaluation {
  /** The version that was scored. */
  version: number;
  /** The cohorts or batches that are added up. */
  cohorts: number;
  /** The clients in their sums. */
  clients: number;
  /** Those clients' rows. Under noise, each client has at most `limits.maxExamples`. */
  examples: number;
  /** The task's loss, as the weighted mean over all labels. */
  loss: number;
  /** From 0 to 1. Absent where the loss has no classes. */
  accuracy?: number;
  /** `confusion[label][prediction]`, for up to 100 classes. */
  confusion?: number[][];
  /** The area under the ROC curve. With more than two classes, the mean of `classAuc`. */
  auc?: number;
  /** How far the histograms' bins can have moved `auc`, apart from any noise. */
  aucError?: number;
  /** For each class against the rest, or null if no label or every label was of that class. */
  classAuc?: (number | null)[];
  /** Present only under noise, like the next two. */
  standardErrors?: StandardErrors;
  /** The most rows that a client counts as, and what each client's mean loss is clipped to. */
  limits?: { maxExamples: number; lossRange: [number, number] };
  /** The share of the examples whose client's mean loss was clipped, which biases `loss`. */
  clipped?: number;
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
  /** With a helper: the reports that the open batch has, and how many close it. */
  batch?: { reports: number; needed: number };
  /** With a helper: whether it answers the aggregator. Stored reports wait while it does not. */
  helper?: "ready" | "away" | "refusing";
  /** Of the 20 highest versions that have results, lowest first. Present only with `evaluate.public`. */
  evaluations?: Evaluation[];
  /** Of up to 20 of the latest windows that have results, oldest first. Only with `statistics.public`. */
  statistics?: WindowResults[];
}
