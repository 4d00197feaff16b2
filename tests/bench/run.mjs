/** Measures Covey and its peers one after the other, and prints a table. */

import { execFileSync } from "node:child_process";
import { cpus } from "node:os";

import { root } from "../../tools/run.mjs";
import { startBrowser } from "../support/browser.mjs";

const capture = (command, args) =>
  execFileSync(command, args, { cwd: root, encoding: "utf8", stdio: ["ignore", "pipe", "pipe"] });

async function training(browser) {
  const measure = async (...args) => {
    const tab = await browser.tab();
    const rate = await tab.evaluate(
      async ([who, ...rest]) => (await import("/tests/bench/training.mjs"))[who](...rest),
      args,
    );
    await tab.close();
    return rate;
  };
  const tab = await browser.tab();
  const adapter = await tab.evaluate(async () => (await navigator.gpu.requestAdapter()).info.architecture);
  const rows = [];
  // A software adapter is too slow for a client's usual 600 examples.
  for (const [name, ours, theirs, examples] of [
    ["CPU", "cpu", "wasm", 600],
    [`WebGPU (${adapter})`, "webgpu", "webgpu", 100],
  ]) {
    const [covey, peer] = [
      await measure("covey", ours, examples),
      await measure("tensorflow", theirs, examples),
    ];
    rows.push([`Training the 2NN, ${name}`, "examples/s", covey, `TensorFlow.js ${theirs}`, peer]);
  }
  return rows;
}

function unmasking() {
  const lines = capture("cargo", ["bench", "--locked", "-p", "covey-aggregator", "--bench", "unmask"])
    .trim()
    .split("\n");
  const speed = capture("openssl", [
    "speed",
    "-mr",
    "-seconds",
    "2",
    "-bytes",
    "16384",
    "-evp",
    "aes-128-ctr",
  ]);
  const openssl = Number(/^\+F:.*:([\d.]+)$/m.exec(speed)[1]);
  return lines.map(JSON.parse).map(({ kernels, keystream_bytes, seconds }, i) => {
    const work = `Unmasking, ${kernels}${i === 0 ? " (in use)" : ""}`;
    return [work, "GB/s", keystream_bytes / seconds / 1e9, "OpenSSL AES-128-CTR", openssl / 1e9];
  });
}

const browser = await startBrowser();
const rows = [...(await training(browser).finally(() => browser.close())), ...unmasking()];

const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const table = [
  ["Work", "Covey", "Peer", "Peer's figure", "Ratio"],
  ...rows.map(([work, unit, ours, peer, theirs]) => [
    work,
    `${figure(ours)} ${unit}`,
    peer,
    `${figure(theirs)} ${unit}`,
    `${figure(ours / theirs)}×`,
  ]),
];
const widths = table[0].map((_, column) => Math.max(...table.map((row) => row[column].length)));
console.log(
  `\n${cpus()[0].model}, Chromium ${browser.version}, ${capture("openssl", ["version"]).split(" ", 2).join(" ")}\n`,
);
for (const row of table)
  console.log(
    row
      .map((cell, column) => cell.padEnd(widths[column]))
      .join("   ")
      .trimEnd(),
  );
