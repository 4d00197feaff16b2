/** `npm start`: sets up what is missing, builds, and runs the demo with an aggregator of its own. */

import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { startAggregator } from "./aggregator.mjs";
import { build } from "./build.mjs";
import { writeDemoData } from "./demo-data.mjs";
import { Stop, main, root } from "./run.mjs";

/**
 * Every start begins from untrained models, in a temporary folder.
 * @param {number} port The page's port. If it is taken, the next free one is used.
 */
export async function startDemo(port) {
  const folder = mkdtempSync(join(tmpdir(), "covey-demo-"));
  const site = join(folder, "site");
  const vite = await import("vite");
  const input = ["index.html", "visitors.html"].map((page) => join(root, "web-demo", page));
  /** @type {import("vite").InlineConfig} */
  const config = {
    root: join(root, "web-demo"),
    logLevel: "warn",
    build: { outDir: site, emptyOutDir: true, rollupOptions: { input } },
  };
  await vite.build(config);
  writeDemoData(site);

  const pages = await vite.preview({ ...config, preview: { host: "127.0.0.1", port } });
  const url = pages.resolvedUrls?.local[0] ?? "";
  const origins = [url, url.replace("127.0.0.1", "localhost")].flatMap((origin) => [
    "--allow-origin",
    origin,
  ]);
  const tasks = ["mnist", "penguins", "visitors"].map((name) =>
    join(root, "web-demo", "tasks", `${name}.toml`),
  );
  const aggregator = await startAggregator([
    ...tasks,
    "--listen",
    "127.0.0.1:0",
    "--data-dir",
    join(folder, "data"),
    ...origins,
  ]);
  writeFileSync(join(site, "config.json"), JSON.stringify({ server: aggregator.url }));

  const remove = () => rmSync(folder, { recursive: true, force: true, maxRetries: 3 });
  process.once("exit", remove);
  const stop = () => Promise.all([aggregator.kill(), pages.close()]);
  return { url, aggregator, tokenFile: join(folder, "data", "admin-token"), stop };
}

await main(import.meta.url, async () => {
  build();
  const { url, aggregator, tokenFile } = await startDemo(Number(process.env.PORT ?? 5173));
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => process.exit(0));
  console.log(`\nThe demo is at ${url}`);
  console.log(`Its aggregator is at ${aggregator.url}, and the admin token is in ${tokenFile}`);
  console.log(`Visitors come and go one at a time at ${url}visitors.html`);
  console.log("Open more tabs to add clients. Press Ctrl-C to stop.");
  await aggregator.exited;
  throw new Stop(`The aggregator stopped.\n${aggregator.log().slice(-2000)}`);
});
