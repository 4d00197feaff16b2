/** What a client must not lose of a task, such as its local parameters. Failures are heard. */

import { insist, result, transact, type Stores } from "./database.js";
import { digest } from "./wasm/covey.js";

/** One database for all accounts, under hashes, since it outlasts `forget`. */
const LEDGERS = "covey ledgers";

export interface Records {
  read(task: string, kind: string): Promise<unknown>;
  write(task: string, kind: string, bytes: Uint8Array): Promise<void>;
  /** Adds `entry` to the task's ledger of privacy, and gives all of it. `forget` leaves ledgers. */
  ledger(task: string, entry: Uint8Array): Promise<Uint8Array>;
}

/** In the account's database. Once `isClosed`, a write must not bring back what `forget` erases. */
export function databaseRecords(database: string, isClosed: () => boolean): Records {
  return {
    read: (task, kind) =>
      insist(`read the ${kind} record of ${task}`, () =>
        transact<unknown>(database, "read", ({ records }) => result(records.get([task, kind]))),
      ),
    write: (task, kind, bytes) =>
      insist(`store the ${kind} record of ${task}`, async () => {
        if (isClosed()) throw new Error("the client was closed");
        await transact(database, "create", ({ records }) => result(records.put(bytes, [task, kind])));
      }),
    ledger: (task, entry) =>
      insist(`count the privacy spent on ${task}`, async () => {
        const key = digest(`${database} ${task}`);
        const extend = async ({ records }: Stores) => {
          const old = ((await result(records.get(key))) ?? []) as Iterable<number>;
          const ledger = Uint8Array.from([...old, ...entry]);
          records.put(ledger, key);
          return ledger;
        };
        return (await transact(LEDGERS, "create", extend, "strict")) as Uint8Array;
      }),
  };
}

/** Records that are not in the database, and so are erased by themselves. */
export interface OwnRecords extends Records {
  erase(): Promise<void>;
}
