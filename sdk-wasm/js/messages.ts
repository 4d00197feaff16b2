/** What passes between the caller's thread (`service-proxy.ts`) and the one with the wasm (`service.ts`). */

import type { EligibilityRules } from "./eligibility.js";
import type { DeviceState } from "./device-state.js";
import type { Backend, FitResult, LoadOptions, Model, Policy, Progress, TrainResult } from "./types.js";

export type ModelDescription = Pick<Model, "inputs" | "outputs" | "version" | "classes">;

export interface LoadedModel {
  handle: number;
  description: ModelDescription;
  backend: Backend;
}

/** Any call may have moved its model to the CPU. */
export interface Served<T> {
  value: T;
  backend: Backend;
}

/** A model as it is kept on the device. */
export interface ModelParts {
  /** The ONNX file without the values that are trained. */
  graph: Uint8Array;
  /** Those values, as little-endian 32-bit floats. */
  weights: Uint8Array;
  /** The task's `[data]`, as JSON. */
  data: Uint8Array;
  /** Its `[train]`, likewise. The first release kept none. */
  training?: string | undefined;
  version: number | undefined;
}

export interface ClientSettings extends LoadOptions, Policy {
  /** The name of the storage, unless the token's subject decides that. */
  database: string;
  isByToken: boolean;
  hasToken: boolean;
  /** The keys that are pinned, end to end. */
  helpers: Uint8Array;
  tableCacheBytes: number | undefined;
  /** In Node, where the service shares the caller's thread. A worker uses the database. */
  deviceState: DeviceState | undefined;
}

export interface TrainSettings extends EligibilityRules {
  work: "train" | "evaluate" | "report";
  version?: number;
  exclusive: boolean;
  rounds?: number;
  maxWait?: number;
  schema?: string;
  preview?: number;
}

/** A service has at most one client, and any number of models. It asks for a call's data. */
export interface Methods {
  connect(server: string, settings: ClientSettings): void;
  train(task: string, settings: TrainSettings): TrainResult;
  /** Gets a token if there is none, trying as a request does, for at most so many milliseconds. */
  authenticate(limit: number): void;
  /** Fetches the code that predicts, if this database has a cached model to predict with. */
  preload(database: string): void;
  /** Sends the reports that an earlier page could not, if this database has any. */
  resend(database: string): void;
  status(task: string): string;
  model(task: string, version: number | undefined, schema: string | undefined): LoadedModel;
  keep(name: string, parts: ModelParts): void;
  kept(name: string): LoadedModel | undefined;
  discard(name: string): void;
  stopCaching(): void;
  disconnect(): void;
  load(onnx: Uint8Array, backend: string | undefined): LoadedModel;
  fit(handle: number, trainTable: object, seed: number | undefined): Served<FitResult>;
  predict(handle: number, output: string | undefined): Served<Float32Array>;
  weights(handle: number): Served<[string, Float32Array][]>;
  export(handle: number): Served<Uint8Array<ArrayBuffer>>;
  parts(handle: number): Served<ModelParts>;
  dispose(handle: number): void;
}

/** What a client can be asked at any time. A `personal` database is never a guess while online. */
export type ClientHooks = Record<"token" | "database" | "personalDatabase", () => unknown>;

/** For one of the client's hooks, or for a hook of the call with that id. An echo needs no value. */
export interface Question {
  type: "ask";
  question: number;
  about: keyof ClientHooks | "data" | "mayTrain" | "echo" | "takeTurn" | "releaseTurn";
  id?: number;
}

export interface Failure {
  code: string;
  message: string;
}

export type ToService =
  | { type: "call"; id: number; method: keyof Methods; args: unknown[] }
  | { type: "stop"; id: number; code: string }
  | { type: "answer"; question: number; value?: unknown; failure?: Failure };

export type FromService =
  | { type: "result"; id: number; value?: unknown; failure?: Failure }
  | { type: "progress"; id: number; progress: Progress }
  | Question;

/** A worker asks the page for a wasm file. */
export interface Wanted {
  type: "wanted";
  file: string;
}

/** The page answers with the file's module, or with why there is none. */
export interface Compiled {
  type: "compiled";
  file: string;
  module: WebAssembly.Module | string;
}

export interface Connection {
  post(message: ToService): void;
  close(): void;
}

/** Starts a service: in a worker in browsers, and on the caller's thread in Node. */
export type Spawn = (
  receive: (message: FromService) => void,
  crash: (cause: string, code?: string) => void,
) => Connection;
