/** Secure aggregation in the browser and the server, beside Flower's SecAgg+ and OpenSSL. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { join } from "node:path";

import { covey } from "../../tools/build.mjs";
import { root } from "../../tools/run.mjs";
import { usePython } from "../../tools/setup.mjs";
import { timeReport, timeTab } from "./tab.mjs";
import { costTable, figure } from "./table.mjs";

const PYTHON_PACKAGES = ["flwr==1.42.0", "onnx==1.24.0"];
const DROPOUT = 0.1;

export function capture(command, args) {
  const env = { ...process.env, FLWR_TELEMETRY_ENABLED: "0" };
  return execFileSync(command, args.map(String), { cwd: root, env, encoding: "utf8", stdio: "pipe" });
}

const python = (script, ...args) =>
  capture(usePython(PYTHON_PACKAGES)("python"), [`tests/bench/${script}`, ...args]);

/** The seconds of a whole client, and of each call that the server repeats. */
const timeFlower = (length, neighbours, threshold) =>
  JSON.parse(python("flower.py", length, neighbours, threshold));

/** Bytes of keystream a second of CPU time, on one core. */
export function opensslRate() {
  const report = capture("openssl", "speed -mr -seconds 3 -bytes 16384 -evp aes-128-ctr".split(" "));
  return Number(/^\+F:.*:([\d.]+)$/m.exec(report)[1]);
}

function coveyBench(clients, length, ...flags) {
  const sizes = ["--clients", clients, "--length", length, "--dropout", DROPOUT];
  const result = JSON.parse(capture(covey, ["bench", ...sizes, ...flags, "--json"]));
  assert.equal(result.exact, true, "the sum is not the plain sum");
  return result;
}

function linearModel(length) {
  const model = join(root, "target", "bench", `linear-${length}.onnx`);
  python("linear.py", length, model);
  return model;
}

const timeLinearModel = (browser, length, neighbours) =>
  timeTab(browser.origin, linearModel(length), length, neighbours);

export async function client({ browser, quick }) {
  // Flower's time grows with the threshold. It gets that of 1,000 clients, and the tab has 29.
  const [length, neighbours, threshold] = quick ? [1e5, 4, 3] : [1e6, 40, 19];
  const [tab, flower] = [
    await timeLinearModel(browser, length, neighbours),
    timeFlower(length, neighbours, threshold),
  ];
  const steps = tab.steps.map(({ route, seconds }) => `${route} ${figure(seconds)} s`);
  console.log(`Before each message: ${steps.join(", ")}.`);
  console.log(`The first round, cold and on the 64-bit ring, took ${figure(tab.first)} s.`);
  const [work, ours] = [`A tab: ${figure(length)} values, ${neighbours} neighbours`, tab.seconds];
  return costTable([
    { work, ours, peer: "Flower's client", theirs: flower.client, timesLess: 2 },
    { work, ours, peer: "The same without Shamir sharing", theirs: flower.client - flower.sharing },
  ]);
}

export async function report({ browser, quick }) {
  const [length, neighbours] = quick ? [1e5, 4] : [1e6, 40];
  const { sealed, sent } = await timeReport(browser.origin, linearModel(length), length);
  // The step before these is mostly training, which the report's time leaves out too.
  const steps = (await timeLinearModel(browser, length, neighbours)).steps.slice(1);
  const theirs = steps.reduce((sum, { seconds }) => sum + seconds, 0);
  const peer = `A cohort with ${neighbours} neighbours`;
  return costTable([
    { work: `A tab's report of ${figure(length)} values`, ours: sealed, peer, theirs, timesLess: 3 },
    { work: "With storing it and its payment on disk", ours: sent, peer, theirs },
  ]);
}

export function server({ quick }) {
  const [clients, length] = quick ? [100, 1e5] : [1000, 1e6];
  const [one, two] = [1, 2].map((threads) => coveyBench(clients, length, "--threads", threads));
  const openssl = two.keystream_bytes / opensslRate();

  // Flower would take many minutes, so a sample of its calls is scaled to the same numbers.
  const flower = timeFlower(length, two.neighbours, two.threshold);
  const [masks, dropouts] = [Math.round(two.keystream_bytes / (4 * length)), clients * DROPOUT];
  const survivors = clients - dropouts;
  const masksAndKeys = masks * flower.mask + (masks - survivors) * flower.agreement;
  const secrets = survivors * flower.rebuild_seed + dropouts * flower.rebuild_key;

  console.log(
    `${figure(clients)} clients × ${figure(length)} values, ${dropouts} dropouts, ${two.neighbours} ` +
      `neighbours, ${figure(two.keystream_bytes / 1e9)} GB of keystream. While it unmasked, the ` +
      `slowest answer to another request took ${figure(two.slowest_probe_seconds * 1000)} ms.`,
  );
  const cpu = { work: "Unmasking, CPU time on 2 threads", ours: two.unmask_cpu_seconds };
  return costTable([
    { ...cpu, peer: "OpenSSL: the keystream alone", theirs: openssl, atMost: 2 },
    { ...cpu, peer: "Flower, scaled: masks and keys", theirs: masksAndKeys, timesLess: 12 },
    { ...cpu, peer: "Flower, scaled: with its secrets", theirs: masksAndKeys + secrets },
    {
      work: "Unmasking, wall time on 2 threads",
      ours: two.unmask_seconds,
      peer: "On 1 thread",
      theirs: one.unmask_seconds,
      timesLess: 1.7,
    },
    {
      work: "Peak memory",
      unit: "MB",
      ours: Math.max(one.server_peak_bytes, two.server_peak_bytes) / 1e6,
      peer: "The limit",
      theirs: 512,
      atMost: 1,
    },
  ]);
}

export function cohorts({ quick }) {
  const [size, length] = quick ? [20, 1e4] : [1000, 1e5];
  const [few, many] = [size, 10 * size].map((clients) => coveyBench(clients, length, "--cohort-size", size));
  console.log(`The sums are exact. The server's peak memory was ${figure(many.server_peak_bytes / 1e6)} MB.`);
  const perClient = (what, field, atMost) => ({
    work: `${figure(10 * size)} clients × ${figure(length)} values: ${what} a client`,
    unit: "ms",
    ours: (1000 * many[field]) / (10 * size),
    peer: `${figure(size)} clients`,
    theirs: (1000 * few[field]) / size,
    atMost,
  });
  return costTable([perClient("time", "seconds", 1.5), perClient("server's CPU", "server_cpu_seconds")]);
}

export async function large({ browser, quick }) {
  const [length, clients, neighbours] = quick ? [1e4, 10, 2] : [1e6, 100, 4];
  const [tabs, servers] = [[], []];
  for (const size of [length, 10 * length]) {
    tabs.push(await timeLinearModel(browser, size, neighbours));
    servers.push(coveyBench(clients, size));
  }
  const growth = (what, [small, big], cost, unit) => ({
    work: `${figure(10 * length)} values: ${what}`,
    unit,
    ours: cost(big),
    peer: `${figure(length)} values`,
    theirs: cost(small),
    atMost: 10,
  });
  return costTable([
    growth(`a tab with ${neighbours} neighbours`, tabs, (tab) => tab.seconds),
    growth(`server's CPU for ${clients} clients`, servers, (run) => run.server_cpu_seconds),
    growth("server's peak memory", servers, (run) => run.server_peak_bytes / 1e6, "MB"),
  ]);
}
