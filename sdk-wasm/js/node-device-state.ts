/** A client's device state in Node, which has no IndexedDB. */

import { createHash, randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { appendFile, mkdir, readdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { homedir } from "node:os";
import { isAbsolute, join } from "node:path";

import { insist } from "./database.js";
import { UNSENT, type Owner, type OwnDeviceState } from "./device-state.js";
import { isLocal } from "./wasm/covey.js";

const digest = (text: string) => createHash("sha256").update(text).digest("hex");

function ifMissing(error: NodeJS.ErrnoException): undefined {
  if (error.code !== "ENOENT") throw error;
}

/** `covey join` uses the same folder. */
function platformFolder(): string {
  const { XDG_STATE_HOME: chosen = "", LOCALAPPDATA: windows } = process.env;
  if (isAbsolute(chosen)) return join(chosen, "covey");
  if (process.platform === "win32" && windows) return join(windows, "covey");
  return join(
    homedir(),
    process.platform === "darwin" ? "Library/Application Support" : ".local/state",
    "covey",
  );
}

function inMemory({ database }: Owner): OwnDeviceState {
  const all = new Map<string, Map<string, Uint8Array>>();
  const ledgers = new Map<string, Uint8Array>();
  return {
    read: async (task, kind) => all.get(await database())?.get(`${kind} ${task}`),
    async write(task, kind, bytes) {
      const name = await database();
      if (bytes.length === 0) return void all.get(name)?.delete(`${kind} ${task}`);
      all.set(name, (all.get(name) ?? new Map<string, Uint8Array>()).set(`${kind} ${task}`, bytes));
    },
    async unsent() {
      const keys = [...(all.get(await database())?.keys() ?? [])];
      return keys.filter((key) => key.startsWith(UNSENT)).map((key) => key.trim());
    },
    async ledger(task, kind, entry) {
      const key = `${kind} ${await database()} ${task}`;
      const ledger = Uint8Array.from([...(ledgers.get(key) ?? []), ...entry]);
      ledgers.set(key, ledger);
      return ledger;
    },
    erase: (name) => Promise.resolve(void all.delete(name)),
  };
}

function inFolder({ database, base }: Owner, stateDir: string): OwnDeviceState {
  const folderOf = (name: string) => join(stateDir, digest(name));

  /** The first subject that has no folder inherits what was stored under none, so that nothing is lost. */
  async function open(name: string): Promise<string> {
    if (name !== base && !existsSync(folderOf(name)))
      await rename(folderOf(base), folderOf(name)).catch(ifMissing);
    return folderOf(name);
  }

  async function write(task: string, kind: string, bytes: Uint8Array): Promise<void> {
    const folder = await open(await database());
    const file = join(folder, `${digest(task)}.${kind}`);
    if (bytes.length === 0) return rm(file, { force: true });
    // A crash leaves the old record or the new one.
    const draft = join(folder, randomUUID());
    await mkdir(folder, { recursive: true, mode: 0o700 });
    await writeFile(draft, bytes, { flush: true });
    await rename(draft, file);
  }
  /** A call that was stopped may still be storing the report that it then removes. */
  let writing: Promise<unknown> = Promise.resolve();

  return {
    read: (task, kind) =>
      insist(`read the ${kind} record of ${task}`, async () =>
        readFile(join(await open(await database()), `${digest(task)}.${kind}`)).catch(ifMissing),
      ),
    write(task, kind, bytes) {
      const written = writing.then(() =>
        insist(`store the ${kind} record of ${task}`, () => write(task, kind, bytes)),
      );
      writing = written.catch(() => undefined);
      return written;
    },
    unsent: () =>
      insist("list the reports that are not sent", async () => {
        const [files, start] = [
          await readdir(await open(await database())).catch(ifMissing),
          `${digest("")}.`,
        ];
        return (files ?? [])
          .filter((file) => file.startsWith(start + UNSENT))
          .map((file) => file.slice(start.length));
      }),
    ledger: (task, kind, entry) =>
      insist(`count the privacy spent on ${task}`, async () => {
        const name = await database();
        const fileOf = (name: string) => `${folderOf(name)}.${digest(task)}.${kind}`;
        await mkdir(stateDir, { recursive: true, mode: 0o700 });
        await appendFile(fileOf(name), entry, { flush: true, mode: 0o600 });
        const common = name === base ? undefined : await readFile(fileOf(base)).catch(ifMissing);
        return Buffer.concat([common ?? Buffer.of(), await readFile(fileOf(name))]);
      }),
    erase: (name) =>
      insist("erase what is stored", async () => rm(await open(name), { recursive: true, force: true })),
  };
}

/** With a local server and no `stateDir`, they last as long as the client. It needs the wasm module. */
export function nodeDeviceState(server: string, owner: Owner, stateDir: string | undefined): OwnDeviceState {
  if (stateDir === undefined && isLocal(server)) return inMemory(owner);
  return inFolder(owner, stateDir ?? platformFolder());
}
