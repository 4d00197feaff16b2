/**
 * Starts a service in a Web Worker.
 *
 * The worker's script has no imports, and the page hands it the wasm module. To an app's bundler both are
 * plain files, as an image is, so they need no configuration. The build puts a hash of each in its name.
 */

import { buffersOf } from "./data.js";
import { describe } from "./error.js";
import type { FromService, Spawn } from "./messages.js";
import type { Loaded } from "./worker.js";

let compiled: Promise<WebAssembly.Module> | undefined;
let script: string | undefined;

/** Up to Vite 7, the dev server moves this module to a cache and leaves its files behind. */
function locate({ href }: URL): URL {
  // Under some bundlers `href` is only a path.
  return new URL(href.replace(/\/\.vite\/deps\/(?=[^/]+$)/, "/@covey/sdk/dist/"), location.href);
}

async function compile(): Promise<WebAssembly.Module> {
  const url = locate(new URL("./covey.wasm", import.meta.url));
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url.href} gave HTTP status ${response.status}`);
  const type = response.headers.get("content-type");
  if (type?.startsWith("text/html")) throw new Error(`${url.href} gave an HTML page`);
  return type === "application/wasm"
    ? WebAssembly.compileStreaming(response)
    : WebAssembly.compile(await response.arrayBuffer());
}

/** A worker's script must be of the page's origin, but may import from another. */
function sameOrigin(url: URL): string {
  if (url.origin === location.origin) return url.href;
  return URL.createObjectURL(new Blob([`import ${JSON.stringify(url)}`], { type: "text/javascript" }));
}

export const spawn: Spawn = (receive, crash) => {
  const url = locate(new URL("./worker.js", import.meta.url));
  const worker = new Worker((script ??= sameOrigin(url)), { type: "module" });
  worker.onmessage = (event: MessageEvent<FromService>) => receive(event.data);
  worker.onerror = ({ message }) =>
    message
      ? crash(message)
      : crash(`${url.href} did not load, or the Content-Security-Policy forbids it`, "load");

  // All workers share one download and one compilation. After a failure, the next one tries again.
  const hand = (loaded: Loaded) => worker.postMessage(loaded);
  (compiled ??= compile()).then(
    (module) => hand({ type: "loaded", module }),
    (error: unknown) => {
      compiled = undefined;
      hand({ type: "loaded", module: describe(error) });
    },
  );
  return {
    post: (message) => worker.postMessage(message, buffersOf(message)),
    close: () => worker.terminate(),
  };
};
