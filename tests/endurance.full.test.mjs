/** A tab through a lost GPU, a page that stops running, and hundreds of rounds. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";

import { connect } from "@covey/sdk";

import { root } from "../tools/run.mjs";
import { startBrowser } from "./support/browser.mjs";
import { serveTask, until } from "./support/server.mjs";
import { DENSE, TRAIN, assertMean, examples } from "./support/updates.mjs";

const browser = await startBrowser();
after(() => browser.close());
const datasets = [40, 7, 120, 60].map((rows, seed) => examples(rows, seed + 1));

/** Runs in a worker: keeps track of its GPU devices and of the most bytes in live buffers. */
function watchGpu() {
  const gpu = (globalThis.gpu = { devices: [], live: 0, peak: 0 });
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = async function (...args) {
    return (gpu.devices[gpu.devices.length] = await requestDevice.apply(this, args));
  };
  const { createBuffer } = GPUDevice.prototype;
  GPUDevice.prototype.createBuffer = function (descriptor) {
    const buffer = createBuffer.call(this, descriptor);
    const destroy = buffer.destroy.bind(buffer);
    let { size } = descriptor;
    buffer.destroy = () => (((gpu.live -= size), (size = 0)), destroy());
    gpu.peak = Math.max(gpu.peak, (gpu.live += size));
    return buffer;
  };
}

/** Runs in a worker: stops it as it masks, until `wake` is called. */
function suspendAtMasking() {
  const { encrypt } = SubtleCrypto.prototype;
  SubtleCrypto.prototype.encrypt = function (...args) {
    SubtleCrypto.prototype.encrypt = encrypt;
    return new Promise((wake) => (globalThis.wake = wake)).then(() => encrypt.apply(this, args));
  };
}

/** A tab with `client` and `data`, and the client's worker. */
async function openClient(t, url, backend) {
  const tab = await browser.tab();
  t.after(() => tab.close());
  const open = async ({ url, backend, x, y }) => {
    globalThis.client = await globalThis.covey.connect(url, { backend });
    globalThis.data = { x, y };
  };
  const { x, y } = datasets[0];
  const [worker] = await Promise.all([
    tab.waitForEvent("worker"),
    tab.evaluate(open, { url, backend, x: [...x], y: [...y] }),
  ]);
  await worker.evaluate(watchGpu);
  return { tab, worker };
}

/** The other clients, in Node, until the task ends. */
function others(url, count = 2) {
  const train = async (data) => (await connect(url)).train("t", data, { rounds: "all" });
  return Promise.all(datasets.slice(1, count + 1).map(train));
}

const loseDevice = (worker) =>
  worker.evaluate(() => globalThis.gpu.devices.forEach((device) => device.destroy()));

test("rounds go on, on the CPU, when the GPU is lost", async (t) => {
  const server = await serveTask(t, DENSE, `rounds = 3\n${TRAIN}[round]\nclients = 3`, browser.origin);
  const { tab, worker } = await openClient(t, server.url, "webgpu");
  const training = tab.evaluate(async () => {
    const backends = new Set();
    const onProgress = ({ backend }) => backend && backends.add(backend);
    const { rounds } = await globalThis.client.train("t", globalThis.data, { rounds: "all", onProgress });
    return [rounds, ...backends];
  });
  await until("it has trained", async () => (await server.status()).joined === 1);
  await loseDevice(worker);
  await others(server.url);
  assert.deepEqual(await training, [3, "webgpu", "cpu"]);
  for (const version of [1, 2, 3]) await assertMean(server.url, version, datasets.slice(0, 3));
});

test("a model whose GPU is lost during a fit ends as it would have", async (t) => {
  const server = await serveTask(t, DENSE, "", browser.origin);
  const { tab, worker } = await openClient(t, server.url, "webgpu");
  await tab.exposeFunction("loseDevice", () => loseDevice(worker));
  const onnx = [...readFileSync(DENSE)];
  const [lost, plain] = await tab.evaluate(async (onnx) => {
    const { client, covey, data, loseDevice } = globalThis;
    const fitTwice = async (model, onProgress) => {
      const before = model.backend;
      await model.fit(data, { learningRate: 0.1, shuffle: false });
      await model.fit(data, { learningRate: 0.0001, shuffle: false, epochs: 1000, onProgress });
      return { backends: [before, model.backend], output: [...(await model.predict(data.x))] };
    };
    return [
      await fitTwice(await client.model("t"), ({ step }) => step > 0 && loseDevice()),
      await fitTwice(await covey.loadModel(Uint8Array.from(onnx), { backend: "cpu" })),
    ];
  }, onnx);
  assert.deepEqual(lost.backends, ["webgpu", "cpu"]);
  assert.ok(lost.output.every((value, i) => Math.abs(value - plain.output[i]) < 1e-4));
});

test("training needs nothing from the page's own thread, which a hidden tab throttles", async (t) => {
  const server = await serveTask(t, DENSE, `rounds = 3\n${TRAIN}[round]\nclients = 3`, browser.origin);
  const { tab } = await openClient(t, server.url, "cpu");
  const training = tab.evaluate(() => globalThis.client.train("t", globalThis.data, { rounds: "all" }));
  await until("it has trained", async () => (await server.status()).joined === 1);
  // An open dialog stops the page's thread altogether.
  const [dialog] = await Promise.all([
    tab.waitForEvent("dialog"),
    tab.evaluate(() => void setTimeout(alert, 100)),
  ]);
  await others(server.url);
  await dialog.dismiss();
  assert.equal((await training).rounds, 3);
});

test("a tab that is suspended in a cohort drops out, and takes part again once it wakes", async (t) => {
  const settings = `rounds = 2\n${TRAIN}[round]\nclients = 4\nstep_timeout = "4s"`;
  const server = await serveTask(t, DENSE, settings, browser.origin);
  const { tab, worker } = await openClient(t, server.url, "cpu");
  await worker.evaluate(suspendAtMasking);
  const training = tab.evaluate(() => globalThis.client.train("t", globalThis.data));
  const rest = others(server.url, 3);
  await until("the round has gone on", async () => (await server.status()).round === 1);
  await worker.evaluate(() => globalThis.wake());
  assert.deepEqual(await training, { rounds: 1, reason: "done", version: 2 });
  await rest;
  await assertMean(server.url, 1, datasets.slice(1));
  await assertMean(server.url, 2, datasets);
});

test("a tab whose large upload comes too late hears so", async (t) => {
  const settings = `rounds = 1\n${TRAIN}[round]\nclients = 4\nstep_timeout = "4s"`;
  const server = await serveTask(t, join(root, "examples/mnist/2nn.onnx"), settings, browser.origin);
  const { tab, worker } = await openClient(t, server.url, "cpu");
  await worker.evaluate(suspendAtMasking);
  const training = tab.evaluate(() => globalThis.client.train("t", { x: new Float32Array(784), y: [1] }));
  await Promise.all(
    [1, 2, 3].map(async (seed) => (await connect(server.url)).train("t", examples(5, seed, 784))),
  );
  await worker.evaluate(() => globalThis.wake());
  assert.deepEqual(await training, { rounds: 0, reason: "task-ended", version: 1 });
});

test("memory stays flat over hundreds of rounds in one tab", async (t) => {
  const server = await serveTask(t, DENSE, `rounds = 300\n${TRAIN}[round]\nclients = 3`, browser.origin);
  const { tab, worker } = await openClient(t, server.url, "webgpu");
  const rest = others(server.url);
  const afterRounds = async (calls, rounds) => {
    for (let call = 0; call < calls; call++) {
      await tab.evaluate((rounds) => globalThis.client.train("t", globalThis.data, { rounds }), rounds);
    }
    const inWorker = await worker.evaluate(async () => {
      const { memory } = await (await import(location.href)).loaded;
      return { wasm: memory.buffer.byteLength, gpu: globalThis.gpu.peak };
    });
    return { ...inWorker, heap: await browser.workerHeap() };
  };
  const early = await afterRounds(5, 10);
  // A call has its own data, gate and lock to free.
  await afterRounds(20, 2);
  const late = await afterRounds(1, 210);
  await rest;
  t.diagnostic(`after 50 rounds ${JSON.stringify(early)}, after 300 ${JSON.stringify(late)}`);
  assert.ok(late.wasm <= early.wasm + 65_536 && late.gpu === early.gpu && early.gpu > 0);
  // Compiled code goes on growing a little.
  assert.ok(late.heap <= early.heap + 300_000);
});
