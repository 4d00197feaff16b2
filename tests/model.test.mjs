/** Local models against PyTorch's figures, in Node and on both back ends in Chromium. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";

import * as covey from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { DENSE, assertClose, examples, fixture } from "./support/updates.mjs";

const browser = await startBrowser();
after(() => browser.close());
globalThis.covey = covey;

/** Runs in Node and in a page. One step at a rate of 1 moves the weights by minus the gradient. */
async function exercise({ onnx, backend, expected: { x, y, learningRate, batchSize } }) {
  const load = () => globalThis.covey.loadModel(Uint8Array.from(onnx), { backend });
  const weights = async (model) =>
    Object.entries(await model.weights()).map(([name, values]) => [name, [...values]]);
  const [data, stepped, trained] = [
    { x: Float32Array.from(x), y: Int32Array.from(y) },
    await load(),
    await load(),
  ];
  const [output, before] = [[...(await stepped.predict(data.x))], await weights(stepped)];
  await stepped.fit(data, { learningRate: 1, batchSize, shuffle: false, maxSteps: 1 });
  const gradients = (await weights(stepped)).map(([name, now], p) => [
    name,
    now.map((w, i) => before[p][1][i] - w),
  ]);
  const { loss } = await trained.fit(data, {
    loss: "cross-entropy",
    optimizer: "sgd",
    learningRate,
    batchSize,
    shuffle: false,
  });
  const weightsAfter = await weights(trained);
  [stepped, trained].forEach((model) => model.dispose());
  return {
    backend: trained.backend,
    intact: data.x.length === x.length,
    output,
    gradients,
    weightsAfter,
    loss,
  };
}

for (const name of ["dense", "conv"]) {
  for (const [host, backend] of [
    ["Node", "cpu"],
    ["Chromium", "cpu"],
    ["Chromium", "webgpu"],
  ]) {
    test(`the ${name} model matches PyTorch in ${host} on ${backend}`, async () => {
      const expected = JSON.parse(readFileSync(fixture(`${name}.json`)));
      const input = { onnx: [...readFileSync(fixture(`${name}.onnx`))], backend, expected };
      const found =
        host === "Node" ? await exercise(input) : await (await browser.tab()).evaluate(exercise, input);
      assert.deepEqual([found.backend, found.intact], [backend, true]);
      assertClose([found.loss, ...found.output], [expected.loss, ...expected.output], "the output");
      for (const kind of ["gradients", "weightsAfter"]) {
        assert.deepEqual(found[kind].map(([key]) => key).sort(), Object.keys(expected[kind]).sort());
        for (const [key, values] of found[kind])
          assertClose(values, expected[kind][key], `${kind} of ${key}`);
      }
    });
  }
}

test("inputs and outputs go by name", async () => {
  const expected = JSON.parse(readFileSync(fixture("two_inputs.json")));
  const model = await covey.loadModel(readFileSync(fixture("two_inputs.onnx")));
  for (const [output, values] of Object.entries(expected.outputs)) {
    assertClose(await model.predict(expected.x, { output }), values, output);
  }
  await assert.rejects(model.predict(new Float32Array(4)), {
    code: "invalid-data",
    message: /must be an object/,
  });
});

test("without an adapter, auto uses the CPU and webgpu fails", async (t) => {
  const plain = await startBrowser({ webgpu: false });
  t.after(() => plain.close());
  const tab = await plain.tab();
  const found = await tab.evaluate(
    async (bytes) => {
      const load = (backend) => globalThis.covey.loadModel(Uint8Array.from(bytes), { backend });
      return [(await load("auto")).backend, await load("webgpu").catch((error) => error.code)];
    },
    [...readFileSync(DENSE)],
  );
  assert.deepEqual(found, ["cpu", "backend-unavailable"]);
});

test("every failure is a CoveyError that names its cause", async () => {
  const bytes = readFileSync(DENSE);
  const model = await covey.loadModel(bytes);
  const { x, y } = examples(4, 1);
  const cases = [
    [() => covey.loadModel(bytes.subarray(0, 200)), "invalid-model", /ONNX/],
    [() => covey.loadModel("model.onnx"), "invalid-model", /bytes/],
    [() => covey.loadModel(readFileSync(fixture("unsupported.onnx"))), "unsupported-operator", /Det/],
    [() => covey.loadModel(bytes, { backend: "webgpu" }), "backend-unavailable", /WebGPU/],
    [() => covey.loadModel(bytes, { backend: "cuda" }), "invalid-options", /`backend`/],
    [() => model.fit({ x: x.subarray(1), y }), "invalid-data", /13/],
    [() => model.fit({ x, y: [0, 1, 2, 3] }), "invalid-data", /row 3/i],
    [() => model.fit({ x: [[1, 2]], y }), "invalid-data", /flat/],
    [() => model.fit({ x, y: BigInt64Array.of(0n, 0n, 0n, 2n ** 32n) }), "invalid-data", /32-bit/],
    [() => model.fit({ x }), "invalid-data", /labels/],
    [() => model.fit({ x, y }, { learning_rate: 1 }), "invalid-options", /learningRate/],
    [() => model.fit({ x, y }, { optimizer: "lion" }), "invalid-options", /lion/],
    [() => model.predict(x, { output: "nothing" }), "invalid-options", /nothing/],
    [() => model.fit({ x, y }, { signal: AbortSignal.abort() }), "aborted", /signal/],
    [
      () => model.fit({ x: x.map((value) => value * 1e30), y }, { epochs: 9, learningRate: 1e9 }),
      "diverged",
      /NaN/,
    ],
    [() => (model.dispose(), model.weights()), "closed", /disposed/],
  ];
  for (const [call, code, message] of cases) {
    await assert.rejects(call, (error) => {
      assert.ok(error instanceof covey.CoveyError);
      assert.equal(error.code, code, error.message);
      assert.match(error.message, message);
      return true;
    });
  }
});

test("a signal stops a long fit, and the model stays usable", async () => {
  const model = await covey.loadModel(readFileSync(DENSE));
  const [data, stop] = [examples(100, 1), new AbortController()];
  const onProgress = ({ step }) => step > 0 && stop.abort();
  await assert.rejects(model.fit(data, { epochs: 1e7, signal: stop.signal, onProgress }), {
    code: "aborted",
  });
  assert.equal((await model.predict(data.x)).length, 300);
});
