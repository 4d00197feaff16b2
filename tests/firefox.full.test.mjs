/** Firefox: in a round with Chromium and Node, on its own WebGPU, and with its own defences and storage. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";

import { connect } from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { startFirefox } from "./support/firefox.mjs";
import { SECRET, serve, sign } from "./support/operator.mjs";
import { serveTask } from "./support/server.mjs";
import { DENSE, THREE, assertClose, assertMean, examples, fixture, train } from "./support/updates.mjs";

// On Linux its WebGPU is off by default, and it refuses Mesa's software adapter.
const firefox = await startFirefox({ "dom.webgpu.enabled": true, "gfx.webgpu.ignore-blocklist": true });
after(() => firefox.close());
const pytorch = (name) => JSON.parse(readFileSync(fixture(`${name}.json`)));

function trainIn(tab, url, { x, y }) {
  const visit = async ({ url, x, y }) => {
    const client = await globalThis.covey.connect(url);
    let used;
    const result = await client.train(
      "t",
      { x, y },
      { onProgress: ({ backend }) => (used = backend ?? used) },
    );
    client.close();
    return { ...result, backend: used };
  };
  return tab.evaluate(visit, { url, x: [...x], y: [...y] });
}

test("Firefox, Chromium and Node train a round that ends where PyTorch does", async (t) => {
  const chromium = await startBrowser({ webgpu: false });
  t.after(() => chromium.close());
  const tab = await chromium.tab();
  t.diagnostic(`Firefox ${firefox.version}, Chromium ${chromium.version}`);
  const { x, y, options, weightsAfter } = pytorch("dense");
  const settings = `[train]\nlearning_rate = ${options.learningRate}\nbatch_size = ${options.batchSize}\nshuffle = false\n[round]\nclients = 3`;
  const runRound = async (settings, [own, ...others]) => {
    const { url } = await serveTask(t, DENSE, settings, firefox.origin, ["--allow-origin", chromium.origin]);
    const visits = [trainIn(firefox, url, own), trainIn(tab, url, others[0]), train(url, others[1])];
    return { url, result: (await Promise.all(visits))[0] };
  };

  // With PyTorch's data in each client, the mean is PyTorch's update.
  const { url, result } = await runRound(settings, Array(3).fill({ x, y }));
  assert.deepEqual(result, { rounds: 1, reason: "done", version: 1, backend: "cpu" });
  const client = await connect(url);
  t.after(() => client.close());
  const weights = await (await client.model("t", { version: 1 })).weights();
  for (const [key, values] of Object.entries(weightsAfter)) assertClose(weights[key], values, key, 1e-4);

  // With data of their own, each must count by its rows.
  const datasets = [120, 7, 40].map((rows, seed) => examples(rows, seed + 1));
  await assertMean((await runRound(THREE, datasets)).url, 1, datasets);
});

test("Firefox's WebGPU passes its check, and gives PyTorch's results", async () => {
  const run = async ({ name, expected: { x, y, weight, options } }) => {
    const onnx = await (await fetch(`/engine/tests/fixtures/${name}.onnx`)).arrayBuffer();
    const model = await globalThis.covey.loadModel(onnx, { backend: "webgpu" });
    const output = [...(await model.predict(x))];
    await model.fit({ x, y, weight }, { ...options, shuffle: false });
    const weights = Object.entries(await model.weights()).map(([key, values]) => [key, [...values]]);
    model.dispose();
    return { backend: model.backend, output, weights: Object.fromEntries(weights) };
  };
  for (const name of ["adam", "residual", "decoder"]) {
    const expected = pytorch(name);
    const { backend, output, weights } = await firefox.evaluate(run, { name, expected });
    assert.equal(backend, "webgpu", name);
    assertClose(output, expected.output, `${name}: the output`, 1e-4);
    for (const [key, values] of Object.entries(expected.weightsAfter))
      assertClose(weights[key], values, `${name}: ${key}`, 1e-4);
  }
});

test("Firefox's WebGPU takes many steps between two reports", async () => {
  const fit = async ({ x, y }) => {
    const onnx = await (await fetch("/engine/tests/fixtures/dense.onnx")).arrayBuffer();
    const model = await globalThis.covey.loadModel(onnx, { backend: "webgpu" });
    let reports = 0;
    const { steps } = await model.fit({ x, y }, { epochs: 200, batchSize: 50, onProgress: () => reports++ });
    return { steps, reports, backend: model.backend };
  };
  const { reports, ...rest } = await firefox.evaluate(fit, pytorch("dense"));
  assert.deepEqual(rest, { steps: 200, backend: "webgpu" });
  assert.ok(reports < 70, `${reports} reports`);
});

test("the page behind a link gets its user's place", async (t) => {
  const flags = ["--allow-origin", firefox.origin, "--jwt-secret", SECRET];
  const settings = `${THREE}\nstep_timeout = "10m"\ndeadline = "10m"`;
  const server = await serve(t, flags, { model: DENSE, settings });
  const { x, y } = pytorch("dense");
  const untilWaiting = async ([url, token, x, y]) => {
    const client = await globalThis.covey.connect(url, { token });
    await new Promise((resolve, reject) => {
      const onProgress = ({ phase }) => phase === "waiting" && resolve();
      (globalThis.ended = client.train("t", { x, y }, { maxWait: 60_000, onProgress })).then(reject, reject);
    });
  };
  const token = await sign();
  for (let page = 0; page < 3; page++) {
    await firefox.followLink();
    await firefox.evaluate(untilWaiting, [server.url, token, x, y]);
  }
  assert.equal((await server.status()).admitted, 1);
  const others = ["b", "c"].map(async (sub) =>
    train(server.url, { x, y }, {}, { token: await sign({ sub }) }),
  );
  const results = await Promise.all([firefox.evaluate(() => globalThis.ended), ...others]);
  assert.deepEqual(results, Array(3).fill({ rounds: 1, reason: "done", version: 1 }));
});

test("an image is read, unless `privacy.resistFingerprinting` makes its pixels up", async (t) => {
  const guarded = await startFirefox({ "privacy.resistFingerprinting": true });
  t.after(() => guarded.close());
  const model = fixture("../../../examples/mnist/2nn.onnx");
  const settings = "[data]\nscale = 0.004";
  const { url } = await serveTask(t, model, settings, firefox.origin, ["--allow-origin", guarded.origin]);
  const predict = async (url) => {
    const model = await (await globalThis.covey.connect(url)).model("t");
    const context = new OffscreenCanvas(28, 28).getContext("2d");
    context.fillStyle = "rgb(200, 200, 200)";
    context.fillRect(0, 0, 28, 28);
    const pixels = { width: 28, height: 28, data: new Uint8Array(784).fill(200) };
    const output = (image) =>
      model.predict({ images: [image] }).then(Array.from, (e) => `${e.code}: ${e.message}`);
    return [await output(context.canvas), await output(pixels)];
  };
  const [drawn, expected] = await firefox.evaluate(predict, url);
  assertClose(drawn, expected, "the output");
  const [refusal, given] = await guarded.evaluate(predict, url);
  assert.match(refusal, /^invalid-data: .*resistFingerprinting/);
  assertClose(given, expected, "the output for given pixels");
});
