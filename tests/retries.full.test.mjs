/** When a client goes on after a failure, and when it gives up. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { connect } from "@covey/sdk";

import { CSV_DATA, join, ROWS } from "./support/elsewhere.mjs";
import { files, SECRET, serve, sign } from "./support/operator.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { assertMean, DENSE, examples, THREE, train } from "./support/updates.mjs";

const datasets = [40, 7, 120].map((rows, seed) => examples(rows, seed + 1));
const others = (url, options) => Promise.all(datasets.slice(1).map((data) => train(url, data, options)));

function listener() {
  const events = [];
  const count = (phase, cause) =>
    events.filter((each) => each.phase === phase && (!cause || each.cause === cause)).length;
  return { count, onProgress: (event) => events.push(event) };
}

/** Runs `work` over and over until the test ends. */
function keepUp(t, work) {
  const stop = new AbortController();
  const loop = async () => {
    for (let turn = 0; turn < 1000; turn++) await work(stop.signal);
  };
  loop().catch(() => undefined);
  t.after(() => stop.abort());
}

test("covey join and a call for all rounds wait through a pause, and any other call ends", async (t) => {
  const server = await serveTask(t, DENSE, `rounds = 2\n${THREE}${CSV_DATA}`);
  const { count, onProgress } = listener();
  let checkIns = 0;
  const native = await startProxy(t, server.url, ({ route }) => void (checkIns += route === "check-in"));
  const patient = Promise.all([
    train(server.url, datasets[0], { rounds: "all", onProgress }),
    join(t, native, ["--data", files(t)("rows.csv", ROWS)]),
  ]);
  await train(server.url, datasets[1]);
  await server.admin("task", "pause", "t");
  const before = checkIns;
  await until("both have heard of it", () => count("held", "paused") && checkIns > before + 2);
  assert.equal((await train(server.url, datasets[1], { rounds: 2 })).reason, "paused");
  assert.equal((await train(server.url, datasets[1], { rounds: "all", maxWait: 1000 })).reason, "max-wait");

  await server.admin("task", "resume", "t");
  await train(server.url, datasets[1]);
  assert.deepEqual(await patient, Array(2).fill({ rounds: 2, reason: "task-ended", version: 2 }));
});

test("a client that is always too slow hears that it missed, and maxWait ends its call", async (t) => {
  const settings = '[train]\nepochs = 200\nbatch_size = 1\n[round]\nclients = 3\nstep_timeout = "3s"';
  const server = await serveTask(t, DENSE, settings);
  for (const seed of [1, 2, 3]) keepUp(t, (signal) => train(server.url, examples(1, seed), { signal }));
  const { count, onProgress } = listener();
  const options = { maxWait: 5000, onProgress, signal: AbortSignal.timeout(60_000) };
  const { rounds, reason } = await train(server.url, examples(200_000, 9), options);
  assert.deepEqual([rounds, reason], [0, "max-wait"]);
  assert.ok(count("missed") > 0);
});

test("maxWait ends a download that stalls, and not one that is slow", async (t) => {
  const server = await serveTask(t, DENSE, THREE + CSV_DATA);
  let stalls = true;
  const dripping = createServer(async (request, response) => {
    const bytes = Buffer.from(await (await fetch(server.url + request.url)).arrayBuffer());
    for (let part = 0; part < 20; part++) {
      response.write(bytes.subarray((bytes.length * part) / 20, (bytes.length * (part + 1)) / 20));
      if (stalls) return;
      await sleep(250);
    }
    response.end();
  });
  await once(dripping.listen(0, "127.0.0.1"), "listening");
  t.after(() => dripping.close().closeAllConnections());
  const target = `http://127.0.0.1:${dripping.address().port}`;
  const url = await startProxy(t, server.url, ({ url }) => url.includes("/blobs/") && { target });
  const { count, onProgress } = listener();
  const flags = ["--data", files(t)("rows.csv", ROWS), "--max-wait", "4s"];
  const signal = AbortSignal.timeout(40_000);
  const ended = [
    train(url, datasets[0], { maxWait: 4000, onProgress, signal }),
    join(t, url, flags, {}, signal),
  ];
  assert.deepEqual(await Promise.all(ended), Array(2).fill({ rounds: 0, reason: "max-wait", version: 0 }));
  assert.equal(count("downloading"), 1);

  stalls = false;
  await Promise.all([train(url, datasets[0], { maxWait: 4000 }), others(server.url)]);
  await assertMean(server.url, 1, datasets);
});

test("a token that cannot be had is asked for again, and goes only where it is needed", async (t) => {
  const server = await serve(t, ["--jwt-secret", SECRET], { settings: THREE + CSV_DATA });
  const [bearers, bare] = [new Set(), new Set()];
  const url = await startProxy(t, server.url, ({ url, headers }) => {
    (headers.authorization ? bearers : bare).add(url.split(/[/?]/)[4]);
  });
  const fail = () => Promise.reject(new Error("the back end is restarting"));
  const answers = [fail, fail, () => sign({ sub: "a", exp: 1 }), fail, () => sign({ sub: "a" })];
  const { count, onProgress } = listener();
  const visits = Promise.all([
    train(url, datasets[0], { onProgress }, { token: () => answers.shift()() }),
    train(url, datasets[1], {}, { token: await sign({ sub: "b" }) }),
    join(t, url, [
      "--data",
      server.file("rows.csv", ROWS),
      "--rounds",
      "1",
      "--token-file",
      server.file("token", ""),
    ]),
  ]);
  await until("two wait", async () => (await server.status()).joined === 2);
  server.file("token", await sign({ sub: "c" }));
  assert.deepEqual(await visits, Array(3).fill({ rounds: 1, reason: "done", version: 1 }));
  assert.deepEqual([answers.length, count("offline")], [0, 1]);
  assert.deepEqual([...bearers].sort(), ["advertise", "check-in"]);
  assert.deepEqual([...bare].sort(), ["blobs", "cohorts"]);
});

test("a token file that stays empty is named as the cause, and not the server", async (t) => {
  const server = await serve(t, ["--jwt-secret", SECRET], { settings: THREE + CSV_DATA });
  const flags = ["--data", server.file("rows.csv", ROWS), "--token-file", server.file("token", "")];
  await assert.rejects(join(t, server.url, flags), ({ stdout, stderr }) =>
    /cannot get a token for .*token: it is empty/.test(stdout + stderr),
  );
});

test("a call ends when its token turns into another user's", async (t) => {
  const server = await serve(t, ["--jwt-secret", SECRET]);
  const tokens = [sign({ sub: "a", exp: 1 })];
  const client = await connect(server.url, { token: () => tokens.shift() ?? sign({ sub: "b" }) });
  t.after(() => client.close());
  await assert.rejects(client.train("t", datasets[0]), { code: "unauthorized", message: /another user/ });
  assert.equal((await client.model("t")).version, 0);
});

test("a call stops after two uploads that cost privacy and did not count", async (t) => {
  const server = await serveTask(t, DENSE, `${THREE}\n[privacy]\nepsilon = 4\nmax_participations = 3`);
  let spoils = true;
  const spoiling = await startProxy(t, server.url, ({ route, body }) => {
    if (spoils && route === "upload") body.fill(7, body.length - 64);
  });
  for (const url of [server.url, spoiling]) keepUp(t, (signal) => train(url, datasets[1], { signal }));
  const client = await connect(server.url);
  t.after(() => client.close());
  const { count, onProgress } = listener();
  const result = await client.train("t", datasets[0], { rounds: "all", onProgress });
  assert.deepEqual(result, { rounds: 0, reason: "cohorts-failed", version: 0 });
  assert.deepEqual([count("uploading"), count("missed")], [2, 2]);

  spoils = false;
  const { rounds, reason } = await client.train("t", datasets[0], { rounds: "all" });
  assert.deepEqual([rounds, reason], [1, "budget-spent"]);
});

test("a client that has spent its budget need not wait for a place to learn that", async (t) => {
  const server = await serveTask(t, DENSE, `${THREE}\n[privacy]\nepsilon = 4\nmax_participations = 1`);
  const client = await connect(server.url);
  t.after(() => client.close());
  await Promise.all([client.train("t", datasets[0]), others(server.url)]);
  // These hold all four places.
  for (let place = 0; place < 4; place++)
    keepUp(t, (signal) => train(server.url, () => new Promise(() => {}), { signal }));
  await until("the places are taken", async () => (await server.status()).admitted === 4);
  assert.equal((await client.train("t", datasets[0], { maxWait: 40_000 })).reason, "budget-spent");
});
