/** A client of one aggregator. */

import { packData } from "./data.js";
import { CoveyError } from "./error.js";
import { Host } from "./host.js";
import type { Spawn } from "./messages.js";
import { wrapModel } from "./model.js";
import { checkOptions, checkTask } from "./options.js";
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

export async function connectWith(
  spawn: Spawn,
  server: string | URL,
  options: ConnectOptions,
): Promise<Client> {
  checkOptions("connect", options);
  const { token, backend, policy = {} } = options;
  checkOptions("policy", policy);
  const host = new Host(spawn, tokenSource(token));
  try {
    await host.call("connect", [String(server), { backend, ...policy }, token !== undefined]);
  } catch (error) {
    host.release();
    throw error;
  }

  const training = new Set<string>();
  const calls = new Set<Promise<unknown>>();
  let closed: CoveyError | undefined;

  /** The client is freed only once the calls that borrow it have ended. */
  async function track<T>(start: () => Promise<T>): Promise<T> {
    if (closed) throw closed;
    const call = start();
    calls.add(call);
    return call.finally(() => calls.delete(call));
  }

  return {
    async train(task, data, options = {}) {
      checkTask(task);
      checkOptions("train", options);
      const { rounds = 1, maxWait, schema, signal, onProgress } = options;
      const settings = { rounds: rounds === "all" ? undefined : rounds, maxWait, schema };
      const packed = typeof data === "function" ? undefined : packData(data);
      const load = async () => (typeof data === "function" ? packData(await data()) : packed);
      // Two calls would put one client into a cohort twice.
      if (training.has(task)) throw new CoveyError("busy", `this client is already training ${task}`);
      training.add(task);
      try {
        return await track(() => host.call("train", [task, settings], { signal, onProgress, data: load }));
      } finally {
        training.delete(task);
      }
    },
    async model(task, options = {}) {
      checkTask(task);
      checkOptions("model", options);
      return track(async () => wrapModel(host, await host.call("model", [task, options.version])));
    },
    close() {
      if (closed) return;
      closed = new CoveyError("closed", "the client was closed");
      host.stopTraining(closed);
      void Promise.allSettled(calls)
        .then(() => host.call("disconnect", []))
        // A service that has crashed has nothing left to free.
        .catch(() => undefined)
        .finally(() => host.release());
    },
  };
}
