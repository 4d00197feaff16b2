/** What an app hears when a prediction or a step of training is not finite. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { loadModel } from "@covey/sdk";

import { DENSE, assertClose, examples, fixture } from "./support/updates.mjs";

const open = (name) => loadModel(readFileSync(fixture(`${name}.onnx`)));

test("the wasm module hashes, and attends to padded rows, as PyTorch does", async () => {
  for (const name of ["hashing", "left_padded"]) {
    const [model, { x, outputs }] = [await open(name), JSON.parse(readFileSync(fixture(`${name}.json`)))];
    for (const [output, values] of Object.entries(outputs)) {
      assertClose(await model.predict(x, { output }), values, output);
    }
  }
});

test("a prediction that is NaN, infinite or a rounded integer is an error", async () => {
  const model = await open("unsound");
  const predict = (output, ...x) => model.predict(x, { output });
  assert.deepEqual([...(await predict("log", 1, 0))], [0, -Infinity]);
  await assert.rejects(predict("log", 1, -1), { code: "diverged", message: /row 1 of output "log"/ });
  await assert.rejects(predict("inverse", 0), { code: "diverged", message: /row 0/ });
  assert.deepEqual([...(await predict("square", 4095))], [16_769_025]);
  await assert.rejects(predict("square", 4097), { code: "invalid-data", message: /2\^24/ });
  assert.deepEqual([...(await predict("remainder", 7))], [2]);
  await assert.rejects(predict("remainder", 0), { code: "diverged", message: /division by 0/ });
});

test("only a fit whose first step is finite is advised to lower its rate", async () => {
  // The logarithm of 0 spoils the loss. The root of 0 spoils only the gradient.
  for (const [output, epochs] of [
    ["log", 3],
    ["root", 3],
    ["root", 1],
  ]) {
    const fit = (await open("unsound")).fit({ x: [0], y: [1] }, { loss: "mse", output, epochs });
    await assert.rejects(fit, { code: "diverged", message: /^the very first step(?!.*rate)/ });
  }
  const fit = (await loadModel(readFileSync(DENSE))).fit(examples(40, 1), { epochs: 9, learningRate: 1e30 });
  await assert.rejects(fit, { code: "diverged", message: /lower the learning rate/ });
});
