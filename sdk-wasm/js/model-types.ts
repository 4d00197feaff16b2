/** The types of a model and of its data. */

/** Where a model computes. */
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

/** Examples as the model takes them. The task's `[data]` is not applied. */
export interface ArrayData {
  /** The number of rows follows from the shape of the model's input. */
  x: Inputs;
  /** Class indexes, one a row or a token, or targets. A loss that the graph computes needs none. */
  y?: Values | undefined;
  /** Each row's weight in its batch's loss. Default: 1. */
  weight?: Values | undefined;
}

/** A table with a header, read as the task's `[data]` says. */
export interface CsvData {
  /** A File or Blob, bytes, or the text itself. At most 256 MiB. */
  csv: Blob | Uint8Array | ArrayBuffer | string;
  /** The character between cells. Default: the task's, else the one that the file shows. */
  delimiter?: "," | ";" | "\t" | "|" | undefined;
  /** The decimal mark. Default: the task's, else the one that the file shows. */
  decimal?: "." | "," | undefined;
  /** Of bytes without a byte-order mark, such as `"windows-1252"`. Default: the task's, else UTF-8. */
  encoding?: string | undefined;
}

/** Records, read as the task's `[data]` says. */
export interface RowsData {
  /** Keyed by column. A cell is a number, a string, a boolean, or null or undefined if missing. */
  rows: readonly object[];
}

/** An instance of a browser's class, in a project that has the DOM's types. */
type Dom<Name extends string> = typeof globalThis extends Record<Name, { prototype: infer T }> ? T : never;

/** A decoded image, such as an ImageData. It is the only kind that Node takes. */
export interface Pixels {
  /** In pixels. */
  width: number;
  /** In pixels. */
  height: number;
  /** Row by row, with 1 (grey), 3 (RGB) or 4 (RGBA) bytes a pixel. */
  data: Uint8Array | Uint8ClampedArray;
}

/** An image of any size. A Blob or File may have any format that the browser decodes. */
export type ImageSource =
  | Blob
  | Pixels
  | Dom<"HTMLCanvasElement">
  | Dom<"HTMLImageElement">
  | Dom<"HTMLVideoElement">
  | Dom<"ImageBitmap">
  | Dom<"OffscreenCanvas">;

/** Images, resized to the model's input and scaled as the task's `[data]` says. */
export interface ImagesData {
  /** An array, or a FileList. */
  images: ArrayLike<ImageSource>;
  /** For each image, the name of its class or a number. Prediction needs none. */
  y?: readonly (string | number)[] | Values | undefined;
}

/** Training examples. */
export type Data = ArrayData | CsvData | RowsData | ImagesData;

/** The options of `loadModel`. */
export interface LoadOptions {
  /** A back end that is asked for by name is used, or the call fails. Default: `"auto"`. */
  backend?: Backend | "auto" | undefined;
}

/** Comes about ten times a second while a model trains. */
export interface TrainingProgress {
  /** Training on this device. */
  phase: "training";
  /** The steps done so far. */
  step: number;
  /** The steps in all. */
  steps: number;
  /** The rows in the steps so far, over all epochs. */
  examples: number;
  /** The mean speed since step 0, at which it is 0. */
  examplesPerSecond: number;
  /** Where the steps run. */
  backend: Backend;
}

/**
 * The options of `model.fit`: the keys of a task file's `[train]`, and three more. For a task's model, the
 * task's values take the place of the defaults below.
 */
export interface FitOptions {
  /** On logits or probabilities, or an output that the graph computes as the loss. Default: `"cross-entropy"`. */
  loss?:
    | "cross-entropy"
    | "binary-cross-entropy"
    | "mse"
    | "mae"
    | "hinge"
    | {
        /** The output's ONNX name. */
        output: string;
      }
    | undefined;
  /** The output that a named loss scores. Default: the first. */
  output?: string | undefined;
  /** A label that cross-entropy skips, such as padding. Default: -100. */
  ignoreLabel?: number | undefined;
  /** Its state starts afresh in each call. Default: `"sgd"`. */
  optimizer?: "sgd" | "momentum" | "adam" | "adamw" | undefined;
  /** For the `"momentum"` optimizer. Default: 0.9. */
  momentum?: number | undefined;
  /** Default: 0.01 for `"adamw"`, and else 0. */
  weightDecay?: number | undefined;
  /** Scales each step's gradients down to this L2 norm. */
  maxGradNorm?: number | undefined;
  /** Adds this ⁄ 2 × the squared distance from the weights that the call began with to the loss. Default: 0. */
  proximal?: number | undefined;
  /** Parameters to leave as they are: names, prefixes up to a dot, or patterns with `*`. */
  freeze?: readonly string[] | undefined;
  /** The opposite of `freeze`: only these parameters train. Default: all. */
  trainable?: readonly string[] | undefined;
  /** Default: 0.01. */
  learningRate?: number | undefined;
  /** Passes over the data. Default: 1. */
  epochs?: number | undefined;
  /** Default: 32. The last batch may be short. */
  batchSize?: number | undefined;
  /** Whether each epoch takes the rows in a new order. Default: true. */
  shuffle?: boolean | undefined;
  /** Ends training after this many steps, however much data there is. `Infinity` or `epochs` lifts the task's limit. */
  maxSteps?: number | undefined;
  /** Fixes the shuffled order and the dropout. */
  seed?: number | undefined;
  /** Stops the call, which rejects with the code `aborted`. The steps so far stay applied. */
  signal?: AbortSignal | undefined;
  /** Hears the steps. If it throws, the call stops and rejects with the code `callback`. */
  onProgress?: ((progress: TrainingProgress) => void) | undefined;
}

/** What a call of `model.fit` did. */
export interface FitResult {
  /** The optimizer's steps. */
  steps: number;
  /** The distinct rows that it trained on. */
  examples: number;
  /** The rows that were left out, as the task's `[data]` says. */
  skipped: number;
  /** The missing cells that got the task's `fill`. */
  filled: number;
  /** The words that became the other category, under `unlisted = "other"`. */
  unlisted: number;
  /** The mean over the rows of all steps. */
  loss: number;
  /** The share of those rows that were classified right. Undefined if the loss has no classes. */
  accuracy: number | undefined;
}

/** The options of `model.predict`. */
export interface PredictOptions {
  /** The output's ONNX name. Default: the first. */
  output?: string | undefined;
}

/** An input or output of a model. */
export interface Port {
  /** Its ONNX name. */
  name: string;
  /** Of one row, so without the batch axis. */
  shape: number[];
}

/** A model on this device. Its calls run one after another. */
export interface Model {
  /** Becomes `"cpu"` if the GPU fails or computes wrongly. */
  readonly backend: Backend;
  /** What the graph takes. */
  readonly inputs: readonly Port[];
  /** What the graph gives. */
  readonly outputs: readonly Port[];
  /** The version of the task that it came from, also by way of a pulled or exported file. */
  readonly version: number | undefined;
  /** That task's `data.classes`, in the order of the model's outputs. */
  readonly classes: readonly string[] | undefined;
  /** Trains on this device alone. Nothing is sent. */
  fit(data: Data, options?: FitOptions): Promise<FitResult>;
  /** Gives one output for every row, row-major, as the graph gives it. */
  predict(x: Inputs | CsvData | RowsData | ImagesData, options?: PredictOptions): Promise<Float32Array>;
  /** The parameters, by ONNX name. */
  weights(): Promise<Record<string, Float32Array>>;
  /** An ONNX file of the model as it is now, with the task's `[data]`, `[train]` and version for `loadModel`. */
  export(): Promise<Uint8Array<ArrayBuffer>>;
  /** Frees the model's memory, once the calls made so far have finished. */
  dispose(): void;
}
