/** Browsers whose WebGPU is old, slow to answer, failing or wrong, played by Chromium's software adapter. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";

import { startBrowser } from "./support/browser.mjs";
import { serveTask } from "./support/server.mjs";
import { DENSE, THREE, assertClose, assertMean, examples, fixture, train } from "./support/updates.mjs";

const browser = await startBrowser();
after(() => browser.close());
const pytorch = (name) => JSON.parse(readFileSync(fixture(`${name}.json`)));
const datasets = [40, 7, 120].map((rows, seed) => examples(rows, seed + 1));
const plain = ({ x, y }) => ({ x: [...x], y: [...y] });

/** Runs in a worker: gives its WebGPU these quirks, each a list of a name and its arguments. */
function addQuirks(wanted) {
  const wrap = (type, method, wrapper) => {
    const real = type.prototype[method];
    type.prototype[method] = function (...args) {
      return wrapper.call(this, (...given) => real.apply(this, given), ...args);
    };
  };
  const quirks = {
    lacksLimits() {
      const unknown = /In(Vertex|Fragment)Stage$/;
      for (const key in GPUSupportedLimits.prototype)
        if (unknown.test(key)) delete GPUSupportedLimits.prototype[key];
      wrap(GPUAdapter, "requestDevice", async (real, descriptor) => {
        const key = Object.keys(descriptor.requiredLimits).find((key) => unknown.test(key));
        if (key) throw new DOMException(`The limit "${key}" is not recognized.`, "OperationError");
        return real(descriptor);
      });
    },
    lacksInfo: () => delete GPUAdapter.prototype.info,
    seemsHardware: () =>
      Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: false }),
    answersOnATimer() {
      globalThis.waits = 0;
      const late = async (real, ...args) => {
        await real(...args);
        await new Promise((resolve) => setTimeout(resolve, 100 - (performance.now() % 100)));
      };
      wrap(GPUQueue, "onSubmittedWorkDone", (real) => (globalThis.waits++, late(real)));
      let pending = 0;
      wrap(GPUBuffer, "mapAsync", (real, ...args) => {
        if (pending++ === 0) globalThis.waits++;
        return late(real, ...args).finally(() => pending--);
      });
    },
    sendsNoEvents: () => (GPUDevice.prototype.addEventListener = () => {}),
    failsPipeline: (label) =>
      wrap(GPUDevice, "createComputePipeline", (real, descriptor) => {
        if (descriptor.label === label) descriptor.compute.entryPoint = "missing";
        return real(descriptor);
      }),
    /** Like one for which there is no memory, the buffer is made, and is invalid. */
    failsBuffer: (bytes) =>
      wrap(GPUDevice, "createBuffer", (real, descriptor) =>
        real(descriptor.size === bytes ? { ...descriptor, size: 2 ** 40 } : descriptor),
      ),
    miscompiles: (right, wrong) =>
      wrap(GPUDevice, "createShaderModule", (real, descriptor) =>
        real({ ...descriptor, code: descriptor.code.replace(right, wrong) }),
      ),
    takesSmallBuffers: (bytes) =>
      Object.defineProperty(GPUSupportedLimits.prototype, "maxBufferSize", { value: bytes }),
    skipsWork: () => (GPUComputePassEncoder.prototype.dispatchWorkgroups = () => {}),
  };
  for (const [name, ...args] of wanted) quirks[name](...args);
}

/** A tab with a `client`, and that client's worker. */
async function openClient(t, url, quirks, backend = "webgpu") {
  const tab = await browser.tab();
  t.after(() => tab.close());
  const open = async ([url, backend]) =>
    void (globalThis.client = await globalThis.covey.connect(url, { backend, exclusive: false }));
  const [worker] = await Promise.all([tab.waitForEvent("worker"), tab.evaluate(open, [url, backend])]);
  await worker.evaluate(addQuirks, quirks);
  return { tab, worker };
}

/** Trains a round with two clients in Node, checks the version, and gives the tab's last back end. */
async function trainRound(tab, url, version = 1) {
  const visit = async (data) => {
    let last;
    await globalThis.client.train("t", data, { onProgress: ({ backend }) => (last = backend ?? last) });
    return last;
  };
  const others = datasets.slice(1).map((data) => train(url, data));
  const [backend] = await Promise.all([tab.evaluate(visit, plain(datasets[0])), ...others]);
  await assertMean(url, version, datasets);
  return backend;
}

const SILENT = ["sendsNoEvents"];
const WRONG_PRODUCT = ["miscompiles", "var v = sums;", "var v = 1.02 * sums;"];
const WRONG_UPDATE = ["miscompiles", "+ scale[s.at.scale] * v;", "+ 0.0 * v;"];
/** The inputs of the tab's 40 rows, of which a check takes only a few. */
const DATA_BYTES = 40 * 13 * 4;

for (const [what, quirks, backend] of [
  ["lacks newer limits", [["lacksLimits"]], "webgpu"],
  ["has no `adapter.info`", [["lacksInfo"]], "webgpu"],
  ["silently fails a pipeline", [SILENT, ["failsPipeline", "cross_entropy"]], "cpu"],
  ["silently fails the buffer of some weights", [SILENT, ["failsBuffer", 19 * 13 * 4]], "cpu"],
  ["silently fails the buffer of the data", [SILENT, ["failsBuffer", DATA_BYTES]], "cpu"],
  ["is 2% off in products", [WRONG_PRODUCT], "cpu"],
  ["leaves weights as they are", [WRONG_UPDATE], "cpu"],
  [
    "is wrong only in the shader for large products",
    [["seemsHardware"], ["miscompiles", "sums[3] += outer(", "sums[3] -= outer("]],
    "cpu",
  ],
  [
    "gives NaN only in a whole batch",
    [
      [
        "miscompiles",
        "= a[row * s.width + item % s.width];",
        "= select(a[row * s.width + item % s.width], not_a_number(s.at), row == 30u && s.width > 1u);",
      ],
    ],
    "cpu",
  ],
]) {
  test(`a round is right, on ${backend}, where WebGPU ${what}`, async (t) => {
    const { url } = await serveTask(t, DENSE, THREE, browser.origin);
    const { tab } = await openClient(t, url, quirks);
    assert.equal(await trainRound(tab, url), backend);
  });
}

test("a batch too large for the GPU fails a fit, and under noise is trained on the CPU", async (t) => {
  const settings = "[train]\nbatch_size = 20000\n[round]\nclients = 3\n[privacy]\nnoise_multiplier = 1e-6";
  const { url } = await serveTask(t, DENSE, settings, browser.origin);
  const { tab } = await openClient(t, url, [["takesSmallBuffers", 1 << 20]]);
  const visit = async () => {
    const data = { x: new Float32Array(20_000 * 13).fill(0.5), y: new Int32Array(20_000) };
    const model = await globalThis.client.model("t");
    const seen = [await model.fit(data, { batchSize: 20_000 }).catch(({ code }) => code)];
    const onProgress = ({ phase, backend }) => ["training", "failed"].includes(phase) && seen.push(backend);
    await globalThis.client.train("t", data, { onProgress });
    return [...new Set(seen)];
  };
  const [seen] = await Promise.all([
    tab.evaluate(visit),
    ...datasets.slice(1).map((data) => train(url, data)),
  ]);
  assert.deepEqual(seen, ["backend-unavailable", "cpu"]);
});

test("a GPU that stops working after its check gives no update of zeros", async (t) => {
  const { url } = await serveTask(t, DENSE, THREE, browser.origin);
  const { tab, worker } = await openClient(t, url, []);
  assert.equal(await trainRound(tab, url), "webgpu");
  await worker.evaluate(addQuirks, [["skipsWork"]]);
  assert.equal(await trainRound(tab, url, 2), "cpu");
});

for (const [name, quirk, backends] of [
  ["dense", WRONG_PRODUCT, ["cpu", "cpu"]],
  ["adam", ["miscompiles", "0.001 * (g * g", "0.002 * (g * g"], ["webgpu", "cpu"]],
  ["momentum", ["miscompiles", "* out[at] + g;", "* out[at] + 1.1 * g;"], ["webgpu", "cpu"]],
  ["encoder", ["miscompiles", "b[s.at.b + at] - mean.x);", "b[s.at.b + at]);"], ["webgpu", "cpu"]],
]) {
  test(`predict and fit give PyTorch's results for ${name} on a GPU that computes wrongly`, async (t) => {
    const { url } = await serveTask(t, fixture(`${name}.onnx`), "", browser.origin);
    const { tab } = await openClient(t, url, [quirk]);
    const expected = pytorch(name);
    const found = await tab.evaluate(async ({ x, y, options }) => {
      const model = await globalThis.client.model("t");
      const [output, backends] = [[...(await model.predict(x))], [model.backend]];
      await model.fit({ x, y }, { ...options, shuffle: false });
      const weights = Object.entries(await model.weights()).map(([key, values]) => [key, [...values]]);
      return { output, weights: Object.fromEntries(weights), backends: [...backends, model.backend] };
    }, expected);
    assertClose(found.output, expected.output, "the output");
    for (const [key, values] of Object.entries(expected.weightsAfter))
      assertClose(found.weights[key], values, key, 1e-4);
    assert.deepEqual(found.backends, backends);
  });
}

/** Three tabs with this quirk score so many copies of PyTorch's rows, and must find the loss of its outputs. */
async function assertEvaluation(t, quirk, copies) {
  const server = await serveTask(t, DENSE, `${THREE}\n[evaluate]`, browser.origin);
  const { x, y, output } = pytorch("dense");
  const data = { x: Array(copies).fill(x).flat(), y: Array(copies).fill(y).flat() };
  const evaluate = async (data) => void (await globalThis.client.evaluate("t", data));
  const visit = async () => (await openClient(t, server.url, [quirk])).tab.evaluate(evaluate, data);
  await Promise.all([visit(), visit(), visit()]);
  const loss = (label, row) => {
    const logits = output.slice(3 * row, 3 * row + 3);
    return Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit), 0)) - logits[label];
  };
  const expected = y.map(loss).reduce((a, b) => a + b) / y.length;
  assertClose([(await server.status()).evaluations[0].loss], [expected], "the loss", 1e-4);
}

test("an evaluation on a GPU that computes wrongly reports the loss of PyTorch's outputs", (t) =>
  assertEvaluation(t, WRONG_PRODUCT, 1));

test("an evaluation drops what a GPU gave before it was found faulty", (t) => {
  // A GPU scores 2,048 rows at once, and predicts them 256 at a time. This one is wrong after the
  // rows of its check, and gives NaN in the last rows, which are fewer than 256.
  const right = "a[row * s.width + item % s.width]";
  const wrong = `select(9.0, not_a_number(s.at), s.at.items < 256u * s.width)`;
  const quirk = ["miscompiles", `= ${right};`, `= select(${right}, ${wrong}, row >= 4u);`];
  return assertEvaluation(t, quirk, Math.ceil(2100 / pytorch("dense").y.length));
});

test("`auto` takes hardware for a large model, and leaves it when it computes wrongly", async (t) => {
  const { url } = await serveTask(
    t,
    fixture("../../../examples/transformer/transformer.onnx"),
    "",
    browser.origin,
  );
  const x = Array.from({ length: 32 }, (_, at) => 7 * at);
  const predict = async (backend) => {
    const { tab } = await openClient(t, url, [["seemsHardware"], WRONG_PRODUCT], backend);
    return tab.evaluate(async (x) => {
      const model = await globalThis.client.model("t");
      const before = model.backend;
      return { output: [...(await model.predict(x))], backends: [before, model.backend] };
    }, x);
  };
  const { output } = await predict("cpu");
  assert.deepEqual(await predict("auto"), { output, backends: ["webgpu", "cpu"] });
});

test("a GPU that answers on a timer of 100 ms is not waited for at every step or batch", async (t) => {
  const { url } = await serveTask(t, DENSE, "", browser.origin);
  const { tab, worker } = await openClient(t, url, [["answersOnATimer"]]);
  const waits = async (work, data) => {
    await worker.evaluate(() => (globalThis.waits = 0));
    assert.equal(await tab.evaluate(work, plain(data)), "webgpu");
    return worker.evaluate(() => globalThis.waits);
  };
  const fit = async (data) => {
    globalThis.model = await globalThis.client.model("t");
    await globalThis.model.fit(data, { epochs: 200, batchSize: 8 });
    return globalThis.model.backend;
  };
  const predict = ({ x }) => globalThis.model.predict(x).then(() => globalThis.model.backend);
  const counts = [await waits(fit, examples(8, 1)), await waits(predict, examples(30 * 256, 2))];
  t.diagnostic(`waits for 200 steps, and for 30 batches: ${counts.join(", ")}`);
  assert.ok(counts[0] < 70 && counts[1] < 10);
});
