/** `npm run sweep`: trains models of PyTorch, timm, transformers and Keras in Covey and in their own frameworks. */

import { createHash } from "node:crypto";
import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { target } from "./build.mjs";
import { Stop, main, run } from "./run.mjs";
import { cache, ensureRust, useConda } from "./setup.mjs";

// PyPI's builds of these two need CUDA's libraries.
const CONDA = ["python=3.12", "pytorch-cpu=2.13", "torchvision=0.28"];
const PIP = [
  "onnx==1.24.0",
  "onnxscript==0.7.2",
  "timm==1.0.32",
  "transformers==5.27.1",
  "peft==0.22.0",
  "keras==3.16.0",
  "tensorflow-cpu==2.22.1",
  "tf2onnx==1.17.0",
];

/** Gives a Python that has the frameworks, and the folder for the exports of these versions. */
function useFrameworks() {
  const versions = [...CONDA, ...PIP].join(" ");
  const name = `sweep-${createHash("sha256").update(versions).digest("hex").slice(0, 8)}`;
  useConda(name, [...CONDA, "pip"]);
  const python = join(cache, name, "bin", "python");
  const done = join(cache, name, "installed");
  if (!existsSync(python)) throw new Stop("The sweep needs micromamba, with which it installs PyTorch.");
  if (!existsSync(done)) {
    run(python, ["-m", "pip", "install", "--quiet", "--no-compile", ...PIP]);
    writeFileSync(done, "");
  }
  return { python, cases: join(cache, name, "cases") };
}

await main(import.meta.url, () => {
  ensureRust();
  run("cargo", ["build", "--locked", "--release", "-p", "covey-engine", "--example", "sweep"]);
  const runner = join(target, "release/examples/sweep");
  const { python, cases } = useFrameworks();
  console.log(`The exports are kept in ${cases}`);
  process.env.TF_CPP_MIN_LOG_LEVEL = "2";
  for (const script of ["export_torch.py", "export_keras.py", "compare.py"])
    run(python, [join("tests/sweep", script), cases, "--runner", runner, ...process.argv.slice(2)]);
});
