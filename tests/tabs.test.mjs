/** Browser tabs in rounds against the real binary. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { after } from "node:test";

import { root } from "../tools/run.mjs";
import { startBrowser } from "./support/browser.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import {
  DENSE,
  TRAIN,
  assertClose,
  assertMean,
  examples,
  localUpdate,
  openFile,
} from "./support/updates.mjs";

const browser = await startBrowser();
after(() => browser.close());
const tabs = await Promise.all([0, 1, 2, 3, 4].map(() => browser.tab()));
const datasets = [30, 1, 200, 75, 2000].map((rows, seed) => examples(rows, seed + 1));
const FIVE = `${TRAIN}[round]\nclients = 5\nstep_timeout = "4s"`;

function train(tab, url, { x, y }, { backend = "cpu", rounds = 1, preview } = {}) {
  const visit = async ({ url, x, y, backend, rounds, preview }) => {
    const client = await globalThis.covey.connect(url, { backend, exclusive: false });
    const events = [];
    const data = { x: Float32Array.from(x), y: Int32Array.from(y) };
    const result = await client.train("t", data, {
      rounds,
      preview,
      onProgress: (event) => events.push(event),
    });
    client.close();
    return { ...result, events };
  };
  return tab.evaluate(visit, { url, x: [...x], y: [...y], backend, rounds, preview });
}

test("five tabs finish rounds on WebGPU and the CPU, in workers", async (t) => {
  const server = await serveTask(t, DENSE, FIVE, browser.origin);
  const backends = ["webgpu", "cpu", "webgpu", "cpu", "auto"];
  const worker = tabs[0].waitForEvent("worker");
  const results = await Promise.all(
    tabs.map((tab, i) => train(tab, server.url, datasets[i], { backend: backends[i], rounds: 3 })),
  );

  assert.match((await worker).url(), /worker\.js$/);
  results.forEach(({ events, ...result }, i) => {
    assert.deepEqual(result, { rounds: 3, reason: "done", version: 3 });
    assert.equal(
      events.find(({ phase }) => phase === "training").backend,
      backends[i].replace("auto", "cpu"),
    );
    const phases = [
      "queued",
      "downloading",
      "training",
      "waiting",
      "sharing",
      "uploading",
      "unmasking",
      "committed",
    ];
    assert.deepEqual([...new Set(events.map(({ phase }) => phase))], phases);
    const trained = events.findLast(({ phase }) => phase === "training");
    assert.ok(trained.examples === datasets[i].y.length && trained.examplesPerSecond > 0);
    assert.deepEqual(
      events.find(({ phase }) => phase === "uploading"),
      { phase: "uploading" },
    );
  });
  for (const version of [1, 2, 3]) await assertMean(server.url, version, datasets);
});

test("a tab that closes after it advertises leaves its cohort", async (t) => {
  const server = await serveTask(t, DENSE, FIVE, browser.origin);
  const leaver = await browser.tab();
  const closed = assert.rejects(train(leaver, server.url, examples(5000, 9)));
  await until("the tab has joined", async () => (await server.status()).joined === 1);
  await leaver.close();
  await closed;
  await until("the server has seen it go", async () => (await server.status()).joined === 0);

  await Promise.all(tabs.map((tab, i) => train(tab, server.url, datasets[i])));
  await assertMean(server.url, 1, datasets);
  assert.equal((await server.status()).history[0].dropped, 0);
});

// An update counts once its upload has arrived.
for (const [step, counts] of [
  ["share", false],
  ["upload", false],
  ["unmask", true],
]) {
  fullTest(`a tab that closes at ${step} leaves the right mean`, async (t) => {
    const server = await serveTask(t, DENSE, FIVE, browser.origin);
    const leaver = await browser.tab();
    const url = await startProxy(
      t,
      server.url,
      ({ route }) => route === step && leaver.close().then(() => "stall"),
    );
    const closed = assert.rejects(train(leaver, url, datasets[4]));
    await Promise.all([closed, ...tabs.slice(0, 4).map((tab, i) => train(tab, server.url, datasets[i]))]);

    await assertMean(server.url, 1, datasets.slice(0, counts ? 5 : 4));
    const { history, failures } = await server.status();
    assert.deepEqual([history[0].clients, failures], [counts ? 5 : 4, []]);
  });
}

fullTest("a tab that reloads at the upload counts once, in the next round", async (t) => {
  const server = await serveTask(t, DENSE, FIVE, browser.origin);
  const others = tabs.slice(0, 4).map((tab, i) => train(tab, server.url, datasets[i], { rounds: 2 }));
  const url = await startProxy(
    t,
    server.url,
    ({ route }) => route === "upload" && tabs[4].reload().then(() => "stall"),
  );
  await assert.rejects(train(tabs[4], url, datasets[4]));
  await tabs[4].waitForFunction(() => globalThis.covey);
  const [again] = await Promise.all([train(tabs[4], server.url, datasets[4]), ...others]);

  assert.equal(again.version, 2);
  await assertMean(server.url, 1, datasets.slice(0, 4));
  await assertMean(server.url, 2, datasets);
});

fullTest("more clients than a browser has connections finish rounds without a dropout", async (t) => {
  const settings = `rounds = 3\n${TRAIN}[round]\nclients = 10\n[secure]\nmax_dropout = 0`;
  const server = await serveTask(t, DENSE, settings, browser.origin);
  let [held, mostHeld] = [0, 0];
  const url = await startProxy(t, server.url, ({ route, closed }) => {
    if (route !== "poll") return;
    mostHeld = Math.max(mostHeld, ++held);
    closed.then(() => held--);
  });
  await Promise.all(
    [...tabs, ...tabs, ...tabs].map((tab) => train(tab, url, datasets[0], { rounds: "all" })),
  );
  const { round, failures } = await server.status();
  assert.deepEqual([round, failures], [3, []]);
  assert.ok(mostHeld < 6, `${mostHeld} polls were held at once`);
});

function correlation(a, b) {
  const centre = (values) => {
    const mean = values.reduce((sum, value) => sum + value, 0) / values.length;
    return values.map((value) => value - mean);
  };
  const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
  const [p, q] = [centre(a), centre(b)];
  return dot(p, q) / Math.sqrt(dot(p, p) * dot(q, q));
}

test("the bytes that a tab uploads are uniform and unrelated to its update", async (t) => {
  const model = join(root, "examples/mnist/2nn.onnx");
  const server = await serveTask(t, model, `${TRAIN}[round]\nclients = 3`, browser.origin);
  const uploads = [];
  const url = await startProxy(t, server.url, ({ route, body }) => route === "upload" && uploads.push(body));
  const data = examples(20, 1, 784);
  const results = await Promise.all(tabs.slice(0, 3).map((tab) => train(tab, url, data, { preview: 500 })));

  // The first round has a 64-bit lane for each value and 38 more, and they end the message.
  const update = await localUpdate(openFile(model), data);
  const vectors = uploads.map((body) => body.subarray(-8 * (update.length + 38)));
  assert.equal(vectors.length, 3);
  assert.ok(uploads[0].length - vectors[0].length < 100);
  for (const { events } of results) {
    const { preview } = events.find(({ phase }) => phase === "uploading");
    assertClose(preview.update, update.slice(0, 500), "the preview's update", 1e-7);
    const shown = Buffer.from(Uint32Array.from(preview.masked).buffer);
    assert.equal(vectors.filter((bytes) => bytes.subarray(0, 2000).equals(shown)).length, 1);
  }
  // All three had one update, so a mask that was used twice would show in a difference.
  for (const bytes of [...vectors, Buffer.from(vectors[0].map((byte, i) => byte ^ vectors[1][i]))]) {
    const counts = new Array(256).fill(0);
    bytes.forEach((byte) => counts[byte]++);
    const expected = bytes.length / 256;
    const chiSquared = counts.reduce((sum, count) => sum + (count - expected) ** 2 / expected, 0);
    // Both bounds are about six standard deviations of what truly random bytes give.
    assert.ok(chiSquared > 130 && chiSquared < 410, `chi-squared is ${chiSquared}`);
    const lanes = update.map((_, i) => Number(bytes.readBigInt64LE(8 * i)));
    assert.ok(Math.abs(correlation(lanes, update)) < 6 / Math.sqrt(update.length));
  }
});

fullTest("a page of another origin is told what may be wrong", async (t) => {
  const server = await serveTask(t, DENSE, FIVE, "https://other.example");
  await assert.rejects(train(tabs[0], server.url, datasets[0]), /--allow-origin/);
});
