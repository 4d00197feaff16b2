/** The types of the public API. */

export type Backend = "webgpu" | "cpu";

/** A flat, row-major array. The SDK copies it, and never changes it. */
export type Values =
  | Float32Array
  | Float64Array
  | Int8Array
  | Int16Array
  | Int32Array
  | Uint8Array
  | Uint8ClampedArray
  | Uint16Array
  | Uint32Array
  | BigInt64Array
  | readonly number[];

/** One array for a model with one input, or an array for each input by its ONNX name. */
export type Inputs = Values | Readonly<Record<string, Values>>;

/** Training examples. The number of rows follows from the shape of the model's input. */
export interface Data {
  x: Inputs;
  /** Class indexes, one a row or a token, or targets. A loss that the graph computes needs none. */
  y?: Values;
  /** Each row's weight in its batch's loss. Default: 1. */
  weight?: Values;
}

/** The weakest cohort that a client will join, whatever the server asks. */
export interface Policy {
  /** The fewest clients in a sum with this one's update, after dropouts. Default and least: 3. */
  minClients?: number;
  /** The share of a cohort that may collude with the server, to no avail. Default: 0.05. */
  minCollusion?: number;
}

export interface LoadOptions {
  /** A back end that is asked for by name is used, or the call fails. Default: `"auto"`. */
  backend?: Backend | "auto";
}

export interface ConnectOptions extends LoadOptions {
  /** Sent as a bearer token. A function is called at first use, and again after a 401. */
  token?: string | (() => string | Promise<string>);
  policy?: Policy;
  /** Keeps the stored data of an app's users apart. This release stores nothing. */
  account?: string;
}

export interface TrainingProgress {
  phase: "training";
  step: number;
  steps: number;
  backend: Backend;
}

/** Where a client is in a round. Later releases may add phases. */
export type Progress =
  | { phase: "queued" }
  | { phase: "downloading"; version: number }
  | TrainingProgress
  | { phase: "waiting"; joined: number; needed: number }
  | { phase: "sharing" | "uploading" | "unmasking" }
  | { phase: "committed"; version: number; rounds: number }
  | { phase: "missed"; cause: string };

export interface TrainOptions {
  /** How many committed rounds to contribute to. Default: 1. */
  rounds?: number | "all";
  /** The longest wait in milliseconds, per contribution, for a place, for others or for the server. */
  maxWait?: number;
  /** Must be the task's `data.schema`, if it has one. */
  schema?: string;
  /** Stops the call, which rejects with the code `aborted`. */
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
}

export interface TrainResult {
  /** The committed rounds that hold an update from this call. */
  rounds: number;
  /** An open set. */
  reason: "done" | "task-ended" | "max-wait" | "unconfirmed" | (string & {});
  /** The newest version of the model that the client heard of. */
  version: number;
}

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
  /** Downloads a version of the task's model. Default: the latest. */
  model(task: string, options?: { version?: number }): Promise<Model>;
  /** Stops all training, which rejects with the code `closed`. Models stay usable. */
  close(): void;
}

export interface FitOptions {
  /** On logits, or an output that the graph computes as the loss. Default: `"cross-entropy"`. */
  loss?: "cross-entropy" | "binary-cross-entropy" | "mse" | "mae" | "hinge" | { output: string };
  /** The output that a named loss scores. Default: the first. */
  output?: string;
  /** A label that cross-entropy skips, such as padding. Default: -100. */
  ignoreLabel?: number;
  /** Its state starts afresh in each call. Default: `"sgd"`. */
  optimizer?: "sgd" | "momentum" | "adam" | "adamw";
  /** For the `"momentum"` optimizer. Default: 0.9. */
  momentum?: number;
  /** Default: 0.01 for `"adamw"`, and else 0. */
  weightDecay?: number;
  /** Scales each step's gradients down to this L2 norm. */
  maxGradNorm?: number;
  /** Parameters to leave as they are: names, prefixes up to a dot, or patterns with `*`. */
  freeze?: readonly string[];
  /** Default: 0.01. */
  learningRate?: number;
  /** Default: 1. */
  epochs?: number;
  /** Default: 32. The last batch may be short. */
  batchSize?: number;
  /** Default: true. */
  shuffle?: boolean;
  maxSteps?: number;
  /** Fixes the shuffled order and the dropout. */
  seed?: number;
  /** Stops the call, which rejects with the code `aborted`. The steps so far stay applied. */
  signal?: AbortSignal;
  onProgress?: (progress: TrainingProgress) => void;
}

export interface FitResult {
  steps: number;
  examples: number;
  /** Means over the rows of all steps. */
  loss: number;
  /** Undefined if the loss has no classes. */
  accuracy: number | undefined;
}

/** An input or output of a model. */
export interface Port {
  name: string;
  /** Of one row, so without the batch axis. */
  shape: number[];
}

/** A model on this device. Its calls run one after another. */
export interface Model {
  /** Becomes `"cpu"` if the GPU is lost. */
  readonly backend: Backend;
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** The task's version and `data.classes`, for a model that came from a server. */
  readonly version: number | undefined;
  readonly classes: readonly string[] | undefined;
  /** Trains on this device alone. Nothing is sent. */
  fit(data: Data, options?: FitOptions): Promise<FitResult>;
  /** Row-major, as the graph gives it. Default: the first output. */
  predict(x: Inputs, options?: { output?: string }): Promise<Float32Array>;
  /** The parameters, by ONNX name. */
  weights(): Promise<Record<string, Float32Array>>;
  /** Frees the model's memory, once the calls made so far have finished. */
  dispose(): void;
}
