/** CSV files, rows and images through the JavaScript API, against the same numbers given as arrays. */

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { gzipSync } from "node:zlib";

import { connect, loadModel } from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { serveTask, startProxy } from "./support/server.mjs";
import {
  DENSE,
  THREE,
  assertClose,
  assertMean,
  examples,
  fixture,
  random,
  train,
} from "./support/updates.mjs";

const browser = await startBrowser({ webgpu: false });
after(() => browser.close());
const tab = await browser.tab();

const CLASSES = ["ant", "bée", "🐈"];
const FEATURES = Array.from({ length: 13 }, (_, i) => `f${i}`);
const TABLE = `${THREE}
[data]
features = ${JSON.stringify(FEATURES)}
label = "kind"
classes = ${JSON.stringify(CLASSES)}
scale = 0.25`;

/** The rows that `TABLE` turns into these arrays, with their columns in another order. */
function rowsOf({ x, y }) {
  return Array.from(y, (label, row) => ({
    kind: CLASSES[label],
    ...Object.fromEntries(FEATURES.map((name, i) => [name, 4 * x[13 * row + i]]).reverse()),
  }));
}

const csvOf = (rows) => [Object.keys(rows[0]), ...rows.map(Object.values)].join("\n");

async function sharedModel(t, url) {
  const client = await connect(url);
  t.after(() => client.close());
  return client.model("t");
}

test("a File in a tab, and text and rows in Node, make the round that arrays would", async (t) => {
  const server = await serveTask(t, DENSE, TABLE, browser.origin);
  // Each is sent in several pieces.
  const datasets = [100, 5000, 5000].map((rows, seed) => examples(rows, seed + 1));
  const [file, text, rows] = datasets.map(rowsOf);
  const inTab = async ([url, text]) => {
    const client = await globalThis.covey.connect(url);
    return client.train("t", async () => ({ csv: new File([text], "mine.csv") }));
  };
  await Promise.all([
    tab.evaluate(inTab, [server.url, csvOf(file)]),
    train(server.url, { csv: csvOf(text) }),
    train(server.url, { rows }),
  ]);
  await assertMean(server.url, 1, datasets);
});

test("predict and fit read every form of a table, also with a pulled model", async (t) => {
  const server = await serveTask(t, DENSE, TABLE);
  const onnx = await server.pull();
  const data = examples(30, 1);
  const [rows, options] = [rowsOf(data), { shuffle: false }];
  const reference = await sharedModel(t, server.url);
  const [output, fitted] = [await reference.predict(data.x), await reference.fit(data, options)];
  const bytes = new TextEncoder().encode(csvOf(rows));
  for (const form of [
    { rows },
    { csv: Buffer.from(bytes) },
    { csv: bytes.buffer },
    { csv: new Blob([bytes]) },
    { csv: csvOf(rows).replaceAll(",", ";").replaceAll(".", ","), delimiter: ";", decimal: "," },
  ]) {
    const model = await loadModel(onnx);
    assert.deepEqual([model.version, model.classes], [0, CLASSES]);
    assert.deepEqual([await model.predict(form), await model.fit(form, options)], [output, fitted]);
  }
  assert.equal(new TextDecoder().decode(bytes), csvOf(rows));
});

test("skipped rows are counted for the app", async (t) => {
  const server = await serveTask(t, DENSE, `${TABLE}\nmissing = "skip"`);
  const rows = rowsOf(examples(5, 1)).map((row, index) => (index < 2 ? { ...row, f3: null } : row));
  const { examples: kept, skipped } = await (await sharedModel(t, server.url)).fit({ rows });
  assert.deepEqual([kept, skipped], [3, 2]);
  const events = [];
  await train(server.url, { rows }, { maxWait: 500, onProgress: (event) => events.push(event) });
  assert.deepEqual(
    events.filter(({ phase }) => phase === "skipped"),
    [{ phase: "skipped", rows: 2 }],
  );
});

test("filled cells and unlisted words are counted for the app, and yes is 1", async (t) => {
  const table = `${THREE}\n[data]\nfeatures = ${JSON.stringify(FEATURES.slice(0, 12))}
fill = 0\nunlisted = "other"\ncategories = { f11 = ["red"] }`;
  const server = await serveTask(t, DENSE, table);
  const model = await sharedModel(t, server.url);
  const plain = { ...Object.fromEntries(FEATURES.map((name) => [name, 1])), f11: "red", label: 0 };
  assert.deepEqual(
    await model.predict({ rows: [{ ...plain, f0: "yes", f1: "no" }] }),
    await model.predict(Float32Array.of(1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0)),
  );
  const rows = [plain, { ...plain, f0: null, f1: "NA" }, { ...plain, f11: "teal" }];
  const { filled, unlisted } = await model.fit({ rows });
  assert.deepEqual([filled, unlisted], [2, 1]);
  const events = [];
  await train(server.url, { rows }, { maxWait: 500, onProgress: (event) => events.push(event) });
  assert.deepEqual(
    events.filter(({ phase }) => phase === "replaced"),
    [{ phase: "replaced", filled: 2, unlisted: 1 }],
  );
});

/** Runs in a page, too: what a fit of each form of data gives, or why it fails. */
async function fitEach([url, forms], covey = globalThis.covey) {
  const client = await covey.connect(url);
  const results = [];
  for (const { bytes, ...form } of forms) {
    const model = await client.model("t");
    const data = bytes ? { csv: new Blob([Uint8Array.from(bytes)]), ...form } : form;
    results.push(await model.fit(data, { shuffle: false }).catch(({ message }) => message));
  }
  await client.close();
  return results;
}

const fitEverywhere = (url, forms) =>
  Promise.all([fitEach([url, forms], { connect }), tab.evaluate(fitEach, [url, forms])]);

test("a misspelt key is not filled, and one that is left out is", async (t) => {
  const server = await serveTask(t, DENSE, `${TABLE}\nfill = 0`, browser.origin);
  const rows = rowsOf(examples(4, 1)).map((row, id) => ({ id, ...row }));
  const { f3, ...rest } = rows[2];
  const changes = [{ ff3: f3 }, { F3: f3 }, {}, { f3: undefined, note: "not measured" }];
  const forms = changes.map((change) => ({ rows: rows.with(2, { ...rest, ...change }) }));
  for (const [misspelt, capital, ...sparse] of await fitEverywhere(server.url, forms)) {
    assert.match(misspelt, /rows\[2\]: it has the key "ff3" and lacks "f3"/);
    assert.match(capital, /rows\[2\]: it has the key "F3" and lacks "f3"/);
    for (const { examples, filled } of sparse) assert.deepEqual([examples, filled], [4, 1]);
  }
});

test("a file is decoded by its mark, the call's encoding or the task's", async (t) => {
  const table = `${TABLE.replace("🐈", "œuf")}\nencoding = "windows-1252"`;
  const server = await serveTask(t, DENSE, table, browser.origin);
  const text = (kind) => `°C,kind,${FEATURES}\n±1,${kind}${",1".repeat(13)}`;
  const file = (text, encoding) => ({ bytes: [...Buffer.from(text, encoding)] });
  // Windows-1252 has "œ" at 0x9c, where Latin-1 has a control character.
  const windows = file(text("\x9cuf"), "latin1");
  const good = [
    { csv: text("œuf") },
    windows,
    file(`\ufeff${text("œuf")}`, "utf8"),
    file(`\ufeff${text("œuf")}`, "utf16le"),
    { bytes: [...Buffer.from(`\ufeff${text("œuf")}`, "utf16le").swap16()] },
    { ...file(text("œuf"), "utf8"), encoding: "utf-8" },
  ];
  const others = [
    { ...file(text("ant"), "latin1"), encoding: "utf-8" },
    { ...windows, encoding: "utf-8" },
    { ...windows, encoding: "ansi" },
    { bytes: [...gzipSync(text("ant"))] },
    { bytes: [] },
  ];
  for (const results of await fitEverywhere(server.url, [...others, ...good])) {
    const [unused, used, unknown, gzipped, empty, first, ...rest] = results;
    assert.deepEqual([unused.examples, first.examples], [1, 1]);
    assert.match(used, /row 2, column "kind".*set `encoding`/);
    assert.match(unknown, /`encoding` must be a name .* not "ansi"/);
    assert.match(gzipped, /gzipped; unpack it/);
    assert.match(empty, /is empty/);
    for (const result of rest) assert.deepEqual(result, first);
  }
});

test("a character that straddles two pieces of text stays whole", async (t) => {
  const model = await sharedModel(t, (await serveTask(t, DENSE, TABLE)).url);
  const [header, row] = [`note,kind,${FEATURES}\n`, `,🐈${",1".repeat(13)}`];
  const csv = header + "x".repeat(2 ** 19 - header.length - 2) + row;
  assert.equal((await model.fit({ csv })).examples, 1);
  assert.equal((await model.fit({ csv: Buffer.from(csv) })).examples, 1);
});

test("bad data is named by row and column, and its client joins no cohort", async (t) => {
  const server = await serveTask(t, DENSE, TABLE);
  const routes = new Set();
  const url = await startProxy(t, server.url, ({ route }) => void routes.add(route));
  const rows = rowsOf(examples(5000, 1));
  const spoil = (row, change) => rows.with(row, { ...rows[row], ...change });

  const unread = { size: 2 ** 28 + 1, [Symbol.toStringTag]: "File" };
  await assert.rejects(train(url, { csv: unread }), { code: "invalid-data", message: /256 MiB/ });
  assert.equal(routes.size, 0);
  for (const [data, message] of [
    [{ csv: csvOf(spoil(2, { f7: "12 kg" })) }, /row 4.*f7.*12 kg/i],
    [{ csv: csvOf(spoil(2, { kind: "dog" })) }, /row 4.*kind.*dog/i],
    [{ rows: spoil(4500, { f3: null }) }, /rows\[4500\].*f3/],
    [{ rows: spoil(1, { f3: [1] }) }, /rows\[1\].*f3/],
    [{ rows: rows.with(4500, null) }, /rows\[4500\]/],
    [
      {
        rows: [
          {
            get kind() {
              throw Object.create(null);
            },
          },
        ],
      },
      /`rows` cannot be read/,
    ],
    [{ rows: [] }, /no (rows|examples)/],
    [{ csv: 7 }, /`csv` must be/],
    [{ csv: "a", rows }, /`rows`/],
    [{ images: [new Blob()], y: [0] }, /images\[0\].*decoder/],
    [{ images: [], y: [0] }, /`y` must be/],
  ]) {
    await assert.rejects(train(url, data), { code: "invalid-data", message });
  }
  assert.deepEqual([routes.has("advertise"), (await server.status()).admitted], [false, 0]);
});

test("a signal stops the reading of a file", async (t) => {
  const model = await sharedModel(t, (await serveTask(t, DENSE, TABLE)).url);
  // Were it read to its end, the last row would be the error.
  const csv = new Blob([`kind,${FEATURES}\n`, `ant${",1.5".repeat(13)}\n`.repeat(500_000), "dog"]);
  const stop = new AbortController();
  const slice = csv.slice.bind(csv);
  csv.slice = (start, end) => (end >= csv.size && setTimeout(() => stop.abort(), 20), slice(start, end));
  await assert.rejects(model.fit({ csv }, { signal: stop.signal }), { code: "aborted" });
});

const PICTURES = `${THREE}\n[data]\nclasses = ${JSON.stringify(CLASSES)}\nscale = 0.0078125\noffset = -1`;

/** Grey pictures for the convolutional model's 8 × 8 input, and the arrays that `PICTURES` makes of them. */
function pictures(count, seed) {
  const next = random(seed);
  const greys = Array.from({ length: count }, () =>
    Array.from({ length: 64 }, () => Math.floor(256 * next())),
  );
  const y = greys.map((_, i) => i % 3);
  return { greys, x: Float32Array.from(greys.flat(), (grey) => grey / 128 - 1), y };
}

/** Runs in a page: draws each picture three times as large, as each kind of image in turn. */
async function drawAll(greys) {
  const draw = (canvas, grey, side = 3) => {
    const context = Object.assign(canvas, { width: 8 * side, height: 8 * side }).getContext("2d");
    grey.forEach((value, i) => {
      context.fillStyle = `rgb(${value} ${value} ${value})`;
      context.fillRect(side * (i % 8), side * (i >> 3), side, side);
    });
    return canvas;
  };
  const [onPage, offscreen] = [
    (grey) => draw(document.createElement("canvas"), grey),
    (grey) => draw(new OffscreenCanvas(1, 1), grey),
  ];
  const img = (canvas) => Object.assign(new Image(), { src: canvas.toDataURL() });
  const kinds = [
    onPage,
    offscreen,
    (grey) => offscreen(grey).convertToBlob(),
    async (grey) => new File([await offscreen(grey).convertToBlob()], "picture.png"),
    (grey) => offscreen(grey).getContext("2d").getImageData(0, 0, 24, 24),
    (grey) => createImageBitmap(offscreen(grey)),
    (grey) => img(onPage(grey)),
  ];
  // A large one takes another way to the worker.
  const large = (grey) => img(draw(document.createElement("canvas"), grey, 100));
  globalThis.images = await Promise.all(greys.map((grey, i) => (i ? kinds[i % kinds.length] : large)(grey)));
}

test("images of every kind predict and train as their pixels do", async (t) => {
  const server = await serveTask(t, fixture("conv.onnx"), PICTURES, browser.origin);
  const datasets = [70, 5, 40].map((count, seed) => pictures(count, seed + 1));
  await tab.evaluate(drawAll, datasets[0].greys);
  const inTab = async ([url, y]) => {
    const { covey, images } = globalThis;
    const client = await covey.connect(url);
    const model = await client.model("t", { version: 0 });
    const output = [...(await model.predict({ images }))];
    const broken = new File(["no picture"], "notes.png");
    const { message } = await model.predict({ images: [...images, broken] }).catch((error) => error);
    await client.train("t", { images, y });
    return { output, message };
  };
  const decoded = ({ greys }) => greys.map((grey) => ({ width: 8, height: 8, data: Uint8Array.from(grey) }));
  const expected = await (await sharedModel(t, server.url)).predict(datasets[0].x);
  const [{ output, message }] = await Promise.all([
    tab.evaluate(inTab, [server.url, datasets[0].y.map((label) => CLASSES[label])]),
    ...datasets
      .slice(1)
      .map((data) => train(server.url, { images: decoded(data), y: Uint8Array.from(data.y) })),
  ]);
  assertClose(output, [...expected], "the output");
  assert.match(message, /images\[70\].*notes\.png/);
  await assertMean(
    server.url,
    1,
    datasets.map(({ x, y }) => ({ x, y })),
  );
});

/** A tab with a `model` for 8 × 8 pictures, whose worker has run `quirk`. */
async function tabWithQuirk(t, quirk) {
  const server = await serveTask(t, fixture("conv.onnx"), PICTURES, browser.origin);
  const page = await browser.tab();
  t.after(() => page.close());
  await page.evaluate(async (url) => {
    globalThis.model = await (await globalThis.covey.connect(url)).model("t");
  }, server.url);
  await page.workers()[0].evaluate(quirk);
  return page;
}

test("a browser that makes pixels up is refused", async (t) => {
  const page = await tabWithQuirk(t, () => {
    OffscreenCanvasRenderingContext2D.prototype.getImageData = (x, y, width, height) =>
      new ImageData(
        new Uint8ClampedArray(4 * width * height).map((_, at) => (at * 97) % 256),
        width,
      );
  });
  const message = await page.evaluate(() => {
    const { canvas } = new OffscreenCanvas(8, 8).getContext("2d");
    return globalThis.model.predict({ images: [canvas] }).catch(({ message }) => message);
  });
  assert.match(message, /images\[0\].*resistFingerprinting/);
});

test("a photo of 24 megapixels is read within a phone's canvas, and turned as its EXIF says", async (t) => {
  const page = await tabWithQuirk(t, () => {
    const { getContext } = OffscreenCanvas.prototype;
    OffscreenCanvas.prototype.getContext = function (...options) {
      return this.width * this.height > 4096 ** 2 ? null : getContext.apply(this, options);
    };
  });
  const [output, expected] = await page.evaluate(async () => {
    const context = new OffscreenCanvas(6016, 4000).getContext("2d", { alpha: false });
    context.fillStyle = "white";
    context.fillRect(0, 0, 3008, 4000);
    const jpeg = await context.canvas.convertToBlob({ type: "image/jpeg", quality: 1 });
    // One tag, orientation 6: a quarter turn clockwise, which brings the left half to the top.
    const tiff = [77, 77, 0, 42, 0, 0, 0, 8, 0, 1, 1, 18, 0, 3, 0, 0, 0, 1, 0, 6, 0, 0, 0, 0, 0, 0];
    const photo = new Blob([
      Uint8Array.of(255, 216, 255, 225, 0, 34),
      "Exif\0\0",
      Uint8Array.from(tiff),
      jpeg.slice(2),
    ]);
    const upright = { width: 1, height: 2, data: Uint8Array.of(255, 0) };
    const predict = async (image) => [...(await globalThis.model.predict({ images: [image] }))];
    return [await predict(photo), await predict(upright)];
  });
  assertClose(output, expected, "the output");
});
