/** The starter task, with servers, native clients and commands that run on it. */

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { createHash, randomUUID } from "node:crypto";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";

import { startAggregator } from "../../tools/aggregator.mjs";
import { covey } from "../../tools/build.mjs";
import { scratchFolder } from "../../tools/daemons.mjs";
import { newDatabase } from "./cluster.mjs";
import { report } from "./statistics.mjs";

export const ADMIN_TOKEN = "the site's token";
const JWT_SECRET = "a secret that only these tests ever use";

const sha256 = (bytes) => createHash("sha256").update(bytes).digest("hex");

/** The hash of each file, by its path in the folder. */
export function hashes(folder) {
  const files = readdirSync(folder, { recursive: true }).filter((path) =>
    statSync(join(folder, path)).isFile(),
  );
  return Object.fromEntries(files.sort().map((path) => [path, sha256(readFileSync(join(folder, path)))]));
}

/** An empty PostgreSQL database and an empty prefix in S3. */
export async function newStorage() {
  const { COVEY_TEST_DATABASE_URL: server, COVEY_TEST_BLOB_URL: bucket } = process.env;
  assert.ok(server && bucket, "run this as `node tools/services.mjs node --test …`");
  const [database, blobs] = [await newDatabase(server), `${bucket}/${randomUUID()}`];
  return { database, blobs, flags: ["--database-url", database, "--blob-url", blobs] };
}

/** Everything that it starts ends with `t`. */
export async function newSite(t) {
  const [folder, running] = [scratchFolder("site"), []];
  t.after(() => Promise.all(running.map((stop) => stop())).then(folder.remove));
  const path = (...parts) => join(folder.path, ...parts);
  const env = { COVEY_ADMIN_TOKEN: ADMIN_TOKEN, COVEY_JWT_SECRET: JWT_SECRET };

  /** Resolves to the lines of JSON that the command prints. A failure is an error with `stderr`. */
  async function run(args, more = {}) {
    const options = { cwd: folder.path, env: { ...process.env, ...env, ...more }, timeout: 120_000 };
    const command = promisify(execFile)(covey, [...args, "--json"], options);
    running.push(() => command.child.kill("SIGKILL"));
    return (await command).stdout.split("\n").filter(Boolean).map(JSON.parse);
  }

  await run(["init", "."]);
  const starter = readFileSync(path("task.toml"), "utf8");
  const data = path("page/sample.csv");

  /** Writes the starter's task file under another name, with more tables. It runs until paused. */
  function taskFile(name, tables = "") {
    writeFileSync(
      path(`${name}.toml`),
      starter.replace('"starter"', `"${name}"`).replace(/^rounds.*/m, "") + tables,
    );
    return path(`${name}.toml`);
  }

  function statisticsFile(name, tables) {
    writeFileSync(path(`${name}.toml`), `name = "${name}"\n${tables}`);
    return path(`${name}.toml`);
  }

  async function serve(args, more = {}) {
    const folderFlag = args.includes("--data-dir") ? [] : ["--data-dir", path("covey-data")];
    const server = await startAggregator([...args, ...folderFlag, "--listen", "127.0.0.1:0"], {
      ...env,
      ...more,
    });
    running.push(server.kill);
    const admin = (...words) => run([...words, "--server", server.url]);
    const show = async (task) => (await admin("task", "show", task))[0];

    /** One client. Without `rounds`, it goes on until the test ends. */
    async function client(task, subject, rounds, source = ["--data", data]) {
      const [{ token }] = await run(["token", subject]);
      const limit = rounds ? ["--rounds", String(rounds)] : [];
      return run(["join", server.url, task, ...source, "--token", token, ...limit]);
    }
    async function pull(task, version) {
      const file = path(`${randomUUID()}.safetensors`);
      await admin("model", "pull", task, "--version", String(version), "-o", file);
      return file;
    }
    const versions = async (task) =>
      (await admin("model", "list", task)).flatMap((line) => line.versions ?? line);

    /** All that an operator can read of every task, with the hash of each version's weights. */
    async function contents() {
      const read = async ({ name }) => {
        const weigh = async (version) => ({
          ...version,
          // A file's header may change from one release to the next, and its tensors may not.
          weights: version.retained ? tensorsOf(await pull(name, version.version)) : null,
        });
        const [status, records] = await Promise.all([show(name), admin("task", "records", name)]);
        if (status.statistics) return { status, records };
        return { status, records, versions: await Promise.all((await versions(name)).map(weigh)) };
      };
      return Promise.all((await admin("task", "list")).flatMap((line) => line.tasks ?? line).map(read));
    }
    /** Trains the format fixtures' task with tables for so many rounds, and gives its rows as text. */
    async function trainTables(rounds) {
      writeFileSync(path("pairs.csv"), "item,a,b,y\n1,2,3,1\n18446744073709551615,2,4,-1\n");
      const source = ["--data", path("pairs.csv"), "--allow-tables"];
      if (rounds)
        await Promise.all(["ann", "bob", "cy"].map((name) => client("pairs", name, rounds, source)));
      await admin("table", "export", "pairs", "items", "-o", path("items.txt"));
      return readFileSync(path("items.txt"), "utf8");
    }
    const train = (task, rounds) =>
      Promise.all(["ann", "bob", "cy"].map((name) => client(task, name, rounds)));
    const reportAs = async (task, [subject, records]) =>
      report(server.url, records, { task, token: (await run(["token", subject]))[0].token });
    /** Takes each subject with its records. */
    const reportAll = (task, subjects) => Promise.all(subjects.map((each) => reportAs(task, each)));
    return {
      ...server,
      admin,
      show,
      client,
      train,
      trainTables,
      report: reportAll,
      pull,
      versions,
      contents,
    };
  }
  return { path, run, taskFile, statisticsFile, serve };
}

/** The hash of a .safetensors file's values. */
function tensorsOf(path) {
  const bytes = readFileSync(path);
  return sha256(bytes.subarray(8 + bytes.readUInt32LE()));
}
