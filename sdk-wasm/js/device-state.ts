/** What a client must not lose of a task, such as its local parameters. Failures are heard. */

import type { CacheStore } from "./cache.js";
import { insist, LEDGERS, result, transact, type Stores } from "./database.js";
import { digest } from "./wasm/covey.js";

export interface DeviceState {
  read(task: string, kind: string): Promise<unknown>;
  /** An empty note is as none. */
  write(task: string, kind: string, bytes: Uint8Array): Promise<void>;
  /** The kinds of the notes that hold a report, all of which are under the task "". */
  unsent(): Promise<string[]>;
  /** Adds `entry` to one of the task's ledgers of privacy, and gives all of it. `forget` leaves ledgers. */
  ledger(task: string, kind: "ledger" | "batches", entry: Uint8Array): Promise<Uint8Array>;
}

/** The start of the kind of a note that holds a report. */
export const UNSENT = "unsent-";

/** Where a client's device state is. */
export interface Owner {
  database: () => Promise<string>;
  /** The name without a subject. What was spent under it counts against every subject: it may be theirs. */
  base: string;
}

/** The key among `uploads` of one of the notes of `context.rs` and `unsent.rs`, which must not hold a call up. */
function noteKey(task: string, kind: string): IDBValidKey | undefined {
  if (kind === "upload") return task;
  return kind.startsWith("ticket-") || kind.startsWith(UNSENT) ? [task, kind] : undefined;
}

export async function unsentIn(cache: CacheStore): Promise<string[]> {
  const keys = await cache.attempt("read", ({ uploads }) =>
    result(uploads.getAllKeys(IDBKeyRange.bound([""], ["", []]))),
  );
  return (keys ?? []).map((key) => (key as string[])[1]!);
}

/** In the account's database. Once the cache is closed, a write must not bring back what `forget` erases. */
export function databaseDeviceState({ database, base }: Owner, cache: CacheStore): DeviceState {
  return {
    read(task, kind) {
      const note = noteKey(task, kind);
      if (note) return cache.attempt<unknown>("read", ({ uploads }) => result(uploads.get(note)));
      return insist(`read the ${kind} record of ${task}`, () =>
        transact<unknown>(database, "read", ({ records }) => result(records.get([task, kind]))),
      );
    },
    async write(task, kind, bytes) {
      const note = noteKey(task, kind);
      if (note)
        return void (await cache.attempt<unknown>(
          bytes.length ? "create" : "change",
          ({ uploads }) => (bytes.length ? result(uploads.put(bytes, note)) : result(uploads.delete(note))),
          // A report must be on the disk before its payment is.
          bytes.length && kind.startsWith(UNSENT) ? "strict" : undefined,
        ));
      await insist(`store the ${kind} record of ${task}`, async () => {
        if (cache.closed) throw new Error("the client was closed");
        await transact(database, "create", ({ records }) => result(records.put(bytes, [task, kind])));
      });
    },
    unsent: () => unsentIn(cache),
    ledger: (task, kind, entry) =>
      insist(`count the privacy spent on ${task}`, async () => {
        const keyOf = (name: string) => digest(`${kind === "ledger" ? "" : kind}${name} ${task}`);
        const [own, common] = [keyOf(await database()), keyOf(base)];
        const extend = async ({ records }: Stores) => {
          const read = async (key: string) => ((await result(records.get(key))) ?? []) as Iterable<number>;
          const ledger = Uint8Array.from([...(await read(own)), ...entry]);
          records.put(ledger, own);
          return own === common ? ledger : Uint8Array.from([...(await read(common)), ...ledger]);
        };
        return (await transact(LEDGERS, "create", extend, entry.length ? "strict" : "default")) as Uint8Array;
      }),
  };
}

/** Device state that is not in the database, and so is erased separately. */
export interface OwnDeviceState extends DeviceState {
  erase: (database: string) => Promise<void>;
}
