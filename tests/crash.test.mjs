/** The aggregator is killed with SIGKILL, and started again with the same command. */

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { connect } from "@covey/sdk";

import { serveTask, startProxy } from "./support/server.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { DENSE, TRAIN, assertMean, examples, random } from "./support/updates.mjs";

const datasets = [40, 7, 120].map((rows, seed) => examples(rows, seed + 1));

async function trainAll(url, onProgress) {
  const clients = await Promise.all(datasets.map(() => connect(url)));
  // A client gives up early on a server that has never answered it.
  await Promise.all(clients.map((client) => client.model("t")));
  return Promise.all(
    clients.map((client, i) => client.train("t", datasets[i], { rounds: "all", onProgress })),
  );
}

/** Every round needs all three clients, so a lost or doubled count shows on both sides. */
async function assertWhole(server, results, rounds) {
  assert.deepEqual(results, Array(3).fill({ rounds, reason: "task-ended", version: rounds }));
  const { history } = await server.status();
  assert.deepEqual(
    history.map(({ round }) => round),
    Array.from({ length: rounds }, (_, i) => i + 1),
  );
  for (let version = 1; version <= rounds; version++) await assertMean(server.url, version, datasets);
}

test("clients carry on after a kill before each kind of request", async (t) => {
  const routes = ["check-in", "advertise", "poll", "share", "upload", "unmask"];
  const server = await serveTask(t, DENSE, `rounds = 7\n${TRAIN}[round]\nclients = 3`);
  let [version, kills] = [0, 0];
  const url = await startProxy(t, server.url, async ({ route }) => {
    if (route !== routes[kills] || version <= kills) return;
    kills++;
    await server.kill();
    await server.restart();
  });
  const results = await trainAll(url, (progress) => (version = Math.max(version, progress.version ?? 0)));
  assert.equal(kills, routes.length);
  await assertWhole(server, results, 7);
});

fullTest("kills at random moments lose no committed round", async (t) => {
  const rounds = 30;
  const server = await serveTask(t, DENSE, `rounds = ${rounds}\n${TRAIN}[round]\nclients = 3`);
  let [announced, started, finished, kills] = [0, false, false, 0];
  const training = trainAll(server.url, (progress) => {
    started ||= progress.phase === "training";
    if (progress.phase === "committed") announced = progress.version;
  }).finally(() => (finished = true));

  const next = random(1);
  for (let tries = 0; !finished && tries < 40; tries++) {
    await sleep(next() * 250);
    if (!started) continue;
    await server.kill();
    const known = announced;
    await server.restart();
    kills++;
    assert.ok((await server.status()).round >= known);
  }
  await assertWhole(server, await training, rounds);
  assert.ok(kills >= 3, `${kills} kills`);
});
