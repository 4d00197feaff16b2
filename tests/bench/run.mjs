/** Runs the named benchmarks, or all, and prints a table for each. */

import { cpus } from "node:os";

import { Stop, main, output } from "../../tools/run.mjs";
import { startBrowser } from "../support/browser.mjs";
import { client, cohorts, large, report, server } from "./aggregation.mjs";
import { cluster } from "./cluster.mjs";
import { training } from "./engine.mjs";
import { batches, release } from "./helper.mjs";
import { rounds } from "./rounds.mjs";
import { printTable } from "./table.mjs";
import { traffic } from "./traffic.mjs";

const BENCHMARKS = {
  training,
  traffic,
  client,
  report,
  server,
  cohorts,
  large,
  rounds,
  batches,
  release,
  cluster,
};

await main(import.meta.url, async () => {
  const words = process.argv.slice(2);
  const [quick, names] = [words.includes("--quick"), words.filter((word) => word !== "--quick")];
  const all = Object.keys(BENCHMARKS);
  const unknown = names.find((name) => !all.includes(name));
  if (unknown) throw new Stop(`There is no benchmark ${unknown}. There are: ${all.join(", ")}.`);

  const browser = await startBrowser();
  try {
    const openssl = output("openssl", ["version"]).split(" ", 2).join(" ");
    console.log(`\n${cpus().length} × ${cpus()[0].model}, Chromium ${browser.version}, ${openssl}`);
    console.log(quick ? "Small sizes, to which the targets do not apply." : "Keep the machine idle.");
    for (const name of names.length > 0 ? names : all) {
      console.log(`\n# ${name}`);
      printTable(await BENCHMARKS[name]({ browser, quick }));
    }
  } finally {
    await browser.close();
  }
});
