/** `fit` trains a task's model as the task does, however the model came to the device. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { connect, loadModel } from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { serveTask } from "./support/server.mjs";
import { DENSE, assertClose, examples, fixture, train } from "./support/updates.mjs";

const ROUND = "[round]\nclients = 3\n";

/** A case that PyTorch trained, and the `[train]` of a task that does the same. */
function pytorchCase(name) {
  const { x, y, options, weightsAfter } = JSON.parse(readFileSync(fixture(`${name}.json`)));
  const line = ([key, value]) => `${key.replace(/[A-Z]/g, "_$&").toLowerCase()} = ${JSON.stringify(value)}`;
  const table = ["[train]", "shuffle = false", ...Object.entries(options).map(line), ""].join("\n");
  return { model: fixture(`${name}.onnx`), table, data: { x, y }, weightsAfter };
}

function assertWeights(weights, expected, what) {
  for (const [name, values] of Object.entries(expected))
    assertClose(weights[name], values, `${what} ${name}`);
}

async function weightsAfterFit(model, data) {
  await model.fit(data);
  return model.weights().finally(() => model.dispose());
}

async function connected(t, url) {
  const client = await connect(url);
  t.after(() => client.close());
  return client;
}

test("a downloaded, a pulled and an exported model take the task's settings", async (t) => {
  for (const name of ["mae", "momentum_tuned", "adamw_frozen"]) {
    const { model, table, data, weightsAfter } = pytorchCase(name);
    const server = await serveTask(t, model, table);
    const downloaded = await (await connected(t, server.url)).model("t");
    const [pulled, exported] = [await server.pull(), await downloaded.export()];
    const models = { downloaded, pulled: await loadModel(pulled), exported: await loadModel(exported) };
    for (const [how, each] of Object.entries(models))
      assertWeights(await weightsAfterFit(each, data), weightsAfter, `${name}, ${how}:`);
  }
});

test("options win over the task's settings, and a version keeps those of its run", async (t) => {
  const server = await serveTask(t, DENSE, "[train]\nbatch_size = 2\nmax_steps = 3");
  const client = await connected(t, server.url);
  async function steps(version, options) {
    const model = await client.model("t", { version });
    return (await model.fit(examples(20, 1), options).finally(() => model.dispose())).steps;
  }
  assert.equal(await steps(0), 3);
  assert.equal(await steps(0, { maxSteps: undefined }), 3);
  assert.equal(await steps(0, { maxSteps: Infinity }), 10);
  assert.equal(await steps(0, { batchSize: 10 }), 2);
  assert.equal(await steps(0, { epochs: 2 }), 20);
  assert.equal(await steps(0, { epochs: 2, maxSteps: 15 }), 15);

  await server.admin("task", "update", "t", "--set", "train.max_steps=4");
  assert.equal(await steps(0), 4);
  await server.admin("task", "restart", "t", "--set", "train.max_steps=5");
  assert.deepEqual([await steps(0), await steps(1)], [4, 5]);
});

test("a cached and a kept model have the task's settings with the server gone", async (t) => {
  const browser = await startBrowser({ webgpu: false });
  t.after(() => browser.close());
  const { model, table, data, weightsAfter } = pytorchCase("mae");
  // The round trains at a quarter of the task's rate.
  const server = await serveTask(t, model, `${table}[schedule]\nwarmup = 4\n${ROUND}`, browser.origin);
  const tab = await browser.tab();
  const prepare = async ([url, data]) => {
    const [asker, trainer] = await Promise.all(
      ["asker", "trainer"].map((account) => globalThis.covey.connect(url, { account })),
    );
    await asker.keep("mine", await asker.model("t"));
    await trainer.train("t", data);
    Object.assign(globalThis, { asker, trainer });
  };
  await Promise.all([
    tab.evaluate(prepare, [server.url, data]),
    train(server.url, data),
    train(server.url, data),
  ]);
  await server.kill();

  const all = await tab.evaluate(async (data) => {
    const { asker, trainer } = globalThis;
    const models = [asker.model("t"), asker.kept("mine"), trainer.model("t", { version: 0 })];
    const fit = async (model) => {
      await model.fit(data);
      return Object.entries(await model.weights()).map(([name, values]) => [name, [...values]]);
    };
    return Promise.all((await Promise.all(models)).map(fit));
  }, data);
  all.forEach((weights, at) => assertWeights(Object.fromEntries(weights), weightsAfter, `model ${at}:`));
});
