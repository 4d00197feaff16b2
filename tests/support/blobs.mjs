/** An operator's view of a site's data folder, and of a server's stop. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, rmSync } from "node:fs";

import { hashes } from "./site.mjs";

export const refused = (command, pattern) =>
  assert.rejects(command, ({ stderr }) => (assert.match(stderr, pattern), true));

/** Resolves once the server has ended well. */
export async function stop(server) {
  process.kill(server.pid, "SIGTERM");
  assert.deepEqual(await server.exited, [0, null], server.log());
}

/** The hashes of the blobs and sums in a folder. A running server may delete one as it is read. */
export function objects(folder) {
  for (let tries = 0; ; tries++) {
    try {
      const isObject = ([name]) => /^[0-9a-f]{32}\/(sums\/)?[0-9a-f]{32}$/.test(name);
      return Object.fromEntries(Object.entries(hashes(folder)).filter(isObject));
    } catch (error) {
      if (error.code !== "ENOENT" || tries > 20) throw error;
    }
  }
}

/** The first column of a query's rows, as Python's own SQLite reads them. */
export function sqlite(file, query) {
  const script =
    "import json, sqlite3, sys; print(json.dumps([row[0] for row in sqlite3.connect(sys.argv[1]).execute(sys.argv[2])]))";
  return JSON.parse(execFileSync("python3", ["-c", script, file, query]));
}

/** The file that holds one of a version's blobs. `part` is a column of `versions`. */
export function fileOf(site, task, version, part) {
  const query = `SELECT object FROM blobs b JOIN versions v ON v.task = b.task AND digest = ${part}
    WHERE v.task = '${task}' AND version = ${version}`;
  return site.path("covey-data/blobs", sqlite(site.path("covey-data/covey.sqlite"), query)[0]);
}

/** Puts a copy of a file or a folder in the place of another. */
export function replace(target, source) {
  rmSync(target, { recursive: true, force: true });
  cpSync(source, target, { recursive: true, preserveTimestamps: true });
}
