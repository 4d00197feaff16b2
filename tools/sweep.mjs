/** `npm run sweep`: trains models of PyTorch, timm, transformers and Keras in Covey and in their own frameworks. */

import { join } from "node:path";

import { target } from "./build.mjs";
import { EXPORTERS, PYTORCH } from "./python.mjs";
import { Stop, main, run } from "./run.mjs";
import { ensureRust, useCondaPython } from "./setup.mjs";

const PACKAGES = [...EXPORTERS, "timm==1.0.32", "keras==3.16.0", "tensorflow-cpu==2.22.1", "tf2onnx==1.17.0"];

/** Gives a Python that has the frameworks, and the folder for the exports of these versions. */
function useFrameworks() {
  const prefix = useCondaPython("sweep", PYTORCH, PACKAGES);
  if (!prefix) throw new Stop("The sweep needs micromamba, with which it installs PyTorch.");
  return { python: join(prefix, "bin", "python"), cases: join(prefix, "cases") };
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
