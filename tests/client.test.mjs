/** The client in Node: its results, its errors, and its conduct on a bad network. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { root } from "../tools/run.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { DENSE, THREE, TRAIN, assertMean, examples, train } from "./support/updates.mjs";

const datasets = [40, 7, 120].map((rows, seed) => examples(rows, seed + 1));

test("clients with 1 to 60,000 examples commit the weighted mean", async (t) => {
  const server = await serveTask(t, DENSE, `rounds = 3\n${TRAIN}[round]\nclients = 4`);
  const uneven = [1, 50, 3000, 60_000].map((rows, seed) => examples(rows, seed + 1));
  const results = await Promise.all(uneven.map((data) => train(server.url, data, { rounds: "all" })));
  assert.deepEqual(results, Array(4).fill({ rounds: 3, reason: "task-ended", version: 3 }));
  for (const version of [1, 2, 3]) await assertMean(server.url, version, uneven);
  const { history } = await server.status();
  assert.deepEqual(
    history.map(({ examples, bits }) => [examples, bits]),
    [
      [63_051, 64],
      [63_051, 32],
      [63_051, 32],
    ],
  );
});

test("masks from WebCrypto cancel those from the Rust fallback", async (t) => {
  const server = await serveTask(t, join(root, "examples/mnist/2nn.onnx"), THREE);
  // The first client to mask finds no WebCrypto, as on a page without HTTPS.
  const { subtle } = crypto;
  const [encrypt, agree] = ["encrypt", "deriveBits"].map((name) => t.mock.method(subtle, name));
  // Masking begins once three clients have agreed on two keys with each of two neighbours.
  let maskers = 0;
  t.mock.getter(crypto, "subtle", () =>
    agree.mock.callCount() === 12 && maskers++ === 0 ? undefined : subtle,
  );
  const wide = [1, 2, 3].map((seed) => examples(10, seed, 784));
  await Promise.all(wide.map((data) => train(server.url, data)));
  // Two clients, three masks each, in seven chunks of values and one of totals.
  assert.equal(encrypt.mock.callCount(), 2 * 3 * 8);
  assert.deepEqual((await server.status()).failures, []);
});

test("a reply that is lost at every step counts nothing twice", async (t) => {
  const server = await serveTask(t, DENSE, THREE);
  const seen = new Set();
  const url = await startProxy(t, server.url, ({ route, body }) => {
    const request = route + body.toString("hex");
    return !seen.has(request) && seen.add(request) && "lose-reply";
  });
  const results = await Promise.all(datasets.map((data) => train(url, data, { rounds: 2 })));
  assert.deepEqual(results, Array(3).fill({ rounds: 2, reason: "done", version: 2 }));
  for (const version of [1, 2]) await assertMean(server.url, version, datasets);
});

test("a client that never heard its outcome says so, and asks before it joins again", async (t) => {
  const server = await serveTask(t, DENSE, THREE);
  let offline;
  const url = await startProxy(
    t,
    server.url,
    ({ route }) => (offline ??= route === "unmask" || undefined) && "lose-reply",
  );
  const client = await connect(url);
  const others = datasets.slice(1).map((data) => train(server.url, data));
  await until("the others wait", async () => (await server.status()).joined === 2);
  const [first] = await Promise.all([client.train("t", datasets[0], { maxWait: 2000 }), ...others]);
  assert.deepEqual(first, { rounds: 0, reason: "unconfirmed", version: 0 });
  offline = false;
  assert.deepEqual(await client.train("t", datasets[0]), { rounds: 1, reason: "done", version: 1 });
});

test("a short maxWait does not hide a server that is not there", async (t) => {
  const server = await serveTask(t, DENSE, THREE);
  const url = await startProxy(t, server.url, () => "lose-reply");
  await assert.rejects(train(url, datasets[0], { maxWait: 1000 }), { code: "network" });
});

test("a client that is too late takes part in the next round", async (t) => {
  const server = await serveTask(t, DENSE, THREE);
  let asked = 0;
  const slowData = async () => {
    asked++;
    await until("a round has passed", async () => (await server.status()).round === 1);
    return datasets[0];
  };
  const late = train(server.url, slowData);
  await until("it is admitted", () => asked);
  await Promise.all(datasets.map((data, i) => train(server.url, data, { rounds: i === 0 ? 1 : 2 })));
  assert.deepEqual([await late, asked], [{ rounds: 1, reason: "done", version: 2 }, 1]);
  await assertMean(server.url, 2, datasets);
});

test("at the deadline, the clients that are still there make the round", async (t) => {
  const server = await serveTask(t, DENSE, `${TRAIN}[round]\ndeadline = "2s"`);
  const waits = [];
  const onProgress = (progress) => progress.phase === "waiting" && waits.push(progress);
  const impatient = await train(server.url, examples(500, 9), { maxWait: 500, onProgress });
  assert.deepEqual(impatient, { rounds: 0, reason: "max-wait", version: 0 });
  assert.deepEqual(waits[0], { phase: "waiting", joined: 1, needed: 10 });
  await Promise.all(datasets.map((data) => train(server.url, data)));
  await assertMean(server.url, 1, datasets);
});

test("a client with bad data or a diverging model never joins a cohort", async (t) => {
  const server = await serveTask(t, DENSE, THREE);
  const routes = new Set();
  const url = await startProxy(t, server.url, ({ route }) => routes.add(route));
  const { x, y } = examples(200, 1);
  const cause = new Error("no disk");
  await assert.rejects(train(url, { x: new Float32Array(), y: [] }), {
    code: "invalid-data",
    message: /no examples/,
  });
  await assert.rejects(
    train(url, async () => ({ x: x.subarray(13), y })),
    { code: "invalid-data" },
  );
  await assert.rejects(
    train(url, () => Promise.reject(cause)),
    { code: "callback", cause },
  );
  await assert.rejects(train(url, { x: x.map((value) => value * 1e38), y }), { code: "diverged" });
  assert.deepEqual([routes.has("check-in"), routes.has("advertise")], [true, false]);
  assert.equal((await server.status()).admitted, 0);
});

test("signal and close stop a waiting client, which frees its place", async (t) => {
  const server = await serveTask(t, DENSE, THREE);
  const client = await connect(server.url);
  const stop = new AbortController();
  const onProgress = ({ phase }) => phase === "waiting" && stop.abort("bedtime");
  await assert.rejects(client.train("t", datasets[0], { signal: stop.signal, onProgress }), {
    code: "aborted",
    cause: "bedtime",
  });

  const model = await client.model("t");
  const closed = assert.rejects(client.train("t", datasets[0]), { code: "closed" });
  await assert.rejects(client.train("t", datasets[0]), { code: "busy" });
  await until("it waits", async () => (await server.status()).joined === 1);
  client.close();
  await closed;
  await assert.rejects(client.model("t"), { code: "closed" });
  assert.equal((await model.predict(datasets[1].x)).length, 21);
  assert.equal((await server.status()).admitted, 0);
});

test("a client refuses a cohort that is weaker than its policy, before it shares", async (t) => {
  const server = await serveTask(t, DENSE, `${TRAIN}[round]\nclients = 4`);
  const wary = train(server.url, examples(500, 9), {}, { policy: { minCollusion: 0.45 } });
  await until("it has joined", async () => (await server.status()).joined === 1);
  await Promise.all([
    assert.rejects(wary, { code: "policy", message: /max_collusion = 0\.45[^]*minCollusion: 0/ }),
    ...datasets.map((data) => train(server.url, data)),
  ]);
  await assertMean(server.url, 1, datasets);
});

test("connect is silent, and the server's refusals keep their codes", async (t) => {
  const server = await serveTask(t, DENSE, `[data]\nschema = "v7"\nclasses = ["a", "b", "<c>"]`);
  const tokens = [];
  const url = await startProxy(t, server.url, ({ headers }) => tokens.push(headers.authorization));
  const client = await connect(url, { token: async () => "secret" });
  assert.deepEqual(tokens, []);
  const never = () => assert.fail("the client was not admitted");
  await assert.rejects(client.train("other", never), { code: "unknown-task", message: /"other"/ });
  await assert.rejects(client.train("t", never, { schema: "v6" }), {
    code: "schema-mismatch",
    message: /v7/,
  });
  await assert.rejects(client.model("t", { version: 3 }), { code: "unknown-version" });
  const cause = new Error("signed out");
  await assert.rejects(train(url, datasets[0], {}, { token: () => Promise.reject(cause) }), {
    code: "callback",
    cause,
  });
  await assert.rejects(connect("fl.example.com"), { code: "invalid-options" });
  const { version, classes } = await client.model("t");
  assert.deepEqual([version, classes, tokens[0]], [0, ["a", "b", "<c>"], "Bearer secret"]);
});
