/** The demo page, as `npm start` serves it. SCREENSHOTS names a folder to keep pictures in. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";

import { covey } from "../tools/build.mjs";
import { root } from "../tools/run.mjs";
import { startDemo } from "../tools/start.mjs";
import { run } from "./support/app.mjs";
import { launch } from "./support/browser.mjs";
import { until } from "./support/server.mjs";

const [demo, browser] = await Promise.all([startDemo(0), launch({ webgpu: false })]);
after(() => Promise.all([browser.close(), demo.stop()]));
const context = await browser.newContext({ viewport: { width: 1280, height: 900 } });
context.setDefaultTimeout(150_000);
const errors = [];
context.on("weberror", (event) => errors.push(event.error()));
const page = await context.newPage();
await page.goto(demo.url);
const sample = await (await fetch(new URL("penguins.csv", demo.url))).text();

const button = (name) => page.getByRole("button", { name, exact: true });
const shows = (selector, hasText, tab = page) => tab.locator(selector, { hasText }).first().waitFor();
const accuracyPasses = (least) =>
  page.waitForFunction((least) => parseFloat(document.getElementById("accuracy").textContent) > least, least);
const pickFile = (name, text) =>
  page.locator("#file").setInputFiles({ name, mimeType: "text/csv", buffer: Buffer.from(text) });

async function status(task) {
  const args = ["task", "show", task, "--json", "--server", demo.aggregator.url];
  const env = { COVEY_ADMIN_TOKEN: readFileSync(demo.tokenFile, "utf8").trim() };
  return JSON.parse(await run(root, covey, args, env));
}

async function draw(...points) {
  const { x, y, width, height } = await page.locator("#pad").boundingBox();
  for (const [i, [right, down]] of points.entries()) {
    await page.mouse.move(x + right * width, y + down * height, { steps: 4 });
    if (i === 0) await page.mouse.down();
  }
  await page.mouse.up();
}

/** The red of each pixel. */
function reds(id) {
  return page.locator(id).evaluate((canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return [...data].filter((_, i) => i % 4 === 0);
  });
}

async function checkLooks(name) {
  for (const [device, width, colorScheme] of [
    ["phone", 360, "dark"],
    ["desktop", 1280, "light"],
  ]) {
    await page.setViewportSize({ width, height: 900 });
    await page.emulateMedia({ colorScheme });
    await page.waitForFunction(() => {
      const fits = ({ scrollWidth, clientWidth }) => scrollWidth <= clientWidth;
      return [...document.querySelectorAll("html, section")].every(fits);
    });
    const folder = process.env.SCREENSHOTS;
    if (folder) await page.screenshot({ path: join(folder, `${name}-${device}.png`), fullPage: true });
  }
}

test("six clients learn, and show their step, back end and speed", async () => {
  await accuracyPasses(80);
  const rows = await page.locator("#clients tr").evaluateAll((all) => all.map((row) => row.innerText));
  assert.equal(rows.length, 6);
  for (const row of rows) assert.match(row, /[1-9][\d,]+ CPU\s+[1-9]/);
  await shows("#clients .step", /Counted in round \d+/);
});

test("a digit can be drawn by keyboard, and earlier versions were less sure of it", async () => {
  await button("Clear").press("Enter");
  await shows("#guess", "–");
  await page.keyboard.press("Shift+Tab");
  for (const key of ["Space", ...Array(8).fill("ArrowDown"), "Space"]) await page.keyboard.press(key);
  // The page also guesses at a stroke that is half drawn.
  await page.waitForFunction(() => /\b1\s*is its guess, ([5-9]\d|100)%/.test(document.body.innerText));
  assert.match(await page.locator("#history li").first().getAttribute("title"), /round 0: \d, 1\d% sure/);
});

test("a round survives a client that leaves between sharing and uploading", async () => {
  await button("Clear").click();
  await draw([0.3, 0.3], [0.5, 0.2], [0.66, 0.3], [0.48, 0.48], [0.68, 0.62], [0.52, 0.8], [0.28, 0.74]);
  await button("Make a client drop out").press("Enter");
  await shows("#dropout", /survived.*Counted from this tab: 5/);
  const round = Number(/\d+/.exec(await page.locator("#dropout").textContent()));
  const { history, failures } = await status("mnist");
  const { clients, dropped } = history.find((record) => record.round === round);
  assert.deepEqual([clients, dropped, failures], [5, 1, []]);
  await checkLooks("digits");
});

test("the update has structure, and the upload has none", async () => {
  // Neighbours in uniform noise differ as much as any two values do.
  const roughness = (values) => {
    const distance = (step) =>
      values.reduce((sum, value, i) => sum + Math.abs(value - values.at(i - step)), 0);
    return distance(1) / distance(5000);
  };
  const [update, masked] = [roughness(await reds("#update")), roughness(await reds("#masked"))];
  assert.ok(update < 0.7 && Math.abs(masked - 1) < 0.1, `roughness is ${update} and ${masked}`);
});

test("the shared model learns a drawing that only this visitor has", async () => {
  await button("Clear").click();
  await draw([0.2, 0.5], [0.8, 0.5]);
  await shows("#guess", /[1-9]/);
  for (let i = 0; i < 4; i++) await button("Add as 0").press("Enter");
  await shows("#added", "You train on 4 of your own");
  await shows("#guess", "0");
});

test("a second tab joins in with other data", async (t) => {
  const second = await context.newPage();
  t.after(() => second.close());
  await button("Remove a client").click();
  await until("its slice is free", () =>
    page.evaluate(async () => {
      const { held } = await navigator.locks.query();
      return held.filter(({ name }) => name.startsWith("mnist slice")).length === 5;
    }),
  );
  await second.goto(demo.url);
  await shows("#clients .rounds", /[1-9]/, second);
  const slices = (tab) => tab.locator("#clients canvas").evaluateAll((all) => all.map(({ title }) => title));
  assert.equal(new Set([...(await slices(page)), ...(await slices(second))]).size, 6);
  await button("Add a client").click();
});

test("Stop stops every client, and Start resumes", async () => {
  await button("Stop").press("Space");
  await page.locator("#clients .step", { hasText: "Stopped" }).nth(5).waitFor();
  await until("the server has seen them go", async () => (await status("mnist")).joined === 0);
  const { round } = await status("mnist");
  await button("Start").press("Space");
  await until("a round commits", async () => (await status("mnist")).round > round);
});

test("a bad CSV file is refused with its row and column, as text", async () => {
  await page.getByRole("radio", { name: "Digits" }).press("ArrowRight");
  await pickFile("<b>mine.csv", sample.replace("Adelie,Torgersen,40.3", "Adelie,Torgersen,<img src=x>"));
  await shows("#file-error", /Cannot use <b>mine\.csv: .*\b4\b.*bill_length_mm.*<img src=x>/);
  assert.equal(await page.locator("#file-error *, #clients tr").count(), 0);
});

test("the sample trains, and so does a spreadsheet's version of it", async () => {
  await button("Use the sample").press("Enter");
  // Two of the 344 penguins were not measured.
  await shows("#file-status", "penguins.csv has 342 rows");
  await accuracyPasses(85);
  await checkLooks("csv");

  const saved = `\ufeffPenguins;;;;;\n${sample.replaceAll(",", ";").replaceAll(".", ",")}`;
  await pickFile("saved.csv", saved.replaceAll("\n", "\r\n").replaceAll("_", " "));
  await shows("#file-status", "saved.csv has 342 rows");
  await shows("#clients .rounds", /[2-9]/);
  await accuracyPasses(85);
});

test("nothing went wrong meanwhile", async () => {
  assert.deepEqual([errors, await page.locator("#notice").textContent()], [[], ""]);
});
