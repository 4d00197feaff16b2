/** Embedding tables from end to end, against PyTorch's federated averaging of plain dense tables. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { connect } from "@covey/sdk";

import { startAggregator } from "../tools/aggregator.mjs";
import { root } from "../tools/run.mjs";
import { startBrowser } from "./support/browser.mjs";
import { ADMIN_TOKEN, files, run, taskText } from "./support/operator.mjs";
import { startProxy, until } from "./support/server.mjs";
import { newStorage } from "./support/site.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { assertClose, train } from "./support/updates.mjs";

const fixture = (name) => join(root, "tests/tables", name);
const { states, clients } = JSON.parse(readFileSync(fixture("rounds.json")));

/** For PyTorch's rows 0 to 7. Neighbours among them would be one number as floats. */
const KEYS = [0n, 5n, 2n ** 24n, 2n ** 24n + 1n, 2n ** 60n, 2n ** 60n + 1n, 2n ** 64n - 2n, 2n ** 64n - 1n];
const TOUCHED = new Set(clients.flatMap(({ item, seen }) => [...item, ...seen])).size;
const ALLOWED = { policy: { allowTables: true } };
const settings = (more = "", round = "clients = 3", items = "") => `
[tables.items]
shard_rows = 2
${items}
[tables."bias.weight"]
[data]
label = "y"
inputs = { item.features = ["item"], seen.features = ["a", "b"] }
[train]
loss = "mse"
learning_rate = 0.1
batch_size = 4
shuffle = false
[round]
${round}
${more}`;

const keysOf = (rows) => BigUint64Array.from(rows, (row) => KEYS[row]);
const arrays = ({ item, seen, y }) => ({ x: { item: keysOf(item), seen: keysOf(seen) }, y });
const objects = ({ item, seen, y }) =>
  y.map((y, i) => ({ item: KEYS[item[i]], a: KEYS[seen[2 * i]], b: KEYS[seen[2 * i + 1]], y }));
const csv = (client) => ["item,a,b,y", ...objects(client).map((row) => Object.values(row))].join("\n");
const trainAll = (url, options, all = clients.map(arrays)) =>
  Promise.all(all.map((data) => train(url, data, options, ALLOWED)));

async function serve(t, text, flags = []) {
  t.after(() => server?.kill());
  let server = undefined;
  const file = files(t);
  const task = text ? [file("task.toml", taskText("t", fixture("pairs.onnx"), text))] : [];
  const env = { COVEY_LISTEN: "127.0.0.1:0", COVEY_DATA_DIR: file("data"), COVEY_ADMIN_TOKEN: ADMIN_TOKEN };
  server = await startAggregator([...task, ...flags], env);
  const admin = async (...args) =>
    (await run([...args, "--server", server.url, "--json"])).split("\n").map((line) => JSON.parse(line));
  const get = (table, keys, ...more) => admin("table", "get", "t", table, ...keys.map(String), ...more);
  return {
    ...server,
    file,
    admin,
    get,
    status: async () => (await admin("task", "show", "t"))[0],
    /** Makes versions 1 and 2, of which the second is PyTorch's start. */
    async warmStart() {
      for (const table of ["items", "bias"]) {
        const lines = states[0][`${table}.weight`].map((row, i) => `${KEYS[i]}:${row.join(" ")}\n`);
        await admin("table", "import", "t", table, file("rows.txt", lines.join("")));
      }
    },
    async assertRows(round, ...choice) {
      for (const table of ["items", "bias"]) {
        const values = (await get(table, KEYS, ...choice)).flatMap(({ values }) => values);
        assertClose(values, states[round][`${table}.weight`].flat(), `${table} in round ${round}`);
      }
    },
  };
}

test("rounds on tables are PyTorch's on dense ones, from arrays, rows and a CSV file", async (t) => {
  const server = await serve(t, settings("[evaluate]"));
  await server.warmStart();
  await assert.rejects(train(server.url, arrays(clients[0])), { code: "policy", message: /sparse tables/ });

  const uploads = [];
  const url = await startProxy(t, server.url, ({ route, body }) => {
    if (route === "upload") uploads.push(body.length);
  });
  await trainAll(url, { rounds: 2 }, [
    arrays(clients[0]),
    { rows: objects(clients[1]) },
    { csv: csv(clients[2]) },
  ]);
  assert.deepEqual([uploads.length, new Set(uploads).size], [6, 2]);
  await server.assertRows(1, "--round", "1");
  await server.assertRows(2);
  const [bias, items] = (await server.status()).history[1].tables;
  assert.deepEqual(items, { name: "items", touched: TOUCHED, rows: 8, shards: 4, written: 4 });
  assert.equal(bias.touched, new Set(clients.flatMap(({ item }) => item)).size);

  // Neither predicting nor evaluating tells the server a key, so the default policy does both.
  const readers = await Promise.all(clients.map(() => connect(server.url)));
  t.after(() => readers.forEach((reader) => reader.close()));
  const model = await readers[0].model("t");
  for (const client of clients)
    assertClose(await model.predict(arrays(client).x), client.predicted, "a score");
  const weights = await model.weights();
  assert.deepEqual(Object.keys(weights).sort(), ["out.bias", "out.weight"]);
  assertClose(weights["out.weight"], states[2]["out.weight"].flat(), "the dense part");
  await assert.rejects(model.export(), { code: "invalid-options", message: /only predicts/ });
  await assert.rejects(model.predict({ item: [2 ** 60], seen: [1, 2] }), {
    code: "invalid-data",
    message: /BigInt64Array/,
  });
  await assert.rejects(
    model.predict({ csv: "item,a,b\n1.2E+18,1,2" }),
    /row 2, column "item": "1.2E\+18" is not a key/,
  );
  model.dispose();

  await Promise.all(readers.map((reader, i) => reader.evaluate("t", arrays(clients[i]))));
  const squares = clients.flatMap(({ y, predicted }) => y.map((y, i) => (y - predicted[i]) ** 2));
  const [{ loss }] = (await server.status()).evaluations;
  assertClose([loss], [squares.reduce((a, b) => a + b) / squares.length], "the held-out loss");
});

fullTest("so they are in a helper's exact batches, whose visitors come one at a time", async (t) => {
  const server = await serve(
    t,
    settings('[helper]\n[privacy]\nmechanism = "none"', 'clients = 3\nstep_timeout = "2s"'),
  );
  await server.warmStart();
  for (const round of [1, 2]) {
    for (const client of clients) await train(server.url, arrays(client), {}, ALLOWED);
    await until(`round ${round}`, async () => (await server.status()).round === round);
    await server.assertRows(round);
  }
});

test("a stall applies nothing, and the next cohort has room; rows are made on first use", async (t) => {
  const server = await serve(
    t,
    settings("", "clients = 3\nmode = 'async'", "rows_per_client = 1").replace("shard_rows = 2", ""),
  );
  const wide = [0n, 1n, 2n].map((client) => {
    const item = BigInt64Array.from({ length: 20 }, (_, i) => -1000n * client - BigInt(i) - 1n);
    return {
      x: { item, seen: [...item].flatMap((key) => [key * 7919n, 3n]) },
      y: new Float32Array(20).fill(1),
    };
  });
  const [before] = await server.get("items", [9]);
  const causes = [];
  await trainAll(server.url, { onProgress: ({ cause }) => cause && causes.push(cause) }, wide);
  assert.match(causes[0], /peeling stalled/);
  const { history, failures, version } = await server.status();
  assert.deepEqual(
    [version, history[0].stalled, history[0].clients, failures[0].report.stalled],
    [1, true, 3, true],
  );
  assert.ok(history[0].upload_bytes * 3 > failures[0].report.received_bytes);
  const listed = await server.admin("table", "list", "t");
  assert.deepEqual(
    listed.map(({ name, rows }) => [name, rows]),
    [
      ["bias", 60],
      ["items", 121],
    ],
  );

  // A row that nobody has trained is the same to the server and to a client.
  const [[item], [bias]] = [await server.get("items", [9]), await server.get("bias", [9])];
  assert.deepEqual([item, item.stored], [before, false]);
  const client = await connect(server.url);
  const model = await client.model("t").finally(() => client.close());
  const weights = await model.weights();
  const score = item.values.reduce(
    (sum, v, i) => sum + v * v * weights["out.weight"][i],
    weights["out.bias"][0],
  );
  assertClose(
    await model.predict({ item: [9], seen: [9, 9] }),
    [score + bias.values[0]],
    "a new row's score",
    1e-6,
  );
  model.dispose();
});

test("with `normalize_steps`, clients that take the same steps move rows as without", async (t) => {
  const rowsAfter = async (train) => {
    const server = await serve(t, settings().replace("[train]", train));
    await trainAll(server.url, {}, Array(3).fill(arrays(clients[1])));
    return (await server.get("items", KEYS)).flatMap(({ values }) => values);
  };
  assertClose(
    await rowsAfter("[train]\nnormalize_steps = true"),
    await rowsAfter("[train]"),
    "the rows",
    1e-6,
  );
});

test("a file of words is imported in the encoding that is given", async (t) => {
  const { admin, file } = await serve(t, settings(""));
  const words = ["t", "items", file("words.csv", Buffer.from("café,1,2,3", "latin1")), "--words"];
  await assert.rejects(admin("table", "import", ...words), /line 1: .* `--encoding`/);
  await admin("table", "import", ...words, "--encoding", "windows-1252");
  const [{ stored, values }] = await admin("table", "get", "t", "items", "café", "--words");
  assert.deepEqual([stored, values], [true, [1, 2, 3]]);
});

test("an import is whole or nothing, an export round-trips, and pushes and restarts know of tables", async (t) => {
  const server = await serve(t, settings("[server]\nkeep_versions = 1"), ["--blob-grace", "0s"]);
  const { admin, file } = server;
  await server.warmStart();
  await assert.rejects(
    admin("table", "import", "t", "items", file("bad.txt", "1:1 2 3\n2:1 2\n")),
    /bad.txt: line 2 has 2 values/,
  );
  await assert.rejects(admin("table", "import", "t", "users", file("bad.txt")), /no table "users"/);
  assert.equal((await server.status()).version, 2);
  await admin("model", "publish", "t");
  await trainAll(server.url, { rounds: 2 });

  const exported = async (name) => {
    await admin("table", "export", "t", "items", "-o", file(name));
    return readFileSync(file(name));
  };
  for (const name of ["items.txt", "items.vec", "items.safetensors"]) {
    const first = await exported(name);
    await admin("table", "import", "t", "items", file("one.txt", "77,1,2,3"));
    const [{ rows }] = await admin("table", "import", "t", "items", file(name), "--replace");
    assert.deepEqual([rows, await exported(name)], [8, first]);
  }
  await admin("model", "pull", "t", "-o", file("dense.safetensors"));
  await admin("model", "push", "t", file("dense.safetensors"));

  // The published version, the latest and the empty first keep their blobs: see docs/stores.md.
  const blobs = async () =>
    JSON.parse(
      await run(["backup", file(`copy-${Math.random()}`), "--data-dir", file("data"), "--json"]).catch(
        () => "{}",
      ),
    ).blobs;
  const [graphAndData, weights, manifests, slots, shards] = [2, 2, 3, 1, 2 * (4 + 1)];
  await until(
    "it has pruned",
    async () => (await blobs()) === graphAndData + weights + manifests + slots + shards,
    200,
  );
  await server.assertRows(0, "--version", "2");
  await server.assertRows(2);
  await assert.rejects(server.get("items", [5], "--round", "1"), /removed by `server.keep_versions`/);

  await assert.rejects(admin("task", "update", "t", "--set", "tables.items.seed=1"), /a run keeps those/);
  await admin("task", "update", "t", "--set", "tables.items.optimizer=ftrl");
  await admin("task", "restart", "t");
  assert.equal((await server.get("items", [5]))[0].stored, false);
  // The last run's model stays for pages, but without its slots.
  const kept = graphAndData + weights + manifests + shards;
  await until("it has pruned", async () => (await blobs()) === kept, 200);
  await server.assertRows(0, "--version", "2");
});

test("a cluster commits tables from several cohorts, and its backup trains on with the same slots", async (t) => {
  const { flags } = await newStorage();
  const text = settings("", "clients = 6\ncohort_size = 3", "optimizer = 'momentum'\nmomentum = 0.5");
  const nodes = [await serve(t, text, flags), await serve(t, text, flags)];
  await nodes[1].warmStart();
  await Promise.all(nodes.map(({ url }) => trainAll(url)));
  assert.equal((await nodes[0].status()).history[0].cohorts, 2);
  await nodes[0].assertRows(1);

  await run(["backup", nodes[0].file("saved"), ...flags], process.env);
  const copy = await serve(t, "", ["--data-dir", nodes[0].file("saved")]);
  // The second step adds half of the first to PyTorch's plain one.
  const [start, first, second] = states.map((state) => state["items.weight"].flat());
  const expected = second.map((value, i) => value + 0.5 * (first[i] - start[i]));
  for (const server of [copy, nodes[1]]) {
    await Promise.all([trainAll(server.url), trainAll(server.url)]);
    assertClose(
      (await server.get("items", KEYS)).flatMap(({ values }) => values),
      expected,
      "the rows",
    );
  }
  await copy.kill();
});

test("a download that is cut short leaves the cache working", async (t) => {
  const browser = await startBrowser({ webgpu: false });
  t.after(browser.close);
  const server = await serve(t, settings(), ["--allow-origin", browser.origin]);
  await server.warmStart();
  let [downloads, isOpen] = [0, false];
  // The first four are the graph, `[data]`, the weights and the manifest.
  const url = await startProxy(
    t,
    server.url,
    ({ url }) => url.includes("/blobs/") && ++downloads > 4 && !isOpen && "stall",
  );
  const load = async () => {
    const page = await browser.tab();
    await page.context().route("nothing", () => {});
    const work = async (url) => {
      const client = await globalThis.covey.connect(url);
      await client.model("t");
      await client.status("t");
    };
    return { page, done: page.evaluate(work, url).catch(() => {}) };
  };
  const { page } = await load();
  await until("a shard is asked for", () => downloads > 4);
  await until("the others are stored", () =>
    page.evaluate(async () => (await indexedDB.databases()).length > 0),
  );
  await sleep(500);
  await page.close();
  [downloads, isOpen] = [0, true];
  await (
    await load()
  ).done;
  assert.equal(downloads, 5);
});

fullTest("tabs train tables, fetch all shards or their own, and cache them within a limit", async (t) => {
  const browser = await startBrowser();
  t.after(browser.close);
  const server = await serve(t, settings(), ["--allow-origin", browser.origin]);
  await server.warmStart();
  const fetched = [[], [], []];
  const watch = (list) =>
    startProxy(
      t,
      server.url,
      ({ url, method }) => void (method === "GET" && url.includes("/blobs/") && list.push(url)),
    );
  const urls = await Promise.all(fetched.map(watch));
  // Of the items' four shards, of 40 bytes each, and the one of biases, of 96.
  const options = [
    { policy: { allowTables: true, allowShardFetch: true }, backend: "cpu" },
    { policy: { allowTables: true }, backend: "webgpu" },
    { policy: { allowTables: true }, backend: "cpu", tableCacheBytes: 96 + 40 },
  ];
  const visit = async (tab, trains) => {
    const page = await browser.tab();
    // The browser's own cache would hide what the SDK's lacks.
    await page.context().route("nothing", () => {});
    fetched[tab].length = 0;
    const { item, seen, y } = clients[tab];
    const work = async ([url, options, item, seen, y, trains]) => {
      const client = await globalThis.covey.connect(url, options);
      const x = { item: BigInt64Array.from(item, BigInt), seen: BigInt64Array.from(seen, BigInt) };
      if (trains) return client.train("t", { x, y });
      const scores = [...(await (await client.model("t")).predict(x))];
      // It resolves once what was fetched is in the cache.
      await client.status("t");
      return scores;
    };
    const texts = [item, seen].map((rows) => rows.map((row) => String(KEYS[row])));
    return page.evaluate(work, [urls[tab], options[tab], ...texts, y, trains]).finally(() => page.close());
  };
  const all = (trains) => Promise.all([0, 1, 2].map((tab) => visit(tab, trains)));
  const counts = () => fetched.map((list) => list.length);

  await all(true);
  // Beside the graph, `[data]`, the weights and the manifest.
  assert.deepEqual(counts(), [4 + 3, 4 + 5, 4 + 5]);
  options[1].backend = "cpu";
  await all(true);
  await server.assertRows(2);
  (await all(false)).forEach((scores, tab) => assertClose(scores, clients[tab].predicted, "a score"));
  await all(false);
  assert.deepEqual(counts(), [0, 0, 3]);

  // A version that changes one shard costs that shard and its manifest.
  await server.admin("table", "import", "t", "items", server.file("one.txt", `${KEYS[7]}:1 2 3`));
  await Promise.all([0, 1].map((tab) => visit(tab, false)));
  assert.deepEqual(counts().slice(0, 2), [1, 2]);
});

test("`covey check` says what tables reveal, and refuses a model that reads its keys", async (t) => {
  const file = files(t);
  const check = (model, text) =>
    run(["check", "--json", file("t.toml", taskText("t", fixture(model), text))]);
  const { tables, warnings, parameters } = JSON.parse(await check("pairs.onnx", settings()));
  assert.deepEqual(tables[1], { name: "items", dim: 3, inputs: ["item", "seen"], room: 360 });
  assert.equal(parameters, 4);
  assert.match(warnings.join(), /learns the keys.*hint at its local parameters and link its rows/);
  await assert.rejects(check("masked.onnx", "[tables.items]"), /input "seen" holds keys.*used by a Greater/);
  await assert.rejects(check("pairs.onnx", "[tables.items]"), /input "item" holds keys.*used by a Gather/);
  await assert.rejects(check("pairs.onnx", "[tables.out]"), /"out.weight" is also used by a/);
  await assert.rejects(check("pairs.onnx", "[tables.users]"), /not a matrix that the task trains/);
});

test("a task may share nothing but tables, from `covey join` and in `covey simulate`", async (t) => {
  const text = settings().replace("[train]", "[train]\nlocal = ['out']");
  const server = await serve(t, text);
  const join = (client, i) =>
    run([
      "join",
      server.url,
      "t",
      "--rounds",
      "2",
      "--allow-tables",
      "--data",
      server.file(`${i}.csv`, csv(client)),
    ]);
  await Promise.all(clients.map(join));
  const { history } = await server.status();
  assert.ok(history[1].loss < history[0].loss && history[1].tables[1].rows === TOUCHED);

  const rows = Array.from({ length: 300 }, (_, i) => `${KEYS[i % 8]},1,2,${i % 8}`);
  const data = server.file("all.csv", ["item,a,b,y", ...rows].join("\n"));
  const lines = (
    await run(["simulate", server.file("task.toml"), "--data", data, "--clients", "3", "--rounds", "6"])
  ).split("\n");
  assert.ok(JSON.parse(lines.at(-1)).test_mae < 0.2, lines.at(-1));
});

test("the benchmark's sum is exact, and its upload follows the cohort's rows and not the table", async () => {
  const bench = async (rows) =>
    JSON.parse(await run(`bench --json --clients 10 --touched 100 --dim 16 --table-rows ${rows}`.split(" ")));
  const [small, large] = [await bench(10 ** 6), await bench(10 ** 9)];
  assert.ok(small.exact && large.exact);
  assert.ok(large.upload_bytes <= 1.1 * small.upload_bytes);
  assert.ok(large.cohort_rows > 990 && large.upload_bytes <= 3 * large.cohort_rows * 16 * 4);
});
