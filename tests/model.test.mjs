/** Local models: their results in Node, their errors, and a browser without WebGPU. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import * as covey from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { DENSE, assertClose, examples, fixture } from "./support/updates.mjs";

test("a model matches PyTorch in Node, and leaves the caller's arrays intact", async () => {
  const expected = JSON.parse(readFileSync(fixture("conv.json")));
  const model = await covey.loadModel(readFileSync(fixture("conv.onnx")));
  const data = { x: Float32Array.from(expected.x), y: Int32Array.from(expected.y) };
  assertClose(await model.predict(data.x), expected.output, "the output");
  await model.fit(data, { ...expected.options, shuffle: false });
  const weights = await model.weights();
  assert.deepEqual(Object.keys(weights).sort(), Object.keys(expected.weightsAfter).sort());
  for (const [key, values] of Object.entries(weights)) assertClose(values, expected.weightsAfter[key], key);
  assert.deepEqual(data.x, Float32Array.from(expected.x));
});

test("arrays that are copied in slices arrive whole, and calls keep their order", async () => {
  const [model, plain] = await Promise.all([1, 2].map(() => covey.loadModel(readFileSync(DENSE))));
  const { x, y } = examples(50_000, 1);
  const last = x.slice(-13);
  const [typed, listed, , trained] = await Promise.all([
    model.predict(x),
    model.predict([...x]),
    model.fit({ x, y }, { maxSteps: 5 }),
    model.predict(last),
  ]);
  assert.deepEqual(listed, typed);
  assertClose(typed.slice(-3), [...(await plain.predict(last))], "the last row");
  assert.notDeepEqual(trained, await plain.predict(last));
});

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
