/** The types of a task's statistics. */

/**
 * What `client.report` takes: objects with a key for each column. A value is a number, a bigint, a boolean
 * or a string, or an array or a typed array of them. Null, undefined, NaN and "" are missing.
 */
export type ReportRecords = readonly object[] | { rows: readonly object[] };

/** How a call of `client.report` ended. */
export interface ReportResult {
  /** Whether this call's records are in the window's results. */
  counted: boolean;
  /** Why it ended. Later releases may add reasons. */
  reason:
    | "done"
    | "already-reported"
    | "paused"
    | "budget-spent"
    | "cohorts-failed"
    | "window-closed"
    | "barred"
    | "max-wait"
    | "unconfirmed"
    | "save-data";
  /** The window that it counted in, or was to. It is 0 in a task without windows, and if the server named none. */
  window: number;
}

/** What a field's operators give. An answer is absent if it was not asked for, or there is none. */
export interface FieldSummary {
  /** How many values there were. */
  count?: number;
  /** The values added up. */
  sum?: number;
  /** A sum of integers beyond 2^53, where `sum` is rounded, as text that `BigInt` takes. */
  digits?: string;
  /** The arithmetic mean. */
  mean?: number;
  /** The mean squared distance from the mean. */
  variance?: number;
  /** Absent if it is beyond the range of a float. */
  product?: number;
  /** The natural logarithm of the product's magnitude. */
  logarithm?: number;
  /** No value is less, and one is within `resolution` of it. */
  minimum?: number;
  /** No value is greater, and one is within `resolution` of it. */
  maximum?: number;
  /** By their shares, as in `quantiles[0.5]`. */
  quantiles?: Record<string, number>;
  /** The count of each bin. */
  histogram?: number[];
  /** Where each bin begins, and the last one ends. They stand once, with the whole field. */
  edges?: number[];
  /** How far a minimum, a maximum or a quantile can be off. It stands with the whole field. */
  resolution?: number;
  /**
   * How far each answer that is not exact may be off, by its name or its quantile's share: a bound, or under
   * `[privacy]` the noise's standard deviation if that is larger.
   */
  errors?: Record<string, number>;
  /** The most frequent strings first. */
  frequent?: {
    /** The string. */
    text: string;
    /** How often it occurred. */
    count: number;
    /** How many clients had it. */
    clients: number;
  }[];
  /** An array has its answers here, element by element. */
  elements?: FieldSummary[];
  /** The same for each declared key. */
  by?: Record<string, FieldSummary>;
}

/** What the clients of one window have reported so far. */
export interface WindowResults {
  /** From 1. Restarting the task begins the next. */
  run: number;
  /** Counted from 1970. It is 0 in a task without windows. */
  window: number;
  /** When the window began, in RFC 3339. */
  start?: string;
  /** When it ends. */
  end?: string;
  /** When its last cohort was added. */
  updated: string;
  /** The cohorts that are added up. */
  cohorts: number;
  /** The clients in their sums. */
  clients: number;
  /** Under differential privacy, the standard deviation of the noise in one count. */
  noise?: number;
  /** Why the counts of frequent strings may be too low. */
  warning?: string;
  /** By their names in the task file. */
  fields: Record<string, FieldSummary>;
}
