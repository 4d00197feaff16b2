/** What passes between the caller's thread (`host.ts`) and the one with the wasm (`service.ts`). */

import type { PackedData, PackedInputs } from "./data.js";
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

/** A service has at most one client, and any number of models. */
export interface Methods {
  connect(server: string, settings: LoadOptions & Policy, hasToken: boolean): void;
  train(task: string, settings: { rounds?: number; maxWait?: number; schema?: string }): TrainResult;
  model(task: string, version: number | undefined): LoadedModel;
  disconnect(): void;
  load(onnx: Uint8Array, backend: string | undefined): LoadedModel;
  fit(
    handle: number,
    data: PackedData,
    settings: Record<string, unknown>,
    seed: number | undefined,
  ): Served<FitResult>;
  predict(handle: number, inputs: PackedInputs, output: string | undefined): Served<Float32Array>;
  weights(handle: number): Served<[string, Float32Array][]>;
  dispose(handle: number): void;
}

export interface Failure {
  code: string;
  message: string;
}

export type ToService =
  | { type: "call"; id: number; method: keyof Methods; args: unknown[] }
  | { type: "stop"; id: number }
  | { type: "answer"; question: number; value?: unknown; failure?: Failure };

export type FromService =
  | { type: "result"; id: number; value?: unknown; failure?: Failure }
  | { type: "progress"; id: number; progress: Progress }
  /** For the data of the call with that id, or else for the client's token. */
  | { type: "ask"; question: number; id?: number };

export interface Connection {
  post(message: ToService): void;
  close(): void;
}

/** Starts a service: in a worker in browsers, and on the caller's thread in Node. */
export type Spawn = (
  receive: (message: FromService) => void,
  crash: (cause: string, code?: string) => void,
) => Connection;
