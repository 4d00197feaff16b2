/** Model versions on this device. The wasm module checks what it reads, and nothing here rejects. */

import { result, transact, within, type Mode, type Stores } from "./database.js";

const VERSIONS_PER_TASK = 3;
const MOST_BYTES = 512 * 2 ** 20;
const PATIENCE = 5000;

interface VersionRecord {
  task: string;
  version: number;
  /** The server's `ModelInfo` message. */
  info: Uint8Array;
  /** The sizes of its blobs, by digest. */
  blobs: Record<string, number>;
  /** Whether it is the version that the server last gave when asked for none by number. */
  current: boolean;
  /** Whether `client.model` gave it. One that was only trained on goes when the next comes. */
  asked: boolean;
  /** When it was last used, in milliseconds since 1970. */
  used: number;
}

async function records({ versions }: Stores): Promise<VersionRecord[]> {
  const all = (await result(versions.getAll())) as VersionRecord[];
  return all.filter(({ blobs }) => typeof blobs === "object" && blobs !== null);
}

/** The records to keep: `saved`, then current versions, then the most recently used. */
function survivors(saved: VersionRecord, others: VersionRecord[]): VersionRecord[] {
  const ranked = others
    .map((each) => (saved.current && each.task === saved.task ? { ...each, current: false } : each))
    .filter(({ current, asked }) => current || asked)
    .sort((a, b) => Number(b.current) - Number(a.current) || b.used - a.used);
  const kept = [saved];
  for (const record of ranked) {
    const bytes = Object.values(blobsOf([...kept, record])).reduce((sum, size) => sum + size, 0);
    const siblings = kept.filter(({ task }) => task === record.task).length;
    if (siblings < VERSIONS_PER_TASK && bytes <= MOST_BYTES) kept.push(record);
  }
  return kept;
}

function blobsOf(records: VersionRecord[]): Record<string, number> {
  return Object.fromEntries(records.flatMap(({ blobs }) => Object.entries(blobs)));
}

export class VersionCache {
  readonly #name: string;
  /** Operations that ran out of patience and still have not ended. */
  #stalled = 0;
  #closed = false;
  #saving: Promise<unknown> = Promise.resolve();

  constructor(databaseName: string) {
    this.#name = databaseName;
  }

  blob(digest: string): Promise<unknown> {
    return this.attempt("read", ({ blobs }) => result(blobs.get(digest)));
  }

  /** The `info` of that version, or else of the current one, or else of the last used. */
  version(task: string, version: number | undefined): Promise<unknown> {
    return this.attempt("read", async (stores) => {
      const own = (await records(stores)).filter((each) => each.task === task);
      if (version !== undefined) return own.find((each) => each.version === version)?.info;
      return (own.find(({ current }) => current) ?? own.sort((a, b) => b.used - a.used)[0])?.info;
    });
  }

  /** `blobs` has the bytes of those that were downloaded. The others must be stored already. */
  save(
    task: string,
    version: number,
    info: Uint8Array,
    blobs: [digest: string, bytes: Uint8Array | undefined][],
    purpose: "training" | "latest" | "numbered",
  ): void {
    this.#saving = this.attempt("create", async (stores) => {
      const all = await records(stores);
      const known = blobsOf(all);
      const sizes = blobs.map(([digest, bytes]) => [digest, bytes?.length ?? known[digest]] as const);
      if (sizes.some(([, size]) => size === undefined)) return;
      const old = all.find((each) => each.task === task && each.version === version);
      // Training may get rounded weights, which must not replace the exact ones.
      const exact = purpose === "training" && old?.asked ? old : undefined;
      const saved: VersionRecord = {
        task,
        version,
        info: exact?.info ?? info,
        blobs: exact?.blobs ?? (Object.fromEntries(sizes) as Record<string, number>),
        current: purpose !== "numbered" || old?.current === true,
        asked: purpose !== "training" || old?.asked === true,
        used: Date.now(),
      };
      const kept = survivors(
        saved,
        all.filter((each) => each !== old),
      );
      const needed = blobsOf(kept);
      for (const digest of await result(stores.blobs.getAllKeys()))
        if (!((digest as string) in needed)) stores.blobs.delete(digest);
      stores.versions.clear();
      for (const record of kept) stores.versions.put(record);
      for (const [digest, bytes] of blobs) if (bytes && digest in needed) stores.blobs.put(bytes, digest);
    });
  }

  /** Settles when the saves so far have ended. */
  async settled(): Promise<void> {
    await this.#saving;
  }

  /** Once this settles, nothing more is written. */
  close(): Promise<void> {
    this.#closed = true;
    return this.settled();
  }

  /** Gives `undefined` if the storage fails or hangs. */
  async attempt<T>(mode: Mode, work: (stores: Stores) => Promise<T>): Promise<T | undefined> {
    if (this.#stalled > 0 || (this.#closed && mode !== "read")) return undefined;
    const attempt = transact(this.#name, mode, work).catch(() => undefined);
    return within(PATIENCE, attempt).catch(() => {
      this.#stalled++;
      void attempt.then(() => this.#stalled--);
      return undefined;
    });
  }
}
