/** `npm run build`: the `covey` binary in target/release, and the npm package in dist. */

import { copyFileSync, mkdirSync, rmSync } from "node:fs";
import { join, resolve } from "node:path";

import { main, root, run, runPackage } from "./run.mjs";
import { WASM_TARGET, ensurePackages, ensureRust } from "./setup.mjs";

export const target = resolve(root, process.env.CARGO_TARGET_DIR ?? "target");
export const covey = join(target, "release", "covey");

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

  const dist = join(root, "dist");
  rmSync(dist, { recursive: true, force: true });
  runPackage("tsc", ["-p", "sdk-wasm/js"]);
  mkdirSync(join(dist, "wasm"));
  // The module does not go through wasm-opt, whose -O2 made the CNN train a quarter slower.
  for (const file of ["covey.js", "covey_bg.wasm"]) copyFileSync(join(glue, file), join(dist, "wasm", file));
}

export function build() {
  buildPackage();
  run("cargo", ["build", "--locked", "--release", "-p", "covey-aggregator"]);
}

await main(import.meta.url, build);
