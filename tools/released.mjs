/** Builds the released npm package from this repository's history, and prints the path of its `dist`. */

import { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { Stop, main, output, run } from "./run.mjs";
import { cache } from "./setup.mjs";

/** Pages that were built with it are still in users' browsers. */
const COMMIT = "e7d0e20a2c07ca213ee39a1c17be189fa5665588";

/** The tests' models are tiny, so optimizing would cost minutes and gain nothing. */
const UNOPTIMIZED = ["OPT_LEVEL=0", "LTO=off", "CODEGEN_UNITS=256"].map((key) => `CARGO_PROFILE_WASM_${key}`);

/** @param {string} folder */
function buildInto(folder) {
  if (output("git", ["cat-file", "-t", COMMIT]) !== "commit") {
    throw new Stop(
      `The tests build the released package from commit ${COMMIT}, which this checkout's history lacks. ` +
        "In a shallow clone, run `git fetch --unshallow`.",
    );
  }
  console.error(`Building the released package into ${folder}`);
  mkdirSync(cache, { recursive: true });
  const source = mkdtempSync(`${folder}-source-`);
  try {
    const archive = join(source, "source.tar");
    run("git", ["archive", "--output", archive, COMMIT]);
    run("tar", ["-xf", archive, "-C", source]);
    // A target folder of its own, or its module would take the place of the checkout's.
    const variables = [`CARGO_TARGET_DIR=${join(source, "target")}`, ...UNOPTIMIZED];
    run("env", [...variables, process.execPath, join(source, "tools", "build.mjs"), "--package"]);
    writeFileSync(join(source, "dist", "package.json"), '{ "type": "module" }\n');
    // It takes its name only once it is whole. Another checkout may have been quicker.
    if (!existsSync(folder)) renameSync(join(source, "dist"), folder);
  } finally {
    rmSync(source, { recursive: true, force: true });
  }
}

/** Gives the folder that has the package's `node.js` and `index.js`. */
export function useReleasedPackage() {
  const folder = join(cache, `package-${COMMIT}`);
  if (!existsSync(folder)) buildInto(folder);
  return folder;
}

await main(import.meta.url, () => console.log(useReleasedPackage()));
