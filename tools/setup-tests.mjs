/** Installs what only the tests need. `npm test` runs this beside the build, since it mostly downloads. */

import { join } from "node:path";

import { ensurePython } from "./python.mjs";
import { main, root } from "./run.mjs";
import { ensureChromium, ensurePackages, ensureVulkan } from "./setup.mjs";

await main(import.meta.url, () => {
  ensureChromium();
  ensureVulkan();
  ensurePackages(join(root, "tests", "packaging"));
  ensurePython();
});
