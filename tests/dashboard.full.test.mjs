/** The dashboard in Chromium, against a real server. `SCREENSHOTS=FOLDER` saves pictures of it. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { after, afterEach, before, beforeEach, test } from "node:test";

import { sql } from "../tools/services.mjs";
import { launch } from "./support/browser.mjs";
import { run } from "./support/operator.mjs";
import { until } from "./support/server.mjs";
import { ADMIN_TOKEN, newSite, newStorage } from "./support/site.mjs";

const MARKUP = `<img src=x onerror="alert(1)"></h3>&amp;'`;
const PRIVACY = "[privacy]\nclip_norm = 1.0\nnoise_multiplier = 2.0\ndelta = 1e-6\nmax_participations = 20\n";

const cleanups = [];
let browser, site, server, database, page, requests, errors;

before(async () => {
  const scope = { after: (cleanup) => cleanups.push(cleanup) };
  const storage = await newStorage();
  [browser, site, database] = [await launch({ webgpu: false }), await newSite(scope), storage.database];
  const tasks = [site.taskFile("plantés", '[test]\ndata = "page/sample.csv"'), site.taskFile("long")];
  server = await site.serve([...tasks, site.taskFile("private", PRIVACY), ...storage.flags]);
  await Promise.all([server.train("plantés", 4), server.train("long", 1), server.train("private", 2)]);
});
after(() => Promise.all([browser?.close(), ...cleanups.map((cleanup) => cleanup())]));

beforeEach(async () => {
  page = await browser.newPage({ viewport: { width: 1280, height: 900 }, locale: "en-US", hasTouch: true });
  [requests, errors] = [[], []];
  page.on("request", (request) => requests.push(request.url()));
  page.on("pageerror", (error) => errors.push(error.message));
  // Chromium logs what the Content-Security-Policy blocks, and also each refused request.
  page.on("console", (line) => /^Failed to load resource/.test(line.text()) || errors.push(line.text()));
});
afterEach(async () => {
  await page.close();
  assert.deepEqual(errors, []);
  for (const url of requests) assert.ok(url.startsWith(server.url) && !url.includes("site"), url);
});

async function signIn(task, token = ADMIN_TOKEN) {
  await page.goto(`${server.url}/dashboard${task ? `#task=${task}` : ""}`);
  await page.getByLabel("Admin token").fill(token);
  await page.keyboard.press("Enter");
}

const text = async (locator) => (await locator.innerText()).replace(/\s+/g, " ");
const shows = (selector, pattern) =>
  until(`${selector} has ${pattern}`, async () => pattern.test(await text(page.locator(selector))));
const chart = (name) => page.getByRole("slider", { name, exact: true });
const reading = (name) => chart(name).getAttribute("aria-valuetext");
const shown = (number) => number.toLocaleString("en-US", { maximumSignificantDigits: 4 });

/** Waits for so many refreshes of a task's page to begin. */
async function polls(count) {
  while (count--) await page.waitForResponse(/tasks\/[^/]+\?/);
}

/** Also checks that the page fits each width. */
async function screenshots(name) {
  for (const [width, colorScheme] of [
    [360, "dark"],
    [1280, "light"],
  ]) {
    await page.setViewportSize({ width, height: 900 });
    await page.emulateMedia({ colorScheme });
    // The charts follow a new width a frame later.
    const fits = (width) => document.documentElement.scrollWidth === width;
    await until(`the page fits ${width} pixels`, () => page.evaluate(fits, width));
    const folder = process.env.SCREENSHOTS;
    if (folder)
      await page.screenshot({ path: join(folder, `dashboard-${name}-${width}.png`), fullPage: true });
  }
}

test("nothing is shown without the admin token, and signing out forgets it", async () => {
  const [{ token }] = await site.run(["token", "a client"]);
  await signIn(undefined, token);
  await shows("#problem", /admin token is missing or wrong/);
  assert.doesNotMatch(await page.content(), /plantés/);
  await screenshots("sign-in");

  await signIn();
  await shows("#tasks", /plantés running 4 /);
  await shows("#nodes", new RegExp(`up ${server.url} .* long, plantés, private`));
  await screenshots("overview");
  await page.reload();
  await page.getByRole("button", { name: "Sign out" }).click();
  await page.getByLabel("Admin token").waitFor();
  assert.doesNotMatch(await page.content(), /plantés/);
  assert.equal(await page.evaluate(() => sessionStorage.length + localStorage.length), 0);
});

test("by keyboard alone: a task's curves read as its records do, and it pauses and resumes", async () => {
  await signIn();
  await shows("#tasks", /plantés/);
  const tabTo = async (locator) => {
    for (let presses = 0; presses < 20; presses++) {
      if (await locator.evaluate((element) => element === document.activeElement)) return;
      await page.keyboard.press("Tab");
    }
    assert.fail(`Tab never reaches ${locator}`);
  };
  await tabTo(page.getByRole("link", { name: "plantés" }));
  await page.keyboard.press("Enter");
  await tabTo(page.getByRole("button", { name: "Pause" }));
  for (const [state, label] of [
    ["paused", /^Resume$/],
    ["running", /^Pause$/],
  ]) {
    await page.keyboard.press("Enter");
    await shows("#pause", label);
    await shows("#state", new RegExp(state));
    assert.equal((await server.show("plantés")).state, state);
  }

  await tabTo(chart("Loss"));
  await page.keyboard.press("Home");
  assert.match(await reading("Loss"), /^round 0: training –, test set \d/);
  for (const { round, loss, test_loss } of (await server.show("plantés")).history) {
    await page.keyboard.press("ArrowRight");
    assert.equal(
      await reading("Loss"),
      `round ${round}: training ${shown(loss)}, test set ${shown(test_loss)}`,
    );
  }
  assert.match(await reading("Clients and dropouts"), /counted 3, left at train 0, left at share 0/);
  assert.match(await reading("Time by phase"), /gather \d.*share.*upload.*unmask.*recover.*commit/);
});

test("a chart draws every point, answers the pointer, and follows the width and the colour scheme", async () => {
  await signIn();
  await shows("#tasks", /plantés/);
  assert.ok(!requests.some((url) => url.includes("plotly")), "the list of tasks needs no chart library");
  // The first try fails, as on a bad network.
  await page.route(/plotly\.js$/, (route) => route.abort());
  await page.getByRole("link", { name: "plantés" }).click();
  const dots = chart("Loss").locator(".trace").first().locator(".point");
  await dots.first().waitFor();
  const { history } = await server.show("plantés");
  const centres = () =>
    dots.evaluateAll((all) =>
      all
        .map((dot) => dot.getBoundingClientRect())
        .map((box) => [box.x + box.width / 2, box.y + box.height / 2]),
    );
  const places = await centres();
  assert.equal(places.length, history.length);
  const share = (values, i) => (values[i] - values[0]) / (values.at(-1) - values[0]);
  for (const [i, { round, loss }] of history.entries()) {
    const [drawn, recorded] = [places.map(([, y]) => y), history.map(({ loss }) => loss)];
    assert.ok(Math.abs(share(drawn, i) - share(recorded, i)) < 0.02, `round ${round} is misplaced`);
    await page.mouse.move(...places[i]);
    await until(`it reads round ${round}`, async () =>
      (await reading("Loss")).startsWith(`round ${round}: training ${shown(loss)},`),
    );
  }
  await page.mouse.move(0, 0);
  assert.match(await reading("Loss"), /^latest/);

  const fill = () => dots.first().evaluate((dot) => getComputedStyle(dot).fill);
  const light = await fill();
  await page.emulateMedia({ colorScheme: "dark" });
  await until("it is dark", async () => (await fill()) !== light);
  await page.setViewportSize({ width: 360, height: 900 });
  await until("it fits a phone", async () => (await centres()).every(([x]) => x < 360));
  await chart("Loss").scrollIntoViewIfNeeded();
  await page.touchscreen.tap(...(await centres())[1]);
  await until("a tap reads its round", async () => (await reading("Loss")).startsWith("round 2:"));
});

test("the chart library comes compressed, and a browser that has it is not sent it again", async () => {
  const url = `${server.url}/dashboard/plotly.js`;
  const first = await fetch(url);
  assert.match(await first.text(), /plotly\.js v\d/);
  assert.equal(first.headers.get("content-encoding"), "gzip");
  assert.equal((await fetch(url, { headers: { "if-none-match": first.headers.get("etag") } })).status, 304);
});

test("it follows a round as clients join, and a trainer's text stays text", async () => {
  await signIn("plantés");
  const early = ["ann", "bob"].map((name) => server.client("plantés", name, 1));
  await shows("#live", /Round 5 .* Joined 2 of 3/);
  await Promise.all([...early, server.client("plantés", "cy", 1)]);
  await shows("#summary", /Rounds 5 /);

  const file = await server.pull("plantés", 2);
  await server.admin(
    "model",
    "push",
    "plantés",
    file,
    "--metric",
    "<b>f1</b>=0.25",
    "--metric",
    "__proto__=7",
  );
  const cause = MARKUP.replaceAll("'", "''");
  await sql(
    database,
    `INSERT INTO failures (id, task, kind, time, run, round, cause)
     VALUES ('planted', 'plantés', 'train', '2999-01-01T00:00:00.000Z', 1, 6, '${cause}')`,
  );
  assert.equal(await reading("Trainer: <b>f1</b>"), "latest: <b>f1</b> 0.25");
  assert.equal(await reading("Trainer: __proto__"), "latest: __proto__ 7");
  await until("the push is scored", async () => /after a push \d/.test(await reading("Loss")));
  await shows("#failures", /Latest failures/);
  assert.ok((await text(page.locator("#failures"))).includes(MARKUP));
  assert.equal(await page.locator("main img, h3 b").count(), 0);
  await assert.rejects(
    page.evaluate(() => (document.body.innerHTML = "<p>")),
    /TrustedHTML/,
  );
  errors = errors.filter((error) => !/TrustedHTML/.test(error));
  await screenshots("task");

  await page.goto(`${server.url}/dashboard/#${new URLSearchParams({ task: MARKUP })}`);
  await shows("#problem", /no task named "<img src=x/);
});

test("every push keeps its points, and the lists have the score of the latest", async () => {
  const before = (await server.versions("plantés")).length;
  for (const [version, mark] of [
    [4, 1],
    [0, 2],
  ])
    await server.admin(
      "model",
      "push",
      "plantés",
      await server.pull("plantés", version),
      "--metric",
      `mark=${mark}`,
    );
  await until("they are scored", async () => (await server.versions("plantés")).at(-1).test_loss);
  const versions = await server.versions("plantés");
  const pushed = versions.slice(before);
  // The last push is the untrained model.
  const accuracy = 100 * versions[0].test_accuracy;
  assert.notEqual(versions[0].test_accuracy, (await server.show("plantés")).last.test_accuracy);
  await signIn();
  await shows(
    "#tasks",
    new RegExp(`plantés running .* ${Number(accuracy.toFixed(1))}% ${pushed[1].version} `),
  );
  const list = await run(["task", "list", "--server", server.url], { COVEY_ADMIN_TOKEN: ADMIN_TOKEN });
  assert.match(list, new RegExp(`plantés .* ${accuracy.toFixed(1)}%$`, "m"));

  await page.getByRole("link", { name: "plantés" }).click();
  for (const [title, expected] of [
    ["Loss", ({ test_loss }) => `after a push ${shown(test_loss)}`],
    ["Trainer: mark", ({ metrics }) => `mark ${metrics.mark}`],
  ]) {
    await chart(title).press("End");
    for (const each of pushed.toReversed()) {
      const spoken = await reading(title);
      assert.ok(spoken.startsWith(`version ${each.version}, after round ${each.round}: `), spoken);
      assert.ok(spoken.endsWith(expected(each)), spoken);
      await page.keyboard.press("ArrowLeft");
    }
  }
  await screenshots("pushes");
});

test("it shows the privacy spent, and no figure that privacy hides", async () => {
  await signIn("private");
  const { epsilon, max_epsilon } = (await server.show("private")).privacy;
  await shows("#privacy", new RegExp(`${shown(epsilon)} of ${shown(max_epsilon)} .* Participations 2 of 20`));
  assert.equal(await reading("Privacy spent"), `latest: ε ${shown(epsilon)}`);
  assert.equal(await chart("Loss").count(), 0);
  // Clients and dropouts are counted. Who diverged, outliers, examples, loss and accuracy are not.
  await shows("#rounds", / 3 0 – – – – – /);
  await screenshots("private");
});

test("5,000 rounds make a small drawing and small polls, and a restart clears them", async () => {
  await server.admin("task", "pause", "long");
  await sql(
    database,
    `INSERT INTO versions SELECT (jsonb_populate_record(v, jsonb_build_object('version', n, 'round', n, 'record',
       (record::jsonb || jsonb_build_object('version', n, 'round', n, 'loss', 5001 - n))::text))).*
     FROM versions v, generate_series(2, 5000) n WHERE task = 'long' AND version = 1`,
  );
  await signIn("long");
  await shows("#summary", /Rounds 5,000 /);
  await chart("Loss").press("PageDown");
  const [first, last, mean] = (await reading("Loss"))
    .replaceAll(",", "")
    .match(/[\d.]+/g)
    .map(Number);
  assert.ok(last > first);
  assert.equal(mean, 5001 - (first + last) / 2);
  await chart("Time by phase").locator(".point").first().waitFor({ state: "attached" });
  // Every round has the same accuracy.
  assert.equal(
    await chart("Accuracy")
      .locator(".js-line")
      .evaluate((line) => line.getBBox().height),
    0,
  );
  assert.ok((await page.locator("#charts").innerHTML()).length < 150_000);
  const poll = await page.waitForResponse(/tasks\/long\?/);
  assert.deepEqual((await poll.json()).history, []);
  await screenshots("long");

  await page.getByLabel("Rounds to show").selectOption("Last 50");
  await until("it narrows", async () => (await chart("Loss").getAttribute("aria-valuemin")) === "4951");
  await server.admin("task", "restart", "long");
  await shows("#summary", /Run 2 Rounds 0 /);
  assert.equal(await page.getByRole("slider").count(), 0);
});

test("it says when the aggregator is out of reach, and recovers", async () => {
  await signIn("private");
  await shows("#summary", /Rounds 2 /);
  await page.context().setOffline(true);
  await shows("#problem", /No news from the aggregator/);
  await page.context().setOffline(false);
  await shows("#problem", /^$/);
});

test("a double click or a held key pauses once, however soon the reply comes", async (t) => {
  t.after(() => server.admin("task", "resume", "private"));
  await signIn("private");
  const button = page.locator("#pause");
  await button.hover();
  for (const [label, press, again, release] of [
    [
      /^Resume$/,
      () => button.click(),
      () => page.mouse.down({ clickCount: 2 }),
      () => page.mouse.up({ clickCount: 2 }),
    ],
    [
      /^Pause$/,
      () => page.keyboard.down("Enter"),
      () => page.keyboard.down("Enter"),
      () => page.keyboard.up("Enter"),
    ],
  ]) {
    await press();
    await shows("#pause", label);
    await again();
    await release();
    await polls(2);
    assert.match(await text(button), label);
  }
  assert.deepEqual(requests.join(" ").match(/pause(?= )|resume/g), ["pause", "resume"]);
});

test("a pause that is slow says so, and one that fails says so until the task is paused", async (t) => {
  t.after(() => server.admin("task", "resume", "private"));
  const held = [];
  await page.route(/\/pause$/, (route) => void held.push(route));
  await signIn("private");
  await page.getByRole("button", { name: "Pause" }).press("Enter");
  await page.keyboard.press("Enter");
  await polls(2);
  assert.deepEqual([await text(page.locator("#pause")), held.length], ["Pausing…", 1]);

  await held[0].fulfill({ status: 503, json: { code: "unavailable", message: "the database is away" } });
  await polls(3);
  assert.equal(await text(page.locator("#failed")), "The request to pause failed: the database is away.");
  assert.equal(await text(page.locator("#pause")), "Pause");
  await screenshots("failed");
  await server.admin("task", "pause", "private");
  await shows("#failed", /^$/);
});

test("it says that it waits for an aggregator that hangs", async (t) => {
  await signIn("private");
  await shows("#summary", /Rounds 2 /);
  t.after(() => process.kill(server.pid, "SIGCONT"));
  process.kill(server.pid, "SIGSTOP");
  await shows("#waiting", /^Waiting for the aggregator… What you see is from \d/);
  process.kill(server.pid, "SIGCONT");
  await shows("#waiting", /^$/);
});

test("the server's own address says what it is, and leads to the dashboard", async () => {
  assert.equal((await page.goto(server.url)).status(), 200);
  await shows("h1", /This is a Covey aggregator/);
  await screenshots("home");
  await page.getByRole("link", { name: "dashboard" }).click();
  await page.getByLabel("Admin token").waitFor();
});
