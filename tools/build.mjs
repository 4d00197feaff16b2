/** `npm run build`: the `covey` binary in target/release, and the npm package in dist. */

import { createHash } from "node:crypto";
import { copyFileSync, existsSync, mkdirSync, readFileSync, renameSync, rmSync } from "node:fs";
import { join, resolve } from "node:path";

import { main, root, run, runPackage } from "./run.mjs";
import { WASM_TARGET, ensurePackages, ensureRust } from "./setup.mjs";

export const target = resolve(root, process.env.CARGO_TARGET_DIR ?? "target");
export const covey = join(target, "release", "covey");

/**
 * wasm-opt is slow, so its last result is kept under the hash of its input.
 * @param {string} module
 * @returns {string}
 */
function optimize(module) {
  const folder = join(target, "wasm-opt");
  const optimized = join(folder, `${createHash("sha256").update(readFileSync(module)).digest("hex")}.wasm`);
  if (!existsSync(optimized)) {
    rmSync(folder, { recursive: true, force: true });
    mkdirSync(folder);
    runPackage("wasm-opt", ["-O2", module, "-o", join(folder, "partial")]);
    renameSync(join(folder, "partial"), optimized);
  }
  return optimized;
}

export function buildPackage() {
  ensurePackages();
  ensureRust();
  run("cargo", ["build", "--locked", "-p", "covey-sdk", "--profile", "wasm", "--target", WASM_TARGET]);
  const glue = join(root, "sdk-wasm", "js", "wasm");
  run("cargo", [
    "run",
    "--locked",
    "-p",
    "covey-bindgen",
    join(target, WASM_TARGET, "wasm", "covey_sdk.wasm"),
    glue,
  ]);
  const module = optimize(join(glue, "covey_bg.wasm"));

  const dist = join(root, "dist");
  rmSync(dist, { recursive: true, force: true });
  runPackage("tsc", ["-p", "sdk-wasm/js"]);
  mkdirSync(join(dist, "wasm"));
  copyFileSync(join(glue, "covey.js"), join(dist, "wasm", "covey.js"));
  copyFileSync(module, join(dist, "wasm", "covey_bg.wasm"));
}

export function build() {
  buildPackage();
  run("cargo", ["build", "--locked", "--release", "-p", "covey-aggregator"]);
}

await main(import.meta.url, build);
