/** Clients whose updates are wild or not finite, against the real binary. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

import { connect } from "@covey/sdk";

import { useReleasedPackage } from "../tools/released.mjs";
import { root } from "../tools/run.mjs";
import { run, serve, taskText, files } from "./support/operator.mjs";
import { until } from "./support/server.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { DENSE, examples, flatWeights, random, train } from "./support/updates.mjs";

const BATCH_NORM = join(root, "tests/federated/model.onnx");
// A wild client's second step may undo most of its first, so its update's size depends on the order of its rows.
const FIVE = "[train]\nlearning_rate = 0.1\nbatch_size = 20\nshuffle = false\n[round]\nclients = 5";

const scaled = ({ x, y }, factor) => ({ x: x.map((value) => value * factor), y });

/** The L2 norm of each round's step. */
async function steps(url, rounds) {
  const client = await connect(url);
  const versions = [];
  for (let version = 0; version <= rounds; version++)
    versions.push(await flatWeights(await client.model("t", { version })));
  client.close();
  return versions.slice(1).map((next, i) => Math.hypot(...next.map((value, at) => value - versions[i][at])));
}

/** Gives the steps and the records of a run whose first client's features are too large in the `wild` rounds. */
async function play(t, { model = DENSE, width = 13, before, wild, open = connect }) {
  const server = await serve(t, [], { model, settings: FIVE });
  const datasets = [1, 2, 3, 4, 5]
    .map((seed) => examples(40, seed, width))
    .map(({ x, y }) => ({ x, y: y.map((label) => Math.min(label, 1)) }));
  const clients = await Promise.all(datasets.map((_, i) => (i ? connect : open)(server.url)));
  t.after(() => clients.forEach((client) => client.close()));
  for (const [rounds, factor] of [
    [before, 1],
    [wild, 255],
    [2, 1],
  ]) {
    const visit = (client, i) => client.train("t", scaled(datasets[i], i ? 1 : factor), { rounds });
    if (rounds) await Promise.all(clients.map(visit));
  }
  return { lengths: await steps(server.url, before + wild + 2), server, ...(await server.status()) };
}

function assertNormal(lengths, normal, times = 3) {
  const longest = Math.max(...lengths);
  assert.ok(longest < times * normal, `a step of ${longest}, where ${normal} is normal`);
}

test("features that are 255 times too large cost less than a few normal steps", async (t) => {
  const { lengths, history, server } = await play(t, { before: 10, wild: 5 });
  assertNormal(lengths.slice(10), Math.max(...lengths.slice(5, 10)));
  assert.deepEqual(
    history.map(({ outliers }) => outliers),
    [...Array(10).fill(0), 1, 1, 1, 1, 1, 0, 0],
  );
  assert.equal(await server.metric('covey_outliers_total{task="t"}'), 5);
  assert.match(await run(["task", "show", "t", "--server", server.url]), /1 outlier/);
});

for (const [name, model, width] of [
  ["in the first round", DENSE, 13],
  ["in BatchNorm's running statistics", BATCH_NORM, 3],
]) {
  test(`so they do ${name}`, async (t) => {
    const clean = await play(t, { model, width, before: 1, wild: 0 });
    const { lengths, history, failures } = await play(t, { model, width, before: 0, wild: 3 });
    assertNormal(lengths, clean.lengths[0]);
    assert.deepEqual([clean.failures, history[0].outliers, failures.length], [[], 1, 1]);
    assert.match(failures[0].cause, /run again with new bounds/);
  });
}

fullTest("so they do from a released client, which knows no bound", async (t) => {
  const released = await import(pathToFileURL(join(useReleasedPackage(), "node.js")));
  const { lengths, history } = await play(t, { before: 10, wild: 5, open: released.connect });
  // Only the mean is bounded, at four times the recent ones. That of the last wild round is within the bound.
  assertNormal(lengths.slice(10), Math.max(...lengths.slice(5, 10)), 4);
  assert.ok(history.slice(10, 14).every((record) => record.scaled_by < 0.5));
  assert.ok([...history.slice(0, 10), ...history.slice(14)].every((record) => !("scaled_by" in record)));
});

test("the operator sees clients diverge, though no round commits", async (t) => {
  const settings = "[train]\nlearning_rate = 1e6\nepochs = 30\nbatch_size = 5\n[round]\nclients = 3";
  const server = await serve(t, [], { settings });
  const show = () => run(["task", "show", "t", "--server", server.url]);
  for (const seed of [1, 2, 3, 4])
    await assert.rejects(train(server.url, scaled(examples(40, seed), 1e30)), { code: "diverged" });
  await until("it is recorded", async () => (await server.status()).failures.length > 0);
  const { diverged, failures } = await server.status();
  assert.deepEqual([diverged, failures.length], [4, 1]);
  assert.match(failures[0].cause, /the training of 3 clients has reached NaN or infinity/);
  assert.equal(await server.metric('covey_diverged_total{task="t"}'), 4);
  assert.match(await show(), /4 clients have diverged/);
});

test("a round's record counts those that diverged before it", async (t) => {
  const server = await serve(t, []);
  await assert.rejects(train(server.url, scaled(examples(200, 1), 1e30)), { code: "diverged" });
  await until("it has left", async () => (await server.status()).diverged === 1);
  await Promise.all([1, 2, 3].map((seed) => train(server.url, examples(40, seed), { rounds: 2 })));
  const { history, diverged } = await server.status();
  assert.deepEqual([history.map((record) => record.diverged), diverged], [[1, 0], 0]);
});

/** The lines of `covey simulate`, on random data. */
async function simulate(t, flags) {
  const [file, next] = [files(t), random(1)];
  const features = Array.from({ length: 13 }, (_, i) => `x${i}`);
  const rows = Array.from({ length: 400 }, (_, row) => [...features.map(next), row % 3]);
  const data = file("data.csv", [[...features, "y"], ...rows].join("\n"));
  const settings = `${FIVE.replace("20", "5")}\n[data]\nfeatures = ${JSON.stringify(features)}\nlabel = "y"`;
  const task = file("task.toml", taskText("t", DENSE, settings));
  return (await run(["simulate", task, "--data", data, ...flags.split(" ")])).split("\n").map(JSON.parse);
}

test("simulate goes on with another client when one diverges", async (t) => {
  const lines = await simulate(t, "--clients 8 --rounds 4 --outlier-every 2 --outlier-scale 1e30");
  assert.deepEqual(
    lines.map(({ clients, diverged }) => [clients, diverged]),
    [0, 1, 0, 1].map((diverged) => [5, diverged]),
  );
});

test("simulate plays a round again when the server has set new bounds for it", async (t) => {
  const [clean] = await simulate(t, "--clients 5 --rounds 1");
  const [wild] = await simulate(t, "--clients 5 --rounds 1 --outlier-every 1");
  assert.deepEqual([clean.outliers, wild.outliers, wild.clients], [0, 1, 5]);
  // Each attempt takes as long as its slowest client.
  assert.equal(Math.round(wild.elapsed / clean.elapsed), 2);
});
