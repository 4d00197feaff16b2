/** `npm run build:python`: the wheel of python/, built in the same target folder as the binary. */

import { readdirSync, rmSync } from "node:fs";
import { join } from "node:path";

import { target } from "./build.mjs";
import { main, run } from "./run.mjs";
import { ensureRust, usePython } from "./setup.mjs";

const wheels = join(target, "wheels");
/** A folder for `PYTHONPATH`. Checkouts share their Python, so the wheel is not installed in that. */
export const installedWheel = join(target, "python");

export function useMaturin() {
  return usePython(["maturin==1.17.3"]);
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
