/** Training in Chromium, beside TensorFlow.js. */

import { run } from "../../tools/run.mjs";
import { figure } from "./table.mjs";

/**
 * FLOP to train on one example, counting products only: a multiply-add is 2, forward and for each
 * of two gradients, except that the data needs no gradient.
 */
const FLOP = {
  "2NN": 4 * 784 * 200 + 6 * (200 * 200 + 200 * 10),
  CNN: 4 * 784 * 25 * 32 + 6 * (196 * 25 * 32 * 64 + 3136 * 512 + 512 * 10),
  transformer: 6 * 32 * (2 * (12 * 64 * 64 + 2 * 32 * 64) + 64 * 256),
};

/** Model, back end, batch, steps in an epoch, and the same for each back end of the peer. */
const TRAINING = [
  ["2NN", "cpu", 10, 60, { wasm: 60 }],
  ["2NN", "cpu", 64, 10, { wasm: 10 }],
  // Its wasm back end cannot train a convolution, and the others take seconds for one step.
  ["CNN", "cpu", 10, 10, { webgl: 1, cpu: 1 }],
  ["CNN", "cpu", 64, 2, { webgl: 1 }],
  ["transformer", "cpu", 10, 10, { wasm: 10 }],
  ["transformer", "cpu", 64, 2, { wasm: 2 }],
  ["2NN", "webgpu", 10, 10, { webgpu: 10 }],
  ["CNN", "webgpu", 10, 1, { webgpu: 1 }],
  ["transformer", "webgpu", 10, 1, { webgpu: 1 }],
];

export async function training({ browser, quick }) {
  const fill = ["-p", "covey-aggregator", "--example", "fill_weights", "examples/mnist/cnn.graph"];
  run("cargo", ["run", "--locked", "--release", ...fill, "target/bench/cnn.onnx"]);
  const inTab = async (action, argument) => {
    const tab = await browser.tab();
    return tab.evaluate(action, argument).finally(() => tab.close());
  };
  const measure = (...args) =>
    inTab(async ([name, setting]) => (await import("/tests/bench/training.mjs"))[name](setting), args);
  const adapter = await inTab(async () => (await navigator.gpu.requestAdapter()).info.architecture);
  const square = await measure("squareProduct");
  console.log(`WebGPU adapter: ${adapter}. Square product in wasm SIMD: ${figure(square / 1e9)} GFLOP/s.`);

  const rows = [["Work", "Covey", "Peer", "Peer's figure", "Ratio", "Of the square product"]];
  for (const [model, backend, batchSize, steps, peers] of quick ? TRAINING.slice(0, 1) : TRAINING) {
    const train = (who, backend, steps) =>
      measure(who, { model, backend, batchSize, rows: batchSize * steps });
    const ours = await train("covey", backend, steps);
    const share = backend === "cpu" ? `${Math.round((100 * ours * FLOP[model]) / square)}%` : "";
    for (const [peer, steps] of Object.entries(peers)) {
      const theirs = await train("tensorflow", peer, steps);
      rows.push([
        `${model}, ${backend}, batch ${batchSize}`,
        `${figure(ours)} examples/s`,
        `TensorFlow.js ${peer}`,
        figure(theirs),
        `${figure(ours / theirs)}×`,
        share,
      ]);
    }
  }
  return rows;
}
