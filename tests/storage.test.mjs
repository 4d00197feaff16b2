/** What a browser stores: cached versions and kept models. */

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { mkdirSync, readFileSync } from "node:fs";
import { after, test } from "node:test";

import { connect, loadModel } from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { files } from "./support/operator.mjs";
import { serveTask, startProxy } from "./support/server.mjs";
import { DENSE, THREE, assertClose, examples, fixture, train } from "./support/updates.mjs";

const browser = await startBrowser({ webgpu: false });
after(() => browser.close());
const pytorch = JSON.parse(readFileSync(fixture("dense.json")));
const CLASSES = ["a", "b", "c"];
const TASK = `${THREE}\n[data]\nclasses = ${JSON.stringify(CLASSES)}`;

/** Runs in a page. `dump` and `restore` know nothing of Covey: they copy any database, bytes as base64. */
function install({ x, y }) {
  const result = (request) =>
    new Promise((resolve, reject) => {
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    });
  Object.assign(globalThis, {
    data: { x, y },
    look: async (model) =>
      model && { version: model.version, classes: model.classes, output: [...(await model.predict(x))] },
    code: (call) =>
      call.then(
        () => "no error",
        (error) => error.code,
      ),
    async dump(name) {
      const database = await result(indexedDB.open(name));
      const stores = {};
      for (const each of database.objectStoreNames) {
        const store = database.transaction(each).objectStore(each);
        const [keys, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(result));
        stores[each] = { keyPath: store.keyPath, keys, values };
      }
      database.close();
      const encode = (_, value) =>
        value instanceof Uint8Array ? { base64: btoa(String.fromCharCode(...value)) } : value;
      return JSON.parse(JSON.stringify({ version: database.version, stores }, encode));
    },
    async restore(name, copy) {
      const decode = (_, value) =>
        value?.base64 ? Uint8Array.from(atob(value.base64), (c) => c.charCodeAt(0)) : value;
      const { version, stores } = JSON.parse(JSON.stringify(copy), decode);
      await result(indexedDB.deleteDatabase(name));
      const request = indexedDB.open(name, version);
      request.onupgradeneeded = () => {
        for (const [each, { keyPath, keys, values }] of Object.entries(stores)) {
          const store = request.result.createObjectStore(each, { keyPath });
          values.forEach((value, i) => store.put(value, keyPath ? undefined : keys[i]));
        }
      };
      (await result(request)).close();
    },
  });
}

/** A freshly loaded tab with `client`. */
async function openTab(t, url, account) {
  const tab = await browser.tab();
  t.after(() => tab.close());
  await tab.evaluate(install, pytorch);
  const open = async ([url, account]) =>
    void (globalThis.client = await globalThis.covey.connect(url, { account }));
  await tab.evaluate(open, [url, account]);
  const name = `covey ${JSON.stringify([url, account ?? null])}`;
  return {
    tab,
    /** `call` gets the page's globals. */
    run: (call) => tab.evaluate(`(${call})(globalThis)`),
    dump: () => tab.evaluate((name) => globalThis.dump(name), name),
    restore: (copy) => tab.evaluate(([name, copy]) => globalThis.restore(name, copy), [name, copy]),
  };
}

const latest = async ({ client, look }) => look(await client.model("t"));
const mine = async ({ client, look }) => look(await client.kept("mine"));

/** The page and two clients in Node commit a round. */
async function round({ run }, url) {
  const visit = run(({ client, data }) => client.train("t", data));
  await Promise.all([1, 2].map((seed) => train(url, examples(20, seed))));
  assert.equal((await visit).reason, "done");
}

test("versions are downloaded once, are few, and predict with the server gone", async (t) => {
  const server = await serveTask(t, DENSE, TASK, browser.origin);
  let [downloads, stall] = [0, false];
  const url = await startProxy(
    t,
    server.url,
    ({ route }) => ((downloads += route.length === 64), stall && "stall"),
  );
  const page = await openTab(t, url);
  const seen = [];
  for (let version = 0; version < 4; version++) {
    seen.push(await page.run(latest));
    await round(page, server.url);
  }
  await round(page, server.url);
  await round(page, server.url);
  // The graph, `[data]`, and the weights of six versions.
  assert.equal(downloads, 8);
  const { stores } = await page.dump();
  assert.deepEqual(
    [stores.versions.values.map(({ version }) => version), stores.blobs.keys.length],
    [[2, 3, 5], 5],
  );

  const reloaded = await openTab(t, url);
  stall = true;
  assert.equal((await reloaded.run(latest)).version, 5);
  await browser.setOffline(true);
  t.after(() => browser.setOffline(false));
  assert.deepEqual(
    await reloaded.run(async ({ client, look }) => look(await client.model("t", { version: 2 }))),
    seen[2],
  );
  assert.equal(await reloaded.run(({ client, code }) => code(client.model("t", { version: 0 }))), "network");
});

test("the rounded weights that training gets do not replace a cached version", async (t) => {
  const server = await serveTask(t, DENSE, `${TASK}\n[compression]\ndownload_bits = 8`, browser.origin);
  const page = await openTab(t, server.url);
  const exact = await page.run(latest);
  await round(page, server.url);
  await server.kill();
  assert.deepEqual(await page.run(latest), exact);
});

test("a fine-tuned model is kept for its account alone, exported, and forgotten", async (t) => {
  const server = await serveTask(t, DENSE, TASK, browser.origin);
  const [ann, bo] = [await openTab(t, server.url, "ann"), await openTab(t, server.url, "bo")];
  const { tuned, onnx } = await ann.run(async ({ client, data, look }) => {
    const model = await client.model("t");
    await model.fit(data, { learningRate: 0.5 });
    const [tuned, onnx] = [await look(model), [...(await model.export())]];
    await Promise.all([client.keep("mine", model), model.fit(data), client.keep("spare", model)]);
    return { tuned, onnx };
  });
  assert.notDeepEqual(tuned.output, (await bo.run(latest)).output);
  assert.equal(await bo.run(mine), undefined);

  await server.kill();
  const again = await openTab(t, server.url, "ann");
  assert.deepEqual(await again.run(mine), { ...tuned, version: 0, classes: CLASSES });
  const exported = await loadModel(Uint8Array.from(onnx));
  assert.deepEqual([exported.version, exported.classes], [0, CLASSES]);
  assertClose(await exported.predict(pytorch.x), tuned.output, "the export");

  await again.run(({ client }) => client.discard("spare"));
  assert.deepEqual((await again.dump()).stores.kept.keys, ["mine"]);
  await again.run(({ client }) => (client.close(), client.forget()));
  assert.equal(await ann.run(mine), undefined);
  const names = await ann.run(async () => (await indexedDB.databases()).map(({ name }) => name));
  assert.deepEqual(
    names.filter((name) => name.includes(`${server.url}"`)),
    [`covey ["${server.url}","bo"]`],
  );
});

test("a download that ends after close and forget leaves nothing behind", async (t) => {
  const server = await serveTask(t, DENSE, TASK, browser.origin);
  const page = await openTab(t, server.url);
  const databases = await page.run(async ({ client }) => {
    const model = client.model("t");
    client.close();
    await client.forget();
    await model;
    return (await indexedDB.databases()).map(({ name }) => name);
  });
  assert.deepEqual(
    databases.filter((name) => name.includes(server.url)),
    [],
  );
});

// A copy of what format 1 wrote. Every later release must open it, so it is never written anew.
const formatOne = () => JSON.parse(readFileSync(new URL("support/storage-1.json", import.meta.url)));

test("storage of the first format opens", async (t) => {
  const server = await serveTask(t, DENSE, TASK, browser.origin);
  const page = await openTab(t, server.url);
  await server.kill();
  await page.restore(formatOne());
  for (const { version, classes, output } of [await page.run(latest), await page.run(mine)]) {
    assert.deepEqual([version, classes], [0, CLASSES]);
    assertClose(output, pytorch.output, "the output");
  }
});

// These bytes and names are the first format, written out apart from the code. They never change.
test("local parameters, a spent budget and a device's secret of the first format hold", async (t) => {
  const sha256 = (...parts) =>
    createHash("sha256").update(Buffer.concat(parts.map((part) => Buffer.from(part))));
  const hex = (text) => sha256(text).digest("hex");
  const file = files(t);
  const plant = async ({ url }, records, ledger) => {
    const [name, page] = [`covey ["${url}",null]`, await openTab(t, url)];
    const database = (keys, values) => {
      const stores = Object.entries(formatOne().stores).map(([each, { keyPath }]) => [
        each,
        { keyPath, keys: [], values: [] },
      ]);
      const records = {
        keyPath: null,
        keys,
        values: values.map((bytes) => ({ base64: bytes.toString("base64") })),
      };
      return { version: 1, stores: { ...Object.fromEntries(stores), records } };
    };
    await page.restore(
      database(
        Object.keys(records).map((kind) => ["t", kind]),
        Object.values(records),
      ),
    );
    await page.tab.evaluate(
      (copy) => globalThis.restore("covey ledgers", copy),
      database([hex(`${name} t`)], [ledger]),
    );
    mkdirSync(file(hex(name)));
    for (const [kind, bytes] of Object.entries(records)) file(`${hex(name)}/${hex("t")}.${kind}`, bytes);
    file(`${hex(name)}.${hex("t")}.ledger`, ledger);
    const client = await connect(url, { stateDir: file(".") });
    t.after(() => client.close());
    return [page.run, (call) => call({ client, data: { x: pytorch.x, y: pytorch.y } })];
  };

  const personal = THREE.replace("[train]", '[train]\nlocal = ["0.bias"]');
  const privacy = "[privacy]\nepsilon = 8\nmax_participations = 1";
  const noised = await serveTask(t, DENSE, `${personal}\n${privacy}`, browser.origin);
  const initial = (await (await loadModel(readFileSync(DENSE))).weights())["0.bias"];
  const own = initial.map((_, i) => i);
  const layout = sha256(initial.slice().buffer, Uint32Array.of(6, 1, own.length).buffer, "0.bias").digest();
  const local = Buffer.concat([layout, Buffer.from(own.buffer)]);
  for (const run of await plant(noised, { local }, Buffer.from(Float64Array.of(0.5).buffer))) {
    assert.deepEqual(
      await run(async ({ client }) => [...(await (await client.model("t")).weights())["0.bias"]]),
      [...own],
    );
    assert.equal((await run(({ client, data }) => client.train("t", data))).reason, "budget-spent");
  }

  const scored = await serveTask(t, DENSE, `${THREE}\n[evaluate]`, browser.origin);
  const [inPage, inNode] = await plant(scored, { device: Buffer.alloc(32, 7) }, Buffer.alloc(0));
  const evaluate = ({ client, data }) => client.evaluate("t", data);
  const others = [1, 2].map(async (seed) => {
    const client = await connect(scored.url);
    return evaluate({ client, data: examples(5, seed) }).finally(() => client.close());
  });
  await Promise.all([inNode(evaluate), ...others]);
  assert.equal((await inPage(evaluate)).reason, "already-evaluated");
});

test("storage that is newer, damaged, full or missing does not stop training", async (t) => {
  const server = await serveTask(t, DENSE, TASK, browser.origin);
  const page = await openTab(t, server.url);
  const keep = async ({ client, code }) => code(client.keep("mine", await client.model("t")));
  const kept = ({ client, code }) => code(client.kept("mine"));

  const damaged = formatOne();
  damaged.stores.blobs.values.fill({ base64: "AAAA" });
  damaged.stores.versions.values.push({ task: "t", version: 9, info: 7 });
  damaged.stores.kept.values[0].weights = { base64: "AAAA" };
  await page.restore(damaged);
  assertClose((await page.run(latest)).output, pytorch.output, "the output");
  assert.equal(await page.run(kept), "storage");
  await round(page, server.url);

  const newer = { ...formatOne(), version: 2 };
  await page.restore(newer);
  await round(page, server.url);
  assert.deepEqual([await page.run(keep), await page.run(kept)], ["storage-format", "storage-format"]);
  assert.deepEqual(await page.dump(), newer);

  await page.run(({ client }) => client.forget());
  const [worker] = page.tab.workers();
  await worker.evaluate(() => {
    IDBObjectStore.prototype.put = () => {
      throw new DOMException("", "QuotaExceededError");
    };
  });
  await round(page, server.url);
  assert.equal(await page.run(keep), "storage-full");

  await worker.evaluate(() => void Object.defineProperty(globalThis, "indexedDB", { value: undefined }));
  await round(page, server.url);
  assert.equal(await page.run(keep), "storage");
});

test("Node stores nothing, and says so", async () => {
  const client = await connect("http://127.0.0.1:1");
  const model = await loadModel(readFileSync(DENSE));
  await assert.rejects(client.keep("mine", model), { code: "storage", message: /export/ });
  await assert.rejects(client.keep("mine", {}), { code: "invalid-options" });
  assert.equal(await client.kept("mine"), undefined);
  await client.forget();
});
