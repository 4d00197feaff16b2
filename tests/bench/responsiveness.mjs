/** Measures what large data costs a page's own thread, and how long a 100 MB CSV file takes to read. */

import { startBrowser } from "../support/browser.mjs";
import { serveTask } from "../support/server.mjs";
import { DENSE, fixture } from "../support/updates.mjs";

/** Runs in a page: makes the data of that name, or without one lists the names. */
async function prepare(name) {
  const features = Array.from({ length: 13 }, (_, i) => `f${i}`);
  const line = () => `${features.map(() => Math.random().toFixed(5))},1\n`;
  const lines = Array.from({ length: 1000 }, line).join("");
  const parts = (megabytes) => [
    `${features},label\n`,
    ...Array(Math.ceil((megabytes * 1e6) / lines.length)).fill(lines),
  ];
  const labelled = (images) => ({ images, y: images.map(() => 1) });
  const canvas = (width, height) => {
    const drawn = Object.assign(document.createElement("canvas"), { width, height });
    const context = drawn.getContext("2d");
    for (let i = 0; i < 50; i++) {
      context.fillStyle = `hsl(${7 * i} 80% 50%)`;
      context.fillRect(Math.random() * width, Math.random() * height, width / 4, height / 4);
    }
    context.getImageData(0, 0, 1, 1);
    return drawn;
  };
  const photo = () => new Promise((resolve) => canvas(4000, 3000).toBlob(resolve, "image/jpeg"));
  const cases = {
    "File of 25 MB": () => ({ csv: new File(parts(25), "a.csv") }),
    "File of 100 MB": () => ({ csv: new File(parts(100), "a.csv") }),
    "text of 100 MB": () => ({ csv: parts(100).join("") }),
    "Float32Array of 104 MB": () => ({ x: new Float32Array(26e6).fill(1), y: new Int32Array(2e6) }),
    "array of 6.5 million numbers": () => ({ x: Array(65e5).fill(0.5), y: Array(5e5).fill(1) }),
    "200,000 rows": () => ({
      rows: Array.from({ length: 2e5 }, () =>
        Object.fromEntries([...features, "label"].map((key) => [key, 1])),
      ),
    }),
    "images: 20,000 ImageData": () => labelled(Array.from({ length: 2e4 }, () => new ImageData(28, 28))),
    "images: an ImageData of 12 megapixels": () => labelled([new ImageData(4000, 3000)]),
    "images: 500 canvases": () => labelled(Array.from({ length: 500 }, () => canvas(280, 280))),
    "images: 5 files of 12 megapixels": async () => labelled(Array(5).fill(await photo())),
    "images: an img of 12 megapixels": async () =>
      labelled([Object.assign(new Image(), { src: URL.createObjectURL(await photo()) })]),
  };
  if (name === undefined) return Object.keys(cases);
  globalThis.data = await cases[name]();
}

/** Runs in a page: reads the data and trains one step on it. */
async function read(url) {
  const long = [];
  new PerformanceObserver((list) => long.push(...list.getEntries())).observe({ type: "longtask" });
  const pause = () => new Promise((resolve) => setTimeout(resolve, 200));
  await pause();
  const model = await (await globalThis.covey.connect(url, { backend: "cpu" })).model("t");
  const began = performance.mark("reading").startTime;
  await model.fit(globalThis.data, { maxSteps: 1 });
  const seconds = (performance.now() - began) / 1000;
  await pause();
  return { seconds, long: long.map(({ duration }) => duration) };
}

/** The most CPU time in one task of the page's thread, which a busy machine does not inflate. */
function longestTask(trace) {
  const { traceEvents } = JSON.parse(trace);
  const page = traceEvents.find(({ name }) => name === "reading");
  const own = traceEvents.filter(({ pid, tid }) => pid === page.pid && tid === page.tid);
  return own.reduce((most, { tdur = 0 }) => Math.max(most, tdur), 0) / 1000;
}

const wasmMemory = async () => (await (await import(location.href)).loaded).memory.buffer.byteLength;

const browser = await startBrowser({ webgpu: false });
const cleanUps = [() => browser.close()];
try {
  const serve = (model) => serveTask({ after: (step) => cleanUps.push(step) }, model, "", browser.origin);
  const [tables, images] = [await serve(DENSE), await serve(fixture("conv.onnx"))];
  const names = await (await browser.tab()).evaluate(prepare);
  console.log("| Data | Seconds | Wasm memory, MB | Longest task, CPU ms | Long tasks, ms |");
  console.log("|---|---|---|---|---|");
  for (const name of names.filter((each) => each.includes(process.argv[2] ?? ""))) {
    const tab = await browser.tab();
    await tab.evaluate(prepare, name);
    const chromium = tab.context().browser();
    await chromium.startTracing(tab, { categories: ["toplevel", "blink.user_timing"] });
    const { seconds, long } = await tab.evaluate(read, (name.startsWith("images") ? images : tables).url);
    const longest = longestTask(await chromium.stopTracing());
    const memory = (await tab.workers()[0].evaluate(wasmMemory)) / 1e6;
    const cells = [name, seconds.toFixed(2), memory.toFixed(), longest.toFixed(1), long.join(", ") || "none"];
    console.log(`| ${cells.join(" | ")} |`);
    await tab.close();
  }
} finally {
  for (const step of cleanUps) await step();
}
