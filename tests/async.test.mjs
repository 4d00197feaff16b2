/** Asynchronous rounds, with real clients of which one is held back while the others go on. */

import assert from "node:assert/strict";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { serveTask, until } from "./support/server.mjs";
import { DENSE, TRAIN, assertMean, examples, flatWeights, localUpdate, train } from "./support/updates.mjs";

const settings = (staleness) =>
  `${TRAIN}[round]\nmode = "async"\nclients = 3\nconcurrency = 4\nmax_staleness = ${staleness}\nstep_timeout = "3s"`;
const fast = [examples(20, 1), examples(30, 2), examples(40, 3)];
const slowData = examples(50, 4);

/** A client that has its plan for version 0, and gets its data only on `release()`. */
async function heldClient(url) {
  let release;
  const downloads = [];
  const onProgress = ({ phase, version }) => phase === "downloading" && downloads.push(version);
  const data = () => new Promise((resolve) => (release = () => resolve(slowData)));
  const result = train(url, data, { onProgress });
  await until("the slow client is admitted", () => release);
  return { release, downloads, result };
}

const rounds = (url, datasets, rounds) => Promise.all(datasets.map((data) => train(url, data, { rounds })));

test("nobody waits for a slow client, and its update counts by its staleness", async (t) => {
  const server = await serveTask(t, DENSE, settings(3));
  const slow = await heldClient(server.url);
  await rounds(server.url, fast, 3);
  await assertMean(server.url, 3, fast);

  slow.release();
  await rounds(server.url, fast.slice(0, 2), 1);
  assert.deepEqual(await slow.result, { rounds: 1, reason: "done", version: 4 });
  assert.deepEqual(slow.downloads, [0]);

  const client = await connect(server.url);
  t.after(() => client.close());
  const open = (version) => () => client.model("t", { version });
  const [old, committed] = [await flatWeights(await open(3)()), await flatWeights(await open(4)())];
  // Three versions behind, an update shrinks by √(1 + 3), and keeps its weight of 50.
  const parts = [
    [20, await localUpdate(open(3), fast[0])],
    [30, await localUpdate(open(3), fast[1])],
    [25, await localUpdate(open(0), slowData)],
  ];
  const mean = old.map((_, i) => parts.reduce((sum, [weight, update]) => sum + weight * update[i], 0) / 100);
  const error = Math.hypot(...mean.map((value, i) => committed[i] - old[i] - value)) / Math.hypot(...mean);
  assert.ok(error <= 1e-3, `off by ${error}`);
  assert.deepEqual(
    (await server.status()).history.map(({ staleness }) => staleness),
    [0, 0, 0, 1],
  );
});

test("a client that falls further behind than the task allows trains again", async (t) => {
  const server = await serveTask(t, DENSE, settings(1));
  const slow = await heldClient(server.url);
  await rounds(server.url, fast, 2);
  slow.release();
  await rounds(server.url, fast.slice(0, 2), 1);
  assert.equal((await slow.result).version, 3);
  assert.deepEqual(slow.downloads, [0, 2]);
  await assertMean(server.url, 3, [...fast.slice(0, 2), slowData]);
});
