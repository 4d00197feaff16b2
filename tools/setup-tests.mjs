/**
 * Installs what the quick tests need, and with `--full` what the others do. `npm test` runs this beside the build, since
 * it mostly downloads.
 */

import { join } from "node:path";

import { useMovieLens } from "./movielens.mjs";
import { ensurePython } from "./python.mjs";
import { useReleasedPackage } from "./released.mjs";
import { main, root } from "./run.mjs";
import { ensurePgBouncer, ensureServices } from "./services.mjs";
import {
  ensureChromium,
  ensureFirefox,
  ensurePackages,
  ensureVulkan,
  useFakeTime,
  usePython,
} from "./setup.mjs";
import { useRequirements } from "./wheel.mjs";

/** Gives a Python that has Prometheus's parser and a JWT library, which check Covey's own. */
export function useOperatorPython() {
  return usePython(["prometheus-client==0.27.0", "pyjwt==2.15.1"])("python");
}

await main(import.meta.url, () => {
  ensureChromium();
  useOperatorPython();
  useRequirements();
  ensureServices();
  if (!process.argv.includes("--full")) return;
  ensureFirefox();
  ensureVulkan();
  ensurePackages(join(root, "tests", "packaging"));
  ensurePython();
  useMovieLens();
  useFakeTime();
  ensurePgBouncer();
  useReleasedPackage();
});
