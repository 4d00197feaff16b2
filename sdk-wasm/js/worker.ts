/** The Web Worker in which a browser trains and masks. */

import { buffersOf } from "./data.js";
import type { ToService } from "./messages.js";
import { serve } from "./service.js";
import init from "./wasm/covey.js";

const loaded = init({ module_or_path: new URL("./wasm/covey_bg.wasm", import.meta.url) });
const receive = serve(loaded, (message) => postMessage(message, { transfer: buffersOf(message) }));
onmessage = (event: MessageEvent<ToService>) => receive(event.data);
// A trap inside a future rejects no call, so it must reach the page as the worker's error.
onunhandledrejection = (event) => reportError(event.reason);
