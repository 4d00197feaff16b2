/** The engine's zoo of PyTorch models through the JavaScript API: in Chromium, and in rounds. */

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { after } from "node:test";

import { connect } from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { serveTask, startProxy } from "./support/server.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { assertClose, fixture } from "./support/updates.mjs";

const browser = await startBrowser();
after(() => browser.close());
const tab = await browser.tab();
const read = (name) => JSON.parse(readFileSync(fixture(`${name}.json`)));

async function predictAndFit({ name, backend, expected: { x, y, weight, options } }) {
  const onnx = await (await fetch(`/engine/tests/fixtures/${name}.onnx`)).arrayBuffer();
  const model = await globalThis.covey.loadModel(onnx, { backend });
  const output = [...(await model.predict(x))];
  const { loss } = await model.fit({ x, y, weight }, { ...options, shuffle: false });
  const weights = Object.entries(await model.weights()).map(([key, values]) => [key, [...values]]);
  model.dispose();
  return { backend: model.backend, output, loss, weights: Object.fromEntries(weights) };
}

// `loadModel` takes one file, so a model with external data is left to the engine's own tests.
const files = readdirSync(fixture("."));
const names = files
  .filter((file) => file.endsWith(".json"))
  .map((file) => file.slice(0, -5))
  .filter((name) => !files.includes(`${name}.onnx.data`));
for (const [backend, inTier] of [
  ["cpu", test],
  ["webgpu", fullTest],
]) {
  inTier(`the zoo matches PyTorch in Chromium on ${backend}`, async (t) => {
    for (const name of names) {
      const expected = read(name);
      const found = await tab.evaluate(predictAndFit, { name, backend, expected });
      assert.equal(found.backend, backend);
      assertClose(
        [found.loss, ...found.output],
        [expected.loss, ...expected.output],
        `${name}: the output`,
        1e-4,
      );
      for (const [key, values] of Object.entries(expected.weightsAfter)) {
        assertClose(found.weights[key], values, `${name}: ${key}`, 1e-4);
      }
    }
    t.diagnostic(`${names.length} models`);
  });
}

function trainTable(options) {
  const toml = (value) => (value.output ? `{ output = "${value.output}" }` : JSON.stringify(value));
  const line = ([key, value]) => `${key.replace(/[A-Z]/g, "_$&").toLowerCase()} = ${toml(value)}\n`;
  return `[train]\nshuffle = false\n${Object.entries(options).map(line).join("")}`;
}

/** Three clients with PyTorch's data, so that their mean update is PyTorch's. */
async function runRounds(url, { x, y, weight }, rounds) {
  const clients = await Promise.all([1, 2, 3].map(() => connect(url)));
  await Promise.all(clients.map((client) => client.train("t", { x, y, weight }, { rounds })));
  return async (version) => (await clients[0].model("t", { version })).weights();
}

for (const name of [
  "decoder",
  "lstm",
  "ranking",
  "mse",
  "second_output",
  "adamw_frozen",
  "momentum_tuned",
  "sgd_clipped",
]) {
  test(`a round on ${name} ends where PyTorch does`, async (t) => {
    const expected = read(name);
    const server = await serveTask(
      t,
      fixture(`${name}.onnx`),
      `${trainTable(expected.options)}[round]\nclients = 3`,
    );
    const weights = await (await runRounds(server.url, expected, 1))(1);
    for (const [key, values] of Object.entries(expected.weightsAfter))
      assertClose(weights[key], values, key, 1e-4);
    const [{ loss, accuracy }] = (await server.status()).history;
    assertClose([loss, accuracy ?? -1], [expected.loss, expected.accuracy ?? -1], "the record", 1e-4);
  });
}

test("frozen weights travel once, and running statistics are averaged at any server rate", async (t) => {
  const expected = read("residual_frozen");
  const settings = `${trainTable(expected.options)}[round]\nclients = 3\n[server]\nlearning_rate = 0.5`;
  const server = await serveTask(t, fixture("residual_frozen.onnx"), settings);
  const [downloads, uploads] = [new Map(), []];
  const url = await startProxy(t, server.url, ({ route, body }) => {
    if (route === "upload") uploads.push(body.length);
    if (route.length === 64) downloads.set(route, (downloads.get(route) ?? 0) + 1);
  });
  const weightsOf = await runRounds(url, expected, 2);
  // Each client fetched the graph, `[data]`, and the weights of two versions.
  assert.deepEqual([...downloads.values()], [3, 3, 3, 3]);

  const [before, after] = [await weightsOf(0), await weightsOf(1)];
  let uploaded = 0;
  for (const [key, old] of Object.entries(before)) {
    const rate = key.includes("running") ? 1 : 0.5;
    const target = expected.weightsAfter[key] ?? old;
    assertClose(
      after[key],
      [...old].map((value, i) => value + rate * (target[i] - value)),
      key,
      1e-4,
    );
    if (key in expected.weightsAfter && !key.startsWith("body")) uploaded += old.length;
  }
  assert.ok("body.0.weight" in before);
  assert.ok(
    uploads[0] > 8 * uploaded && uploads[0] < 8 * uploaded + 416,
    `${uploads[0]} bytes for ${uploaded} values`,
  );
});
