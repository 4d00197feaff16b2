/** `npm run bench`: sets up what is missing, builds, and measures Covey beside its peers. */

import { mkdirSync } from "node:fs";
import { join } from "node:path";

import { build } from "./build.mjs";
import { Stop, main, output, root, run } from "./run.mjs";
import { ensureChromium } from "./setup.mjs";

await main(import.meta.url, () => {
  if (!output("openssl", ["version"]))
    throw new Stop("This needs OpenSSL. Run `sudo apt-get install openssl`.");
  ensureChromium();
  build();
  run("cargo", ["bench", "--locked", "-p", "covey-aggregator", "--bench", "unmask", "--no-run"]);
  mkdirSync(join(root, "target", "bench"), { recursive: true });
  const example = ["-p", "covey-aggregator", "--example", "fill_skeleton"];
  run("cargo", [
    "run",
    "--locked",
    "--release",
    ...example,
    "examples/mnist/cnn.skeleton",
    "target/bench/cnn.onnx",
  ]);
  console.log("Measuring, which takes about six minutes. Keep the machine idle.");
  run(process.execPath, ["tests/bench/run.mjs"]);
});
