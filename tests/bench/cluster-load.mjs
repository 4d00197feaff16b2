/** Puts a load of real clients on a cluster, and reads what it cost from Linux's and PostgreSQL's own counters. */

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { createHmac, randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

import { covey } from "../../tools/build.mjs";
import { sql } from "../../tools/services.mjs";
import { Cluster, newDatabase, withScope } from "../support/cluster.mjs";

const SECRET = randomUUID();
export const POSTGRES_SETTINGS = ["shared_preload_libraries=pg_stat_statements", "autovacuum=off"];

export const sum = (values) => values.reduce((total, value) => total + value, 0);

function newToken() {
  const claims = { sub: randomUUID(), tasks: ["t"], exp: Math.round(Date.now() / 1000) + 3600 };
  const parts = [{ alg: "HS256" }, claims].map((part) =>
    Buffer.from(JSON.stringify(part)).toString("base64url"),
  );
  return [...parts, createHmac("sha256", SECRET).update(parts.join(".")).digest("base64url")].join(".");
}

/** Of a process and its children. Linux counts in hundredths of a second. */
function cpuSeconds(pid) {
  const [user, system] = readFileSync(`/proc/${pid}/stat`, "utf8").split(") ")[1].split(" ").slice(11);
  const children = readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").match(/\d+/g) ?? [];
  return (Number(user) + Number(system)) / 100 + sum(children.map(cpuSeconds));
}

const peakBytes = (pid) => 1024 * /VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${pid}/status`, "utf8"))[1];

/** A heartbeat is a transaction of one statement, so it is taken out exactly. Only writes get a transaction id. */
const STATISTICS = `
  WITH kinds AS (
    SELECT *, CASE WHEN query ~ '^UPDATE nodes SET beat' THEN 'beat' WHEN query ~ '^(INSERT|UPDATE|DELETE)' THEN 'write'
                   WHEN query ~ '^SELECT' AND query !~ 'pg_stat' THEN 'read' END AS kind
    FROM pg_stat_statements WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database()))
  SELECT SUM(calls) FILTER (WHERE kind = 'beat') AS beats,
         pg_snapshot_xmax(pg_current_snapshot())::text::bigint - SUM(calls) FILTER (WHERE kind = 'beat') AS transactions,
         SUM(calls) FILTER (WHERE kind = 'write') AS statements,
         SUM(rows) FILTER (WHERE kind = 'write') AS rows,
         SUM(wal_bytes) FILTER (WHERE kind = 'write') AS log_bytes,
         SUM(calls) FILTER (WHERE kind = 'read') AS reads,
         SUM(total_exec_time) FILTER (WHERE kind IS NOT NULL) AS busy_ms
  FROM kinds`;

/** How far each counter rises during `action`. */
async function rise(cluster, action) {
  const read = async () => ({
    ...(await cluster.rows(STATISTICS))[0],
    ...cluster.nodes.map(({ pid }) => cpuSeconds(pid)),
    nginx: cpuSeconds(cluster.nginx.pid),
    seconds: performance.now() / 1000,
    requests: await cluster.count("covey_http_requests_total"),
    forwarded: await cluster.count("covey_forwarded_requests_total"),
  });
  const before = await read();
  await action();
  const counters = Object.entries(await read()).map(([name, value]) => [name, value - before[name]]);
  return Object.fromEntries(counters);
}

async function start(scope, { postgres, s3 }, { model, nodes, cohort, cohorts, tokens }) {
  const database = await newDatabase(postgres.url);
  await sql(database, "CREATE EXTENSION pg_stat_statements");
  // The clients share a few cores and always answer in the end, so nothing should time out.
  const round = `clients = ${cohorts * cohort}\ncohort_size = ${cohort}\ndeadline = "1h"\nstep_timeout = "5m"`;
  return Cluster.start(scope, {
    model,
    settings: `[round]\n${round}`,
    size: nodes,
    database,
    blobs: `${s3.url}/${randomUUID()}`,
    flags: tokens ? ["--jwt-secret", SECRET] : [],
    env: s3.env,
  });
}

async function visit(cluster, { cohort, cohorts, tokens, leaveEvery }, rounds) {
  const args = ["bench-load", cluster.nginx.url, "t", String(cohorts * cohort)];
  const running = promisify(execFile)(covey, leaveEvery ? [...args, `--leave-every=${leaveEvery}`] : args);
  const lines = Array.from({ length: rounds * cohorts * cohort }, () => `${tokens ? newToken() : ""}\n`);
  running.child.stdin.end(lines.join(""));
  const { stdout, stderr } = await running;
  const { setbacks } = JSON.parse(stdout);
  if (setbacks > 0) console.log(`Clients tried again ${setbacks} times, first at ${stderr.split("\n")[0]}`);
  // A round's last stamps come up to a second after it, and belong to its cost however short it was.
  await sleep(1000);
}

/** What nodes without clients do in `seconds`. */
export function measureIdle(services, load, seconds) {
  return withScope(async (scope) => rise(await start(scope, services, load), () => sleep(1000 * seconds)));
}

/** The cost of `rounds` rounds, after a first one, which has twice the bytes a value. */
export function measure(services, load) {
  const { cohort, cohorts, rounds } = load;
  return withScope(async (scope) => {
    const cluster = await start(scope, services, load);
    await visit(cluster, load, 1);
    const costs = await rise(cluster, () => visit(cluster, load, rounds));

    const history = (await cluster.status()).history.slice(1);
    const clients = sum(history.map(({ clients, dropped }) => clients + dropped));
    assert.equal(clients, rounds * cohorts * cohort, "the rounds do not hold each visit once");
    const [{ bytes }] = await cluster.rows(
      "SELECT (SELECT SUM(pg_column_size(c.*)) FROM cohorts c) + (SELECT SUM(pg_column_size(v.*)) FROM versions v) " +
        "+ (SELECT COALESCE(SUM(pg_column_size(s.*)), 0) FROM subjects s) AS bytes",
    );
    return {
      ...costs,
      clients,
      record: history.at(-1),
      cpu: cluster.nodes.map((_, node) => costs[node]),
      host: cluster.nodes.indexOf(await cluster.host()),
      peakBytes: Math.max(...cluster.nodes.map(({ pid }) => peakBytes(pid))),
      keptBytes: (bytes * rounds) / (rounds + 1),
    };
  });
}
