/**
 * The Rust tests of every crate, which need the storage of services.mjs. `node tools/rust-tests.mjs TIER` only compiles
 * them, which `npm test` does beside the tests in Node.
 */

import { join } from "node:path";

import { crates } from "./crates.mjs";
import { main, root, run } from "./run.mjs";

const WRAPPER = `build.rustc-wrapper=${JSON.stringify(join(root, "tools", "rustc-for-tests.sh"))}`;

/**
 * The arguments of cargo for each part of a tier, by the part's name. `#[ignore]` leaves a test to the full tier.
 * @param {string | undefined} tier
 * @returns {Record<string, string[]>}
 */
export function rustTests(tier) {
  const test = ["test", "--locked", "--no-fail-fast", "--config", WRAPPER];
  const names = crates()
    .filter(({ manifest_path }) => manifest_path.startsWith(join(root, "tools")))
    .map(({ name }) => name);
  // These two select the features and the profiles of the build, so that they compile no library again.
  const tools = [...test, ...names.map((name) => `--package=${name}`)];
  const product = [...test, "--release", "--workspace", "--no-default-features"];
  // python/tests tests that crate, which links only into an interpreter.
  product.push(...[...names, "covey-python"].map((name) => `--exclude=${name}`));
  if (tier === "quick") return { Rust: product, "Rust in tools/": [...tools, "--", "--include-ignored"] };

  // Apart, so that the engine's GPU feature stays out of the binary under test.
  const gpu = [
    "--release",
    "--package=covey-engine",
    "--config",
    "profile.release.package.covey-engine.opt-level=1",
  ];
  return {
    Rust: [...product, "--tests", "--", "--ignored"],
    "Rust, the engine with WebGPU": [...test, ...gpu, "--tests", "--", "--include-ignored"],
  };
}

await main(import.meta.url, () => {
  for (const [command = "", ...args] of Object.values(rustTests(process.argv[2])))
    run("cargo", [command, "--no-run", ...args]);
});
