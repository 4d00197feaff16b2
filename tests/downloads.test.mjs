/** Which of the package's files Chromium fetches for each kind of work, when, and what if one is missing. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after } from "node:test";
import { gzipSync } from "node:zlib";

import { root } from "../tools/run.mjs";
import { serveFolder } from "./support/app.mjs";
import { serveBatches } from "./support/batches.mjs";
import { launch } from "./support/browser.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { field, reportAll, serveStatistics } from "./support/statistics.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { DENSE, THREE, examples, train } from "./support/updates.mjs";

const browser = await launch();
after(() => browser.close());

const FEATURES = Array.from({ length: 13 }, (_, at) => `f${at}`);
const TASK = `${THREE}\n[data]\nfeatures = ${JSON.stringify(FEATURES)}\nlabel = "kind"`;
const ROWS = [0, 1, 2].map((kind) => ({ ...Object.fromEntries(FEATURES.map((name) => [name, kind])), kind }));
const CSV = [Object.keys(ROWS[0]), ...ROWS.map(Object.values)].join("\n");
/** Large enough that `auto` prefers a GPU. */
const LARGE = join(root, "examples/transformer/transformer.onnx");

/**
 * A page in a fresh profile, on a site that lets nothing be cached. `fetched` has the name, without its
 * hash, of each file that was asked for. `rules` may have a function for a name, to alter or delay its reply.
 */
async function openPage(t) {
  const [fetched, rules] = [[], {}];
  let bytes = 0;
  const origin = await serveFolder(t, root, async (reply, path) => {
    if (!path.startsWith("/dist/")) return Object.assign(reply, { status: 200, body: "" });
    const name = path.replace(/^\/dist\/([0-9a-f]{12}\.)?/, "");
    fetched.push(name);
    bytes += gzipSync(reply.body).length;
    reply.headers["cache-control"] = "no-store";
    await rules[name]?.(reply);
  });
  const tab = await browser.newPage();
  t.after(() => tab.close());
  async function load() {
    await tab.goto(`${origin}/index.html`);
    await tab.evaluate(async () => void (globalThis.covey = await import("/dist/index.js")));
  }
  await load();
  /** Gives the result, or the error's code and message. */
  const run = (work, argument) =>
    tab.evaluate(
      `(${work})(globalThis, ${JSON.stringify(argument)}).catch(({ code, message }) => ({ code, message }))`,
    );
  return {
    origin,
    tab,
    fetched,
    rules,
    load,
    run,
    connect: (url, options) =>
      run(async (page, args) => void (page.client = await page.covey.connect(...args)), [url, options ?? {}]),
    assertAtMost(limit) {
      t.diagnostic(`${bytes} bytes gzipped: ${fetched.join(", ")}`);
      assert.ok(bytes <= limit, `it is ${bytes} bytes`);
    },
    /** Holds back these files until the function that it gives is called. */
    hold(...names) {
      let release;
      const released = new Promise((resolve) => (release = resolve));
      for (const name of names) rules[name] = () => released;
      return release;
    },
  };
}

const predict = async ({ client }, rows) => {
  const model = await client.model("t");
  return { outputs: (await model.predict({ rows })).length, backend: model.backend };
};
const PREDICTED = { outputs: 3 * ROWS.length, backend: "cpu" };

async function assertTrains(page, url) {
  const others = [1, 2].map((seed) => train(url, examples(9, seed)));
  const [result] = await Promise.all([
    page.run(({ client }, csv) => client.train("t", { csv }), CSV),
    ...others,
  ]);
  assert.deepEqual(result, { rounds: 1, reason: "done", version: 1 });
}

const missing = (reply) => Object.assign(reply, { status: 404, body: "" });

test("to report statistics, a page downloads at most 200 kB", async (t) => {
  const page = await openPage(t);
  const task = `${field("n", { type: "integer", range: [0, 9], operators: ["sum"] })}[round]\nclients = 3`;
  const server = await serveStatistics(t, task, ["--allow-origin", page.origin]);
  await page.connect(server.url);
  await Promise.all([
    page.run(({ client }) => client.report("t", [{ n: 4 }])),
    reportAll(server.url, [[{ n: 1 }], [{ n: 2 }]]),
  ]);
  assert.equal((await server.latest()).fields.n.sum, 7);
  page.assertAtMost(200_000);
  assert.ok(!page.fetched.includes("batch.wasm"));
});

test("with a helper the limits are the same, and a page fetches no code for cohorts", async (t) => {
  const records = `[helper]\n[statistics]\nmax_records = 1\n${field("n", { range: [0, 9], operators: ["sum"] })}`;
  const reporting = await openPage(t);
  const flags = ({ origin }) => ["--allow-origin", origin];
  await reporting.connect((await serveBatches(t, records, { model: null, flags: flags(reporting) })).url);
  assert.equal((await reporting.run(({ client }) => client.report("t", [{ n: 4 }]))).counted, true);
  reporting.assertAtMost(200_000);

  const page = await openPage(t);
  const { url } = await serveBatches(t, `${TASK}\n[helper]`, { flags: flags(page) });
  await page.connect(url);
  assert.deepEqual(await page.run(predict, ROWS), PREDICTED);
  await page.connect(url);
  const release = page.hold("training.wasm");
  const trained = page.run(({ client }, csv) => client.train("t", { csv }), CSV);
  await until("the protocol's code is asked for before training", () => page.fetched.includes("batch.wasm"));
  release();
  assert.equal((await trained).rounds, 1);
  page.assertAtMost(550_000);
  assert.ok(![...reporting.fetched, ...page.fetched].includes("cohort.wasm"));
});

test("to predict, a page downloads at most 380 kB, and 550 kB in all once it trains too", async (t) => {
  const page = await openPage(t);
  const { url } = await serveTask(t, DENSE, TASK, page.origin);
  await page.connect(url);
  assert.deepEqual(await page.run(predict, ROWS), PREDICTED);
  page.assertAtMost(380_000);
  // This one has a worker of its own.
  await page.connect(url);
  await assertTrains(page, url);
  page.assertAtMost(550_000);
  const modules = page.fetched.filter((name) => name.endsWith(".wasm"));
  assert.deepEqual(modules, [...new Set(modules)]);
  assert.ok(!page.fetched.includes("gpu.wasm"));
});

test("the token is fetched beside the core, and the model beside the engine", async (t) => {
  for (const work of ["predict", "train"]) {
    const page = await openPage(t);
    const server = await serveTask(t, DENSE, TASK, page.origin);
    const blobs = new Set();
    const url = await startProxy(
      t,
      server.url,
      ({ route }) => void (route.length === 64 && blobs.add(route)),
    );
    const [releaseCore, releaseEngine] = [page.hold("covey.wasm"), page.hold("model.wasm", "training.wasm")];
    const connected = page.run(async (page, url) => {
      page.client = await page.covey.connect(url, { token: async () => (page.token = "a token") });
    }, url);
    await page.tab.waitForFunction(() => globalThis.token, undefined, { polling: 50 });
    releaseCore();
    await connected;

    const done = work === "train" ? assertTrains(page, server.url) : page.run(predict, ROWS);
    await until("the graph, the weights and `[data]` are asked for", () => blobs.size === 3);
    await until("the engine is asked for", () => page.fetched.includes("model.wasm"));
    releaseEngine();
    assert.deepEqual(await done, work === "train" ? undefined : PREDICTED);
  }
});

fullTest("the engine does not wait for the model either", async (t) => {
  for (const call of [({ client }) => client.model("t"), ({ client }) => client.train("t", { rows: [] })]) {
    const page = await openPage(t);
    const server = await serveTask(t, DENSE, TASK, page.origin);
    await page.connect(await startProxy(t, server.url, () => "stall"));
    // It ends with its tab.
    page.run(call).catch(() => undefined);
    await until("the engine is asked for", () => page.fetched.includes("model.wasm"));
  }
});

test("a device that may not train fetches neither the model nor the engine", async (t) => {
  const page = await openPage(t);
  const server = await serveTask(t, DENSE, TASK, page.origin);
  const requests = [];
  await page.connect(await startProxy(t, server.url, ({ route }) => void requests.push(route)));
  const held = ({ client }, csv) => client.train("t", { csv }, { mayTrain: () => false, maxWait: 300 });
  assert.equal((await page.run(held, CSV)).reason, "max-wait");
  assert.deepEqual([requests, page.fetched.includes("model.wasm")], [[], false]);
});

for (const file of ["download.wasm", "model.wasm"]) {
  test(`while ${file} is missing, prediction fails with \`load\`, and then works`, async (t) => {
    const page = await openPage(t);
    await page.connect((await serveTask(t, DENSE, TASK, page.origin)).url);
    page.rules[file] = missing;
    const { code, message } = await page.run(predict, ROWS);
    assert.equal(code, "load");
    assert.ok(message.endsWith(`.${file} gave HTTP status 404`), message);
    delete page.rules[file];
    assert.deepEqual(await page.run(predict, ROWS), PREDICTED);
  });
}

for (const file of ["session.wasm", "cohort.wasm", "training.wasm"]) {
  fullTest(`while ${file} is cut short, training fails with \`load\`, and then works`, async (t) => {
    const page = await openPage(t);
    const { url } = await serveTask(t, DENSE, TASK, page.origin);
    await page.connect(url);
    page.rules[file] = (reply) => (reply.body = reply.body.subarray(0, 1000));
    const { code, message } = await page.run(({ client }, csv) => client.train("t", { csv }), CSV);
    assert.equal(code, "load");
    assert.ok(message.includes(file), message);
    delete page.rules[file];
    await assertTrains(page, url);
  });
}

fullTest(
  "without the GPU's part, `auto` uses the CPU, and `webgpu` fails until the part is there",
  async (t) => {
    const page = await openPage(t);
    const open = (backend) =>
      page.run(
        async ({ covey }, [bytes, backend]) =>
          (await covey.loadModel(Uint8Array.from(bytes), { backend })).backend,
        [[...readFileSync(LARGE)], backend],
      );
    page.rules["gpu.wasm"] = missing;
    assert.equal(await open("auto"), "cpu");
    assert.ok(page.fetched.includes("gpu.wasm"));
    const { code, message } = await open("webgpu");
    assert.equal(code, "load");
    assert.match(message, /gpu\.wasm gave HTTP status 404/);
    delete page.rules["gpu.wasm"];
    assert.equal(await open("webgpu"), "webgpu");
  },
);

test("a page that has gone offline takes the engine from the browser's cache, however stale", async (t) => {
  const page = await openPage(t);
  const { url } = await serveTask(t, DENSE, TASK, page.origin);
  for (const file of ["download.wasm", "model.wasm"])
    page.rules[file] = ({ headers }) => (headers["cache-control"] = "max-age=0");
  await page.connect(url);
  assert.deepEqual(await page.run(predict, ROWS), PREDICTED);
  await page.load();
  await page.connect(url);
  await page.tab.context().setOffline(true);
  assert.deepEqual(await page.run(predict, ROWS), PREDICTED);
});
