/** Small data sets, and the update that plain, unmasked federated averaging makes of them. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";

import { connect, loadModel } from "@covey/sdk";

import { root } from "../../tools/run.mjs";

export const fixture = (name) => join(root, "engine/tests/fixtures", name);
export const DENSE = fixture("dense.onnx");

/** Unshuffled, so that a client's update can be computed again. */
export const TRAIN = "[train]\nlearning_rate = 0.05\nbatch_size = 50\nshuffle = false\n";
export const THREE = `${TRAIN}[round]\nclients = 3`;
const FIT = { learningRate: 0.05, batchSize: 50, shuffle: false };

export function random(seed) {
  return () => (seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32;
}

export function examples(rows, seed, width = 13) {
  const next = random(seed);
  const x = Float32Array.from({ length: rows * width }, () => 2 * next() - 1);
  return {
    x,
    y: Int32Array.from({ length: rows }, (_, row) => (x[row * width] > 0) + (x[row * width + 1] > 0)),
  };
}

/** One visit to the task `t`, by a client of its own. */
export async function train(url, data, options, connectOptions) {
  const client = await connect(url, connectOptions);
  return client.train("t", data, options).finally(() => client.close());
}

export async function flatWeights(model) {
  return Object.values(await model.weights()).flatMap((values) => [...values]);
}

/** What local training on `data` adds to the weights of the model that `open` gives. */
export async function localUpdate(open, data) {
  const model = await open();
  const old = await flatWeights(model);
  await model.fit(data, FIT);
  const update = (await flatWeights(model)).map((weight, i) => weight - old[i]);
  model.dispose();
  return update;
}

export const openFile = (path) => () => loadModel(readFileSync(path));

/** Checks that `version` is the one before it plus the weighted mean of these clients' updates. */
export async function assertMean(url, version, datasets) {
  const client = await connect(url);
  const open = (version) => () => client.model("t", { version });
  const [old, committed] = await Promise.all(
    [version - 1, version].map((each) => open(each)().then(flatWeights)),
  );
  const updates = await Promise.all(datasets.map((data) => localUpdate(open(version - 1), data)));
  client.close();

  const total = datasets.reduce((sum, { y }) => sum + y.length, 0);
  const mean = old.map(
    (_, i) => updates.reduce((sum, update, c) => sum + update[i] * datasets[c].y.length, 0) / total,
  );
  const error = Math.hypot(...mean.map((value, i) => committed[i] - old[i] - value)) / Math.hypot(...mean);
  assert.ok(error <= 1e-3, `version ${version} is off by ${error}`);
}

export function assertClose(actual, expected, what, tolerance = 1e-5) {
  assert.equal(actual?.length, expected.length, what);
  const worst = Math.max(...expected.map((value, i) => Math.abs(value - actual[i])));
  assert.ok(worst < tolerance, `${what} is off by ${worst}`);
}
