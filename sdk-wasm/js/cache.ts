/** Stores what the wasm module's cache decides to keep. It checks what it reads, and nothing here rejects. */

import { result, transact, within, type Database, type Mode, type Stores } from "./database.js";

const PATIENCE = 5000;

/** The fields of `Entry` in `cache/index.rs` that matter here. */
interface Entry {
  task: string;
  blobs: Record<string, number>;
  shards?: Record<string, number>;
  served?: string[];
  asked: boolean;
  used: number;
  /** The first release had this in place of `served`, and training set it too. */
  current?: boolean;
}

async function entries({ versions }: Stores): Promise<Entry[]> {
  const stored = (await result(versions.getAll())) as Entry[];
  const all = stored.filter(({ blobs }) => typeof blobs === "object" && blobs !== null);
  const rank = ({ asked, current }: Entry) => 2 * Number(asked) + Number(current === true);
  all.sort((a, b) => rank(b) - rank(a) || b.used - a.used);
  const known = new Set(all.filter(({ served }) => served).map(({ task }) => task));
  return all.map((entry) => {
    const isLikeliest = !known.has(entry.task);
    known.add(entry.task);
    return { ...entry, served: entry.served ?? (isLikeliest ? [""] : []) };
  });
}

export class CacheStore {
  readonly #name: Database;
  /** Operations that ran out of patience and still have not ended. */
  #stalled = 0;
  #closed = false;
  #saving: Promise<unknown> = Promise.resolve();

  constructor(databaseName: Database) {
    this.#name = databaseName;
  }

  blob(digest: string): Promise<unknown> {
    return this.attempt("read", ({ blobs }) => result(blobs.get(digest)));
  }

  entries(): Promise<Entry[] | undefined> {
    return this.attempt("read", entries);
  }

  /** `change` gives the entries to keep, if it can be made. Only the blobs that they name stay. */
  save(change: (stored: Entry[]) => Entry[] | undefined, downloads: Record<string, Uint8Array>): void {
    this.#saving = this.attempt("create", async (stores) => {
      const kept = change(await entries(stores));
      if (!kept) return;
      const needed = new Set(kept.flatMap(({ blobs, shards }) => Object.keys({ ...blobs, ...shards })));
      for (const digest of await result(stores.blobs.getAllKeys()))
        if (!needed.has(digest as string)) stores.blobs.delete(digest);
      stores.versions.clear();
      for (const entry of kept) stores.versions.put(entry);
      for (const [digest, bytes] of Object.entries(downloads))
        if (needed.has(digest)) stores.blobs.put(bytes, digest);
    });
  }

  get closed(): boolean {
    return this.#closed;
  }

  /** Settles when the saves so far have ended. */
  async settled(): Promise<void> {
    await this.#saving;
  }

  /** Once this settles, nothing more is added. */
  close(): Promise<void> {
    this.#closed = true;
    return this.settled();
  }

  /** Gives `undefined` if the storage fails or hangs. */
  async attempt<T>(
    mode: Mode,
    work: (stores: Stores) => Promise<T>,
    durability?: IDBTransactionDurability,
  ): Promise<T | undefined> {
    if (this.#stalled > 0 || (this.#closed && mode === "create")) return undefined;
    const attempt = transact(this.#name, mode, work, durability).catch(() => undefined);
    return within(PATIENCE, attempt).catch(() => {
      this.#stalled++;
      void attempt.then(() => this.#stalled--);
      return undefined;
    });
  }
}
