/** What a device keeps: where it is by default, and whose it is. */

import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";
import { join as joinPath } from "node:path";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { root } from "../tools/run.mjs";
import { startBrowser } from "./support/browser.mjs";
import { CSV_DATA, elsewhere, join, ROWS, visitElsewhere } from "./support/elsewhere.mjs";
import { files, sign } from "./support/operator.mjs";
import { serveTask, until } from "./support/server.mjs";
import { assertClose, DENSE, examples, train, TRAIN } from "./support/updates.mjs";

const MODEL = joinPath(root, "tests/federated/model.onnx");
const { clients, tasks } = JSON.parse(readFileSync(joinPath(root, "tests/federated/expected.json")));
const LOCAL = tasks.find(({ name }) => name === "a local BatchNorm");
const INITIAL = [0, 0, 0, 0];
const PRIVACY = "\n[privacy]\nepsilon = 4\nmax_participations = ";
const SMALL = { minClients: 3 };
const [ann, bob] = await Promise.all(["ann", "bob é"].map((sub) => sign({ sub })));

/** Two clients that fill one round, and have a new budget each time. */
const others = (url, all = clients) => Promise.all(all.slice(1).map((data) => train(url, data)));

/** Runs in Node and in a page. Gives the call's reason, the local bias, and whether a model is kept. */
async function visit([url, options, steps, data], sdk = globalThis.covey) {
  const { token } = options;
  const failing = () => Promise.reject(new Error("no network"));
  const client = await sdk.connect(url, {
    ...options,
    token: token === null ? failing : token && (() => token),
  });
  try {
    if (steps.includes("forget")) await client.forget();
    const reason = steps.includes("train") ? (await client.train("t", data)).reason : undefined;
    const model = await client.model("t");
    if (steps.includes("keep")) await client.keep("mine", model);
    const bias = [...(await model.weights())["1.bias"]];
    return { reason, bias, kept: (await client.kept("mine")) !== undefined };
  } finally {
    client.close();
  }
}

async function openPage(t) {
  const browser = await startBrowser({ webgpu: false });
  t.after(() => browser.close());
  const tab = await browser.tab();
  const as = (url, token, ...steps) => tab.evaluate(visit, [url, { token }, steps, clients[0]]);
  return { browser, tab, origin: browser.origin, as };
}

function openNode(t) {
  const stateDir = files(t)("state");
  return { as: (url, token, ...steps) => visit([url, { token, stateDir }, steps, clients[0]], { connect }) };
}

for (const [place, open] of Object.entries({ "a page": openPage, Node: openNode })) {
  test(`in ${place}, users are kept apart by their tokens' subjects`, async (t) => {
    const { origin, as } = await open(t);
    const { url } = await serveTask(t, MODEL, LOCAL.settings, origin);
    const keep = origin ? ["keep"] : [];
    for (let round = 0; round < 5; round++) await Promise.all([as(url, ann, "train", ...keep), others(url)]);

    for (const stranger of [await as(url, bob), await as(url, undefined), await as(url, bob, "forget")])
      assert.deepEqual([stranger.bias, stranger.kept], [INITIAL, false]);
    const own = await as(url, await sign({ sub: "ann", jti: "a later token" }));
    assertClose(own.bias, LOCAL.local[0]["1.bias"], "her local bias", 2e-4);
    assert.equal(own.kept, !!origin);
    const erased = await as(url, ann, "forget");
    assert.deepEqual([erased.bias, erased.kept], [INITIAL, false]);
  });

  test(`in ${place}, the first subject inherits what was stored under none, and each its cost`, async (t) => {
    const { origin, as } = await open(t);
    const { url } = await serveTask(t, MODEL, `${LOCAL.settings}${PRIVACY}2`, origin);
    const [before] = await Promise.all([as(url, undefined, "train", origin && "keep"), others(url)]);
    assert.notDeepEqual(before.bias, INITIAL);
    assert.deepEqual(await as(url, ann), { ...before, reason: undefined });
    assert.deepEqual(await as(url, bob), { reason: undefined, bias: INITIAL, kept: false });

    for (const token of [ann, bob]) {
      assert.equal((await Promise.all([as(url, token, "train"), others(url)]))[0].reason, "done");
      assert.equal((await as(url, token, "forget", "train")).reason, "budget-spent");
    }
  });
}

test("without a token, a page opens the last user's storage only while it is offline", async (t) => {
  const { browser, tab, as } = await openPage(t);
  const { url } = await serveTask(t, MODEL, LOCAL.settings, browser.origin);
  const [{ bias }] = await Promise.all([as(url, ann, "train", "keep"), others(url)]);
  await assert.rejects(as(url, null), /`token` function/);

  await tab.evaluate(async (url) => {
    globalThis.client = await globalThis.covey.connect(url, { token: () => fetch("/token") });
  }, url);
  await browser.setOffline(true);
  const offline = async () => {
    const models = [await globalThis.client.model("t"), await globalThis.client.kept("mine")];
    return Promise.all(models.map(async (model) => [...(await model.weights())["1.bias"]]));
  };
  assert.deepEqual(await tab.evaluate(offline), [bias, bias]);
});

test("a model that was asked for arrives, though the client closes before its token does", async (t) => {
  const { url } = await serveTask(t, MODEL, LOCAL.settings);
  const client = await connect(url, { token: () => sign({ sub: "ann" }) });
  const model = client.model("t");
  client.close();
  assert.equal((await model).version, 0);
});

test("with a server that is not local, a restarted Node program has its budget and parameters", async (t) => {
  const home = visitElsewhere(t);
  const server = await serveTask(t, MODEL, `${LOCAL.settings}${PRIVACY}1`);
  const again = () => visit([elsewhere(server.url), { policy: SMALL }, ["train"], clients[0]], { connect });
  await Promise.all([train(server.url, clients[0]), others(server.url)]);
  assert.ok(!existsSync(home), "a local server needs no folder");

  const [first] = await Promise.all([again(), others(server.url)]);
  assert.notDeepEqual(first.bias, INITIAL);
  assert.deepEqual(await again(), { ...first, reason: "budget-spent" });
  assert.ok(existsSync(joinPath(home, "covey")));
});

test("so has covey join, for each subject, and what it spent under none counts for all", async (t) => {
  const settings = `${TRAIN}[round]\nclients = 3${PRIVACY}2${CSV_DATA}`;
  const [server, file] = [await serveTask(t, DENSE, settings), files(t)];
  const flags = ["--data", file("rows.csv", ROWS), ..."--rounds 1 --allow-http --min-clients 3".split(" ")];
  const as = async (token) => {
    const more = token ? ["--token", token] : [];
    const env = { XDG_STATE_HOME: file("state") };
    return (await join(t, elsewhere(server.url, "http"), [...flags, ...more], env)).reason;
  };
  for (const token of [undefined, ann, bob]) {
    const [reason] = await Promise.all([as(token), others(server.url, Array(3).fill(examples(5, 1)))]);
    assert.equal(reason, "done");
    if (token) assert.equal(await as(token), "budget-spent");
  }
});

test("covey join gives one subject's local parameters to no other", async (t) => {
  const settings = `${LOCAL.settings}\n[data]\nfeatures = ["a", "b", "c"]\nlabel = "y"`;
  const [server, file] = [await serveTask(t, MODEL, settings), files(t)];
  const as = (i, token) => {
    const { x, y } = clients[i];
    const rows = ["a,b,c,y", ...y.map((label, row) => [...x.slice(3 * row, 3 * row + 3), label])];
    const flags = [
      "--data",
      file(`${i}.csv`, rows.join("\n")),
      "--state-dir",
      file("state"),
      "--rounds",
      "1",
    ];
    return join(t, server.url, token ? [...flags, "--token", token] : flags);
  };
  const third = await connect(server.url);
  t.after(() => third.close());
  const second = { stateDir: file("node") };
  // The first client gains a token after one round, and the reference holds only if it loses nothing.
  for (const token of [undefined, ann, ann, ann, ann]) {
    await Promise.all([
      as(0, token),
      train(server.url, clients[1], {}, second),
      third.train("t", clients[2]),
    ]);
    if (token)
      await join(t, server.url, [
        "--data",
        file("1.csv", "a,b,c,y\n9,9,9,0\n7,7,7,1"),
        "--state-dir",
        file("state"),
        "--token",
        bob,
        "--max-wait",
        "300ms",
      ]);
  }
  const weights = await (await third.model("t")).weights();
  for (const [name, values] of Object.entries(LOCAL.shared)) assertClose(weights[name], values, name, 2e-4);
});

test("a Node program or covey join that restarts after its upload does not join that round again", async (t) => {
  const settings = `${TRAIN}[round]\nclients = 6\ncohort_size = 3${CSV_DATA}`;
  const [server, file, data] = [await serveTask(t, DENSE, settings), files(t), examples(5, 1)];
  const [device, crash] = [{ stateDir: file("node") }, new AbortController()];
  const flags = ["--data", file("rows.csv", ROWS), "--state-dir", file("join"), "--rounds", "1"];
  const crashed = Promise.allSettled([
    train(server.url, data, { signal: crash.signal }, device),
    join(t, server.url, flags, {}, crash.signal),
    train(server.url, data, { signal: crash.signal }),
  ]);
  await until("their cohort is summed", () => server.summed() === 1);
  crash.abort();
  await crashed;

  const events = [];
  const restarted = [
    train(server.url, data, { onProgress: (event) => events.push(event) }, device),
    join(t, server.url, flags),
  ];
  await until("one has started", () => events.length > 0);
  assert.deepEqual(events, [{ phase: "held", cause: "last-round" }]);
  const early = await join(t, server.url, [...flags, "--max-wait", "1s"]);
  assert.deepEqual([early.reason, (await server.status()).admitted], ["max-wait", 0]);
  await Promise.all([1, 2, 3].map(() => train(server.url, data)));
  const [inNode, native] = await Promise.all([
    ...restarted,
    ...[1, 2, 3, 4].map(() => train(server.url, data)),
  ]);
  assert.deepEqual([inNode.version, native.version], [2, 2]);
});

test("a page that connects under one user and first calls under another uses the second's token", async (t) => {
  const { tab, origin } = await openPage(t);
  const { url } = await serveTask(t, DENSE, "", origin);
  const visit = async ([url, first, second]) => {
    let token = first;
    const client = await globalThis.covey.connect(url, { token: () => token });
    await new Promise((resolve) => setTimeout(resolve, 1100));
    token = second;
    await client.keep("mine", await client.model("t"));
    const has = async (token) => !!(await (await globalThis.covey.connect(url, { token })).kept("mine"));
    return [await has(first), await has(second)];
  };
  assert.deepEqual(await tab.evaluate(visit, [url, ann, bob]), [false, true]);
});
