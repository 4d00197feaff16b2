/** A task of statistics as it is run: windows, who counts, privacy, commands, storage and a real tab. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { connect } from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { ADMIN_TOKEN, SECRET, run, sign } from "./support/operator.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { newSite, newStorage } from "./support/site.mjs";
import { field, realTable, report, reportAll, serveStatistics } from "./support/statistics.mjs";
import { DENSE, examples } from "./support/updates.mjs";

const THREE = "\n[round]\nclients = 3\n";
/** Each client's value is a bit of its own, so a sum shows who is in it and how often. */
const BITS = field("bit_of", { type: "integer", range: [0, 1e9], operators: ["sum"] });
const bit = (client) => [{ bit_of: 10 ** client }];
const who = ({ fields }) => fields.bit_of.sum;
const TOKENS = ["--jwt-secret", SECRET];
const unread = () => assert.fail("the records were read");
const done = { counted: true, reason: "done", window: 0 };
const refused = (reason) => ({ counted: false, reason, window: 0 });

const asSubjects = (url, subjects) =>
  Promise.all(subjects.map(async (i) => report(url, bit(i), { token: await sign({ sub: `user ${i}` }) })));

test("a subject counts once a run, through a crash, a pause and lost replies", async (t) => {
  const server = await serveStatistics(t, `[statistics]\npublic = true${BITS}${THREE}`, TOKENS);
  const token = await sign({ sub: "user 0" });
  assert.deepEqual(await asSubjects(server.url, [0, 1, 2]), Array(3).fill(done));
  await server.crashAndRestart();
  assert.deepEqual(await report(server.url, unread, { token }), refused("already-reported"));
  await assert.rejects(report(server.url, unread), { code: "unauthorized" });

  await server.admin("task", "pause", "t");
  assert.deepEqual(await asSubjects(server.url, [3]), [refused("paused")]);
  await server.admin("task", "resume", "t");
  const seen = new Set();
  const lossy = await startProxy(t, server.url, ({ route, body }) => {
    const request = route + body.toString("hex");
    return !seen.has(request) && seen.add(request) && "lose-reply";
  });
  const results = await asSubjects(lossy, [3, 3, 4, 5]);
  assert.equal(results.filter(({ counted }) => counted).length, 3);

  const client = await connect(server.url, { token });
  t.after(() => client.close());
  const { statistics } = await client.status("t");
  assert.deepEqual(statistics, [await server.latest()]);
  assert.deepEqual([who(statistics[0]), statistics[0].clients], [111111, 6]);

  const change = ["t", "--set", "statistics.fields.bit_of.range=[0,1e10]"];
  await assert.rejects(server.admin("task", "update", ...change), /covey task restart/);
  await server.admin("task", "restart", ...change, "--set", "statistics.public=false");
  await asSubjects(server.url, [0, 1, 6]);
  const ofRun = async (run) =>
    who(JSON.parse(await server.admin("task", "results", "t", "--run", run, "--json")));
  assert.deepEqual([await ofRun("1"), await ofRun("2")], [111111, 1000011]);
  assert.equal((await client.status("t")).statistics, undefined);

  await server.admin("task", "delete", "t");
  await server.admin("task", "create", server.file("task.toml"));
  assert.equal(await server.admin("task", "results", "t"), "No cohort has reported.");
});

test("windows close on the clock, and those who wait move on to the next", async (t) => {
  const server = await serveStatistics(t, `[statistics]\nwindow = "2s"${BITS}\n[round]\nclients = 100`);
  const clients = await Promise.all([0, 1, 2].map(() => connect(server.url)));
  t.after(() => clients.forEach((client) => client.close()));
  let [moved, reads] = [false, 0];
  const early = clients[0].report("t", () => (reads++, bit(0)), {
    onProgress: ({ phase }) => (moved ||= phase === "missed"),
  });
  await until("its window has closed", () => moved);
  const first = await Promise.all([early, ...[1, 2].map((i) => clients[i].report("t", bit(i)))]);
  const second = await Promise.all(clients.map((client, i) => client.report("t", bit(i + 3))));
  const { windows } = await server.get("/statistics");
  assert.deepEqual([windows.map(who), reads], [[111, 111000], 1]);
  for (const [i, results] of [first, second].entries()) {
    const { window, start, end } = windows[i];
    assert.deepEqual(results, Array(3).fill({ ...done, window }));
    assert.deepEqual([start, end].map(Date.parse), [2000 * window, 2000 * (window + 1)]);
  }
  const later = await server.admin("task", "results", "t", "--after", String(windows[0].window));
  assert.match(later, /^Window \d+, .*: 3 clients in 1 cohort.\nfield +count +sum\nbit_of +3 +111000$/);
});

test("reports spend the privacy budget of a subject and of a device, and enter the ledger", async (t) => {
  const privacy = "[privacy]\nepsilon = 3\nmax_participations = 2";
  const settings = `[statistics]\nwindow = "1s"\nmax_records = 1${BITS}${privacy}\n[round]\nclients = 3`;
  const server = await serveStatistics(t, settings, TOKENS);
  const { epsilon } = JSON.parse(await run(["check", server.file("task.toml"), "--json"]));
  assert.ok(epsilon > 2.99 && epsilon <= 3);
  const sub = "user 0";
  const device = await connect(server.url, { token: () => sign({ sub }), policy: { maxEpsilon: 3 } });
  t.after(() => device.close());
  const strict = { token: await sign({ sub: "wary" }), policy: { maxEpsilon: 2 } };
  await assert.rejects(report(server.url, unread, strict), { code: "policy" });
  for (const participations of [1, 2]) {
    const results = await Promise.all([device.report("t", bit(0)), asSubjects(server.url, [1, 2])]);
    assert.ok(results.flat().every(({ counted }) => counted));
    assert.equal((await server.get("")).privacy.participations, participations);
    await sleep(Math.max(0, 1000 * (results[0].window + 1) - Date.now()) + 10);
  }
  assert.equal((await server.get("")).privacy.epsilon, epsilon);
  assert.equal((await asSubjects(server.url, [1]))[0].reason, "budget-spent");

  // The server forgets, and the device does not.
  await server.admin("task", "delete", "t");
  await server.admin("task", "create", server.file("task.toml"));
  assert.equal((await device.report("t", unread)).reason, "budget-spent");
});

test("what needs a model says that there is none, and the other way round", async (t) => {
  const [server, trains] = await Promise.all([serveStatistics(t, BITS), serveTask(t, DENSE, THREE)]);
  const client = await connect(server.url);
  t.after(() => client.close());
  const none = { code: "no-model", message: /"t" has no model/ };
  await assert.rejects(client.train("t", examples(5, 1)), none);
  await assert.rejects(client.evaluate("t", examples(5, 1)), none);
  await assert.rejects(client.model("t"), none);
  await assert.rejects(report(server.url, unread, { policy: { maxEpsilon: 9 } }), { code: "policy" });
  const csv = server.file("data.csv", "a\n1\n");
  const commands = [
    server.admin("model", "list", "t"),
    server.admin("model", "pull", "t", "-o", server.file("m.onnx")),
    server.admin("model", "push", "t", DENSE),
    server.admin("model", "publish", "t", "--version", "0"),
    run(["join", server.url, "t", "--data", csv, "--evaluate"]),
    run(["simulate", server.file("task.toml"), "--data", csv, "--clients", "10"]),
  ];
  await Promise.all(commands.map((command) => assert.rejects(command, /"t" has no model/)));
  await assert.rejects(report(trains.url, unread), { code: "no-statistics" });
  await assert.rejects(trains.admin("task", "results", "t"), /no \[statistics\]/);
  await assert.rejects(trains.admin("task", "restart", server.file("task.toml")), /keeps either/);
});

test("results and who has counted outlast a backup and a move to a cluster, whose nodes share the work", async (t) => {
  const site = await newSite(t);
  const single = await site.serve([site.statisticsFile("t", `${BITS}${THREE}`)]);
  await single.report(
    "t",
    [0, 1, 2].map((i) => [`user ${i}`, bit(i)]),
  );
  const { flags } = await newStorage();
  await site.run(["backup", site.path("saved")]);
  await site.run(["move", "--data-dir", site.path("saved"), ...flags]);
  const nodes = [await site.serve(flags), await site.serve(flags)];
  const again = await nodes[1].report("t", [["user 0", unread]]);
  assert.deepEqual(again, [refused("already-reported")]);
  await Promise.all(
    nodes.map((node, n) =>
      node.report(
        "t",
        [3, 4, 5].map((i) => [`user ${i + 3 * n}`, bit(i + 3 * n)]),
      ),
    ),
  );
  const { reports, statistics } = await nodes[0].show("t");
  assert.deepEqual([reports, statistics.map(who)], [9, [111111111]]);
});

test("a browser reports once over its tabs and reads the results, which the dashboard shows", async (t) => {
  const browser = await startBrowser({ webgpu: false });
  t.after(() => browser.close());
  const markup = `<img src=x onerror="alert(1)">`;
  const operators = ["mean", "variance", "minimum", "maximum", "quantiles", "histogram"];
  const server = await serveStatistics(
    t,
    `[statistics]\npublic = true\nmissing = "skip"\nwindow = "366days"
    [statistics.keys]\nSpecies = ["Adelie", "Chinstrap", "Gentoo"]` +
      field("body_mass", {
        column: "Body Mass (g)",
        type: "integer",
        range: [2500, 6499],
        bins: 40,
        operators,
        by: "Species",
      }) +
      field(markup, { column: "Island", type: "string", operators: ["frequent"] }) +
      THREE,
    ["--allow-origin", browser.origin],
  );
  const penguins = [...realTable("penguins"), { Island: markup }];
  const [own, ...others] = [0, 1, 2].map((client) => penguins.filter((_, row) => row % 3 === client));
  const policy = { allowStrings: true };
  const inTab = async () =>
    (await browser.tab()).evaluate(
      async ([url, own, policy]) => (await globalThis.covey.connect(url, { policy })).report("t", own),
      [server.url, own, policy],
    );
  const [tabs] = await Promise.all([
    Promise.all([inTab(), inTab()]),
    reportAll(server.url, others, { policy }),
  ]);
  assert.deepEqual(tabs.map(({ reason }) => reason).sort(), ["already-reported", "done"]);

  const page = await browser.tab();
  const { statistics } = await page.evaluate(
    async (url) => (await globalThis.covey.connect(url)).status("t"),
    server.url,
  );
  const masses = penguins
    .filter((each) => each.Species === "Gentoo")
    .flatMap((each) => each["Body Mass (g)"] ?? []);
  const { count, mean } = statistics[0].fields.body_mass.by.Gentoo;
  assert.deepEqual([count, mean], [masses.length, masses.reduce((sum, mass) => sum + mass) / masses.length]);

  const errors = [];
  page.on("pageerror", (error) => errors.push(error.message));
  await page.goto(`${server.url}/dashboard#task=t`);
  await page.getByLabel("Admin token").fill(ADMIN_TOKEN);
  await page.keyboard.press("Enter");
  const row = await page.getByRole("row", { name: /^“Gentoo”/ }).innerText();
  assert.match(row, /^“Gentoo”\s+123\s+5.076.02\s/);
  assert.ok((await page.getByRole("group", { name: markup }).innerText()).includes(`“${markup}” 1`));
  for (const width of [360, 1280]) {
    await page.setViewportSize({ width, height: 800 });
    // The charts follow a new width a frame later.
    const fits = (width) => document.documentElement.scrollWidth === width;
    await until(`the page fits ${width} pixels`, () => page.evaluate(fits, width));
    const folder = process.env.SCREENSHOTS;
    if (folder) await page.screenshot({ path: join(folder, `statistics-${width}.png`), fullPage: true });
  }
  assert.deepEqual(errors, []);
});

test("a call answers one form only", async (t) => {
  const server = await serveStatistics(t, BITS + THREE);
  const records = async () => {
    await server.admin("task", "update", "t", "--set", "statistics.out_of_range=clamp");
    return bit(0);
  };
  await assert.rejects(report(server.url, records), { code: "policy", message: /changed what it asks/ });
});
