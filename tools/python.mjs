/** Finds or installs the Python that runs the tutorial and the export scripts, and makes the ONNX cases. */

import { join } from "node:path";

import { Stop, main, output, run } from "./run.mjs";
import { cache, useConda } from "./setup.mjs";

const TORCH = "2.13";
const PACKAGES = ["onnx==1.24.0", "onnxscript==0.7.2", "safetensors==0.8.0"];
const MODULES = ["torch", "onnx", "onnxscript", "safetensors"];

/** Importing them would take seconds. */
function isReady() {
  const found = `all(map(importlib.util.find_spec, ${JSON.stringify(MODULES)}))`;
  return output("python", ["-c", `import importlib.util; print(${found})`]) === "True";
}

/** Leaves a `python` that has the packages on the PATH. */
export function ensurePython() {
  // CI has it installed, and would not otherwise notice.
  if (process.env.COVEY_TEST_TIER === "quick")
    throw new Stop("A test that needs PyTorch belongs in the full tier.");
  if (isReady()) return;
  const name = `pytorch-${TORCH}`;
  useConda(name, [`pytorch-cpu=${TORCH}`, "pip"]);
  const python = join(cache, name, "bin", "python");
  if (!isReady() && output(python, ["--version"]))
    run(python, ["-m", "pip", "install", "--quiet", ...PACKAGES]);
  if (!isReady()) {
    throw new Stop(`The tests need micromamba, or a \`python\` with: pip install ${MODULES.join(" ")}`);
  }
}

await main(import.meta.url, ensurePython);
