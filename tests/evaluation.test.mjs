/** Federated evaluation: its figures, and who is counted. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { ADMIN_TOKEN, bearer, files, run, serve } from "./support/operator.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { DENSE, THREE, assertClose, examples, fixture, train } from "./support/updates.mjs";

const PUBLIC = "\n[evaluate]\npublic = true\n";
const heldOut = [150, 7, 400, 60, 90, 33].map((rows, seed) => examples(rows, seed + 11));
const trio = heldOut.slice(0, 3);
const done = (version) => ({ counted: true, reason: "done", version });
const again = (version) => ({ counted: false, reason: "already-evaluated", version });

async function withClient(url, use, options) {
  const client = await connect(url, options);
  return use(client).finally(() => client.close());
}

const evaluate = (url, data, options) => withClient(url, (client) => client.evaluate("t", data, options));
const evaluateAll = (url, datasets, options) =>
  Promise.all(datasets.map((data) => evaluate(url, data, options)));
const status = (url) => withClient(url, (client) => client.status("t"));
const trainAll = (url, rounds) =>
  Promise.all([1, 2, 3].map((seed) => train(url, examples(2000, seed), { rounds })));

/** Compares a result with plain arithmetic on these clients' rows, all in one place. */
async function assertPooled(url, result, datasets) {
  const model = await withClient(url, (client) => client.model("t", { version: result.version }));
  const logits = [...(await model.predict(Float32Array.from(datasets.flatMap(({ x }) => [...x]))))];
  model.dispose();
  const rows = datasets
    .flatMap(({ y }) => [...y])
    .map((label, row) => {
      const shares = logits.slice(3 * row, 3 * row + 3).map(Math.exp);
      const chances = shares.map((share) => share / (shares[0] + shares[1] + shares[2]));
      return { label, chances, guess: chances.indexOf(Math.max(...chances)) };
    });
  const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
  const classes = [0, 1, 2];
  const areas = classes.map((c) => {
    const [own, others] = [true, false].map((is) => rows.filter(({ label }) => (label === c) === is));
    return mean(own.flatMap((a) => others.map((b) => Number(a.chances[c] > b.chances[c]))));
  });
  assert.deepEqual([result.clients, result.examples], [datasets.length, rows.length]);
  assert.deepEqual(
    result.confusion,
    classes.map((a) =>
      classes.map((b) => rows.filter(({ label, guess }) => label === a && guess === b).length),
    ),
  );
  assertClose([result.loss], [mean(rows.map(({ label, chances }) => -Math.log(chances[label])))], "the loss");
  assertClose([result.accuracy], [mean(rows.map(({ label, guess }) => Number(label === guess)))], "accuracy");
  assertClose([result.auc], [mean(areas)], "the AUC", result.aucError + 1e-9);
  return areas;
}

test("a status has the latest results, and the command and the pages have all", async (t) => {
  const server = await serve(t, [], { settings: THREE + PUBLIC });
  const admin = async (...args) => JSON.parse(await run([...args, "--server", server.url, "--json"]));
  const devices = await Promise.all(trio.map(() => connect(server.url)));
  t.after(() => devices.forEach((device) => device.close()));
  const all = Array.from({ length: 22 }, (_, version) => version);
  for (const version of all) {
    if (version) await admin("model", "push", "t", DENSE);
    await Promise.all(devices.map((device) => device.evaluate("t", trio[1], { version })));
  }
  const versions = ({ evaluations }) => evaluations.map(({ version }) => version);
  assert.deepEqual(versions(await server.status()), all.slice(2));
  assert.deepEqual(versions(await admin("task", "show", "t")), all);
  const page = await fetch(`${server.url}/v1/admin/tasks/t/evaluations?after=0&limit=2`, bearer(ADMIN_TOKEN));
  assert.deepEqual(versions(await page.json()), [1, 2]);
});

test("each loss gives the figures of PyTorch and scikit-learn", async (t) => {
  const cases = JSON.parse(readFileSync(new URL("support/evaluation.json", import.meta.url)));
  const check = async ([name, { rows, loss, accuracy, confusion, classAuc }]) => {
    const { x, y, weight, options } = JSON.parse(readFileSync(fixture(`${name}.json`)));
    const settings = [
      "[train]",
      `loss = ${options.loss.output ? `{ output = "${options.loss.output}" }` : `"${options.loss}"`}`,
      options.output && `output = "${options.output}"`,
      `ignore_label = ${options.ignoreLabel ?? -100}${PUBLIC}clients = 3\nbins = 1000`,
    ];
    const server = await serveTask(t, fixture(`${name}.onnx`), settings.join("\n"));
    const part = ([start, end]) => {
      const cut = (all) =>
        all && Float32Array.from(all.slice((start * all.length) / rows, (end * all.length) / rows));
      const inputs = Array.isArray(x)
        ? cut(x)
        : Object.fromEntries(Object.entries(x).map(([key, all]) => [key, cut(all)]));
      return { x: inputs, y: cut(y), weight: cut(weight) };
    };
    await evaluateAll(
      server.url,
      [
        [0, 3],
        [3, 10],
        [10, rows],
      ].map(part),
    );
    const [result] = (await status(server.url)).evaluations;
    assert.equal(result.examples, rows, name);
    assertClose([result.loss, result.accuracy ?? -1], [loss, accuracy ?? -1], name);
    assert.deepEqual(result.confusion, confusion, name);
    assert.deepEqual(
      result.classAuc?.map((area) => area === null),
      classAuc?.map((area) => area === null),
    );
    const areas = classAuc?.filter((area) => area !== null);
    if (!areas) return assert.equal(result.auc, undefined, name);
    const auc = areas.reduce((sum, area) => sum + area) / areas.length;
    assertClose([result.auc], [auc], name, result.aucError + 1e-9);
    assert.ok(result.aucError < 0.1, `${name}: ${result.aucError}`);
  };
  for (const each of Object.entries(cases)) await check(each);
});

test("a version's cohorts add up on an ended task, count a client once, and last", async (t) => {
  const server = await serveTask(t, DENSE, `rounds = 8\n${THREE}${PUBLIC}`);
  await trainAll(server.url, "all");
  const client = await connect(server.url);
  t.after(() => client.close());
  const phases = new Set();
  const onProgress = ({ phase }) => phases.add(phase);
  const results = await Promise.all([
    client.evaluate("t", heldOut[0], { onProgress }),
    ...heldOut.slice(1).map((data) => evaluate(server.url, data)),
  ]);
  assert.deepEqual(results, Array(6).fill(done(8)));
  assert.equal(
    [...phases].join(),
    "queued,downloading,evaluating,waiting,sharing,uploading,unmasking,committed",
  );

  await server.kill();
  await server.restart();
  assert.deepEqual(await client.evaluate("t", () => assert.fail("the data was read")), again(8));
  const earlier = [
    client.evaluate("t", trio[0], { version: 2 }),
    evaluateAll(server.url, trio.slice(1), { version: 2 }),
  ];
  assert.deepEqual((await Promise.all(earlier)).flat(), Array(3).fill(done(2)));

  const { evaluations, ...task } = await client.status("t");
  assert.deepEqual(task, { state: "ended", round: 8, version: 8 });
  assert.deepEqual(
    evaluations.map(({ version, cohorts }) => [version, cohorts]),
    [
      [2, 1],
      [8, 2],
    ],
  );
  await assertPooled(server.url, evaluations[0], trio);
  assertClose(evaluations[1].classAuc, await assertPooled(server.url, evaluations[1], heldOut), "AUCs", 2e-3);
  const shown = await server.status();
  assert.deepEqual(shown.evaluations[1].confusion, evaluations[1].confusion);
  assert.deepEqual(
    shown.history.map(({ clients }) => clients),
    Array(8).fill(3),
  );
});

test("a client that drops out is not in the totals, and may count later", async (t) => {
  const server = await serveTask(t, DENSE, `${THREE}\nstep_timeout = "2s"${PUBLIC}clients = 4`);
  const client = await connect(server.url);
  t.after(() => client.close());
  const stop = new AbortController();
  const onProgress = ({ phase }) => phase === "uploading" && stop.abort();
  await Promise.all([
    assert.rejects(client.evaluate("t", heldOut[3], { signal: stop.signal, onProgress }), {
      code: "aborted",
    }),
    evaluateAll(server.url, trio),
  ]);
  await assertPooled(server.url, (await status(server.url)).evaluations[0], trio);

  // Each reply is lost once.
  const seen = new Set();
  const lossy = await startProxy(t, server.url, ({ route, body }) => {
    const request = route + body.toString("hex");
    return !seen.has(request) && seen.add(request) && "lose-reply";
  });
  const results = await Promise.all([client.evaluate("t", heldOut[3]), evaluateAll(lossy, trio)]);
  assert.deepEqual(results.flat(), Array(4).fill(done(0)));
  await assertPooled(server.url, (await status(server.url)).evaluations[0], [...trio, ...trio, heldOut[3]]);
});

test("clients that come one by one meet on a version while training moves on", async (t) => {
  const server = await serveTask(t, DENSE, THREE + PUBLIC);
  const client = await connect(server.url);
  t.after(() => client.close());
  let waiting = false;
  const first = client.evaluate("t", trio[0], {
    onProgress: ({ phase }) => (waiting ||= phase === "waiting"),
  });
  await until("the first client waits", () => waiting);
  await assert.rejects(client.evaluate("t", trio[0]), { code: "busy" });
  await Promise.all([client.train("t", trio[0]), ...trio.slice(1).map((data) => train(server.url, data))]);
  assert.deepEqual([...(await evaluateAll(server.url, trio.slice(1))), await first], Array(3).fill(done(0)));
  assert.deepEqual(await evaluateAll(server.url, trio), Array(3).fill(done(1)));
  for (const result of (await status(server.url)).evaluations) await assertPooled(server.url, result, trio);
});

test("at the deadline, those who wait move to the current version, and fewer are enough", async (t) => {
  const server = await serveTask(t, DENSE, `${THREE}\ndeadline = "2s"${PUBLIC}clients = 10`);
  const versions = [];
  const onProgress = ({ phase, version }) => phase === "downloading" && versions.push(version);
  const first = evaluate(server.url, trio[0], { onProgress });
  await until("the first client has its version", () => versions.length > 0);
  await trainAll(server.url, 1);
  await until("it has moved on", () => versions.includes(1));
  assert.deepEqual([...(await evaluateAll(server.url, trio.slice(1))), await first], Array(3).fill(done(1)));
});

test("what is refused, and results that are not public", async (t) => {
  const [off, on] = await Promise.all(
    [THREE, `${THREE}\n[evaluate]`].map((task) => serveTask(t, DENSE, task)),
  );
  await assert.rejects(evaluate(off.url, trio[0]), { code: "no-evaluation", message: /\[evaluate\]/ });
  const refusals = [
    [trio[0], { version: 1 }, "unknown-version"],
    [trio[0], { rounds: 2 }, "invalid-options"],
    [{ x: trio[0].x }, {}, "invalid-data"],
    [{ ...trio[1], y: Array(7).fill(-100) }, {}, "invalid-data"],
  ];
  for (const [data, options, code] of refusals)
    await assert.rejects(evaluate(on.url, data, options), { code });
  await assert.rejects(
    withClient(on.url, (client) => client.status("other")),
    { code: "unknown-task" },
  );
  assert.deepEqual(await evaluate(on.url, trio[0], { maxWait: 300 }), {
    counted: false,
    reason: "max-wait",
    version: 0,
  });

  const noisy = { policy: { maxEpsilon: 8 } };
  await assert.rejects(
    withClient(on.url, (client) => client.evaluate("t", trio[0]), noisy),
    { code: "policy" },
  );
  const strict = withClient(on.url, (client) => client.evaluate("t", trio[0]), { policy: { minClients: 4 } });
  const others = evaluateAll(on.url, trio.slice(1));
  await assert.rejects(strict, { code: "policy" });
  await Promise.all([others, evaluate(on.url, trio[0])]);
  assert.equal((await on.status()).evaluations[0].examples, 557);
  assert.deepEqual(await status(on.url), { state: "running", round: 0, version: 0 });
});

test("a browser counts once, over its tabs and reloads", async (t) => {
  const browser = await startBrowser({ webgpu: false });
  t.after(() => browser.close());
  const server = await serveTask(t, DENSE, THREE + PUBLIC, browser.origin);
  const inTab = async () =>
    (await browser.tab()).evaluate(
      async ([url, { x, y }]) => (await globalThis.covey.connect(url)).evaluate("t", { x, y }),
      [server.url, { x: [...trio[0].x], y: [...trio[0].y] }],
    );
  const [tabs] = await Promise.all([Promise.all([inTab(), inTab()]), evaluateAll(server.url, trio.slice(1))]);
  assert.deepEqual(
    tabs.toSorted((a, b) => b.counted - a.counted),
    [done(0), again(0)],
  );
  const tab = await browser.tab();
  const { evaluations } = await tab.evaluate(
    async (url) => (await globalThis.covey.connect(url)).status("t"),
    server.url,
  );
  await assertPooled(server.url, evaluations[0], trio);
});

test("covey join --evaluate scores a CSV file, once for each state folder", async (t) => {
  const [file, names] = [files(t), Array.from({ length: 13 }, (_, i) => `f${i}`)];
  const data = `[data]\nfeatures = ${JSON.stringify(names)}\nlabel = "y"\n`;
  const server = await serveTask(t, DENSE, data + THREE + PUBLIC);
  const rows = [...trio[1].y].map((label, row) => [...trio[1].x.subarray(13 * row, 13 * row + 13), label]);
  const csv = file("held-out.csv", [[...names, "y"], ...rows].join("\n"));
  const args = ["join", server.url, "t", "--data", csv, "--evaluate", "--state-dir", file("state"), "--json"];
  const join = async () => JSON.parse((await run(args)).split("\n").at(-1)).reason;
  const [reason] = await Promise.all([join(), evaluateAll(server.url, [trio[0], trio[2]])]);
  assert.deepEqual([reason, await join()], ["done", "already-evaluated"]);
  await assertPooled(server.url, (await status(server.url)).evaluations[0], trio);
});
