/** Which version a page gets: by its schema, through restarts, and with the server gone. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { after } from "node:test";

import { connect } from "@covey/sdk";

import { useReleasedPackage } from "../tools/released.mjs";
import { root } from "../tools/run.mjs";
import { startBrowser } from "./support/browser.mjs";
import { files } from "./support/operator.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { newSite, newStorage } from "./support/site.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { DENSE, THREE, examples, fixture, train } from "./support/updates.mjs";

const folders = {};
const browser = await startBrowser({ webgpu: false, folders });
after(() => browser.close());
const CONV = fixture("conv.onnx");
const withData = (keys) => `${THREE}\n[data]\n${keys}`;

const round = (url, schema) =>
  Promise.all([1, 2, 3].map((seed) => train(url, examples(20, seed), { schema })));
const refused = (command, pattern) =>
  assert.rejects(command, ({ stderr }) => (assert.match(stderr, pattern), true));

/** What a page would have: the model's `key`, or the error's code. */
async function look(url, options, { key = "version", task = "t", token } = {}) {
  const client = await connect(url, { token });
  const seen = client.model(task, options).then(
    (model) => model[key],
    (error) => error.code,
  );
  return seen.finally(() => client.close());
}

const versionsOf = (url, schemas, settings) =>
  Promise.all(schemas.map((schema) => look(url, { schema }, settings)));

for (const database of ["SQLite", "PostgreSQL"]) {
  test(`each schema has its own published and latest version, in ${database}`, async (t) => {
    const flags = ["--blob-grace", "0s", ...(database === "SQLite" ? [] : (await newStorage()).flags)];
    const settings = withData('schema = "v1 &é"\n[server]\nkeep_versions = 1');
    const { url, admin, status } = await serveTask(t, DENSE, settings, undefined, flags);
    const pages = () => versionsOf(url, ["v1 &é", "v2", undefined]);
    await round(url, "v1 &é");
    await admin("model", "publish", "t");
    await round(url, "v1 &é");
    assert.deepEqual(await pages(), [1, "schema-mismatch", 1]);

    await admin("task", "restart", "t", "--set", `model=${CONV}`, "--set", "data.schema=v2");
    assert.deepEqual(await pages(), [1, 3, 1]);
    await admin("model", "push", "t", CONV);
    await admin("model", "publish", "t");
    await admin("model", "push", "t", CONV);
    assert.deepEqual(await pages(), [1, 4, 4]);
    assert.deepEqual((await status()).served, [
      { schema: "v2", version: 4, published: true },
      { schema: "v1 &é", version: 1, published: true },
    ]);
    assert.equal(await look(url, { schema: "v2", version: 1 }), "schema-mismatch");

    // Retention has passed over what the first schema's pages get next.
    await until("version 0 is gone", async () => (await look(url, { version: 0 })) === "unknown-version");
    await admin("model", "unpublish", "t", "--schema", "v1 &é");
    assert.deepEqual(await pages(), [2, 4, 4]);
    const { stdout } = await admin("model", "unpublish", "t");
    assert.deepEqual(await pages(), [2, 5, 5]);
    assert.match(stdout, /Pages of schema "v1 &é" get version 2/);
    await refused(admin("model", "unpublish", "t", "--schema", "v3"), /never had the schema "v3"/);
  });
}

test("after a restart, pages keep the last run's model until the new one has trained or is published", async (t) => {
  const { url, admin } = await serveTask(t, DENSE, THREE);
  await round(url);
  await admin("task", "restart", "t");
  await admin("task", "restart", "t");
  assert.equal(await look(url), 1);
  await admin("model", "publish", "t");
  assert.equal(await look(url), 3);
  await admin("model", "unpublish", "t");
  await round(url);
  assert.equal(await look(url), 4);

  // The pages from before the task had a schema name none.
  await admin("task", "restart", "t", "--set", "data.schema=v2");
  await round(url, "v2");
  await admin("model", "publish", "t");
  assert.deepEqual(await versionsOf(url, [undefined, "v2"]), [4, 6]);
});

test("a schema that comes before any training holds no page to the untrained model", async (t) => {
  const { url, admin } = await serveTask(t, DENSE, THREE);
  await admin("task", "restart", "t", "--set", "data.schema=v1");
  await round(url, "v1");
  assert.deepEqual(await versionsOf(url, [undefined, "v1"]), [2, 2]);
});

test("a change of [data] that keeps its meaning reaches pages without a round", async (t) => {
  const { url, admin } = await serveTask(t, DENSE, `rounds = 1\n${THREE}\n[evaluate]`);
  await round(url);
  const update = (setting) => admin("task", "update", "t", "--set", `data.${setting}`);
  await refused(update('classes=["1","0","2"]'), /another `data.classes`/);
  for (const setting of ['classes=["0","b","c"]', "missing=skip"]) await update(setting);
  for (const options of [{}, { version: 1 }])
    assert.deepEqual(await look(url, options, { key: "classes" }), ["0", "b", "c"]);
  const cells = Array(13).fill(1);
  const csv = [`${cells.map((_, i) => `x${i}`)},label`, `${cells},b`, `${cells.with(0, "")},c`].join("\n");
  const evaluate = async () => {
    const client = await connect(url);
    return client.evaluate("t", { csv }).finally(() => client.close());
  };
  for (const { counted } of await Promise.all([evaluate(), evaluate(), evaluate()])) assert.ok(counted);
});

test("clients score a version of their own schema", async (t) => {
  const { url, admin } = await serveTask(t, DENSE, withData('schema = "v1"\n[evaluate]'));
  await admin("model", "publish", "t");
  await admin("task", "restart", "t", "--set", "data.schema=v2");
  const evaluate = async (version) => {
    const client = await connect(url);
    return client.evaluate("t", examples(9, 1), { schema: "v2", version }).finally(() => client.close());
  };
  await assert.rejects(evaluate(0), { code: "schema-mismatch" });
  for (const { version } of await Promise.all([evaluate(), evaluate(), evaluate()])) assert.equal(version, 1);
});

test("a version keeps its [data], and another meaning takes a restart", async (t) => {
  const { url, admin, status } = await serveTask(t, DENSE, withData('classes = ["x", "y", "z"]'));
  const update = (setting) => admin("task", "update", "t", "--set", `data.${setting}`);
  const classes = (options) => look(url, options, { key: "classes" });
  // Nothing has been learned yet.
  await update('classes=["a","b","c"]');
  assert.deepEqual(await classes({ version: 0 }), ["a", "b", "c"]);
  await round(url);
  for (const harmless of [
    "delimiter=;",
    "encoding=latin1",
    "missing=skip",
    "label=label",
    "fill=0",
    "schema=v1",
  ])
    await update(harmless);
  const others = ['classes=["b","a","c"]', "classes=", "scale=2", "offset=1", "label=z", "fill=-1"];
  for (const setting of [...others, "schema=v2", "schema="])
    await refused(update(setting), new RegExp(`another \`data.${setting.split("=")[0]}\`.*task restart`));
  assert.deepEqual(await versionsOf(url, [undefined, "v1"]), [1, 1]);

  const file = files(t);
  const pulled = [file("old.onnx"), file("old.safetensors")];
  for (const path of pulled) await admin("model", "pull", "t", "-o", path);
  await admin("task", "restart", "t", "--set", 'data.classes=["b","a","c"]');
  for (const options of [{}, { version: 1 }]) assert.deepEqual(await classes(options), ["a", "b", "c"]);
  for (const path of pulled)
    await refused(admin("model", "push", "t", path), /trained with another `data.classes`/);
  assert.equal((await status()).version, 2);

  await admin("task", "restart", "t", "--set", 'data.classes=["a","b","c"]', "--set", "data.schema=v2");
  for (const path of pulled) await admin("model", "push", "t", path);
  assert.equal(await look(url, { schema: "v2" }), 5);
});

test("a served file cannot change what a trained task's data means", async (t) => {
  const site = await newSite(t);
  const file = files(t);
  const task = (keys) => file("t.toml", `name = "t"\nmodel = ${JSON.stringify(DENSE)}\n[data]\n${keys}`);
  const server = await site.serve([task("scale = 1")]);
  await server.admin("model", "push", "t", DENSE);
  await server.kill();
  await assert.rejects(site.serve([task("scale = 255")]), /has trained with another `data.scale`/);
});

test("the runs of format 1 get their schemas, and keep their published version", async (t) => {
  const site = await newSite(t);
  cpSync(join(root, "tests/formats/1"), site.path("covey-data"), { recursive: true });
  // As if the second run of "private" had brought a schema, and a version of the first were published.
  const edit = `UPDATE tasks SET published = 1, definition = json_set(definition, '$.data.schema', 'v2')
                WHERE name = 'private'`;
  const sqlite = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
  execFileSync("python3", ["-c", sqlite, site.path("covey-data/covey.sqlite"), edit]);
  const { url, admin } = await site.serve([]);
  const [{ token }] = await site.run(["token", "ann"]);
  const pages = (task) => versionsOf(url, [undefined, "v2"], { task, token });
  assert.deepEqual(await pages("plants"), [2, 2]);
  assert.deepEqual(await pages("private"), [1, 3]);
  await admin("model", "unpublish", "private");
  assert.deepEqual(await pages("private"), [3, 3]);
});

/** A tab whose requests a proxy can leave unanswered. */
async function openPage(t, server) {
  let isSilent = false;
  const url = await startProxy(t, server.url, () => isSilent && "stall");
  const tab = await browser.tab();
  t.after(() => tab.close());
  await tab.evaluate(async (url) => void (globalThis.client = await globalThis.covey.connect(url)), url);
  const { x, y } = JSON.parse(readFileSync(fixture("dense.json")));
  return {
    tab,
    url,
    silence: (silent = true) => void (isSilent = silent),
    model: (options) =>
      tab.evaluate(
        (options) =>
          globalThis.client.model("t", options).then(
            ({ version }) => version,
            ({ code }) => code,
          ),
        options,
      ),
    train: (schema) =>
      Promise.all([
        tab.evaluate(([data, schema]) => globalThis.client.train("t", data, { schema }), [{ x, y }, schema]),
        ...[1, 2].map((seed) => train(server.url, examples(20, seed), { schema })),
      ]),
  };
}

async function offline(use) {
  await browser.setOffline(true);
  await use().finally(() => browser.setOffline(false));
}

test("with the server silent a page has the published version, not one that it trained or named", async (t) => {
  const server = await serveTask(t, DENSE, THREE, browser.origin);
  await round(server.url);
  await round(server.url);
  await server.admin("model", "publish", "t", "--version", "1");
  const page = await openPage(t, server);
  await page.train();
  await page.model({ version: 0 });
  await offline(async () => assert.equal(await page.model(), "network"));

  assert.equal(await page.model(), 1);
  for (const version of [0, 2, 3]) await page.model({ version });
  await page.train();
  page.silence();
  assert.equal(await page.model(), 1);
});

test("offline, each schema has its own version", async (t) => {
  const server = await serveTask(t, DENSE, withData('schema = "v1"'), browser.origin);
  const page = await openPage(t, server);
  await round(server.url, "v1");
  await page.train("v1");
  await server.admin("task", "restart", "t", "--set", `model=${CONV}`, "--set", "data.schema=v2");
  await offline(async () => assert.equal(await page.model({ schema: "v2" }), "network"));
  assert.equal(await page.model({ schema: "v2" }), 3);
  await offline(async () => {
    for (const [schema, version] of [
      ["v1", 1],
      ["v2", 3],
      [undefined, 1],
    ])
      assert.equal(await page.model({ schema }), version);
    assert.equal(await page.model({ schema: "v2", version: 1 }), "network");
  });
});

fullTest("of what the released package cached, the version that it was served comes first", async (t) => {
  folders.released = useReleasedPackage();
  const server = await serveTask(t, DENSE, withData('schema = "v1"'), browser.origin);
  await server.admin("model", "publish", "t");
  await round(server.url, "v1");
  const page = await openPage(t, server);
  await page.tab.evaluate(async (url) => {
    globalThis.client = await (await import("/released/index.js")).connect(url);
  }, page.url);
  assert.equal(await page.model(), 0);
  await page.train("v1");
  // The upgraded page only connects before it goes offline.
  await page.tab.evaluate(
    async (url) => void (globalThis.client = await globalThis.covey.connect(url)),
    page.url,
  );
  await page.tab.waitForFunction(() => {
    const files = globalThis.performance.getEntriesByType("resource").map(({ name }) => name);
    return ["download.wasm", "model.wasm"].every((part) => files.some((name) => name.endsWith(part)));
  });
  await offline(async () => {
    const asked = [{}, { version: 1 }, { schema: "v1" }, { schema: "v2" }];
    assert.deepEqual(await Promise.all(asked.map(page.model)), [0, 1, 0, "network"]);
  });
});
