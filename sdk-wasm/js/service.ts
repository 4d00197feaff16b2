/** Runs calls on the wasm module. */

import { describe } from "./error.js";
import type {
  Failure,
  FromService,
  LoadedModel,
  Methods,
  ModelDescription,
  Served,
  ToService,
} from "./messages.js";
import type { Backend, FitResult, Progress, TrainResult } from "./types.js";
import { Stopper, WasmClient, WasmModel } from "./wasm/covey.js";

interface Call {
  id: number;
  stopper: Stopper;
  report: (progress: Progress) => void;
}

type Handlers = {
  [M in keyof Methods]: (
    call: Call,
    ...args: Parameters<Methods[M]>
  ) => ReturnType<Methods[M]> | Promise<ReturnType<Methods[M]>>;
};

/** Errors from Rust carry a code. Anything else is a trap or a bug. */
function failureOf(error: unknown): Failure {
  const code = (error as Partial<Failure> | null)?.code;
  return { code: typeof code === "string" ? code : "internal", message: describe(error) };
}

/** `loaded` settles when the wasm module is ready. Returns the receiver of messages. */
export function serve(
  loaded: Promise<unknown>,
  post: (message: FromService) => void,
): (message: ToService) => void {
  const ready = loaded.catch((error: unknown) => {
    throw Object.assign(new Error(`cannot load Covey's WebAssembly module: ${describe(error)}`), {
      code: "load",
    });
  });
  const models = new Map<number, WasmModel>();
  const stoppers = new Map<number, AbortController>();
  const questions = new Map<number, (value: unknown, failure?: Failure) => void>();
  let client: WasmClient | undefined;
  let serial = 0;

  function ask(id?: number): Promise<unknown> {
    const question = serial++;
    return new Promise((resolve, reject) => {
      questions.set(question, (value, failure) =>
        failure ? reject(Object.assign(new Error(), failure)) : resolve(value),
      );
      post({ type: "ask", question, id });
    });
  }

  function keep(model: WasmModel): LoadedModel {
    models.set(++serial, model);
    return {
      handle: serial,
      description: model.describe() as ModelDescription,
      backend: model.backend() as Backend,
    };
  }

  function live<T>(object: T | undefined): T {
    if (object === undefined) throw new Error("a call reached a client or model that was freed");
    return object;
  }

  async function onModel<T>(handle: number, use: (model: WasmModel) => Promise<T>): Promise<Served<T>> {
    const model = live(models.get(handle));
    return { value: await use(model), backend: model.backend() as Backend };
  }

  const handlers: Handlers = {
    connect(_, server, settings, hasToken) {
      client = new WasmClient(server, settings, hasToken ? () => ask() : undefined);
    },
    train: ({ id, stopper, report }, task, settings) =>
      live(client).train(task, () => ask(id), settings, stopper.take(), report) as Promise<TrainResult>,
    model: async (_, task, version) => keep(await live(client).model(task, version)),
    disconnect: () => live(client).free(),
    load: async (_, onnx, backend) => keep(await WasmModel.load(onnx, backend)),
    fit: ({ stopper, report }, handle, data, settings, seed) =>
      onModel(
        handle,
        (model) => model.fit(data, settings, seed, stopper.take(), report) as Promise<FitResult>,
      ),
    predict: (_, handle, inputs, output) => onModel(handle, (model) => model.predict(inputs, output)),
    weights: (_, handle) => onModel(handle, (model) => model.weights() as Promise<[string, Float32Array][]>),
    dispose(_, handle) {
      live(models.get(handle)).free();
      models.delete(handle);
    },
  };

  async function run(id: number, method: keyof Methods, args: unknown[]): Promise<unknown> {
    await ready;
    const stopper = new Stopper();
    const { signal } = live(stoppers.get(id));
    if (signal.aborted) stopper.stop();
    signal.onabort = () => stopper.stop();
    try {
      const call: Call = { id, stopper, report: (progress) => post({ type: "progress", id, progress }) };
      return await (handlers[method] as (call: Call, ...args: unknown[]) => unknown)(call, ...args);
    } finally {
      signal.onabort = null;
      stopper.free();
    }
  }

  return (message) => {
    if (message.type === "call") {
      const { id } = message;
      stoppers.set(id, new AbortController());
      void run(id, message.method, message.args)
        .then(
          (value) => post({ type: "result", id, value }),
          (error: unknown) => post({ type: "result", id, failure: failureOf(error) }),
        )
        .finally(() => stoppers.delete(id));
    } else if (message.type === "stop") {
      stoppers.get(message.id)?.abort();
    } else {
      questions.get(message.question)?.(message.value, message.failure);
      questions.delete(message.question);
    }
  };
}
