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

const browser = await launch({ webgpu: false });
let demo = await startDemo(0);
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

function admin(...args) {
  const env = { COVEY_ADMIN_TOKEN: readFileSync(demo.tokenFile, "utf8").trim() };
  return run(root, covey, ["task", ...args, "--server", demo.aggregator.url], env);
}

const status = async (task) => JSON.parse(await admin("show", task, "--json"));

async function commitsRound(task) {
  const { round } = await status(task);
  await until("a round commits", async () => (await status(task)).round > round, 250);
}

/** Opens the demo in a profile of its own, which shares no locks or storage with the page's. */
async function openProfile(t) {
  const profile = await browser.newContext();
  t.after(() => profile.close());
  profile.setDefaultTimeout(150_000);
  profile.on("weberror", (event) => errors.push(event.error()));
  const tab = await profile.newPage();
  await tab.goto(demo.url);
  return tab;
}

/** Waits until the tabs run one round's worth of clients between them, and count in the same round. */
async function shareRounds(...tabs) {
  const steps = (tab) => tab.locator("#clients .step").allTextContents();
  await until("the tabs share a round", async () => {
    const each = await Promise.all(tabs.map(steps));
    const all = each.flat();
    const isShared = all.length === 6 && all.every((step) => /^Counted/.test(step) && step === all[0]);
    return isShared && each.every(({ length }) => length > 0);
  });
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
  assert.deepEqual([clients, dropped, failures.filter((each) => each.round === round)], [5, 1, []]);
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
  await shows("#added", "has 4 of your own");
  await shows("#guess", "0");
});

test("a drawing shows its label, and a thumb can take it back", async () => {
  const labels = () => page.locator("#drawings button").allTextContents();
  for (const label of [7, 8, 9]) await button(`Add as ${label}`).click();
  assert.deepEqual(await labels(), [..."9870000"]);
  await checkLooks("drawings");
  await page.setViewportSize({ width: 360, height: 900 });
  for (const target of await page.locator("#mnist button").all()) {
    const { width, height } = await target.boundingBox();
    assert.ok(width >= 44 && height >= 44, `${await target.textContent()} is ${width} by ${height}`);
  }
  await button("Undo").click();
  await button("Remove the drawing labelled 7").click();
  assert.deepEqual(await labels(), [..."80000"]);
  await shows("#added", "has 5 of your own");
  await page.setViewportSize({ width: 1280, height: 900 });
});

test("a second tab joins in with other data, and the first goes on when it closes", async (t) => {
  const second = await context.newPage();
  t.after(() => second.close());
  await second.goto(demo.url);
  await shareRounds(page, second);
  const slices = (tab) => tab.locator("#clients canvas").evaluateAll((all) => all.map(({ title }) => title));
  assert.equal(new Set([...(await slices(page)), ...(await slices(second))]).size, 6);
  await second.close();
  await shareRounds(page);
});

test("Remove holds until Add", async () => {
  await button("Remove a client").click();
  await shows("#company", "limited this tab to 5");
  assert.equal(await page.locator("#clients tr").count(), 5);
  await button("Add a client").click();
  await shareRounds(page);
});

test("a round that fails after a dropout is not said to have survived", async () => {
  await page.evaluate(() => {
    const line = document.getElementById("dropout");
    const observer = new MutationObserver(() => {
      if (!line.textContent.includes("left round")) return;
      observer.disconnect();
      document.getElementById("stop").click();
    });
    observer.observe(line, { childList: true });
  });
  await button("Make a client drop out").click();
  await shows("#dropout", "did not see how it ended");
  assert.ok(await button("Make a client drop out").isDisabled());
  await button("Start").click();
  await shareRounds(page);
  assert.doesNotMatch(await page.locator("#dropout").textContent(), /survived/);
});

test("the page says that it is offline for as long as it is", async () => {
  await context.setOffline(true);
  await shows("#notice", /./);
  await context.setOffline(false);
  await page.locator("#notice:empty").waitFor({ state: "attached" });
  await shareRounds(page);
});

test("Stop stops every client, the trained model outlasts a switch of task, and Start resumes", async () => {
  await button("Stop").press("Space");
  await page.locator("#clients .step", { hasText: "Stopped" }).nth(5).waitFor();
  await until("the server has seen them go", async () => (await status("mnist")).joined === 0);
  await page.getByText("CSV file", { exact: true }).click();
  await shows("#scored", "test penguins right before any training");
  await shows("#sureness", "untrained");
  await page.getByText("Digits", { exact: true }).click();
  await shows("#scored", `after round ${(await status("mnist")).version}`);
  await accuracyPasses(80);
  await button("Start").press("Space");
  await commitsRound("mnist");
});

test("a bad CSV file is refused with its row and column, as text", async () => {
  await page.getByRole("radio", { name: "Digits" }).press("ArrowRight");
  const lines = sample.split("\n");
  await pickFile("<b>mine.csv", lines.with(3, "Adelie,Dream,<img src=x>,18,195,3250").join("\n"));
  await shows("#file-error", /Cannot use <b>mine\.csv: .*\b4\b.*bill_length_mm.*<img src=x>/);
  assert.equal(await page.locator("#file-error *, #clients tr").count(), 0);
});

test("the sample trains, and the form names a penguin's species", async () => {
  await button("Use the sample").press("Enter");
  // A sixth of the 273 penguins that are not kept to test on.
  await shows("#file-status", "penguins.csv has 46 rows");
  await accuracyPasses(85);
  await shows("#species", "Gentoo");
  // The first penguin of the Palmer data.
  const adelie = { "Bill length": "39.1", "Bill depth": "18.7", Flipper: "181", "Body mass": "3750" };
  for (const [label, value] of Object.entries(adelie)) await page.getByLabel(label).fill(value);
  await shows("#species", "Adelie");
  await checkLooks("csv");
  await page.getByLabel("Flipper").fill("");
  await shows("#sureness", "Give four measurements");
});

test("a file trains with all of its rows, whatever its quotes, title and dialect", async () => {
  const [header, ...rows] = sample.trim().split("\n");
  const tagged = rows.map((row, i) => `${row},${i === 2 || i === 40 ? 'tag 2" wide' : "none"}`);
  const first = (count) => [header, ...rows.slice(0, count)].join("\r\n");
  const saved = first(43).replaceAll(",", ";").replaceAll(".", ",").replaceAll("_", " ");
  for (const [name, count, text] of [
    ["title.csv", 44, `Penguins by flipper_length_mm\n${first(44)}`],
    ["quotes.csv", 46, [`${header},note`, ...tagged].join("\n")],
    ["saved.csv", 43, `\ufeffPenguins;;;;;\r\n${saved}`],
  ]) {
    await pickFile(name, text);
    await shows("#file-status", `${name} has ${count} rows`);
    // The stand-ins hold 227.
    const isCounted = async () => (await status("penguins")).history.at(-1).examples === 227 + count;
    await until(`a round has all of ${name}`, isCounted, 250);
  }
});

test("a file that is longer than a round is counted whole", async () => {
  const [header, ...rows] = sample.trim().split("\n");
  await pickFile("long.csv", [header, ...Array(10).fill(rows).flat()].join("\n"));
  await shows("#file-status", "long.csv has 460 rows. Each round draws 160 of them.");
});

test("another profile shares the rounds, and goes on alone when the first stops", async (t) => {
  const other = await openProfile(t);
  await other.getByText("CSV file", { exact: true }).click();
  await other.getByRole("button", { name: "Use the sample" }).click();
  await shows("#clients .data", "46 rows", other);
  await shareRounds(page, other);
  await button("Stop").click();
  await shareRounds(other);
  // Each now has about a round's worth of clients.
  await button("Start").click();
  await shareRounds(page, other);
});

test("a task that is paused or has ended says so, and offers no work", async () => {
  await shareRounds(page);
  await admin("pause", "penguins");
  await shows("#notice", "paused");
  await shows("#clients .step", "Task paused");
  const rounds = (await status("penguins")).round + 1;
  await admin("update", "penguins", "--set", `rounds=${rounds}`);
  await admin("resume", "penguins");
  await shows("#notice", `ended after ${rounds} rounds`);
  await shows("#clients .step", "Task ended");
  assert.equal(await page.locator("button:enabled:visible").count(), 0);
  await checkLooks("ended");
});

test("an open tab goes on when the demo is started again", async () => {
  await demo.stop();
  await shows("#notice", "out of reach");
  demo = await startDemo(Number(new URL(demo.url).port));
  await shareRounds(page);
  assert.ok((await status("penguins")).round > 0);
});

test("visitors come and go one at a time, and their noised batch improves the model", async () => {
  await page.getByRole("link", { name: "One at a time" }).click();
  await shows("#scored", "before any training");
  assert.ok(parseFloat(await page.locator("#accuracy").textContent()) < 20);
  await page.locator("#batch .stored").nth(20).waitFor();
  const steps = await page.locator("#visitors span").allTextContents();
  assert.deepEqual(steps.slice(1), Array(3).fill("Uploaded and gone"));
  await shows("#released", "released batch");
  await accuracyPasses(40);
  await checkLooks("visitors");
  await button("Stop").click();

  const { history, task, privacy } = await status("visitors");
  assert.ok(history[0].clients >= 100 && history[0].rejected === 0);
  assert.deepEqual([task.privacy.mechanism, Math.round(privacy.epsilon), privacy.delta], ["helper", 8, 1e-6]);
  const databases = await page.evaluate(() => indexedDB.databases());
  assert.ok(databases.length < 20, "each visitor's cache goes with it");
});

test("nothing went wrong meanwhile", async () => {
  assert.deepEqual([errors, await page.locator("#notice").textContent()], [[], ""]);
});
