/** The entry point for browsers. Importing it does nothing; each client and model gets a worker. */

import { connectWith } from "./client.js";
import { buffersOf } from "./data.js";
import type { FromService, Spawn } from "./messages.js";
import { loadWith } from "./model.js";
import type { Client, ConnectOptions, LoadOptions, Model } from "./types.js";

export { CoveyError } from "./error.js";
export type * from "./types.js";

const spawn: Spawn = (receive, crash) => {
  const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  worker.onmessage = (event: MessageEvent<FromService>) => receive(event.data);
  worker.onerror = (event) => crash(event.message || "its script did not load");
  return {
    post: (message) => worker.postMessage(message, buffersOf(message)),
    close: () => worker.terminate(),
  };
};

/** Makes a client of the aggregator at `server`. It sends no request yet. */
export function connect(server: string | URL, options: ConnectOptions = {}): Promise<Client> {
  return connectWith(spawn, server, options);
}

/** Loads an ONNX file, to train or predict on this device with no server. */
export function loadModel(onnx: ArrayBuffer | Uint8Array, options: LoadOptions = {}): Promise<Model> {
  return loadWith(spawn, onnx, options);
}
