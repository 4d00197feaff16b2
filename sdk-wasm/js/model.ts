/** A model on this device. */

import { asBytes, copyBytes } from "./arrays.js";
import { feedExamples, feedInputs } from "./data.js";
import { CoveyError } from "./error.js";
import { ServiceProxy, type Hooks } from "./service-proxy.js";
import type { LoadedModel, ModelParts, Served, Spawn } from "./messages.js";
import { checkOptions } from "./options.js";
import type { LoadOptions, Model } from "./types.js";

const partsSources = new WeakMap<Model, () => Promise<ModelParts>>();

/** The options that are given, spelled as in the task file's `[train]`. */
function trainTable(settings: object): object {
  const given = Object.entries(settings).filter(([, value]) => value !== undefined);
  // The task's limit on steps must not cut short the epochs that the caller asks for.
  if (given.some(([key]) => key === "epochs")) given.unshift(["maxSteps", Infinity]);
  return Object.fromEntries(given.map(([key, value]) => [key.replace(/[A-Z]/g, "_$&").toLowerCase(), value]));
}

export function partsOf(model: Model): Promise<ModelParts> {
  const source = partsSources.get(model);
  if (!source) throw new CoveyError("invalid-options", "`keep` takes a name and a model that Covey gave");
  return source();
}

export function wrapModel(proxy: ServiceProxy, { handle, description, backend }: LoadedModel): Model {
  let disposed = false;
  proxy.hold();

  async function run<T>(call: () => Promise<Served<T>>): Promise<T> {
    if (disposed) throw new CoveyError("closed", "the model was disposed");
    const served = await call();
    backend = served.backend;
    return served.value;
  }

  const model: Model = {
    ...description,
    get backend() {
      return backend;
    },
    async fit(data, options = {}) {
      checkOptions("fit", options);
      const { signal, onProgress, seed, ...settings } = options;
      const hooks = { signal, onProgress, data: feedExamples(data) } as Hooks;
      return run(() => proxy.call("fit", [handle, trainTable(settings), seed], hooks));
    },
    async predict(x, options = {}) {
      checkOptions("predict", options);
      const data = feedInputs(x, description.inputs);
      return run(() => proxy.call("predict", [handle, options.output], { data }));
    },
    async weights() {
      return Object.fromEntries(await run(() => proxy.call("weights", [handle])));
    },
    export: () => run(() => proxy.call("export", [handle])),
    dispose() {
      if (disposed) return;
      disposed = true;
      // A service that has crashed has nothing left to free.
      proxy.call("dispose", [handle]).catch(() => undefined);
      proxy.release();
    },
  };
  partsSources.set(model, () => run(() => proxy.call("parts", [handle])));
  return model;
}

export async function loadWith(spawn: Spawn, onnx: unknown, options: LoadOptions): Promise<Model> {
  checkOptions("loadModel", options);
  const view = asBytes(onnx);
  if (!view) {
    throw new CoveyError(
      "invalid-model",
      "the model must be the bytes of an ONNX file: an ArrayBuffer or a Uint8Array",
    );
  }
  const bytes = await copyBytes(view);
  const proxy = new ServiceProxy(spawn);
  try {
    return wrapModel(proxy, await proxy.call("load", [bytes, options.backend]));
  } finally {
    proxy.release();
  }
}
