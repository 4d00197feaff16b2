/**
 * `npm test`: sets up what is missing, builds, and runs the quick tier of the tests. `--full` adds the full tier, and
 * `--lint` the checks of `npm run lint`. `--install` runs only the slow git installs.
 */

import { readFileSync, readdirSync } from "node:fs";
import { constants, tmpdir } from "node:os";
import { join } from "node:path";

import { build } from "./build.mjs";
import { runPhases } from "./phases.mjs";
import { Stop, main, root, run, startScript } from "./run.mjs";
import { rustTests } from "./rust-tests.mjs";
import { startStorage } from "./services.mjs";
import { ensureRust } from "./setup.mjs";
import { buildWheel } from "./wheel.mjs";

const INSTALL_TEST = "git-install.mjs";
const PYTEST = ["tools/python.mjs", "-m", "pytest", "--durations=10", "python/tests"];
/** The tests in Node often wait. Compilers and linters get the processor time that they leave. */
const IDLE = constants.priority.PRIORITY_LOW;

/**
 * The test files of each tier. A file that calls `fullTest` is in both, and each tier runs its own tests of it.
 * @param {string} folder
 */
export function testFiles(folder) {
  const all = readdirSync(folder, { recursive: true, encoding: "utf8" })
    .filter((path) => /\.[cm]?[jt]s$/.test(path) && !path.includes("node_modules"))
    .sort();
  const tests = all.filter((path) => path.endsWith(".test.mjs"));
  const strays = all.filter(
    (path) =>
      (!path.includes("/") || path.includes(".test.")) && !tests.includes(path) && path !== INSTALL_TEST,
  );
  if (strays.length > 0)
    throw new Stop(`No tier runs ${strays.join(", ")}. A test file's name ends in .test.mjs.`);
  const isFull = (/** @type {string} */ path) => path.endsWith(".full.test.mjs");
  return {
    quick: tests.filter((path) => !isFull(path)),
    full: tests.filter(
      (path) => isFull(path) || /\bfullTest\b/.test(readFileSync(join(folder, path), "utf8")),
    ),
  };
}

/**
 * @param {string[]} files
 * @param {number} minutes For each file.
 */
function testInNode(files, minutes) {
  const flags = ["--test-concurrency=1", `--test-timeout=${minutes * 60_000}`, "--test-force-exit"];
  run(process.execPath, [
    "--test",
    ...flags,
    "--test-reporter=spec",
    ...files.map((name) => join("tests", name)),
  ]);
}

/** @param {Parameters<Parameters<typeof runPhases>[0]>[0]} phase */
async function testAll(phase) {
  const [isFull, lints] = ["--full", "--lint"].map((flag) => process.argv.includes(flag));
  const files = testFiles(join(root, "tests"));
  // Without it, Mesa prints an error for each device that the GPU tests open.
  process.env.XDG_RUNTIME_DIR ??= tmpdir();

  // It may put a toolchain on the PATH, which every later phase needs too.
  ensureRust();
  const built = startScript("build.mjs");
  const setUp = startScript("setup-tests.mjs", isFull ? ["--full"] : []);
  /** @type {(() => Promise<unknown>) | undefined} */
  let stopStorage;
  const ready = await Promise.all([
    phase("build", built),
    phase("set-up, beside the build", async () => {
      await setUp();
      stopStorage = await startStorage();
    }),
  ]);
  if (ready.includes(false) || !(await phase("the wheel", buildWheel))) return stopStorage?.();

  const testTier = async (/** @type {"quick" | "full"} */ tier) => {
    const compiled = startScript("rust-tests.mjs", [tier], IDLE);
    process.env.COVEY_TEST_TIER = tier;
    await phase(`${tier}: JavaScript`, () => testInNode(files[tier], 10));
    if (tier === "full") await phase("full: Python", () => run(process.execPath, PYTEST));
    await phase(`${tier}: the rest of compiling the Rust tests`, compiled);
    for (const [name, args] of Object.entries(rustTests(tier)))
      await phase(`${tier}: ${name}`, () => run("cargo", args));
    delete process.env.COVEY_TEST_TIER;
  };
  await testTier("quick");
  // They start only now, or clippy would hold cargo's lock against the quick tier.
  const linted = lints && startScript("lint.mjs", ["--built"], IDLE);
  if (isFull) await testTier("full");
  if (linted) await phase("the rest of the linters", linted);
  await stopStorage?.();

  if (isFull) return;
  const left = files.full.filter((path) => !files.quick.includes(path));
  console.log(
    "\n`npm run test:full` adds the tests that are marked as skipped or ignored above, the engine's native tests " +
      `with WebGPU, python/tests, and these files:\n${left.join(" ")}`,
  );
}

function testInstalls() {
  build();
  testInNode([INSTALL_TEST], 60);
}

await main(import.meta.url, process.argv.includes("--install") ? testInstalls : () => runPhases(testAll));
