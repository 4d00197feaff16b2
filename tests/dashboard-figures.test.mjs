/** The dashboard and `covey task show` give each figure the digits that it has, and show faults in storage. */

import assert from "node:assert/strict";
import { truncateSync } from "node:fs";
import { join } from "node:path";
import { after } from "node:test";

import { connect } from "@covey/sdk";

import { fileOf, replace, stop } from "./support/blobs.mjs";
import { launch } from "./support/browser.mjs";
import * as operator from "./support/operator.mjs";
import { serveTask, until } from "./support/server.mjs";
import * as sites from "./support/site.mjs";
import { field, reportAll, serveStatistics } from "./support/statistics.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { DENSE, THREE, examples, train } from "./support/updates.mjs";

const browser = await launch({ webgpu: false });
after(() => browser.close());

async function open(t, url, token) {
  const page = await browser.newPage({ viewport: { width: 360, height: 800 }, locale: "en-US" });
  t.after(() => page.close());
  await page.goto(`${url}/dashboard#task=t`);
  await page.getByLabel("Admin token").fill(token);
  await page.keyboard.press("Enter");
  await page.locator("#task").waitFor();
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
  const folder = process.env.SCREENSHOTS;
  if (folder) await page.screenshot({ path: join(folder, `${t.name.slice(0, 20)}.png`), fullPage: true });
  return page;
}

/** The cells of each row of a table. */
const rowsOf = (page, name) =>
  page
    .getByRole("group", { name, exact: true })
    .locator("tbody tr")
    .evaluateAll((rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent)));

/** The cells that are filled, in the first line of `text` that begins with `name`. */
const lineOf = (text, name) =>
  text
    .split("\n")
    .map((line) => line.trim().split(/ {2,}/))
    .find(([first]) => first === name)
    .slice(1)
    .filter((cell) => cell !== "-");

test("exact statistics have all their digits, and approximate ones no others", async (t) => {
  const integers = { type: "integer", range: [1, 1000] };
  const server = await serveStatistics(
    t,
    '[statistics]\nmissing = "skip"\n[statistics.keys]\nshop = ["all", "All keys"]' +
      field("price", { range: [0, 2e6], operators: ["sum"], by: "shop" }) +
      field("small", { ...integers, operators: ["product"] }) +
      field("large", { ...integers, operators: ["product"] }) +
      field("median", { column: "price", range: [0, 2e6], operators: ["quantiles"], quantiles: [0.5] }) +
      "\n[round]\nclients = 3",
  );
  await reportAll(server.url, [
    [{ shop: "all", price: 1_234_567.89, small: 991 }],
    [{ shop: "all", price: 695_326.42, small: 997 }],
    [{ shop: "All keys", price: 1e6, small: 983 }, ...Array(5).fill({ large: 997 })],
  ]);
  const page = await open(t, server.url, operator.ADMIN_TOKEN);
  assert.deepEqual(await rowsOf(page, "price"), [
    ["All keys", "3", "2,929,894.31"],
    ["“All keys”", "1", "1,000,000"],
    ["“all”", "2", "1,929,894.31"],
  ]);
  // 991 × 997 × 983 is 971,230,541.
  const [[small], [large], [median]] = await Promise.all(
    ["small", "large", "median"].map((name) => rowsOf(page, name)),
  );
  assert.deepEqual([small[2], median[2]], ["971,230,541", "1,010,000 ± 20,000"]);
  assert.match(large[2], /,000 ± 5,000$/);
  const product = large[2].replaceAll(",", "");
  assert.ok(Math.abs(parseInt(product) - 997 ** 5) <= 5000, product);

  const shown = await server.admin("task", "show", "t");
  assert.deepEqual(
    ["price", "small", "large", "median"].map((name) => lineOf(shown, name).at(-1)),
    ["2929894.31", "971230541", product, "0.5: 1010000 ± 20000"],
  );
});

test("a histogram's bars are as high as its counts, and outlast a refresh", async (t) => {
  const x = field("x", { range: [0, 4], bins: 4, operators: ["histogram"] });
  const server = await serveStatistics(t, `[statistics]${x}[round]\nclients = 3`);
  const clients = [
    [0.5, 1.5, 1.5],
    [1.5, 1.5],
    [3.5, 3.5],
  ];
  await reportAll(
    server.url,
    clients.map((values) => values.map((x) => ({ x }))),
  );
  const page = await open(t, server.url, operator.ADMIN_TOKEN);
  const bars = page.getByRole("img", { name: "A histogram whose highest bar is 4" }).locator(".point");
  await page.getByRole("img", { name: "A histogram" }).scrollIntoViewIfNeeded();
  await bars.first().waitFor();
  for (let polls = 0; polls < 2; polls++) await page.waitForResponse(/tasks\/t\?/);
  const heights = await bars.evaluateAll((all) => all.map((bar) => bar.getBBox().height));
  assert.deepEqual(
    heights.map((height) => Math.round((4 * height) / heights[1])),
    [1, 4, 0, 2],
  );
});

test("noised statistics state the deviation that they have, and are rounded to it", async (t) => {
  // Each element is another draw of the noise on the same values.
  const [length, values] = [400, Array.from({ length: 300 }, (_, i) => 20.05 + i / 5)];
  const operators = ["sum", "mean", "variance", "product", "quantiles"];
  const server = await serveStatistics(
    t,
    "[statistics]\nmax_records = 100\n[privacy]\nnoise_multiplier = 0.0006\nmax_participations = 1" +
      field("x", { range: [10, 110], length, bins: 100, operators, quantiles: [0.5] }) +
      "\n[round]\nclients = 3",
  );
  const records = values.map((value) => ({ x: Array(length).fill(value) }));
  await reportAll(
    server.url,
    [0, 1, 2].map((client) => records.slice(100 * client, 100 * (client + 1))),
  );
  const { elements } = (await server.latest()).fields.x;
  const total = (terms) => terms.reduce((sum, term) => sum + term);
  const rootMeanSquare = (terms) => Math.sqrt(total(terms.map((term) => term ** 2)) / terms.length);
  const truth = {
    count: 300,
    sum: total(values),
    mean: total(values) / 300,
    variance: (300 ** 2 - 1) / 12 / 25,
    logarithm: total(values.map(Math.log)),
  };
  for (const [name, value] of Object.entries(truth)) {
    const ratio = rootMeanSquare(elements.map((each) => (each[name] - value) / each.errors[name]));
    assert.ok(ratio > 0.75 && ratio < 1.3, `the ${name} deviates by ${ratio} of its stated error`);
  }
  const missed = rootMeanSquare(elements.map(({ quantiles }) => quantiles[0.5] - values[149]));
  const stated = rootMeanSquare(elements.map(({ errors }) => errors[0.5]));
  assert.ok(stated > 0.6 * missed && stated < 1.6 * missed, `medians miss by ${missed}, and state ${stated}`);

  const [[, ...cells]] = await rowsOf(await open(t, server.url, operator.ADMIN_TOKEN), "x");
  const [{ quantiles, errors }] = elements;
  const [median, error] = cells.at(-1).split(" ± ").map(Number);
  // The error is at least a bin's width, which is 1.
  const unit = 10 ** Math.floor(Math.log10(errors[0.5]));
  for (const [shown, exact] of [
    [median, quantiles[0.5]],
    [error, errors[0.5]],
  ])
    assert.ok(shown % unit === 0 && Math.abs(shown - exact) <= unit / 2, `${shown} for ${exact}`);
  const shown = await server.admin("task", "show", "t");
  assert.equal(lineOf(shown, "x[0]").at(-1), `0.5: ${cells.at(-1)}`);
  assert.match(shown, /± gives the noise's standard deviation/);
});

test("an AUC is one number, or a range that is said to come from the bins", async (t) => {
  for (const [scale, pattern] of [
    // Large inputs set the scores of an untrained model apart.
    [30, /^0\.\d{4}$/],
    // Scores that share a bin could be in any order.
    [0, /^0\.0000 to 1\.0000$/],
  ]) {
    const server = await serveTask(t, DENSE, `${THREE}\n[evaluate]\nbins = 1000`);
    const evaluate = async (seed) => {
      const client = await connect(server.url);
      const { x, y } = examples(2, seed);
      await client.evaluate("t", { x: x.map((value) => scale * value), y }).finally(() => client.close());
    };
    await Promise.all([1, 2, 3].map(evaluate));
    const { stdout } = await server.admin("task", "show", "t");
    assert.match(lineOf(stdout, "0").at(-1), pattern);
    assert.equal(/counted in bins/.test(stdout), scale === 0);
    const [row] = await rowsOf(await open(t, server.url, "test token"), "Evaluated by clients");
    assert.match(row.at(-1), scale === 0 ? /^0 to 1$/ : /^[\d.]+$/);
  }
});

fullTest(
  "an evaluation with noise has its errors, and a figure that the noise swamps is unknown",
  async (t) => {
    const noise = '[privacy]\nmechanism = "central"\nnoise_multiplier = 0.005';
    const server = await serveTask(t, DENSE, `${THREE}\n${noise}\n[evaluate]\nloss_range = [0, 0.5]`);
    const evaluate = async (seed) => {
      const client = await connect(server.url);
      await client.evaluate("t", examples(20, seed)).finally(() => client.close());
    };
    await Promise.all([1, 2, 3].map(evaluate));
    const { stdout } = await server.admin("task", "show", "t");
    const page = await open(t, server.url, "test token");
    const [row] = await rowsOf(page, "Evaluated by clients");
    assert.deepEqual(row.slice(1, 5), lineOf(stdout, "0"));
    // The count has 1 ⁄ 4.25 of the squared norm, and the accuracy is sent as its distance from a half.
    const [{ accuracy, standard_errors }] = (await server.status()).evaluations;
    const error = (0.005 * Math.sqrt(4.25) * Math.hypot(0.5, accuracy - 0.5)) / 3;
    assert.ok(
      Math.abs(standard_errors.accuracy / error - 1) < 0.04,
      `${standard_errors.accuracy} for ${error}`,
    );
    assert.equal(row[4], `${Math.round(1000 * accuracy) / 10} ± 0.2%`);
    const legend = page.locator(".chart", { hasText: "Accuracy" }).locator(".legend b");
    assert.equal(await legend.innerText(), row[4]);
    // An untrained model's loss is near the logarithm of 3.
    for (const text of [stdout, await page.locator("#evaluations").innerText()])
      assert.match(text, /the loss of [\d.]+ ± 0\.\d% of the examples was clipped/);

    await server.admin("model", "push", "t", DENSE);
    await server.admin("task", "update", "t", "--set", "privacy.noise_multiplier=20");
    await Promise.all([1, 2, 3].map(evaluate));
    await page.getByRole("cell", { name: "unknown" }).first().waitFor();
    const [swamped] = await rowsOf(page, "Evaluated by clients");
    assert.deepEqual(swamped.slice(3, 5), ["unknown", "unknown"]);
    assert.deepEqual(
      lineOf((await server.admin("task", "show", "t")).stdout, "1").slice(2),
      swamped.slice(3, 5),
    );
    assert.equal(await legend.innerText(), row[4]);
  },
);

fullTest("a task with a helper shows its batch and its helper, and nothing of cohorts", async (t) => {
  const server = await serveTask(t, DENSE, `${THREE}\n[helper]`);
  for (const seed of [1, 2, 3]) await train(server.url, examples(20, seed));
  await until("the round commits", async () => (await server.status()).round === 1);
  await train(server.url, examples(20, 4));
  await until("the next batch has a report", async () => (await server.status()).batch.reports === 1);
  const page = await open(t, server.url, "test token");
  const live = await page.getByRole("region", { name: "The open round" }).innerText();
  assert.match(live, /^Round 2\s+Reports\s+1\s+of 3\s+Helper\s+ready\s+embedded\s+It closes with 3 reports/);
  const [round] = await rowsOf(page, "Latest rounds");
  const titles = await page
    .getByRole("group", { name: "Latest rounds" })
    .locator("thead th")
    .allTextContents();
  assert.deepEqual(
    [titles.slice(3, 5), round.slice(3, 5)],
    [
      ["Clients", "Rejected"],
      ["3", "0"],
    ],
  );
  assert.doesNotMatch(
    await page.locator("#task").innerText(),
    /cohort|drop|queued|seal|left at|unmask|share/i,
  );
});

test("it shows damaged blobs, and a database that is older than its blobs", async (t) => {
  const site = await sites.newSite(t);
  const first = await site.serve([site.taskFile("t")]);
  await stop(first);
  replace(site.path("older"), site.path("covey-data"));
  const second = await site.serve([]);
  await second.train("t", 1);
  await stop(second);
  replace(site.path("older/blobs"), site.path("covey-data/blobs"));
  replace(site.path("covey-data"), site.path("older"));
  truncateSync(fileOf(site, "t", 0, "weights"), 5);

  const server = await site.serve([]);
  await until("the damage is found", async () => (await server.show("t")).damage.length);
  const { damage, mismatch } = await server.show("t");
  const page = await open(t, server.url, sites.ADMIN_TOKEN);
  const shown = await page.getByRole("region", { name: "Faults in storage" }).innerText();
  for (const sentence of [mismatch, ...damage]) assert.ok(sentence && shown.includes(sentence), sentence);
});
