/** A model on this device. */

import { packData, packInputs } from "./data.js";
import { CoveyError } from "./error.js";
import { Host, type Hooks } from "./host.js";
import type { LoadedModel, Served, Spawn } from "./messages.js";
import { checkOptions } from "./options.js";
import type { LoadOptions, Model } from "./types.js";

/** Spells the options that are given as the task file's `[train]` does. */
function taskKeys(settings: object): Record<string, unknown> {
  const given = Object.entries(settings).filter(([, value]) => value !== undefined);
  return Object.fromEntries(given.map(([key, value]) => [key.replace(/[A-Z]/g, "_$&").toLowerCase(), value]));
}

export function wrapModel(host: Host, { handle, description, backend }: LoadedModel): Model {
  let queue: Promise<unknown> = Promise.resolve();
  let disposed = false;
  host.hold();

  async function run<T>(call: () => Promise<Served<T>>): Promise<T> {
    const served = await enqueue(call);
    backend = served.backend;
    return served.value;
  }

  function enqueue<T>(call: () => Promise<T>): Promise<T> {
    if (disposed) throw new CoveyError("closed", "the model was disposed");
    const result = queue.then(call);
    queue = result.catch(() => undefined);
    return result;
  }

  return {
    ...description,
    get backend() {
      return backend;
    },
    async fit(data, options = {}) {
      checkOptions("fit", options);
      const { signal, onProgress, seed, ...settings } = options;
      const packed = packData(data);
      return run(() =>
        host.call("fit", [handle, packed, taskKeys(settings), seed], { signal, onProgress } as Hooks),
      );
    },
    async predict(x, options = {}) {
      checkOptions("predict", options);
      const inputs = packInputs(x);
      return run(() => host.call("predict", [handle, inputs, options.output]));
    },
    async weights() {
      return Object.fromEntries(await run(() => host.call("weights", [handle])));
    },
    dispose() {
      if (disposed) return;
      void enqueue(() => host.call("dispose", [handle]).finally(() => host.release()));
      disposed = true;
    },
  };
}

export async function loadWith(spawn: Spawn, onnx: unknown, options: LoadOptions): Promise<Model> {
  checkOptions("loadModel", options);
  const view = onnx instanceof ArrayBuffer ? new Uint8Array(onnx) : onnx;
  if (!ArrayBuffer.isView(view)) {
    throw new CoveyError(
      "invalid-model",
      "the model must be the bytes of an ONNX file: an ArrayBuffer or a Uint8Array",
    );
  }
  const bytes = new Uint8Array(view.buffer, view.byteOffset, view.byteLength).slice();
  const host = new Host(spawn);
  try {
    return wrapModel(host, await host.call("load", [bytes, options.backend]));
  } finally {
    host.release();
  }
}
