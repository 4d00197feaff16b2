/** A client's records in Node, which has no IndexedDB. */

import { createHash, randomUUID } from "node:crypto";
import { appendFile, mkdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";

import { insist } from "./database.js";
import type { OwnRecords } from "./records.js";

const digest = (text: string) => createHash("sha256").update(text).digest("hex");

function memoryRecords(): OwnRecords {
  const all = new Map<string, Uint8Array>();
  const ledgers = new Map<string, Uint8Array>();
  return {
    read: (task, kind) => Promise.resolve(all.get(`${kind} ${task}`)),
    write: (task, kind, bytes) => Promise.resolve(void all.set(`${kind} ${task}`, bytes)),
    ledger(task, entry) {
      const ledger = Uint8Array.from([...(ledgers.get(task) ?? []), ...entry]);
      ledgers.set(task, ledger);
      return Promise.resolve(ledger);
    },
    erase: () => Promise.resolve(all.clear()),
  };
}

/** `database` names the server and the account. Without a `stateDir`, they last as long as the client. */
export function nodeRecords(database: string, stateDir: string | undefined): OwnRecords {
  if (stateDir === undefined) return memoryRecords();
  const folder = join(stateDir, digest(database));
  const file = (task: string, kind: string) => join(folder, `${digest(task)}.${kind}`);
  return {
    read: (task, kind) =>
      insist(`read the ${kind} record of ${task}`, () =>
        readFile(file(task, kind)).catch((error: NodeJS.ErrnoException) => {
          if (error.code !== "ENOENT") throw error;
        }),
      ),
    write: (task, kind, bytes) =>
      insist(`store the ${kind} record of ${task}`, async () => {
        // A crash leaves the old record or the new one.
        const draft = join(folder, randomUUID());
        await mkdir(folder, { recursive: true, mode: 0o700 });
        await writeFile(draft, bytes, { flush: true });
        await rename(draft, file(task, kind));
      }),
    ledger: (task, entry) =>
      insist(`count the privacy spent on ${task}`, async () => {
        const ledger = `${folder}.${digest(task)}.ledger`;
        await mkdir(stateDir, { recursive: true, mode: 0o700 });
        await appendFile(ledger, entry, { flush: true, mode: 0o600 });
        return readFile(ledger);
      }),
    erase: () => insist("erase what is stored", () => rm(folder, { recursive: true, force: true })),
  };
}
