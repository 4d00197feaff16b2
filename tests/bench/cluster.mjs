/** One task on 1 to 4 nodes behind nginx: each node's work, the database's writes, and a day's needs. */

import { Stop } from "../../tools/run.mjs";
import { startPostgres, startS3 } from "../../tools/services.mjs";
import { linearModel, withScope } from "../support/cluster.mjs";
import { POSTGRES_SETTINGS, measure, measureIdle, sum } from "./cluster-load.mjs";
import { figure, printTable, verdict } from "./table.mjs";

const NODES = [1, 2, 3, 4];
const TOLERANCE = 1.25;
/** As many as the server's other benchmarks, as the 2NN, and the least that linear.py makes with two classes. */
const [LARGE, REAL, TINY] = [1_000_000, 200_000, 2000];
const [DAILY, DAY] = [1e6, 24 * 60 * 60];

async function scaling(services, load, parameters) {
  const { cohort, cohorts, rounds, leaveEvery } = load;
  console.log(
    `\n${figure(parameters)} parameters; ${rounds} rounds of ${cohorts} cohorts of ${cohort}. Each client has a ` +
      `token, downloads the model from the nodes, and takes part once. One in ${leaveEvery} leaves before its upload.`,
  );
  const runs = [];
  for (const nodes of NODES) runs.push(await measure(services, { ...load, nodes }));
  const [alone] = runs[0].cpu;
  const rows = runs.map(({ cpu, host, clients, requests, forwarded }) => {
    const excess = (Math.max(...cpu) * cpu.length) / alone;
    return [
      String(cpu.length),
      cpu.map((seconds, node) => figure(seconds) + (node === host ? "*" : "")).join("  "),
      `${figure(requests / clients)} (${figure(forwarded / clients)})`,
      `${figure((1000 * sum(cpu)) / clients)} ms`,
      `${figure((1000 * Math.max(...cpu)) / clients)} ms`,
      `${figure(excess)}×`,
      cpu.length > 1 ? verdict(`at most ${TOLERANCE}×`, excess <= TOLERANCE) : "",
    ];
  });
  const heads = [
    "Nodes",
    "CPU seconds (* the host)",
    "Requests a client (passed on)",
    "CPU a client",
    "Busiest node",
    "To 1/N",
    "Target",
  ];
  printTable([heads, ...rows]);
  return runs.at(-1);
}

async function writes(services, model, size) {
  const base = { model, nodes: 3, rounds: 1 };
  const idle = await measureIdle(services, { ...base, cohort: size, cohorts: 1 }, 6);
  const rate = (count) => figure(count / idle.seconds / base.nodes);
  console.log(
    `\nOne round on ${base.nodes} nodes. Left out: an idle node's ${rate(idle.beats)} writes and ` +
      `${rate(idle.reads)} reads a second.`,
  );
  const rows = [];
  for (const tokens of [false, true]) {
    let first;
    for (const [cohorts, cohort] of [
      [2, size],
      [2, 8 * size],
      [16, size],
    ]) {
      const run = await measure(services, { ...base, cohorts, cohort, tokens });
      first ??= run;
      const reads = Math.round(run.reads - (idle.reads * run.seconds) / idle.seconds);
      const isFlat = ["transactions", "statements"].every((name) => run[name] <= TOLERANCE * first[name]);
      rows.push([
        tokens ? "yes" : "no",
        ...[cohorts, run.clients, run.transactions, run.statements, run.rows].map(String),
        `${figure(run.log_bytes / 1e3)} kB`,
        String(reads),
        cohort > size ? verdict("8× the clients, as many writes", isFlat) : "",
      ]);
    }
  }
  const heads = [
    "Tokens",
    "Cohorts",
    "Clients",
    "Transactions",
    "Statements",
    "Rows",
    "Log",
    "Reads",
    "Target",
  ];
  printTable([heads, ...rows]);
}

/** Scales a run by its clients. Nothing here was run at a day's size. */
function sizing(run, { cohort, cohorts }) {
  const { clients, record } = run;
  const row = (what, total, unit, daily, scale) => [
    what,
    `${figure(total / clients)} ${unit}`,
    `${figure((total / clients) * (daily.endsWith("a day") ? DAILY : DAILY / DAY) * scale)} ${daily}`,
  ];
  const cpu = (what, seconds) => row(what, 1000 * seconds, "ms", "cores", 1e-3);
  const bytes = (what, total, daily = "GB a day", scale = 1e-6) => row(what, total / 1e3, "kB", daily, scale);
  const traffic = (what, each) => bytes(what, each * clients, "Mbit/s", 8e-3);
  const count = (what, total) => row(what, total, "", "a second", 1);
  console.log(
    `\nFrom the run of ${figure(REAL)} parameters on ${run.cpu.length} nodes, whose largest took ` +
      `${figure(run.peakBytes / 1e6)} MB with ${cohorts * cohort} clients at once:`,
  );
  return [
    ["Resource", "A client, measured", "A million a day, evenly spread: extrapolated"],
    cpu("CPU of all nodes", sum(run.cpu)),
    cpu("CPU of the task's host", run.cpu[run.host]),
    cpu("CPU of nginx", run.nginx),
    cpu("PostgreSQL's time in statements", run.busy_ms / 1000),
    traffic("Weights sent", record.download_bytes),
    traffic("Updates received", record.received_bytes / record.seated),
    count("Writing transactions", run.transactions),
    count("Rows written", run.rows),
    count("Reading statements", run.reads),
    bytes("Write-ahead log", run.log_bytes),
    bytes("Rows kept, without indexes", run.keptBytes),
  ];
}

export function cluster({ quick }) {
  if (process.platform !== "linux") throw new Stop("This reads the nodes' CPU time from Linux's /proc.");
  return withScope(async (scope) => {
    const [postgres, s3] = await Promise.all([startPostgres(POSTGRES_SETTINGS), startS3()]);
    scope.after(() => Promise.all([postgres.stop(), s3.stop()]));
    const services = { postgres, s3 };
    const load = { cohort: quick ? 10 : 50, cohorts: 4, rounds: 3, tokens: true, leaveEvery: 10 };
    const [large, real, tiny] = [LARGE, REAL, TINY].map((parameters) => linearModel(scope, parameters));
    // Its clients are too slow for as many.
    if (!quick) await scaling(services, { ...load, model: large, cohort: 20 }, LARGE);
    const run = await scaling(services, { ...load, model: real }, REAL);
    // More cohorts divide more finely.
    if (!quick) await scaling(services, { ...load, model: real, cohorts: 12 }, REAL);
    await writes(services, tiny, quick ? 3 : 10);
    return sizing(run, load);
  });
}
