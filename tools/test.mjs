/**
 * `npm test`: sets up what is missing, builds, and runs the tests. `--lint` adds the checks of `npm run lint`.
 * `--install` runs only the slow git installs.
 */

import { readdirSync } from "node:fs";
import { constants, tmpdir } from "node:os";
import { join } from "node:path";

import { build } from "./build.mjs";
import { main, root, run, startScript } from "./run.mjs";
import { testRust } from "./rust-tests.mjs";
import { startStorage } from "./services.mjs";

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
  const stopStorage = await startStorage();
  // Without it, Mesa prints an error for each device that the GPU tests open.
  process.env.XDG_RUNTIME_DIR ??= tmpdir();
  // The tests in Node often wait. Compilers and linters get the processor time that they leave.
  const idle = constants.priority.PRIORITY_LOW;
  const meanwhile = [startScript("rust-tests.mjs", ["--no-run"], idle)];
  if (process.argv.includes("--lint")) meanwhile.push(startScript("lint.mjs", ["--built"], idle));
  const files = readdirSync(join(root, "tests")).filter((name) => name.endsWith(".test.mjs"));
  testInNode(files, 10);
  for (const finished of meanwhile) await finished();
  testRust();
  await stopStorage();
}

function testInstalls() {
  build();
  testInNode(["git-install.mjs"], 60);
}

await main(import.meta.url, process.argv.includes("--install") ? testInstalls : testAll);
