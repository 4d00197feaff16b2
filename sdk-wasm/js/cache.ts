/** Model versions on this device. The wasm module checks what it reads, and nothing here rejects. */

import { result, transact, within, type Database, type Mode, type Stores } from "./database.js";

const VERSIONS_PER_TASK = 3;
const MOST_BYTES = 512 * 2 ** 20;
const SHARD_BYTES = 128 * 2 ** 20;
const PATIENCE = 5000;

interface VersionRecord {
  task: string;
  version: number;
  /** The server's `ModelInfo` message. */
  info: Uint8Array;
  /** The sizes of its blobs, by digest. */
  blobs: Record<string, number>;
  /** Likewise, those of its tables' shards that are stored. It is whole without them. */
  shards?: Record<string, number>;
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

/** Leaves the records those of their shards that fit, in order, and gives these. */
function limitShards(records: VersionRecord[], room: number): Set<string> {
  const kept = new Set<string>();
  for (const record of records) {
    const fitting = Object.entries(record.shards ?? {}).filter(([digest, size]) => {
      if (!kept.has(digest) && size <= room) {
        kept.add(digest);
        room -= size;
      }
      return kept.has(digest);
    });
    record.shards = Object.fromEntries(fitting);
  }
  return kept;
}

type Downloads = [digest: string, bytes: Uint8Array | undefined][];

export class VersionCache {
  readonly #name: Database;
  readonly #shardBytes: number;
  /** Operations that ran out of patience and still have not ended. */
  #stalled = 0;
  #closed = false;
  #saving: Promise<unknown> = Promise.resolve();

  constructor(databaseName: Database, shardBytes = SHARD_BYTES) {
    this.#name = databaseName;
    this.#shardBytes = shardBytes;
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

  /**
   * Both lists have the bytes of what was downloaded. The other `blobs` must be stored already, and
   * the other `shards` stay if they are. A "part" adds shards, and leaves the version's standing as it is.
   */
  save(
    task: string,
    version: number,
    info: Uint8Array,
    blobs: Downloads,
    shards: Downloads,
    purpose: "training" | "latest" | "numbered" | "part",
  ): void {
    this.#saving = this.attempt("create", async (stores) => {
      const all = await records(stores);
      const known = blobsOf(all);
      const sizes = blobs.map(([digest, bytes]) => [digest, bytes?.length ?? known[digest]] as const);
      if (sizes.some(([, size]) => size === undefined)) return;
      const old = all.find((each) => each.task === task && each.version === version);
      const asked = purpose === "latest" || purpose === "numbered";
      // Training may get rounded weights, which must not replace the exact ones.
      const exact = !asked && old?.asked ? old : undefined;
      const stored = new Map(all.flatMap((each) => Object.entries(each.shards ?? {})));
      const own: Record<string, number> = {};
      for (const [digest, bytes] of shards) {
        const size = bytes?.length ?? stored.get(digest);
        if (size !== undefined) own[digest] = size;
      }
      const saved: VersionRecord = {
        task,
        version,
        info: exact?.info ?? info,
        blobs: exact?.blobs ?? (Object.fromEntries(sizes) as Record<string, number>),
        shards: own,
        current: purpose === "training" || purpose === "latest" || old?.current === true,
        asked: asked || old?.asked === true,
        used: Date.now(),
      };
      const kept = survivors(
        saved,
        all.filter((each) => each !== old),
      );
      const needed = limitShards(kept, this.#shardBytes);
      for (const digest in blobsOf(kept)) needed.add(digest);
      for (const digest of await result(stores.blobs.getAllKeys()))
        if (!needed.has(digest as string)) stores.blobs.delete(digest);
      stores.versions.clear();
      for (const record of kept) stores.versions.put(record);
      for (const [digest, bytes] of [...blobs, ...shards])
        if (bytes && needed.has(digest)) stores.blobs.put(bytes, digest);
    });
  }

  get closed(): boolean {
    return this.#closed;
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
