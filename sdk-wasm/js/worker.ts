/** The Web Worker in which a browser trains and masks. */

import { buffersOf } from "./data.js";
import type { Compiled, ToService, Wanted } from "./messages.js";
import { loadCore } from "./parts.js";
import { serve } from "./service.js";
import init from "./wasm/covey.js";
import { fitWebGpu } from "./webgpu.js";

fitWebGpu();

const waiting = new Map<string, (module: Compiled["module"]) => void>();

/** The page compiles each file, once for all of its workers. */
async function compile(file: string): Promise<WebAssembly.Module> {
  postMessage({ type: "wanted", file } satisfies Wanted);
  const module = await new Promise<Compiled["module"]>((resolve) => waiting.set(file, resolve));
  if (typeof module === "string") throw new Error(module);
  return module;
}

/** Exported so that a test can watch the module's memory. */
export const loaded = loadCore(init, compile);
const receive = serve(loaded, (message) => postMessage(message, { transfer: buffersOf(message) }));
onmessage = ({ data }: MessageEvent<ToService | Compiled>) =>
  data.type === "compiled" ? waiting.get(data.file)?.(data.module) : receive(data);
// A trap inside a future rejects no call, so it must reach the page as the worker's error.
onunhandledrejection = (event) => reportError(event.reason);
