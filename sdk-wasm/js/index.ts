/** The entry point for browsers. Importing it does nothing; each client and model gets a worker. */

import { connectWith } from "./client.js";
import { loadWith } from "./model.js";
import { spawn } from "./spawn.js";
import type { Client, ConnectOptions, LoadOptions, Model } from "./types.js";

export { CoveyError } from "./error.js";
export type * from "./types.js";

/** Makes a client of the aggregator at `server`. It sends nothing, but for an upload that an earlier page left unsent. */
export function connect(server: string | URL, options: ConnectOptions = {}): Promise<Client> {
  return connectWith(spawn, server, options);
}

/** Loads an ONNX file, to train or predict on this device with no server. */
export function loadModel(onnx: ArrayBuffer | Uint8Array, options: LoadOptions = {}): Promise<Model> {
  return loadWith(spawn, onnx, options);
}
