/** The Python package in a fresh environment outside the checkout, on a machine that has no Node. */

import { delimiter, join } from "node:path";
import { after } from "node:test";

import { root } from "../../tools/run.mjs";
import { pathWithout, run, temporaryFolder } from "./app.mjs";

/**
 * Makes the environment with `python -m venv FLAGS`, and gives `install` to its pip. The result runs a program there.
 * `runScript` runs one of tests/wheel, which asserts its own results.
 */
export async function installPackage([python, ...flags], install) {
  const folder = temporaryFolder(after);
  await run(folder, python, ["-m", "venv", ...flags, "environment"]);
  const others = pathWithout(folder, /^(node|nodejs|npm|npx|covey)$/);
  const env = { PATH: join(folder, "environment/bin") + delimiter + others, PYTHONPATH: "" };
  const runThere = (program, ...args) => run(folder, program, args, env);
  await runThere("pip", "install", "--no-compile", ...install);
  return { run: runThere, runScript: (name) => runThere("python", join(root, "tests/wheel", name)) };
}
