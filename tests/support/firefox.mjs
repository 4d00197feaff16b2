/**
 * The system's Firefox, headless, on a page that has the built package as `covey`. Playwright drives only
 * its own build, so the page asks for each function to run, and sends back what it gave.
 */

import { EventEmitter, once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { json } from "node:stream/consumers";

import { scratchFolder, startDaemon } from "../../tools/daemons.mjs";
import { findFirefox } from "../../tools/setup.mjs";
import { serveCheckout } from "./browser.mjs";

const PAGE = `<!doctype html><link rel="icon" href="data:,"><script type="module">
globalThis.covey = await import("/dist/index.js");
for (let outcome = { value: navigator.userAgent }; ; ) {
  const next = await (await fetch("/next", { method: "POST", body: JSON.stringify(outcome) })).text();
  const run = async () => (0, eval)(next);
  outcome = await run().then((value) => ({ value }), (error) => ({ error: String(error) }));
}
</script>`;

/** No telemetry, updates, studies, lists or probes of the network. */
const QUIET = {
  "app.normandy.enabled": false,
  "app.update.auto": false,
  "app.update.disabledForTesting": true,
  "browser.aboutwelcome.enabled": false,
  "browser.newtabpage.enabled": false,
  "browser.preonboarding.enabled": false,
  "browser.region.network.url": "",
  "browser.safebrowsing.blockedURIs.enabled": false,
  "browser.safebrowsing.downloads.enabled": false,
  "browser.safebrowsing.malware.enabled": false,
  "browser.safebrowsing.phishing.enabled": false,
  "browser.search.update": false,
  "browser.shell.checkDefaultBrowser": false,
  "browser.startup.homepage_override.mstone": "ignore",
  "browser.topsites.contile.enabled": false,
  "datareporting.healthreport.uploadEnabled": false,
  "datareporting.policy.dataSubmissionEnabled": false,
  "datareporting.usage.uploadEnabled": false,
  "dom.push.connection.enabled": false,
  "extensions.blocklist.enabled": false,
  "extensions.getAddons.cache.enabled": false,
  "extensions.systemAddon.update.enabled": false,
  "extensions.update.enabled": false,
  "media.gmp-manager.updateEnabled": false,
  "network.captive-portal-service.enabled": false,
  "network.connectivity-service.enabled": false,
  "network.dns.disabled": true,
  "network.manage-offline-status": false,
  "network.trr.mode": 5,
  "toolkit.telemetry.enabled": false,
};

/** Whatever is still not for loopback goes to this proxy, which hangs up. */
async function startDeadProxy() {
  const proxy = createServer((socket) => socket.destroy());
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  const { address, port } = proxy.address();
  const settings = {
    "network.proxy.type": 1,
    "network.proxy.http": address,
    "network.proxy.http_port": port,
    "network.proxy.ssl": address,
    "network.proxy.ssl_port": port,
    "network.proxy.failover_direct": false,
    "network.proxy.allow_bypass": false,
  };
  return { settings, close: () => proxy.close() };
}

/** `preferences` are those of `about:config`. */
export async function startFirefox(preferences = {}) {
  const [outcomes, folder, proxy] = [new EventEmitter(), scratchFolder("firefox"), await startDeadProxy()];
  /** The page's open request, and what it said of itself. */
  let waiting, agent;
  const site = await serveCheckout({
    page: PAGE,
    async onPost(request, response) {
      const outcome = await json(request);
      [waiting, agent] = [response, agent ?? outcome.value];
      outcomes.emit("outcome", outcome);
    },
  });
  const line = ([key, value]) => `user_pref(${JSON.stringify(key)}, ${JSON.stringify(value)});\n`;
  const lines = Object.entries({ ...QUIET, ...proxy.settings, ...preferences }).map(line);
  writeFileSync(join(folder.path, "user.js"), lines.join(""));
  const args = ["--headless", "--no-remote", "--profile", folder.path, site.origin];
  const browser = await startDaemon(findFirefox(), args, {
    folder: folder.path,
    signal: "SIGKILL",
    ready: () => waiting !== undefined,
  });

  /** One at a time. The argument and the result travel as JSON. */
  async function evaluate(work, argument) {
    const done = once(outcomes, "outcome", { signal: AbortSignal.timeout(120_000) });
    waiting.end(`(${work})(${JSON.stringify(argument)})`);
    const [{ value, error }] = await done;
    if (error) throw new Error(`in Firefox: ${error}`);
    return value;
  }
  return {
    origin: site.origin,
    version: agent.split("Firefox/")[1],
    evaluate,
    /** Goes to a new page, whose first request ends the call. */
    followLink: () => evaluate(() => new Promise(() => location.assign(`/?${Math.random()}`))),
    async close() {
      await browser.stop();
      for (const server of [site, proxy]) server.close();
      await folder.remove();
    },
  };
}
