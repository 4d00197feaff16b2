/** `npm run bench`: sets up what is missing, builds, and measures Covey beside its peers. */

import { build } from "./build.mjs";
import { Stop, main, output, run } from "./run.mjs";
import { ensureChromium } from "./setup.mjs";

await main(import.meta.url, () => {
  if (!output("openssl", ["version"]))
    throw new Stop("This needs OpenSSL. Run `sudo apt-get install openssl`.");
  ensureChromium();
  build();
  run("cargo", ["bench", "--locked", "-p", "covey-aggregator", "--bench", "unmask", "--no-run"]);
  console.log("Measuring, which takes about two minutes. Keep the machine idle.");
  run(process.execPath, ["tests/bench/run.mjs"]);
});
