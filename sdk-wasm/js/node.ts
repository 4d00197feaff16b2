/** The entry point for Node. The work runs on the caller's thread, in short slices. */

import { connectWith } from "./client.js";
import type * as browser from "./index.js";
import type { Spawn } from "./messages.js";
import { loadWith } from "./model.js";
import { nodeDeviceState } from "./node-device-state.js";
import { loadCore } from "./parts.js";
import { serve } from "./service.js";
import init from "./wasm/covey.js";

export { CoveyError } from "./error.js";

/** The build fills it in. A file would be lost when a server's code is bundled, as Next.js does. */
declare const WASM_BASE64: Record<string, string>;

let loaded: Promise<unknown> | undefined;

const compile = (file: string) => WebAssembly.compile(Buffer.from(WASM_BASE64[file]!, "base64"));
const load = () => (loaded ??= loadCore(init, compile));

const spawn: Spawn = (receive) => {
  // As with a worker, the app's callbacks never run inside a call into the wasm module.
  const post = serve(load(), (message) => queueMicrotask(() => receive(message)));
  return { post, close: () => undefined };
};

export const connect: typeof browser.connect = (server, options = {}) =>
  connectWith(spawn, server, options, (...where) =>
    // If the module does not load, the service says why.
    load().then(
      () => nodeDeviceState(...where),
      () => undefined,
    ),
  );
export const loadModel: typeof browser.loadModel = (onnx, options = {}) => loadWith(spawn, onnx, options);
