/**
 * Starts a service in a Web Worker.
 *
 * The worker's script has no imports, and the page hands it the wasm files. To an app's bundler all are
 * plain files, as an image is, so they need no configuration. The build puts a hash of each in its name.
 */

import { buffersOf } from "./data.js";
import { describe } from "./error.js";
import type { Compiled, FromService, Spawn, Wanted } from "./messages.js";

// The build fills these in, with a `new URL("./FILE", import.meta.url)` for each file.
declare const WORKER_URL: URL;
declare const WASM_URLS: Record<string, URL>;

const compiled = new Map<string, Promise<Compiled["module"]>>();
let script: string | undefined;

/** Up to Vite 7, the dev server moves this module to a cache and leaves its files behind. */
function locate({ href }: URL): URL {
  // Under some bundlers `href` is only a path.
  return new URL(href.replace(/\/\.vite\/deps\/(?=[^/]+$)/, "/@covey/sdk/dist/"), location.href);
}

async function download(url: URL, cache: RequestCache): Promise<WebAssembly.Module> {
  const fail = (error: unknown) => Promise.reject(new Error(`${url.href}: ${describe(error)}`));
  const response = await fetch(url, { cache }).catch(fail);
  if (!response.ok) throw new Error(`${url.href} gave HTTP status ${response.status}`);
  const type = response.headers.get("content-type");
  if (type?.startsWith("text/html")) throw new Error(`${url.href} gave an HTML page`);
  return type === "application/wasm"
    ? WebAssembly.compileStreaming(response).catch(fail)
    : response.arrayBuffer().then(WebAssembly.compile).catch(fail);
}

/** All workers share one download and one compilation. After a failure, the next to ask tries again. */
function compile(file: string): Promise<Compiled["module"]> {
  if (compiled.has(file)) return compiled.get(file)!;
  const url = locate(WASM_URLS[file]!);
  // A file never changes, so the browser's copy serves however old it is, and offline too. That copy
  // may be of an error, though.
  const compiling = download(url, "force-cache")
    .catch(() => download(url, "reload"))
    .catch((error: unknown) => (compiled.delete(file), describe(error)));
  compiled.set(file, compiling);
  return compiling;
}

/** A worker's script must be of the page's origin, but may import from another. */
function sameOrigin(url: URL): string {
  if (url.origin === location.origin) return url.href;
  return URL.createObjectURL(new Blob([`import ${JSON.stringify(url)}`], { type: "text/javascript" }));
}

export const spawn: Spawn = (receive, crash) => {
  const url = locate(WORKER_URL);
  const worker = new Worker((script ??= sameOrigin(url)), { type: "module" });
  worker.onmessage = async ({ data }: MessageEvent<FromService | Wanted>) => {
    if (data.type !== "wanted") return receive(data);
    const { file } = data;
    worker.postMessage({ type: "compiled", file, module: await compile(file) } satisfies Compiled);
  };
  worker.onerror = ({ message }) =>
    message
      ? crash(message)
      : crash(`${url.href} did not load, or the Content-Security-Policy forbids it`, "load");
  // Every worker asks for the core, which need not wait for the worker's script.
  void compile("covey");
  return {
    post: (message) => worker.postMessage(message, buffersOf(message)),
    close: () => worker.terminate(),
  };
};
