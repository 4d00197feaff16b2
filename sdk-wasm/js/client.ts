/** A client of one aggregator. */

import { feedExamples, type Feed } from "./data.js";
import { databaseName, erase } from "./database.js";
import { CoveyError } from "./error.js";
import { savesData } from "./gate.js";
import { Host } from "./host.js";
import type { Spawn } from "./messages.js";
import { partsOf, wrapModel } from "./model.js";
import { checkName, checkOptions, checkTask, serverAddress } from "./options.js";
import type { Client, ConnectOptions } from "./types.js";

function tokenSource(token: ConnectOptions["token"]): (() => Promise<string>) | undefined {
  if (token === undefined) return undefined;
  return async () => {
    const value: unknown = typeof token === "function" ? await token() : token;
    if (typeof value !== "string")
      throw new CoveyError("invalid-options", "the `token` function must give a string");
    return value;
  };
}

function feedOf(data: Parameters<Client["train"]>[1]): Feed {
  if (typeof data !== "function") return feedExamples(data);
  let feed: Feed | undefined;
  return async () => (feed ??= feedExamples(await data()))();
}

export async function connectWith(spawn: Spawn, url: string | URL, options: ConnectOptions): Promise<Client> {
  checkOptions("connect", options);
  const { token, backend, policy = {}, account, exclusive = true } = options;
  checkOptions("policy", policy);
  const server = serverAddress(url);
  const database = databaseName(server, account);
  const host = new Host(spawn, tokenSource(token));
  try {
    const hasToken = token !== undefined;
    await host.call("connect", [server, { backend, ...policy, database, exclusive, hasToken }]);
  } catch (error) {
    host.release();
    throw error;
  }

  /** By task, the signal of the call that trains it. */
  const training = new Map<string, { signal: AbortSignal | undefined }>();
  let storage: Promise<unknown> = Promise.resolve();
  let closed: CoveyError | undefined;

  function checkOpen(): void {
    if (closed) throw closed;
  }

  /** Calls on the storage take effect in the order in which they were made. */
  function inOrder<T>(call: () => Promise<T>): Promise<T> {
    const result = storage.then(call);
    storage = result.catch(() => undefined);
    return result;
  }

  return {
    async train(task, data, options = {}) {
      checkTask(task);
      checkOptions("train", options);
      checkOpen();
      const { rounds = 1, ignoreSaveData = false, signal, onProgress, mayTrain, ...rest } = options;
      // Two calls would put one client into a cohort twice. One that is stopping is waited for.
      if (training.has(task) && !training.get(task)?.signal?.aborted)
        throw new CoveyError("busy", `this client is already training ${task}`);
      const hooks = { signal, onProgress, mayTrain, data: feedOf(data) };
      if (!ignoreSaveData && savesData() && !signal?.aborted)
        return { rounds: 0, reason: "save-data", version: 0 };

      const settings = {
        ...rest,
        rounds: rounds === "all" ? undefined : rounds,
        ignoreSaveData,
        hasHook: mayTrain !== undefined,
        isWatched: onProgress !== undefined,
      };
      const entry = { signal };
      training.set(task, entry);
      try {
        return await host.call("train", [task, settings], hooks);
      } finally {
        if (training.get(task) === entry) training.delete(task);
      }
    },
    async model(task, options = {}) {
      checkTask(task);
      checkOptions("model", options);
      checkOpen();
      return host.holding(async () => wrapModel(host, await host.call("model", [task, options.version])));
    },
    async keep(name, model) {
      checkName(name);
      checkOpen();
      // Asked for now, so that the model is kept as it is after the calls made so far.
      const parts = partsOf(model);
      parts.catch(() => undefined);
      return inOrder(async () => host.call("keep", [name, await parts]));
    },
    async kept(name) {
      checkName(name);
      checkOpen();
      return inOrder(async () => {
        const found = await host.call("kept", [name]);
        return found && wrapModel(host, found);
      });
    },
    async discard(name) {
      checkName(name);
      checkOpen();
      return inOrder(() => host.call("discard", [name]));
    },
    forget: () => inOrder(() => erase(database)),
    close() {
      if (closed) return;
      closed = new CoveyError("closed", "the client was closed");
      host.stopTraining(closed);
      // A download that is under way must not bring back what a `forget` then erases.
      void inOrder(() => host.call("stopCaching", []))
        .then(() => host.call("disconnect", []))
        // A service that has crashed has nothing left to free.
        .catch(() => undefined)
        .finally(() => host.release());
    },
  };
}
