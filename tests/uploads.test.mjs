/** A client of a task with a helper, against the real binary: what it sends, and what outlasts its page. */

import assert from "node:assert/strict";
import { readdirSync, rmSync } from "node:fs";
import { join as joinPath } from "node:path";

import { connect } from "@covey/sdk";

import { EXACT, gatedHelper, serveBatches } from "./support/batches.mjs";
import { startBrowser } from "./support/browser.mjs";
import { CSV_DATA, elsewhere, join, ROWS, visitElsewhere } from "./support/elsewhere.mjs";
import { files } from "./support/operator.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { field, report } from "./support/statistics.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { assertMean, DENSE, examples, THREE, train, TRAIN } from "./support/updates.mjs";

const NOISED = `${THREE}\n[helper]\n`;
const [DONE, SPENT] = [
  { rounds: 1, reason: "done", version: 0 },
  { rounds: 0, reason: "budget-spent", version: 0 },
];
const datasets = [40, 7, 120].map((rows, seed) => examples(rows, seed + 1));
const unread = () => assert.fail("the data was read");

/** A proxy that notes the requests. While `stalls` is set, no report gets through it. */
async function watch(t, server) {
  const seen = { stalls: false, routes: [], reports: [] };
  seen.url = await startProxy(t, server.url, ({ route, method, body }) => {
    if (method === "POST") seen.routes.push(route);
    if (method !== "POST" || route !== "reports") return;
    seen.reports.push(body);
    return seen.stalls && "stall";
  });
  return seen;
}

/** Two more visitors fill the batch, which must then commit with one report of the device under test. */
async function assertCountedOnce(server) {
  for (const data of datasets.slice(1)) assert.deepEqual(await train(server.url, data), DONE);
  const { history } = await server.until("the batch commits", ({ history }) => history.length > 0);
  assert.deepEqual(
    history.map(({ clients }) => clients),
    [3],
  );
}

/** Starts to train, and gives the client once its report is under way and stalled. */
async function cutOff(seen, options, signal) {
  const [client, before] = [await connect(seen.url, options), seen.reports.length];
  seen.stalls = true;
  const ended = client.train("t", datasets[0], { signal }).catch(({ code }) => code);
  await until("the report is under way", () => seen.reports.length > before, 10);
  seen.stalls = false;
  return { client, ended };
}

test("a visitor uploads once, and learns from one request that its budget is spent", async (t) => {
  const seen = await watch(t, await serveBatches(t, NOISED));
  const [client, events] = [await connect(seen.url), []];
  t.after(() => client.close());
  assert.deepEqual(await client.train("t", datasets[0], { onProgress: (event) => events.push(event) }), DONE);
  assert.deepEqual(
    [...new Set(events.map(({ phase }) => phase))],
    ["queued", "downloading", "training", "uploading", "uploaded"],
  );
  assert.deepEqual(events.at(-1), { phase: "uploaded", version: 0, rounds: 1 });
  assert.deepEqual([...new Set(seen.routes.splice(0))], ["check-in", "offer", "reports"]);

  await client.forget();
  const onProgress = ({ phase }) => assert.equal(phase, "queued");
  assert.deepEqual(await client.train("t", unread, { onProgress }), SPENT);
  assert.deepEqual([seen.routes, seen.reports.length], [["check-in"], 1]);
});

test("a call for more rounds than the budget covers ends with its upload", async (t) => {
  const server = await serveBatches(t, NOISED);
  assert.deepEqual(await train(server.url, datasets[0], { rounds: 5, maxWait: 5000 }), {
    ...SPENT,
    rounds: 1,
  });
});

test("with several rounds a client waits for each next batch, and the means are exact", async (t) => {
  const server = await serveBatches(t, NOISED + EXACT);
  const results = await Promise.all(datasets.map((data) => train(server.url, data, { rounds: 2 })));
  assert.deepEqual(results, Array(3).fill({ rounds: 2, reason: "done", version: 1 }));
  await server.until("both batches commit", ({ history }) => history.length === 2);
  for (const version of [1, 2]) await assertMean(server.url, version, datasets);
});

test("under noise, good, invalid and NaN data make the same requests", async (t) => {
  const bit = field("bit", { range: [0, 1], operators: ["sum"] });
  const [model, statistics] = await Promise.all([
    serveBatches(t, `${TRAIN}[helper]`),
    serveBatches(t, `[helper]\n[statistics]\nmax_records = 1\n${bit}`, { model: null }),
  ]);
  const { x, y } = datasets[2];
  const huge = x.map((value) => value * 1e30);
  for (const [server, visit, inputs, codes] of [
    [
      model,
      train,
      [
        { x, y },
        { x: x.subarray(1), y },
        { x: huge, y },
      ],
      ["invalid-data", "diverged"],
    ],
    [statistics, report, [[{ bit: 1 }], [{ bit: "one" }], [{ bit: NaN }]], ["invalid-data", "invalid-data"]],
  ]) {
    const requests = [];
    const url = await startProxy(t, server.url, ({ url, body }) => void requests.push([url, body.length]));
    // This one waits for the first batch to open, and so may ask more often.
    await visit(server.url, inputs[0]);
    const [traces, endings] = [[], []];
    for (const data of inputs) {
      endings.push(
        await visit(url, data).then(
          ({ reason }) => reason,
          ({ code }) => code,
        ),
      );
      traces.push(requests.splice(0).sort());
    }
    assert.deepEqual(endings, ["done", ...codes]);
    assert.ok(traces[0].some(([url]) => url.includes("/reports")));
    assert.deepEqual(traces.slice(1), [traces[0], traces[0]]);
  }
});

test("elsewhere, a helper's noise counts only with its key, and a pinned client takes nothing else", async (t) => {
  visitElsewhere(t);
  const helper = await gatedHelper(t);
  const [noised, exact, small, cohorts] = await Promise.all([
    ...[TRAIN, EXACT, THREE].map((settings) => serveBatches(t, settings + helper.table)),
    serveTask(t, DENSE, THREE),
  ]);
  // The generator of P-256.
  const other = "A2sX0fLhLEJH-Lzm5WOkQPJ3A32BLeszoPShOUXYmMKW";
  const { key } = helper;
  for (const [at, [server, options, ...cures]] of [
    [noised, { helper: key }],
    [noised, { helper: [other, key] }],
    [noised, {}, /helper: "KEY"/, /{ policy: { allowCentral: true } }/],
    [noised, { policy: { allowCentral: true } }],
    [noised, { helper: other, policy: { allowExact: true } }, /\[helper]/, /{ helper: undefined }/],
    [noised, { helper: key, policy: { maxEpsilon: 4 } }, /epsilon = 4/, /maxEpsilon: [78]\./],
    [exact, { helper: key }, /mechanism = "helper"/, /allowExact: true/],
    [exact, { helper: key, policy: { allowExact: true } }],
    [small, { helper: key }, /min_clients = 20/, /minClients: 3/],
    [small, { helper: key, policy: { minClients: 3 } }],
    [cohorts, { helper: key, policy: { allowExact: true, minClients: 3 } }, /\[helper]/, /helper: undefined/],
    [cohorts, {}, /also add \[helper]/, /allowExact: true/],
  ].entries()) {
    const data = cures.length ? unread : datasets[1];
    const visit = train(elsewhere(server.url), data, {}, { account: `${at}`, ...options });
    if (cures.length === 0) assert.deepEqual(await visit, DONE);
    for (const message of cures) await assert.rejects(visit, { code: "policy", message });
  }
  for (const helper of ["", [], key.slice(1), [key, 7]])
    await assert.rejects(connect(noised.url, { helper }), { code: "invalid-options" });
});

for (const isPaid of [true, false]) {
  test(`a report that was cut off ${isPaid ? "after" : "before"} its payment goes from the next client`, async (t) => {
    const [server, stateDir] = [await serveBatches(t, NOISED), files(t)("state")];
    const seen = await watch(t, server);
    const { client, ended } = await cutOff(seen, { stateDir });
    client.close();
    assert.equal(await ended, "closed");
    if (!isPaid)
      for (const name of readdirSync(stateDir))
        if (name.endsWith(".batches")) rmSync(joinPath(stateDir, name));

    const next = await connect(seen.url, { stateDir });
    t.after(() => next.close());
    await until("it is sent with no call", () => seen.reports.length === 2, 10);
    assert.deepEqual(await next.train("t", unread), DONE);
    assert.deepEqual(await train(seen.url, unread, {}, { stateDir }), SPENT);
    assert.deepEqual(seen.reports, [seen.reports[0], seen.reports[0]]);
    await assertCountedOnce(server);
  });
}

test("an abort and `forget` drop a report that was cut off, and give no budget back", async (t) => {
  const [seen, stateDir] = [await watch(t, await serveBatches(t, NOISED)), files(t)("state")];
  const stop = new AbortController();
  const aborted = await cutOff(seen, { stateDir, account: "aborts" }, stop.signal);
  stop.abort();
  aborted.client.close();
  const forgotten = await cutOff(seen, { stateDir, account: "forgets" });
  forgotten.client.close();
  assert.deepEqual([await aborted.ended, await forgotten.ended], ["aborted", "closed"]);
  const next = await connect(seen.url, { stateDir, account: "forgets" });
  await next.forget();
  next.close();

  const kept = () => readdirSync(stateDir, { recursive: true }).filter((name) => name.includes("unsent"));
  await until("neither is kept", () => kept().length === 0, 10);
  for (const account of ["aborts", "forgets"])
    assert.deepEqual(await train(seen.url, unread, {}, { stateDir, account }), SPENT);
  assert.equal(seen.reports.length, 2);
});

test("covey join sends the report of a run that was killed, and takes a key", async (t) => {
  const [helper, file] = [await gatedHelper(t), files(t)];
  const server = await serveBatches(t, THREE + helper.table + CSV_DATA);
  const [seen, stop] = [await watch(t, server), new AbortController()];
  const flags = ["--data", file("rows.csv", ROWS), "--state-dir", file("state"), "--helper", helper.key];
  seen.stalls = true;
  const killed = assert.rejects(join(t, seen.url, flags, {}, stop.signal), { name: "AbortError" });
  await until("the report is under way", () => seen.reports.length === 1, 10);
  stop.abort();
  await killed;
  seen.stalls = false;

  assert.deepEqual(await join(t, seen.url, flags), { ...SPENT, rounds: 1 });
  assert.deepEqual(await join(t, seen.url, flags), SPENT);
  assert.deepEqual(seen.reports, [seen.reports[0], seen.reports[0]]);
  await assertCountedOnce(server);
  await assert.rejects(join(t, seen.url, [...flags, "--helper", "nonsense"]), {
    stderr: /not a helper's key/,
  });
});

async function startProfile(t, settings) {
  const browser = await startBrowser({ webgpu: false });
  t.after(() => browser.close());
  const server = await serveBatches(t, settings, { flags: ["--allow-origin", browser.origin] });
  const seen = await watch(t, server);
  const visit = async ([url, x, y, exclusive, forgets]) => {
    const client = await globalThis.covey.connect(url, { exclusive });
    if (forgets) await client.forget();
    const stop = new AbortController();
    const onProgress = ({ cause }) => cause === "last-round" && stop.abort();
    return client.train("t", { x, y }, { onProgress, signal: stop.signal }).catch(() => "waits");
  };
  const trainIn = (tab, { exclusive, forgets } = {}) =>
    tab.evaluate(visit, [seen.url, [...datasets[0].x], [...datasets[0].y], exclusive, forgets]);
  return { browser, server, seen, trainIn };
}

fullTest("the upload of a tab that closes goes from the next page, as soon as that connects", async (t) => {
  const { browser, server, seen, trainIn } = await startProfile(t, NOISED);
  const closing = await browser.tab();
  seen.stalls = true;
  trainIn(closing).catch(() => undefined);
  await until("the report is under way", () => seen.reports.length === 1, 10);
  await closing.close();
  seen.stalls = false;

  const next = await browser.tab();
  await next.evaluate(
    async (url) => void (globalThis.client = await globalThis.covey.connect(url)),
    seen.url,
  );
  await until("it is sent with no call", () => seen.reports.length === 2, 10);
  assert.deepEqual(await next.evaluate(() => globalThis.client.train("t", { rows: [] })), DONE);
  assert.deepEqual(await trainIn(await browser.tab()), SPENT);
  assert.deepEqual(seen.reports, [seen.reports[0], seen.reports[0]]);
  await assertCountedOnce(server);
});

fullTest("tabs that take no turns, and one that forgets, put one report into a batch", async (t) => {
  const { browser, server, seen, trainIn } = await startProfile(t, NOISED + EXACT);
  const tabs = [await browser.tab(), await browser.tab()];
  const results = await Promise.all(tabs.map((tab) => trainIn(tab, { exclusive: false })));
  assert.deepEqual(new Set(results), new Set([DONE, "waits"]));
  assert.equal(await trainIn(await browser.tab(), { forgets: true }), "waits");
  assert.equal(new Set(seen.reports.map((body) => body.toString("hex"))).size, 1);
  await assertCountedOnce(server);
  await assertMean(server.url, 1, datasets);
});
