/** Runs each of examples/ as its README says, and checks that it learns. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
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

async function serve(t, name, ...args) {
  const folder = join(scratch, `${name}-data`);
  const flags = ["--listen", "127.0.0.1:0", "--data-dir", folder, ...args];
  const server = await startAggregator([example(name, "task.toml"), ...flags]);
  t.after(server.kill);
  return server.url;
}

async function openTabs(t, name, count) {
  const cacheDir = join(scratch, `${name}-vite`);
  const server = { host: "127.0.0.1", port: 0, watch: null };
  const site = await (
    await createServer({ root: example(name), cacheDir, server, logLevel: "error" })
  ).listen();
  const { origin } = new URL(site.resolvedUrls.local[0]);
  // Vite reads this when it serves a module, and the aggregator had to know the origin first.
  site.config.env.VITE_COVEY_URL = await serve(t, name, "--allow-origin", origin);
  const context = await browser.newContext();
  context.setDefaultTimeout(60_000);
  t.after(() => context.close().then(() => site.close()));
  const open = async () => {
    const page = await context.newPage();
    await page.goto(origin);
    return page;
  };
  return Promise.all(Array.from({ length: count }, open));
}

const outcome = (page) => page.getByText(/Took part|Error/).textContent();

test("visitors teach the next word", async (t) => {
  const tabs = await openTabs(t, "next-word", 5);
  const suggestions = () => tabs[0].locator("#words:not(:empty)").textContent();
  assert.doesNotMatch(await suggestions(), /^help/);
  // A visitor who came after the deadline would be left alone in the last round.
  for (const page of tabs) await page.locator("button:enabled").waitFor();
  await Promise.all(tabs.map((page) => page.getByRole("button").click()));
  for (const page of tabs) assert.match(await outcome(page), /Took part in 3 rounds/);
  assert.match(await suggestions(), /^help,/);
});

test("four organizations train on their own files, and wait for the last", async (t) => {
  await run(process.execPath, example("organizations", "samples.mjs"), scratch);
  writeFileSync(join(scratch, "bad.csv"), "age,days in hospital,ward,readmitted\n40,3,canteen,no\n");
  const tabs = await openTabs(t, "organizations", 4);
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

test("the ranker learns to order offers", async (t) => {
  const printed = await run(process.execPath, example("ranker", "main.mjs"), await serve(t, "ranker"));
  const [before, trained] = printed.match(/\d+(?=%)/g).map(Number);
  assert.ok(before < 70 && trained > 80, printed);
});

test("an SVM on scaling from statistics is within 2 points of scikit-learn", async (t) => {
  const env = { COVEY_ADMIN_TOKEN: "the example's token" };
  const tasks = ["scaling.toml", "svm.toml"].map((name) => example("scaling", name));
  const flags = ["--listen", "127.0.0.1:0", "--data-dir", join(scratch, "scaling-data")];
  const server = await startAggregator([...tasks, ...flags], env);
  t.after(server.kill);
  const printed = execFileSync(process.execPath, [example("scaling", "main.mjs"), server.url], {
    env,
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
