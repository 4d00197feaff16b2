/** Metrics, probes, logs, settings from the environment, and stopping. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { root } from "../tools/run.mjs";
import { useOperatorPython } from "../tools/setup-tests.mjs";
import { SECRET, bearer, run, serve, sign, taskText } from "./support/operator.mjs";
import { startProxy, until } from "./support/server.mjs";
import { DENSE, TRAIN, examples, train } from "./support/updates.mjs";

const data = examples(20, 1);
const PARSE = `
import json, sys
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse
print(json.dumps({family.name: [sample[:3] for sample in family.samples] for family in parse(sys.stdin.read())}))`;

const records = (log) => log.trim().split("\n").map(JSON.parse);
const statusOf = async (...request) => (await fetch(...request)).status;

/** Three clients whose uploads wait at a proxy until `release`. */
async function cohortInFlight(t, server) {
  let [waiting, release] = [0];
  const released = new Promise((resolve) => (release = resolve));
  const url = await startProxy(t, server.url, ({ route }) => route === "upload" && ++waiting && released);
  const leaving = new AbortController();
  const results = Promise.allSettled([1, 2, 3].map(() => train(url, data, { signal: leaving.signal })));
  t.after(() => (leaving.abort(), results));
  await until("all are uploading", () => waiting === 3);
  return { release, results };
}

test("Prometheus's own parser reads the metrics of a round with a dropout", async (t) => {
  const flags = ["--metrics-listen", "127.0.0.1:0", "--log-format", "json", "--jwt-secret", SECRET];
  const server = await serve(t, flags, { settings: `${TRAIN}[round]\nclients = 5` });
  const leaving = new AbortController();
  const leaver = {
    signal: leaving.signal,
    onProgress: ({ phase }) => phase === "uploading" && leaving.abort(),
  };
  const visit = async (sub) =>
    train(server.url, data, sub === "e" ? leaver : {}, { token: await sign({ sub }) });
  await Promise.allSettled([..."abcde"].map(visit));
  for (const path of [
    "chosen",
    "v1/tasks/chosen/model",
    "v1/tasks/t/chosen",
    "v1/tasks/t/cohorts/chosen/chosen",
  ])
    await fetch(`${server.url}/${path}`, { method: "POST" });

  assert.equal(await statusOf(`${server.url}/metrics`), 401);
  assert.equal(await statusOf(`${server.url}/metrics`, bearer(await sign())), 401);
  const { url } = records(server.log()).find(({ message }) => message === "serving metrics");
  assert.equal(await statusOf(`${url}/readyz`), 200);
  assert.equal(await statusOf(`${url}/v1/tasks/t/model`), 404);
  const input = await (await fetch(`${url}/metrics`)).text();
  assert.doesNotMatch(input, /chosen/);
  const families = JSON.parse(execFileSync(useOperatorPython(), ["-c", PARSE], { input }));
  const value = (name, labels = {}) =>
    Object.values(families)
      .flat()
      .find(
        ([each, has]) => each === name && Object.keys(labels).every((key) => has[key] === labels[key]),
      )?.[2];

  const [record] = (await server.status()).history;
  const expected = [
    ["covey_rounds_total", { task: "t" }, 1],
    ["covey_updates_total", { task: "t" }, 4],
    ["covey_cohorts_total", { outcome: "summed" }, 1],
    ["covey_dropouts_total", { step: "upload" }, 1],
    ["covey_dropouts_total", { step: "share" }, 0],
    ["covey_upload_bytes_total", {}, 4 * record.upload_bytes],
    ["covey_unmask_seconds_count", {}, 1],
    ["covey_http_requests_total", { route: "/v1/tasks/{task}/advertise", status: "200" }, 5],
    ["covey_http_requests_total", { route: "/metrics", status: "401" }, 2],
    ["covey_clients", { task: "t", state: "joined" }, 0],
    ["covey_forwarded_requests_total", {}, 0],
    ["covey_store_errors_total", { store: "database" }, 0],
    ["covey_nodes", {}, 1],
    ["covey_ready", {}, 1],
  ];
  for (const [name, labels, count] of expected) assert.equal(value(name, labels), count, name);
  assert.ok(value("covey_http_received_bytes_total") > 4 * record.upload_bytes);
  assert.ok(value("process_cpu_seconds_total") > 0);
  const manual = ["monitoring", "helper-reference"]
    .map((page) => readFileSync(join(root, `docs/${page}.md`), "utf8"))
    .join();
  for (const name of Object.keys(families)) assert.ok(manual.includes(`\`${name}`), `${name} is documented`);

  const { level, task, round, clients } = records(server.log()).find(
    ({ message }) => message === "committed",
  );
  assert.deepEqual([level, task, round, clients], ["INFO", "t", 1, 4]);
});

test("a flag wins over its variable, an empty one is unset, and --help shows no secret", async (t) => {
  const env = { COVEY_LOG_LEVEL: "debug", COVEY_TLS_CERT: "", COVEY_ALLOW_ANONYMOUS: "1" };
  const server = await serve(t, ["--log-level", "warn", "--trusted-proxy", "::1"], { env });
  assert.equal(await statusOf(`${server.url}/healthz`), 200);
  assert.doesNotMatch(server.log(), /INFO|DEBUG/);

  const secrets = { COVEY_JWT_SECRET: SECRET, COVEY_DATABASE_URL: `postgres://a:${SECRET}@127.0.0.1` };
  const help = await run(["serve", "--help"], secrets);
  assert.match(help, /COVEY_JWT_SECRET\]/);
  assert.ok(!help.includes(SECRET));

  const failure = await run(["check", server.file("none.toml")], { COVEY_LOG_FORMAT: "json" }).catch(
    (e) => e,
  );
  assert.match(records(failure.stderr)[0].message, /none.toml/);
});

test("limits follow the tasks that come and go", async (t) => {
  const server = await serve(t, []);
  const rate = () => server.metric("covey_request_rate_limit");
  const task = (...args) => run(["task", ...args, "--server", server.url]);
  assert.equal(await rate(), 5000);
  await task("create", server.file("big.toml", taskText("big", DENSE, "[round]\nclients = 997")));
  await until("the rate has risen", async () => (await rate()) === 10_000);
  await task("delete", "big");
  await until("the rate has fallen", async () => (await rate()) === 5000);
});

test("on SIGTERM, a cohort in flight commits and the exit code is 0", async (t) => {
  const server = await serve(t, []);
  const { release, results } = await cohortInFlight(t, server);
  assert.equal(await statusOf(`${server.url}/readyz`), 200);
  server.signal("SIGTERM");
  await until("it is not ready", async () => (await statusOf(`${server.url}/readyz`)) === 503);
  assert.equal(await statusOf(`${server.url}/healthz`), 200);
  release();
  const committed = { status: "fulfilled", value: { rounds: 1, reason: "done", version: 1 } };
  assert.deepEqual(await results, Array(3).fill(committed));
  assert.deepEqual(await server.exited, [0, null]);
  const restarted = await serve(t, ["--data-dir", server.file("data")]);
  assert.equal((await restarted.status()).round, 1);
  restarted.signal("SIGINT");
  assert.deepEqual(await restarted.exited, [0, null]);
});

for (const [cause, flags, again] of [
  ["--stop-timeout", ["--stop-timeout", "200ms"], false],
  ["a second signal", [], true],
]) {
  test(`${cause} ends the wait for a cohort`, async (t) => {
    const server = await serve(t, flags);
    await cohortInFlight(t, server);
    server.signal("SIGINT");
    await until("it is stopping", () => server.log().includes("stopping"));
    if (again) server.signal("SIGINT");
    assert.deepEqual(await server.exited, [1, null]);
    assert.ok(server.log().includes(`stopped at ${cause}`));
  });
}
