/** Runs each of examples/ as its README says, and checks that it learns. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, mkdtempSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";

import { createServer } from "vite";

import { startAggregator } from "../tools/aggregator.mjs";
import { covey } from "../tools/build.mjs";
import { ensurePython } from "../tools/python.mjs";
import { root } from "../tools/run.mjs";
import { run as runIn, temporaryFolder } from "./support/app.mjs";
import { launch } from "./support/browser.mjs";

const NAMES = ["next-word", "organizations", "ranker"];
const scratch = temporaryFolder(after);
const browser = await launch({ webgpu: false });
after(() => browser.close());

const example = (...path) => join(root, "examples", ...path);
const run = (command, ...args) => runIn(scratch, command, args);

const ADMIN = { COVEY_ADMIN_TOKEN: "the example's token" };

async function serve(t, name, ...args) {
  const flags = ["--listen", "127.0.0.1:0", "--data-dir", mkdtempSync(join(scratch, name)), ...args];
  const server = await startAggregator([example(name, "task.toml"), ...flags], ADMIN);
  t.after(server.kill);
  return server.url;
}

/** Gives the tabs, and their aggregator's URL. */
async function openTabs(t, name, count) {
  const cacheDir = join(scratch, `${name}-vite`);
  const server = { host: "127.0.0.1", port: 0, watch: null };
  const site = await (
    await createServer({ root: example(name), cacheDir, server, logLevel: "error" })
  ).listen();
  const { origin } = new URL(site.resolvedUrls.local[0]);
  // Vite reads this when it serves a module, and the aggregator had to know the origin first.
  const url = await serve(t, name, "--allow-origin", origin);
  site.config.env.VITE_COVEY_URL = url;
  const context = await browser.newContext();
  context.setDefaultTimeout(60_000);
  t.after(() => context.close().then(() => site.close()));
  const open = async () => {
    const page = await context.newPage();
    await page.goto(origin);
    return page;
  };
  return { tabs: await Promise.all(Array.from({ length: count }, open)), url };
}

const outcome = (page) => page.getByText(/Took part|Error/).textContent();

test("visitors teach the next word", async (t) => {
  const { tabs } = await openTabs(t, "next-word", 5);
  const suggestions = () => tabs[0].locator("#words:not(:empty)").textContent();
  assert.doesNotMatch(await suggestions(), /^help/);
  await tabs[0].getByText("The model is untrained").waitFor();
  assert.equal(await tabs[0].locator("#unknown").textContent(), "");
  await tabs[0].getByLabel("Your messages").fill("thanks for your help\nsee you in Zürich, in the morning");
  await tabs[0].getByText(/knows 41 words, and cannot learn these: in, zürich$/).waitFor();
  // A visitor who came after the deadline would be left alone in the last round.
  for (const page of tabs) await page.locator("button:enabled").waitFor();
  await Promise.all(tabs.map((page) => page.getByRole("button").click()));
  for (const page of tabs) assert.match(await outcome(page), /Took part in 3 rounds/);
  assert.match(await suggestions(), /^help,/);
});

test("four organizations train on their own files, and wait for the last", async (t) => {
  await run(process.execPath, example("organizations", "samples.mjs"), scratch);
  writeFileSync(join(scratch, "bad.csv"), "age,days in hospital,ward,readmitted\n40,3,canteen,no\n");
  const { tabs } = await openTabs(t, "organizations", 4);
  const pick = (tab, name) => tabs[tab].getByLabel("Records").setInputFiles(join(scratch, `${name}.csv`));
  await Promise.all(["north", "east", "south", "bad"].map((name, tab) => pick(tab, name)));
  assert.match(await outcome(tabs[3]), /row 2, column "ward": "canteen"/);
  await tabs[0].getByText("3 of 4 hospitals are here").waitFor();

  await pick(3, "west");
  for (const page of tabs) await page.getByText("Took part in 10 rounds").waitFor();
  const risks = await tabs[0].getByRole("listitem").allTextContents();
  const [low, high] = risks.map((text) => Number(text.match(/(\d+)%/)[1]));
  assert.ok(low < 15 && high > 85, `${risks}`);
});

test("a hospital is told of a pause and of skipped rows, and is shown no untrained risks", async (t) => {
  const { tabs, url } = await openTabs(t, "organizations", 1);
  const [page] = tabs;
  const task = (verb) => runIn(scratch, covey, ["task", verb, "organizations", "--server", url], ADMIN);
  const rows = Array.from({ length: 300 }, (_, i) => `40,${i < 5 ? 3 : ""},surgery,no\n`);
  const buffer = Buffer.from(`age,days in hospital,ward,readmitted\n${rows.join("")}`);
  await task("pause");
  await page.getByLabel("Records").setInputFiles({ name: "gaps.csv", mimeType: "text/csv", buffer });
  await page.getByText("The task is paused").waitFor();
  await task("resume");
  await page.getByText("1 of 4 hospitals are here").waitFor();
  await page.getByText("Rows left out because they lack a value: 295").waitFor();

  // With Save-Data on, the call ends before any round.
  await page.addInitScript(() => Object.defineProperty(navigator.connection, "saveData", { value: true }));
  await page.reload();
  await page.getByLabel("Records").setInputFiles({ name: "gaps.csv", mimeType: "text/csv", buffer });
  assert.equal(await outcome(page), "Took part in 0 rounds. Training stopped (save-data).");
  await page.getByText("No round has trained the model").waitFor();
  assert.equal(await page.getByRole("listitem").count(), 0);
});

test("the starter's page says how to install the package that it lacks", async (t) => {
  const page = await browser.newPage();
  t.after(() => page.close());
  let isInstalled = false;
  await page.route("**/*", (route) => {
    const [, inPackage, file] = /^\/(node_modules\/@covey\/sdk\/)?(.*)/.exec(
      new URL(route.request().url()).pathname,
    );
    if (inPackage && !isInstalled) return route.fulfill({ status: 404 });
    return route.fulfill({ path: join(root, inPackage ? "" : "aggregator/starter/page", file) });
  });
  await page.goto("http://127.0.0.1/index.html");
  assert.match(await page.getByRole("alert").textContent(), /npm install --prefix page/);
  assert.ok(await page.getByRole("button", { name: "Train" }).isDisabled());

  isInstalled = true;
  await page.reload();
  await page.locator("button:enabled").waitFor();
  assert.equal(await page.getByRole("alert").count(), 0);
});

test("the ranker learns to order offers", async (t) => {
  const printed = await run(process.execPath, example("ranker", "main.mjs"), await serve(t, "ranker"));
  const [before, trained] = printed.match(/\d+(?=%)/g).map(Number);
  assert.ok(before < 70 && trained > 80, printed);
});

test("an SVM on scaling from statistics is within 2 points of scikit-learn", async (t) => {
  const tasks = ["scaling.toml", "svm.toml"].map((name) => example("scaling", name));
  const flags = ["--listen", "127.0.0.1:0", "--data-dir", join(scratch, "scaling-data")];
  const server = await startAggregator([...tasks, ...flags], ADMIN);
  t.after(server.kill);
  const printed = execFileSync(process.execPath, [example("scaling", "main.mjs"), server.url], {
    env: ADMIN,
    timeout: 120_000,
  });
  const figures = (pattern) => Array.from(String(printed).matchAll(pattern), ([, each]) => Number(each));
  const reference = JSON.parse(readFileSync(example("scaling", "reference.json")));
  for (const name of ["mean", "variance"]) {
    const found = figures(new RegExp(`${name} ([^,\\s]+)`, "g"));
    assert.ok(
      reference[name].every((value, i) => Math.abs(found[i] / value - 1) < 1e-8),
      `${printed}`,
    );
  }
  const [accuracy] = figures(/([\d.]+)%/g);
  t.diagnostic(`accuracy ${accuracy}%`);
  assert.ok(Math.abs(accuracy - 100 * reference.accuracy) <= 2, `${printed}`);
});

test("each export script writes the model that its task trains", async () => {
  ensurePython();
  const filter = (path) => !path.endsWith(".onnx");
  for (const name of NAMES) cpSync(example(name), join(scratch, name), { recursive: true, filter });
  // One process, because PyTorch takes seconds to import.
  const runAll = "import runpy, sys\nfor path in sys.argv[1:]: runpy.run_path(path, run_name='__main__')";
  await run("python", "-c", runAll, ...NAMES.map((name) => join(scratch, name, "export.py")));
  const check = async (folder) => JSON.parse(await run(covey, "check", "--json", join(folder, "task.toml")));
  for (const name of NAMES) {
    const [fresh, committed] = [await check(join(scratch, name)), await check(example(name))];
    assert.deepEqual([fresh.trained, fresh.warnings], [committed.trained, []]);
  }
  const { clients, min_survivors } = await check(example("organizations"));
  assert.deepEqual([clients, min_survivors], [4, 4]);
});
