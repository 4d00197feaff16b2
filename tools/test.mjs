/** `npm test`: sets up what is missing, builds, and runs the tests. `--install` runs only the slow git installs. */

import { readdirSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { build } from "./build.mjs";
import { main, root, run, startScript } from "./run.mjs";

/**
 * @param {string[]} files
 * @param {number} minutes For each file.
 */
function testInNode(files, minutes) {
  run(process.execPath, [
    "--test",
    "--test-concurrency=1",
    `--test-timeout=${minutes * 60_000}`,
    "--test-force-exit",
    "--test-reporter=spec",
    ...files.map((name) => join("tests", name)),
  ]);
}

async function testAll() {
  const setUp = startScript("setup-tests.mjs");
  build();
  await setUp();
  // Without it, Mesa prints an error for each device that the GPU tests open.
  process.env.XDG_RUNTIME_DIR ??= tmpdir();
  // Apart, so that the engine's GPU feature stays out of the binary under test.
  const packages = ["shared", "aggregator", "vectors", "decoders"].flatMap((name) => ["-p", `covey-${name}`]);
  run("cargo", ["test", "--locked", "--release", ...packages]);
  run("cargo", ["test", "--locked", "--release", "-p", "covey-engine"]);
  const files = readdirSync(join(root, "tests")).filter((name) => name.endsWith(".test.mjs"));
  testInNode(files, 10);
}

function testInstalls() {
  build();
  testInNode(["git-install.mjs"], 60);
}

await main(import.meta.url, process.argv.includes("--install") ? testInstalls : testAll);
