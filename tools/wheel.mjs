/** `npm run build:python`: the wheel of python/, built in the same target folder as the binary. */

import { existsSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { target } from "./build.mjs";
import { main, output, run } from "./run.mjs";
import { cache, ensureRust, usePython } from "./setup.mjs";

const REQUIREMENTS = ["numpy==2.4.6", "safetensors==0.8.0", "tqdm==4.70.2"];
const wheels = join(target, "wheels");
/** A folder for `PYTHONPATH`. Checkouts share their Python, so the wheel is not installed in that. */
export const installedWheel = join(target, "python");

function useMaturin() {
  return usePython(["maturin==1.17.3"]);
}

/** Gives a folder with the wheels that ours requires, so that a test installs it without the network. */
export function useRequirements() {
  const name = [output("python3", ["--version"]), ...REQUIREMENTS].join("-");
  const folder = join(cache, name.replace(/[ =]/g, ""));
  if (!existsSync(join(folder, "done"))) {
    run(useMaturin()("pip"), ["download", "--quiet", "--dest", folder, ...REQUIREMENTS]);
    writeFileSync(join(folder, "done"), "");
  }
  return folder;
}

/** The path of the last wheel that was built. */
export function wheel() {
  return join(wheels, readdirSync(wheels).find((name) => name.endsWith(".whl")) ?? "none.whl");
}

export function buildWheel() {
  ensureRust();
  const tool = useMaturin();
  for (const folder of [wheels, installedWheel]) rmSync(folder, { recursive: true, force: true });
  run(tool("maturin"), ["build", "--release", "--manifest-path", "python/Cargo.toml", "--out", wheels]);
  run(tool("pip"), ["install", "--quiet", "--no-deps", "--no-index", "--target", installedWheel, wheel()]);
}

await main(import.meta.url, buildWheel);
