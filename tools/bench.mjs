/** `npm run bench -- [NAME…] [--quick]`: sets up what is missing, builds, and measures Covey beside its peers. */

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
  mkdirSync(join(root, "target", "bench"), { recursive: true });
  run(process.execPath, ["tests/bench/run.mjs", ...process.argv.slice(2)]);
});
