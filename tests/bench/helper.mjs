/** The two servers of the protocol in which a client uploads once, beside a small batch and OpenSSL. */

import assert from "node:assert/strict";

import { covey } from "../../tools/build.mjs";
import { capture, opensslRate } from "./aggregation.mjs";
import { costTable, figure } from "./table.mjs";

/** `covey bench` fails unless its sum is exact, or has just the noise that its terms state. */
function benchHelper(reports, length, ...flags) {
  const sizes = ["--clients", reports, "--length", length];
  const result = JSON.parse(capture(covey, ["bench", "--helper", ...sizes, ...flags, "--json"]));
  assert.deepEqual([result.counted, result.rejected], [reports, 0]);
  return result;
}

const peaks = (run) =>
  [
    ["The aggregator's", run.server_peak_bytes],
    ["The helper's", run.helper_peak_bytes],
  ].map(([whose, bytes]) => ({
    work: `${whose} peak memory`,
    unit: "MB",
    ours: bytes / 1e6,
    peer: "The limit",
    theirs: 512,
    atMost: 1,
  }));

export function batches({ quick }) {
  const [size, times, length] = quick ? [100, 10, 1e3] : [1000, 100, 1e4];
  const [few, many] = [size, times * size].map((reports) => benchHelper(reports, length));
  assert.deepEqual([few.exact, many.exact], [true, true]);
  console.log(
    `The sums are exact. ${figure(many.clients)} reports of ${figure(many.upload_bytes / 1e3)} kB took ` +
      `${figure(many.upload_seconds)} s to upload, and ${figure(many.commit_seconds)} s more to commit.`,
  );
  const perReport = (what, cost, atMost) => ({
    work: `${figure(many.clients)} reports × ${figure(length)} values: ${what} a report`,
    unit: "ms",
    ours: (1000 * cost(many)) / many.clients,
    peer: `${figure(size)} reports`,
    theirs: (1000 * cost(few)) / size,
    atMost,
  });
  return costTable([
    perReport("aggregator's CPU", (run) => run.server_cpu_seconds, 1.3),
    perReport("helper's CPU", (run) => run.helper_cpu_seconds, 1.3),
    perReport("time", (run) => run.upload_seconds + run.commit_seconds, 1.3),
    ...peaks(many),
  ]);
}

export function release({ quick }) {
  const [reports, length] = quick ? [100, 1e4] : [1000, 1e6];
  const run = benchHelper(reports, length, "--noise");
  const openssl = { peer: "OpenSSL: the keystream alone", theirs: run.keystream_bytes / opensslRate() };
  console.log(
    `${figure(reports)} reports × ${figure(length)} values, ${figure(run.keystream_bytes / 1e9)} GB of ` +
      `keystream. The noise was ${figure(run.noise_ratio)} σ, and took ${figure(run.helper_noise_seconds)} s ` +
      `of CPU. The aggregator took ${figure(run.server_cpu_seconds)} s in all.`,
  );
  const ours = run.helper_cpu_seconds - run.helper_noise_seconds;
  return costTable([
    { work: "The helper's CPU time, less the noise", ours, ...openssl, atMost: 3 },
    { work: "Of that, for the masks", ours: run.helper_mask_seconds, ...openssl },
    ...peaks(run),
  ]);
}
