/** Runs calls on the wasm module. */

import { CacheStore } from "./cache.js";
import { insist, result, transact, type Mode } from "./database.js";
import { CoveyError, describe } from "./error.js";
import { receive } from "./examples.js";
import { Eligibility } from "./eligibility.js";
import type {
  ClientHooks,
  ClientSettings,
  Failure,
  FromService,
  LoadedModel,
  Methods,
  ModelDescription,
  Question,
  Served,
  ToService,
  TrainSettings,
} from "./messages.js";
import { lastFailure, load } from "./parts.js";
import { databaseDeviceState, unsentIn } from "./device-state.js";
import type { Backend, Progress, TrainResult } from "./types.js";
import { Stopper, WasmClient, WasmModel, WasmSession } from "./wasm/covey.js";

/** The part that a call will need, which is then fetched beside the core, the token and the model. */
const NEEDS = { authenticate: "model", model: "model", kept: "training", load: "onnx" } as const;

interface Call {
  /** Its reason is the code with which the call rejects. */
  signal: AbortSignal;
  stopper: Stopper;
  report: (progress: Progress) => void;
  ask: (about: Exclude<Question["about"], keyof ClientHooks>) => Promise<unknown>;
}

interface Connected {
  client: WasmClient;
  cache: CacheStore;
  settings: ClientSettings;
  /** The one for what is personal. */
  database: () => Promise<string>;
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
  if (code === "load" && lastFailure) return { code, message: lastFailure.message };
  return { code: typeof code === "string" ? code : "internal", message: describe(error) };
}

/**
 * A session outlasts a time offline, so the wait for its own code does too, and tells the app the same.
 * Gives `false` after `maxWait`. Any other failure to load is for the session to report.
 */
async function awaitSessionCode(
  { signal, report }: Call,
  { work, maxWait }: TrainSettings,
): Promise<boolean> {
  const end = performance.now() + (maxWait ?? Infinity);
  const isOffline = () => globalThis.navigator?.onLine === false;
  if ((await load(work === "report" ? "session" : "rounds")) || !isOffline()) return true;
  report({ phase: "queued" });
  report({ phase: "offline", cause: "this device is offline" });
  while (isOffline() && !signal.aborted) {
    if (performance.now() >= end) return false;
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
  return true;
}

/** `loaded` settles when the wasm module's core is ready. Returns the receiver of messages. */
export function serve(
  loaded: Promise<unknown>,
  post: (message: FromService) => void,
): (message: ToService) => void {
  const models = new Map<number, WasmModel>();
  const stoppers = new Map<number, AbortController>();
  const questions = new Map<number, (value: unknown, failure?: Failure) => void>();
  /** By model or task, the end of its last call. */
  const turns = new Map<number | string, Promise<unknown>>();
  /** The calls that borrow the client. */
  const borrowers = new Set<Promise<unknown>>();
  let connected: Connected | undefined;
  let serial = 0;

  function ask(about: Question["about"], id?: number): Promise<unknown> {
    const question = serial++;
    return new Promise((resolve, reject) => {
      questions.set(question, (value, failure) =>
        failure ? reject(new CoveyError(failure.code, failure.message)) : resolve(value),
      );
      post({ type: "ask", question, about, id });
    });
  }

  async function adopt(model: WasmModel): Promise<LoadedModel> {
    const handle = ++serial;
    models.set(handle, model);
    return {
      handle,
      description: (await model.describe()) as ModelDescription,
      backend: (await model.backend()) as Backend,
    };
  }

  function live<T>(object: T | undefined): T {
    if (object === undefined) throw new Error("a call reached a client or model that was freed");
    return object;
  }

  /** The caller may stop waiting for a call before it has ended, so the order is kept here. */
  function inTurn<T>(key: number | string, work: () => T | Promise<T>): Promise<T> {
    const result = Promise.resolve(turns.get(key)).then(work);
    const ended: Promise<unknown> = Promise.allSettled([result]).then(
      () => turns.get(key) === ended && turns.delete(key),
    );
    turns.set(key, ended);
    return result;
  }

  function onModel<T>(handle: number, use: (model: WasmModel) => Promise<unknown>): Promise<Served<T>> {
    return inTurn(handle, async () => {
      const model = live(models.get(handle));
      return { value: (await use(model)) as T, backend: (await model.backend()) as Backend };
    });
  }

  function onClient<T>(use: (connected: Connected) => Promise<T>): Promise<T> {
    const { cache } = live(connected);
    // What a call downloaded is in the cache by the time that it resolves.
    const call = use(live(connected)).then((value) => cache.settled().then(() => value));
    borrowers.add(call);
    return call.finally(() => borrowers.delete(call));
  }

  async function onKept<T>(
    action: string,
    mode: Mode,
    request: (kept: IDBObjectStore) => IDBRequest<T>,
  ): Promise<T | undefined> {
    const { database } = live(connected);
    return insist(action, () => transact(database, mode, ({ kept }) => result(request(kept))));
  }

  const handlers: Handlers = {
    connect(_, server, settings) {
      const locate = (about: "database" | "personalDatabase") => async () =>
        settings.isByToken ? ((await ask(about)) as string) : settings.database;
      const database = locate("personalDatabase");
      const cache = new CacheStore(locate("database"));
      const token = settings.hasToken ? () => ask("token") : undefined;
      const deviceState =
        settings.deviceState ?? databaseDeviceState({ database, base: settings.database }, cache);
      const usable = typeof indexedDB === "undefined" ? undefined : cache;
      connected = {
        client: new WasmClient(server, settings, token, usable, deviceState),
        cache,
        settings,
        database,
      };
    },
    authenticate: (_, limit) => onClient(({ client }) => client.authenticate(limit)),
    async preload(_, database) {
      if ((await new CacheStore(database).entries())?.length) void load("model");
    },
    resend: ({ stopper }, database) =>
      onClient(async ({ client, settings }) => {
        // Most pages have none, and so fetch neither the code nor a token.
        const names = await (settings.deviceState?.unsent() ?? unsentIn(new CacheStore(database)));
        if (names.length) await client.resend(stopper.take());
      }),
    train: (call, task, options) =>
      onClient(({ client, settings }) => {
        // A client that pins a helper uses no other protocol.
        if (settings.helpers.length) void load("batch");
        const activity = `${options.work}s ${task}`;
        return inTurn(activity, async () => {
          if (!(await awaitSessionCode(call, options))) return { rounds: 0, reason: "max-wait", version: 0 };
          const { stopper, ask } = call;
          const report = (progress: Progress) => {
            // Only a client that is eligible checks in, and it gets its model some time after.
            if (progress.phase === "queued" && options.work !== "report") void load("training");
            call.report(progress);
          };
          const eligibility = new Eligibility(options, ask, call.signal);
          const data = receive(() => ask("data"));
          const session = new WasmSession(task, options, eligibility, stopper.take(), report);
          if (options.work === "train")
            return (await client.train(session, data, options.preview)) as TrainResult;
          if (options.work === "evaluate")
            return (await client.evaluate(session, data, options.version)) as TrainResult;
          return (await client.report(session, data)) as TrainResult;
        });
      }),
    status: (_, task) => onClient(({ client }) => client.status(task)),
    model: (_, task, version, schema) =>
      onClient(async ({ client }) => adopt(await client.model(task, version, schema))),
    async keep(_, name, parts) {
      await onKept(`keep "${name}"`, "create", (kept) => kept.put(parts, name));
    },
    async kept(_, name) {
      const parts: unknown = await onKept(`read "${name}"`, "read", (kept) => kept.get(name));
      if (parts === undefined) return undefined;
      return adopt(await WasmModel.assemble(parts, live(connected).settings.backend));
    },
    async discard(_, name) {
      await onKept(`discard "${name}"`, "change", (kept) => kept.delete(name));
    },
    stopCaching: () => live(connected).cache.close(),
    async disconnect() {
      await Promise.allSettled(borrowers);
      live(connected).client.free();
    },
    load: async (_, onnx, backend) => adopt(await WasmModel.load(onnx, backend)),
    fit: ({ stopper, report, ask }, handle, trainTable, seed) =>
      onModel(handle, async (model) =>
        model.fit(
          receive(() => ask("data")),
          // JSON writes Infinity as null, which lifts the task's limit.
          JSON.stringify({ ...(JSON.parse((await model.training()) ?? "{}") as object), ...trainTable }),
          seed,
          stopper.take(),
          report,
        ),
      ),
    predict: ({ ask }, handle, output) =>
      onModel(handle, (model) =>
        model.predict(
          receive(() => ask("data")),
          output,
        ),
      ),
    weights: (_, handle) => onModel(handle, (model) => model.weights()),
    export: (_, handle) => onModel(handle, (model) => model.export()),
    parts: (_, handle) => onModel(handle, (model) => model.parts()),
    dispose: (_, handle) =>
      inTurn(handle, () => {
        live(models.get(handle)).free();
        models.delete(handle);
      }),
  };

  async function run(id: number, method: keyof Methods, args: unknown[]): Promise<unknown> {
    if (method in NEEDS) void load(NEEDS[method as keyof typeof NEEDS]);
    await loaded;
    const stopper = new Stopper();
    const { signal } = live(stoppers.get(id));
    if (signal.aborted) stopper.stop();
    signal.onabort = () => stopper.stop();
    try {
      const call: Call = {
        signal,
        stopper,
        report: (progress) => post({ type: "progress", id, progress }),
        ask: (about) => ask(about, id),
      };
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
      stoppers.get(message.id)?.abort(message.code);
    } else {
      questions.get(message.question)?.(message.value, message.failure);
      questions.delete(message.question);
    }
  };
}
