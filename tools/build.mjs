/** `npm run build`: the `covey` binary in target/release, and the npm package in dist, or with `--package` only that. */

import { rmSync } from "node:fs";
import { join, resolve } from "node:path";

import { main, root, run, runPackage } from "./run.mjs";
import { WASM_TARGET, ensurePackages, ensureRust } from "./setup.mjs";

export const target = resolve(root, process.env.CARGO_TARGET_DIR ?? "target");
export const covey = join(target, "release", "covey");

export function buildPackage() {
  ensureRust();
  ensurePackages();
  run("cargo", ["build", "--locked", "-p", "covey-wasm", "--profile", "wasm", "--target", WASM_TARGET]);
  const glue = join(root, "sdk-wasm", "js", "wasm");
  rmSync(glue, { recursive: true, force: true });
  run("cargo", [
    "run",
    "--locked",
    "-p",
    "covey-bindgen",
    join(target, WASM_TARGET, "wasm", "covey_wasm.wasm"),
    glue,
  ]);

  rmSync(join(root, "dist"), { recursive: true, force: true });
  runPackage("tsc", ["-p", "sdk-wasm/js"]);
  // In a process of its own, since the bundler may have been installed only now.
  run(process.execPath, ["tools/bundle.mjs"]);
}

export function build() {
  buildPackage();
  run("cargo", ["build", "--locked", "--release", "-p", "covey-aggregator"]);
}

await main(import.meta.url, process.argv.includes("--package") ? buildPackage : build);
