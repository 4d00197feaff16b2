/** `npm test`: sets up what is missing, builds, and runs every test. */

import { readdirSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { build } from "./build.mjs";
import { main, root, run } from "./run.mjs";
import { ensureChromium, ensurePackages, ensureVulkan } from "./setup.mjs";

await main(import.meta.url, () => {
  ensureChromium();
  ensureVulkan();
  ensurePackages(join(root, "tests", "packaging"));
  build();
  // Without it, Mesa prints an error for each device that the GPU tests open.
  process.env.XDG_RUNTIME_DIR ??= tmpdir();
  // Apart, so that the engine's GPU feature stays out of the binary under test.
  run("cargo", ["test", "--locked", "--release", "-p", "covey-shared", "-p", "covey-aggregator"]);
  run("cargo", ["test", "--locked", "--release", "-p", "covey-engine"]);
  const files = readdirSync(join(root, "tests")).filter((name) => name.endsWith(".test.mjs"));
  run(process.execPath, [
    "--test",
    "--test-concurrency=1",
    "--test-timeout=600000",
    "--test-force-exit",
    "--test-reporter=spec",
    ...files.map((name) => join("tests", name)),
  ]);
});
