/** Headless Chromium, on a page that has the built package as `covey`. */

import { on, once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join } from "node:path";

import { chromium } from "playwright-core";

import { root } from "../../tools/run.mjs";
import { findChromium } from "../../tools/setup.mjs";

const TYPES = { ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm" };
const PAGE = `<!doctype html><link rel="icon" href="data:,">
<script type="module">globalThis.covey = await import("/dist/index.js");</script>`;

export const LOOPBACK_ONLY =
  "--host-resolver-rules=MAP fl.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost";

/** Without a GPU, `webgpu` gives a software adapter. Without either there is none. */
export function launch({ webgpu = true } = {}) {
  const args = webgpu ? ["--enable-unsafe-webgpu"] : ["--disable-gpu"];
  return chromium.launch({
    executablePath: findChromium(),
    args: [...args, "--disable-quic", LOOPBACK_ONLY],
  });
}

/** Serves the checkout on loopback, with `page` at its root and any more `folders` under their keys. */
export async function serveCheckout({ page = PAGE, folders, onPost } = {}) {
  const site = createServer(async (request, response) => {
    if (onPost && request.method === "POST") return onPost(request, response);
    const { pathname } = new URL(request.url, "http://127.0.0.1");
    const [, first, ...rest] = pathname.split("/");
    const file = join(folders?.[first] ?? join(root, first), ...rest);
    const body = pathname === "/" ? page : await readFile(file).catch(() => undefined);
    response
      .writeHead(body ? 200 : 404, { "content-type": TYPES[extname(pathname)] ?? "text/html" })
      .end(body);
  });
  await once(site.listen(0, "127.0.0.1"), "listening");
  return { origin: `http://127.0.0.1:${site.address().port}`, close: () => site.close() };
}

/** Opens tabs on the checkout. */
export async function startBrowser(options) {
  const site = await serveCheckout(options);
  const { origin } = site;
  const browser = await launch(options);
  const context = await browser.newContext();
  return {
    origin,
    setOffline: (offline) => context.setOffline(offline),
    version: browser.version(),
    async tab() {
      const page = await context.newPage();
      await page.goto(origin);
      await page.waitForFunction(() => globalThis.covey);
      return page;
    },
    /** The bytes that the only open worker's JavaScript holds, after a full collection. */
    async workerHeap() {
      const devtools = await browser.newBrowserCDPSession();
      const { targetInfos } = await devtools.send("Target.getTargets");
      const { targetId } = targetInfos.find(({ type }) => type === "worker");
      const { sessionId } = await devtools.send("Target.attachToTarget", { targetId });
      const replies = on(devtools, "Target.receivedMessageFromTarget");
      const call = async (method) => {
        await devtools.send("Target.sendMessageToTarget", {
          sessionId,
          message: JSON.stringify({ id: 1, method }),
        });
        // Events have no id.
        let reply;
        do reply = JSON.parse((await replies.next()).value[0].message);
        while (!reply.id);
        return reply.result;
      };
      await call("HeapProfiler.collectGarbage");
      const { usedSize, backingStorageSize } = await call("Runtime.getHeapUsage");
      await devtools.detach();
      return usedSize + backingStorageSize;
    },
    async close() {
      await browser.close();
      site.close();
    },
  };
}
