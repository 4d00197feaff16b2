/** The Web Worker in which a browser trains and masks. */

import { buffersOf } from "./data.js";
import type { ToService } from "./messages.js";
import { serve } from "./service.js";
import init from "./wasm/covey.js";
import { fitWebGpu } from "./webgpu.js";

/** The compiled module, or why there is none. Calls may arrive before it. */
export interface Loaded {
  type: "loaded";
  module: WebAssembly.Module | string;
}

fitWebGpu();

let hand: (module: Loaded["module"]) => void;
/** Exported so that a test can watch the module's memory. */
export const loaded = new Promise<Loaded["module"]>((resolve) => (hand = resolve)).then((module) => {
  if (typeof module === "string") throw new Error(module);
  return init({ module_or_path: module });
});
const receive = serve(loaded, (message) => postMessage(message, { transfer: buffersOf(message) }));
onmessage = ({ data }: MessageEvent<ToService | Loaded>) =>
  data.type === "loaded" ? hand(data.module) : receive(data);
// A trap inside a future rejects no call, so it must reach the page as the worker's error.
onunhandledrejection = (event) => reportError(event.reason);
