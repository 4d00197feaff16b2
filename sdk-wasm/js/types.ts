/** The types of a client. */

import type { EvaluateResult, Status } from "./evaluation-types.js";
import type { Data, LoadOptions, Model, TrainingProgress } from "./model-types.js";
import type { ReportRecords, ReportResult } from "./statistics-types.js";

export type { ErrorCode } from "./error.js";
export type * from "./evaluation-types.js";
export type * from "./model-types.js";
export type * from "./statistics-types.js";

/**
 * The weakest task and cohort that a client will join, whatever the server asks. A server is local if its
 * host is `localhost`, in 127.0.0.0/8, or `[::1]`.
 */
export interface Policy {
  /** The fewest clients in a sum with this one's update, in a batch or after a cohort's dropouts. Default: 20, or 3 if local. */
  minClients?: number | undefined;
  /** The share of a cohort that may collude with the server, to no avail. Default: 0.05. */
  minCollusion?: number | undefined;
  /**
   * Requires differential privacy, with at most this epsilon over all participations in a task.
   * Default: 10, or no requirement with a local server or `allowExact`.
   */
  maxEpsilon?: number | undefined;
  /** Epsilon is worked out at this delta, or the task's if less. Default: 1e-5. */
  maxDelta?: number | undefined;
  /**
   * Contributes to sums without noise, evaluations among them, or with the server's own. A stated
   * `maxEpsilon` still holds. Default: false.
   */
  allowExact?: boolean | undefined;
  /** Accepts noise from the server, or from a helper that is not pinned, which nobody can check. Default: false. */
  allowCentral?: boolean | undefined;
  /** Allows `http://` for a server that is not local, as on a private network. Default: false. */
  allowHttp?: boolean | undefined;
  /** Accepts a task of frequent strings, whose server sees every string of a cohort. Default: false. */
  allowStrings?: boolean | undefined;
  /**
   * Trains a task that has embedding tables. The server learns the keys that a cohort touched, and a row
   * that only this client touched is this client's update. Default: false.
   */
  allowTables?: boolean | undefined;
  /** Fetches only the shards of a table that the data needs, which the server sees. Default: false. */
  allowShardFetch?: boolean | undefined;
}

/** The options of `connect`. */
export interface ConnectOptions extends LoadOptions {
  /** Sent as a bearer token. A page calls a function at once, Node at first use, and both again after a 401 or a failure. */
  token?: string | (() => string | Promise<string>) | undefined;
  /**
   * The key of the helper that this client trusts to add the noise, or several while one replaces another.
   * The client then refuses any other helper, and tasks that have none.
   */
  helper?: string | readonly string[] | undefined;
  /** The weakest sum to join, which the client checks itself. */
  policy?: Policy | undefined;
  /** Keeps apart what an app's users store and train on one device. Default: the token's subject. */
  account?: string | undefined;
  /**
   * Whether, of a browser profile's clients with this server and account, only one at a time
   * trains a task. Default: true. In Node each client is one of its own.
   */
  exclusive?: boolean | undefined;
  /**
   * In Node, a folder for what a page keeps in IndexedDB and must not lose, such as a task's local
   * parameters and the privacy spent. Default: the platform's state folder, or with a local server,
   * memory. Pages ignore it.
   */
  stateDir?: string | undefined;
  /** The most that a browser stores of embedding tables, over all versions. Default: 128 MiB. */
  tableCacheBytes?: number | undefined;
}

/** The start of a client's update, and of what the server receives in its place. */
export interface Preview {
  /** The new weights minus the old. It reveals the user's data: show it, and never log it. */
  update: number[];
  /** As many unsigned 32-bit words from the start of the masked vector that is sent. */
  masked: number[];
}

/** Where a client is in a round. Later releases may add phases. */
export type Progress =
  | {
      /** Waiting for leave to go on. */
      phase: "held";
      /**
       * `mayTrain` said no, another client of this profile trains the task, this device is in the open round or
       * batch already, the server is busy, or the task is paused.
       */
      cause: "app" | "other-tab" | "last-round" | "server" | "paused";
    }
  | {
      /** Requests fail and are being retried. The former phase is reported again afterwards. */
      phase: "offline";
      /** Why, as a sentence. */
      cause: string;
    }
  | {
      /** Asking for a place in a round. */
      phase: "queued";
    }
  | {
      /** Getting the model, and the first time reading the data. */
      phase: "downloading";
      /** The version to train. */
      version: number;
    }
  | TrainingProgress
  | {
      /** Scoring the model, in `client.evaluate`. */
      phase: "evaluating";
      /** The rows that are scored so far. */
      examples: number;
      /** All of the rows. */
      total: number;
    }
  | {
      /** Trained, and waiting for the cohort to fill. */
      phase: "waiting";
      /** The clients that are in the cohort. */
      joined: number;
      /** How many seal it. */
      needed: number;
    }
  | {
      /** In secure aggregation: exchanging secret shares and masking, or helping to unmask the sum. */
      phase: "sharing" | "unmasking";
    }
  | {
      /** Sending the masked update. */
      phase: "uploading";
      /** Present only with the `preview` option. */
      preview?: Preview;
    }
  | {
      /** This client's update has counted. */
      phase: "committed";
      /** The version that holds it. */
      version: number;
      /** The committed rounds of this call so far. */
      rounds: number;
    }
  | {
      /** In a task with a helper, the server has stored the upload, and the visitor may leave. */
      phase: "uploaded";
      /** The version that was trained or scored, or the window that was reported in. */
      version: number;
      /** The stored uploads of this call so far. */
      rounds: number;
    }
  | {
      /** The data had rows that the task's `[data]` says to skip. */
      phase: "skipped";
      /** How many. */
      rows: number;
    }
  | {
      /** The data had cells that the task's `[data]` says to replace. */
      phase: "replaced";
      /** The missing cells that got the task's `fill`. */
      filled: number;
      /** The words that became the other category, under `unlisted = "other"`. */
      unlisted: number;
    }
  | {
      /**
       * Training failed in a task with `[privacy]`. The client goes on with zeros, so that the server
       * cannot tell, and the call rejects when it ends. Stopping it sooner would tell the server.
       */
      phase: "failed";
      /** Why, as a sentence. */
      cause: string;
    }
  | {
      /** The round went on without this client, which now tries the next. */
      phase: "missed";
      /** Why, as a sentence. */
      cause: string;
    };

/** The options of `client.train`. */
export interface TrainOptions {
  /**
   * How many committed rounds to contribute to, or with a helper, how many batches. With "all", the call waits
   * through a pause. Default: 1.
   */
  rounds?: number | "all" | undefined;
  /**
   * The longest wait in milliseconds, per contribution, for leave, a place, others or the server. Work
   * that misses its round counts as waiting.
   */
  maxWait?: number | undefined;
  /** Must be the task's `data.schema`, if it has one. */
  schema?: string | undefined;
  /** Stops the call, which rejects with the code `aborted`. An upload that it cuts off is not sent again. */
  signal?: AbortSignal | undefined;
  /** Hears each phase. If it throws, the call stops and rejects with the code `callback`. */
  onProgress?: ((progress: Progress) => void) | undefined;
  /**
   * May the client train now? Asked before each round, and twice a second until its cohort is sealed or it uploads.
   * While the answer is no, the client gives up its place and waits in the phase `held`.
   */
  mayTrain?: (() => boolean | Promise<boolean>) | undefined;
  /** Trains even if the user has turned on the browser's Save-Data. Default: false. */
  ignoreSaveData?: boolean | undefined;
  /** How many values, up to 65,536, the `uploading` phase shows of the update and the masked vector. */
  preview?: number | undefined;
}

/** How a call of `client.train` ended. */
export interface TrainResult {
  /** The committed rounds that hold an update from this call, or with a helper, the uploads that are stored. */
  rounds: number;
  /** Why it ended. Later releases may add reasons. */
  reason:
    | "done"
    | "task-ended"
    | "paused"
    | "max-wait"
    | "unconfirmed"
    | "save-data"
    | "budget-spent"
    | "cohorts-failed"
    | "already-reported"
    | "barred";
  /** The newest version of the model that the call heard of, or 0 if it heard of none. */
  version: number;
}

/** The options of `client.evaluate`. */
export interface EvaluateOptions extends Omit<TrainOptions, "rounds" | "preview"> {
  /** Default: the published version, else the latest, or one that others began to score moments ago. */
  version?: number | undefined;
}

/** The options of `client.report`. */
export type ReportOptions = Omit<TrainOptions, "rounds" | "preview">;

/** The options of `client.model`. */
export interface ModelOptions {
  /** Default: the one that is published for the schema, or else its latest that has been trained. */
  version?: number | undefined;
  /** The `data.schema` that this page's data has. It then never gets a model of another. */
  schema?: string | undefined;
}

/** A client of one aggregator. */
export interface Client {
  /**
   * Trains the task's model on `data` and contributes the masked update, round after round.
   * A `data` function is called once, when the client is first admitted.
   */
  train(
    task: string,
    data: Data | (() => Data | Promise<Data>),
    options?: TrainOptions,
  ): Promise<TrainResult>;
  /**
   * Scores a version of the task's model on held-out `data`, and contributes the masked counts.
   * A client counts once for each version.
   */
  evaluate(
    task: string,
    data: Data | (() => Data | Promise<Data>),
    options?: EvaluateOptions,
  ): Promise<EvaluateResult>;
  /**
   * Contributes the masked totals of `records` to a task's statistics. A client counts once in each window.
   * A `records` function is called once, when the client is admitted and has not counted.
   */
  report(
    task: string,
    records: ReportRecords | (() => ReportRecords | Promise<ReportRecords>),
    options?: ReportOptions,
  ): Promise<ReportResult>;
  /** Gives the task's state, and its evaluations or statistics if the task makes them public. */
  status(task: string): Promise<Status>;
  /** Gives a version of the task's model. A browser caches it, and falls back on that offline. */
  model(task: string, options?: ModelOptions): Promise<Model>;
  /** Stores a model in the browser as it is now, such as after `fit`, in place of any of that name. */
  keep(name: string, model: Model): Promise<void>;
  /** Loads the model that was kept under that name, if there is one. It needs no network. */
  kept(name: string): Promise<Model | undefined>;
  /** Removes the model that was kept under that name, if there is one. */
  discard(name: string): Promise<void>;
  /** Erases the models and the unsent uploads of this server and account. It also works after `close`. */
  forget(): Promise<void>;
  /** Stops all training, evaluation and reports, which reject with the code `closed`. Models stay usable. */
  close(): void;
}
