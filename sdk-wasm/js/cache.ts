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
  /** The schemas for which the server last gave it when asked for no number, with "" for none. */
  served: string[];
  /** Whether `client.model` gave it. One that was only trained on goes when a later one comes. */
  asked: boolean;
  /** When it was last used, in milliseconds since 1970. */
  used: number;
}

/** The first release had no `served`. Its `current` was also set by training. */
type StoredRecord = Omit<VersionRecord, "served"> & { served?: string[]; current?: boolean };

async function records({ versions }: Stores): Promise<VersionRecord[]> {
  const stored = (await result(versions.getAll())) as StoredRecord[];
  const all = stored.filter(({ blobs }) => typeof blobs === "object" && blobs !== null);
  const rank = ({ asked, current }: StoredRecord) => 2 * Number(asked) + Number(current === true);
  all.sort((a, b) => rank(b) - rank(a) || b.used - a.used);
  const known = new Set(all.filter(({ served }) => served).map(({ task }) => task));
  return all.map((record) => {
    const isLikeliest = !known.has(record.task);
    known.add(record.task);
    return { ...record, served: record.served ?? (isLikeliest ? [""] : []) };
  });
}

/** The records to keep: `saved`, then those that are served, then the most recently used. */
function survivors(saved: VersionRecord, others: VersionRecord[], isWhole: boolean): VersionRecord[] {
  const isServed = ({ served }: VersionRecord) => Number(served.length > 0);
  const ranked = others
    .flatMap((each) => {
      if (each.task !== saved.task) return each;
      const served = each.served.filter((schema) => !saved.served.includes(schema));
      const isOutdated = isWhole && each.version < saved.version && !each.asked && served.length === 0;
      return isOutdated ? [] : { ...each, served };
    })
    .sort((a, b) => isServed(b) - isServed(a) || b.used - a.used);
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
  /** What the server has said of versions that are still being downloaded. */
  #served: { task: string; version: number; schema: string }[] = [];
  /** Whether this platform can store anything. */
  readonly works = typeof indexedDB !== "undefined";

  constructor(databaseName: Database, shardBytes = SHARD_BYTES) {
    this.#name = databaseName;
    this.#shardBytes = shardBytes;
  }

  blob(digest: string): Promise<unknown> {
    return this.attempt("read", ({ blobs }) => result(blobs.get(digest)));
  }

  /** The `info` of that version, or else of the one that the server last gave for the schema. */
  version(task: string, version: number | undefined, schema: string): Promise<unknown> {
    const isWanted = (each: VersionRecord) =>
      each.task === task && (version === undefined ? each.served.includes(schema) : each.version === version);
    return this.attempt("read", async (stores) => (await records(stores)).find(isWanted)?.info);
  }

  /** Makes this version the schema's, once it has been saved whole. */
  serve(task: string, version: number, schema: string): void {
    this.#served = this.#served.filter((each) => each.task !== task || each.schema !== schema);
    this.#served.push({ task, version, schema });
  }

  /**
   * Both lists have the bytes of what was downloaded. The other `blobs` must be stored already, and
   * the other `shards` stay if they are. A "part" adds shards, and leaves the version's status as it is.
   */
  save(
    task: string,
    version: number,
    info: Uint8Array,
    blobs: Downloads,
    shards: Downloads,
    purpose: "training" | "asked" | "part",
  ): void {
    const isWhole = purpose !== "part";
    const due = this.#served.filter((each) => isWhole && each.task === task && each.version === version);
    this.#served = this.#served.filter((each) => !due.includes(each));
    this.#saving = this.attempt("create", async (stores) => {
      const all = await records(stores);
      const known = blobsOf(all);
      const sizes = blobs.map(([digest, bytes]) => [digest, bytes?.length ?? known[digest]] as const);
      if (sizes.some(([, size]) => size === undefined)) return;
      const old = all.find((each) => each.task === task && each.version === version);
      const asked = purpose === "asked";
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
        served: [...new Set([...(old?.served ?? []), ...due.map(({ schema }) => schema)])],
        asked: asked || old?.asked === true,
        used: Date.now(),
      };
      const kept = survivors(
        saved,
        all.filter((each) => each !== old),
        isWhole,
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
