/** The IndexedDB database in which one account keeps what it has from one server. */

import { CoveyError, describe } from "./error.js";

/** The database's version. A release that changes the layout raises it, and migrates in `open`. */
const FORMAT = 1;

/** One database for all accounts. It outlasts `forget`, so its ledgers go by hashes. */
export const LEDGERS = "covey ledgers";

const STORES = ["blobs", "versions", "kept", "uploads", "records"] as const;

export interface Stores {
  /** `VersionRecord`s, by task and version. */
  versions: IDBObjectStore;
  /** Downloads, by their SHA-256 in hexadecimal. */
  blobs: IDBObjectStore;
  /** `ModelParts`, by the app's name for them. */
  kept: IDBObjectStore;
  /** The notes of `DeviceState`: uploads whose outcome is not known yet, and the tickets of calls under way. */
  uploads: IDBObjectStore;
  /** `DeviceState`, by task and kind. */
  records: IDBObjectStore;
}

/** Where there is no database, only "create" makes one. The others do nothing. */
export type Mode = "read" | "change" | "create";

/** A database's name, or how to learn it. */
export type Database = string | (() => Promise<string>);

export function databaseName(server: string, account: string | undefined, subject?: string): string {
  return `covey ${JSON.stringify([server, account ?? null, ...(subject === undefined ? [] : [subject])])}`;
}

export function result<T>(request: IDBRequest<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error ?? new Error("a request failed"));
  });
}

/** IndexedDB can hang without an error, such as behind a frozen tab. */
export function within<T>(millis: number, work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Error("the browser's storage does not answer")), millis);
    work.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

async function open(name: string, create: boolean): Promise<IDBDatabase | undefined> {
  if (typeof indexedDB === "undefined") {
    if (create) throw new Error("there is no IndexedDB here, so store what `model.export()` gives");
    return undefined;
  }
  const request = indexedDB.open(name, FORMAT);
  let missing = false;
  request.onupgradeneeded = () => {
    missing = !create;
    if (missing) return request.transaction?.abort();
    request.result.createObjectStore("versions", { keyPath: ["task", "version"] });
    request.result.createObjectStore("blobs");
    request.result.createObjectStore("kept");
    request.result.createObjectStore("uploads");
    request.result.createObjectStore("records");
  };
  return result(request).catch((error: Error) => (missing ? undefined : Promise.reject(error)));
}

/**
 * Runs `work`, which may await nothing but its requests, as one transaction. No connection stays
 * open, so none blocks another tab's `forget` or a later release's upgrade.
 */
export async function transact<T>(
  name: Database,
  mode: Mode,
  work: (stores: Stores) => Promise<T>,
  durability: IDBTransactionDurability = "default",
): Promise<T | undefined> {
  const database = await open(typeof name === "string" ? name : await name(), mode === "create");
  if (!database) return undefined;
  try {
    const transaction = database.transaction(STORES, mode === "read" ? "readonly" : "readwrite", {
      durability,
    });
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error ?? new Error("the browser gave up"));
    });
    const store = (name: keyof Stores) => transaction.objectStore(name);
    const stores = {
      versions: store("versions"),
      blobs: store("blobs"),
      kept: store("kept"),
      uploads: store("uploads"),
      records: store("records"),
    };
    return (await Promise.all([work(stores), ended]))[0];
  } finally {
    database.close();
  }
}

/** For what the app asked for itself, where a failure must be heard. `action` completes "cannot". */
export async function insist<T>(action: string, work: () => Promise<T>): Promise<T> {
  try {
    return await within(30_000, work());
  } catch (error) {
    if (error instanceof CoveyError) throw error;
    const name = (error as Error | null)?.name;
    if (name === "VersionError")
      throw new CoveyError("storage-format", `cannot ${action}: a later release of Covey wrote the storage`);
    if (name === "QuotaExceededError")
      throw new CoveyError("storage-full", `cannot ${action}: this site's storage is full`);
    throw new CoveyError("storage", `cannot ${action}: ${describe(error)}`);
  }
}

/** Moves one value at a time, so that it needs little room and can go on after a reload. */
export async function move(from: string, to: string): Promise<void> {
  for (const name of STORES) {
    const keys = await transact(from, "read", (stores) => result(stores[name].getAllKeys()));
    if (!keys) return;
    for (const key of keys) {
      const value = await transact<unknown>(from, "read", (stores) => result(stores[name].get(key)));
      await transact(to, "create", async ({ [name]: store }) => {
        if (value !== undefined && !(await result(store.count(key))))
          store.put(value, store.keyPath ? undefined : key);
      });
      await transact(from, "change", (stores) => result(stores[name].delete(key)));
    }
  }
  await erase(from);
}

export async function erase(name: string): Promise<void> {
  if (typeof indexedDB === "undefined") return;
  await insist("erase what is stored", async () => result(indexedDB.deleteDatabase(name)));
}
