/** A long history costs a task nothing in its daily work. The work is counted in bytes read. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, utimesSync, writeFileSync } from "node:fs";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { run } from "./support/operator.mjs";
import { until } from "./support/server.mjs";
import { ADMIN_TOKEN, newSite } from "./support/site.mjs";

const ROUNDS = 30_000;
/** Far more than SQLite caches, so that a scan has to read it again. */
const HISTORY = `
  CREATE TEMP TABLE more AS WITH RECURSIVE n (i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < ${ROUNDS})
    SELECT i, lower(hex(randomblob(32))) AS digest FROM n;
  INSERT INTO versions (task, version, run, round, origin, time, graph, data, weights, scale, record)
    SELECT task, i, run, i, origin, time, graph, data, IIF(i = ${ROUNDS}, weights, digest), scale, record
    FROM versions, more WHERE version = 1;
  INSERT INTO blobs (task, digest, object, of_version)
    SELECT task, more.digest, substr(object, 1, 33) || printf('%032x', i), of_version FROM blobs, more
    WHERE i < ${ROUNDS} AND blobs.digest = (SELECT weights FROM versions WHERE version = 1);
  INSERT INTO evaluations SELECT 't', digest, i, '', hex(zeroblob(200)), '{
    "version": 0, "cohorts": 1, "clients": 3, "examples": 3, "loss": 1 }' FROM more;`;

const skip = process.platform !== "linux" && "only Linux counts what a process reads";

test(
  "status, the model, the operator's pages and retention do not read a task's history",
  { skip },
  async (t) => {
    const site = await newSite(t);
    const young = await site.serve([
      site.taskFile("t", "\n[evaluate]\npublic = true\n[server]\noptimizer = 'adam'"),
    ]);
    await young.train("t", 1);
    await young.kill();
    const sqlite = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
    execFileSync("python3", ["-c", sqlite, site.path("covey-data/covey.sqlite"), HISTORY]);

    // The hourly sweep does read every blob's row. An old orphan shows when the first has ended.
    const folder = readdirSync(site.path("covey-data/blobs")).find((name) => /^[0-9a-f]{32}$/.test(name));
    const object = (i) => site.path(`covey-data/blobs/${folder}/${i.toString(16).padStart(32, "0")}`);
    for (let i = 1; i < ROUNDS; i++) writeFileSync(object(i), "");
    const orphan = object(1);
    utimesSync(orphan, new Date(Date.now() - 86_400_000), new Date(Date.now() - 86_400_000));

    const server = await site.serve(["--blob-grace", "0s", "--log-level", "debug"]);
    await until("it has swept", () => server.log().includes("swept"));
    const client = await connect(server.url, { token: (await site.run(["token", "ann"]))[0].token });
    t.after(() => client.close());
    const bytesRead = () => Number(/rchar: (\d+)/.exec(readFileSync(`/proc/${server.pid}/io`, "utf8"))[1]);
    async function assertCheap(what, work) {
      const before = bytesRead();
      await work();
      const read = bytesRead() - before;
      assert.ok(read < 4e6, `${what} read ${read} bytes`);
    }

    await assertCheap("a restart, and the removal of the optimizer's state", async () => {
      await server.admin("task", "restart", "t");
      await until("it has pruned", () => server.log().includes("pruned"));
    });
    await assertCheap("the status", async () => assert.equal((await client.status("t")).version, ROUNDS + 1));
    await assertCheap("the model", async () => assert.equal((await client.model("t")).version, ROUNDS));
    for (const command of ["task list", "task show t", "task records t --run 2", "model list t --run 2"])
      await assertCheap(command, () =>
        run([...command.split(" "), "--server", server.url], { COVEY_ADMIN_TOKEN: ADMIN_TOKEN }),
      );
  },
);
