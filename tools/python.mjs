/**
 * Finds or installs the Python with PyTorch that the full tier, the type check of python/ and some benchmarks need.
 * `node tools/python.mjs ARGS` also runs it, such as with `-m pytest python/tests`.
 */

import { Stop, main, output, run } from "./run.mjs";
import { useCondaPython } from "./setup.mjs";
import { installedWheel } from "./wheel.mjs";

// PyPI's builds of these need CUDA's libraries.
export const PYTORCH = ["python=3.12", "pytorch-cpu=2.13", "torchvision=0.28"];
export const EXPORTERS = ["onnx==1.24.0", "onnxscript==0.7.2", "transformers==5.27.1", "peft==0.22.0"];
export const MYPY = "mypy==2.5.0";
const PACKAGES = [
  ...EXPORTERS,
  MYPY,
  "flwr==1.42.0",
  "ipykernel==7.4.0",
  "matplotlib==3.11.2",
  "nbclient==0.11.0",
  "pandas==3.1.2",
  "pandas-stubs==3.1.2.261202",
  "pytest==9.2.0",
  "safetensors==0.8.0",
  "scikit-learn==1.10.0",
  "tensorboard==2.22.0",
  "tqdm==4.70.2",
  "types-tqdm==4.70.0.20261227",
];
const NAMES = ["torch", "torchvision", ...PACKAGES.map((each) => each.replace(/==.*/, ""))];

/** Importing them would take seconds. */
function isReady() {
  const ask = `from importlib.metadata import version; list(map(version, ${JSON.stringify(NAMES)}))`;
  return output("python", ["-c", ask]) !== undefined;
}

/** Leaves a `python` on the PATH that has the packages, and the `covey` of the last wheel that was built. */
export function ensurePython() {
  // CI has it installed, and would not otherwise notice.
  if (process.env.COVEY_TEST_TIER === "quick")
    throw new Stop("A test that needs PyTorch belongs in the full tier.");
  Object.assign(process.env, { PYTHONPATH: installedWheel, FLWR_TELEMETRY_ENABLED: "0" });
  if (isReady()) return;
  if (!useCondaPython("pytorch", PYTORCH, PACKAGES))
    throw new Stop(`This needs micromamba, or a \`python\` with: pip install ${NAMES.join(" ")}`);
}

await main(import.meta.url, () => {
  ensurePython();
  if (process.argv.length > 2) run("python", process.argv.slice(2));
});
