/** The Rust tests, which need the storage of services.mjs. Arguments go to cargo, such as `--no-run`. */

import { main, run } from "./run.mjs";

/** @param {string[]} [flags] */
export function testRust(flags = []) {
  const test = ["test", "--locked", "--release", ...flags];
  // Apart, so that the engine's GPU feature stays out of the binary under test.
  const aggregator = ["aggregator", "server", "store", "rounds"];
  const packages = [...aggregator, "shared", "vectors", "decoders"].flatMap((name) => ["-p", `covey-${name}`]);
  run("cargo", [...test, ...packages, "--test", "*"]);
  // Optimizing the aggregator a second time would take far longer than its unit tests do without that.
  const unoptimized = aggregator.map((name) => `--config=profile.release.package.covey-${name}.opt-level=0`);
  run("cargo", [...test, ...packages, "--lib", ...unoptimized]);
  run("cargo", [...test, "-p", "covey-engine"]);
}

await main(import.meta.url, () => testRust(process.argv.slice(2)));
