/** Differential privacy against the real binary: noise, budgets, policies and the ledger. */

import assert from "node:assert/strict";
import { readdirSync, writeFileSync, appendFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { covey } from "../tools/build.mjs";
import { root } from "../tools/run.mjs";
import { run, temporaryFolder } from "./support/app.mjs";
import { startBrowser } from "./support/browser.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import {
  DENSE,
  THREE,
  TRAIN,
  assertClose,
  examples,
  flatWeights,
  localUpdate,
  openFile,
  train,
} from "./support/updates.mjs";

const LINEAR = join(root, "examples/mnist/linear.onnx");
const SECRET = "a secret of at least thirty-two bytes";
const datasets = [40, 7, 120].map((rows, seed) => examples(rows, seed + 1));
/** One participation at a multiplier of 1 costs 5.2215, by dp-accounting. */
const TWICE = `${THREE}\n[privacy]\nnoise_multiplier = 1\nmax_participations = 2`;

const all = (url, options, each = () => ({})) =>
  Promise.all(datasets.map((data, i) => train(url, data, options, each(i))));
const unread = () => assert.fail("the data was read");

async function stepOf(url, version) {
  const client = await connect(url);
  const [old, next] = await Promise.all(
    [version - 1, version].map((version) => client.model("t", { version }).then(flatWeights)),
  );
  client.close();
  return next.map((weight, i) => weight - old[i]);
}

test("check states epsilon and its unit, finds the noise, and warns when it drowns the signal", async (t) => {
  const file = join(temporaryFolder(t.after.bind(t)), "task.toml");
  const check = async (settings, ...flags) => {
    writeFileSync(file, `name = "t"\nmodel = ${JSON.stringify(LINEAR)}\n[privacy]\n${settings}`);
    return JSON.parse(await run(root, covey, ["check", file, "--json", ...flags]));
  };
  const small = await check("noise_multiplier = 1\nmax_participations = 1\n[round]\nclients = 10");
  assertClose([small.epsilon], [5.2215], "epsilon", 0.01);
  assert.equal(small.unit, "browser-profile");
  assert.match(small.warnings.join(), /noise will drown the signal: it is 11\.4 times/);
  assert.match(
    await run(root, covey, ["check", file]),
    /epsilon 5\.22\d at delta 1e-6, over a client's 1 participation\n/,
  );

  assert.deepEqual((await check("epsilon = 4")).warnings, []);

  const settings =
    "epsilon = 5.2215\nmax_participations = 1\nclip_norm = 1\n[round]\nclients = 200\nmin_clients = 200";
  const large = await check(settings, "--jwt-secret", SECRET);
  assertClose([large.noise_multiplier, large.epsilon], [1, 5.2215], "the noise", 0.01);
  assert.deepEqual([large.unit, large.warnings], ["subject", []]);
  for (const [settings, warning] of [
    [
      "noise_multiplier = 1\n[round]\nclients = 200\nmin_clients = 3",
      /of a round that ends at its deadline.* 3 clients/,
    ],
    ["epsilon = 2\n[secure]\nmax_collusion = 0", /lowers their `policy/],
    ['epsilon = 2\n[server]\noptimizer = "adam"\nlearning_rate = 1.0', /leave the rate out/],
  ])
    assert.match((await check(settings)).warnings.join(), warning);
  await assert.rejects(
    check("noise_multiplier = 3000\n[round]\nclients = 1000\nmin_clients = 3"),
    /`round.min_clients` is too few/,
  );
  await assert.rejects(
    check("epsilon = 1\n[round]\nclients = 10\n[compression]\nbits = 8"),
    /cannot fit a ring of 8 bits/,
  );
});

test("a round is the mean of clipped updates, and its record has no totals", async (t) => {
  const privacy = "noise_multiplier = 1e-6\nclip_norm = 0.01\nclip_quantile = 0.5";
  const server = await serveTask(t, DENSE, `${THREE}\n[privacy]\n${privacy}`);
  await all(server.url, { rounds: 2 });
  const updates = await Promise.all(datasets.map((data) => localUpdate(openFile(DENSE), data)));
  assert.ok(updates.every((update) => Math.hypot(...update) > 0.01));
  const clipped = updates.map((update) => update.map((value) => (value * 0.01) / Math.hypot(...update)));
  const mean = clipped[0].map((value, i) => (value + clipped[1][i] + clipped[2][i]) / 3);
  assertClose(await stepOf(server.url, 1), mean, "the step", 1e-6);

  const { history } = await server.status();
  for (const { clients, examples, loss, accuracy, precision } of history)
    assert.deepEqual([clients, examples, loss, accuracy, precision], [3, null, null, null, "noised"]);
  // Nobody fitted, so the norm grows by e^(0.2 × 0.5).
  assertClose(
    history.map((record) => record.clip_norm),
    [0.01, 0.01 * Math.exp(0.1)],
    "the norms",
    1e-6,
  );
});

for (const [mechanism, excess] of [
  ["distributed", 3 / 2],
  ["central", 1],
]) {
  test(`${mechanism} noise has its variance in a real round with the most dropouts`, async (t) => {
    const privacy = `mechanism = "${mechanism}"\nnoise_multiplier = 50\nclip_norm = 2`;
    const server = await serveTask(t, LINEAR, `${TRAIN}[round]\nclients = 4\n[privacy]\n${privacy}`);
    const stop = new AbortController();
    const leaving = { signal: stop.signal, onProgress: ({ phase }) => phase === "uploading" && stop.abort() };
    await Promise.all([
      assert.rejects(train(server.url, examples(5, 9, 784), leaving), { code: "aborted" }),
      ...[1, 2, 3].map((seed) => train(server.url, examples(5, seed, 784))),
    ]);
    const step = await stepOf(server.url, 1);
    // Of 4 clients one may leave and one collude, so each adds half. The estimate's deviation is 1.6%.
    const variance = step.reduce((sum, value) => sum + (4 * value) ** 2, 0) / step.length;
    assertClose([variance / (100 ** 2 * excess)], [1], "the variance", 0.1);
  });
}

test("a client refuses a task that is weaker than its policy, before it reads its data", async (t) => {
  const serve = (privacy) => serveTask(t, DENSE, `${THREE}\n${privacy}`);
  const [plain, central, distributed] = await Promise.all(
    ["", '[privacy]\nepsilon = 2\nmechanism = "central"', "[privacy]\nepsilon = 2"].map(serve),
  );
  for (const [server, policy, message] of [
    [plain, { maxEpsilon: 2 }, /adds no noise/],
    [central, { maxEpsilon: 2 }, /leaves its noise to the server/],
    [distributed, { maxEpsilon: 1.9 }, /epsilon is 2\.00/],
    [distributed, { maxEpsilon: 2, maxDelta: 1e-9 }, /epsilon is 2\.\d/],
  ])
    await assert.rejects(train(server.url, unread, {}, { policy }), { code: "policy", message });
  await assert.rejects(connect(plain.url, { policy: { maxEpsilon: 0 } }), { code: "invalid-options" });

  for (const server of [central, distributed]) {
    const results = await all(server.url, {}, () => ({ policy: { maxEpsilon: 2, allowCentral: true } }));
    assert.deepEqual(results, Array(3).fill({ rounds: 1, reason: "done", version: 1 }));
  }
});

test("a client leaves a cohort whose noise is too little for the collusion that it fears", async (t) => {
  const server = await serveTask(t, DENSE, `${THREE}\n[secure]\nmax_collusion = 0\n[privacy]\nepsilon = 2`);
  const refusal = { code: "policy", message: /epsilon is 2\.\d/ };
  // The others leave too, since their cohort cannot go on.
  const others = datasets
    .slice(1)
    .map((data) => train(server.url, data, { maxWait: 20_000 }).catch(() => {}));
  await assert.rejects(train(server.url, datasets[0], {}, { policy: { maxEpsilon: 2 } }), refusal);
  await Promise.all([train(server.url, datasets[0]), ...others]);
});

test("budgets outlast their clients, and the ledger a crash", async (t) => {
  const server = await serveTask(t, DENSE, TWICE);
  const stateDir = temporaryFolder(t.after.bind(t));
  const device = (i) => ({ stateDir, account: `${i}` });
  const ledger = async () => (await server.status()).privacy;
  assert.equal((await ledger()).epsilon, 0);
  await all(server.url, {}, device);
  assertClose([(await ledger()).epsilon], [5.2215], "one round", 0.01);

  // The server dies with the second round's uploads in hand.
  let unmasking = 0;
  const stop = new AbortController();
  const stalled = await startProxy(
    t,
    server.url,
    ({ route }) => route === "unmask" && ++unmasking && "stall",
  );
  const lost = assert.rejects(all(stalled, { signal: stop.signal }), { code: "aborted" });
  await until("all have uploaded", () => unmasking === 3);
  await server.kill();
  stop.abort();
  await lost;
  await server.restart();
  const { round, history, privacy } = await server.status();
  assert.deepEqual([round, privacy.participations, privacy.epsilon], [1, 2, privacy.max_epsilon]);
  assert.ok(history[0].epsilon < privacy.epsilon);

  const spent = { rounds: 1, reason: "budget-spent", version: 2 };
  assert.deepEqual(await all(server.url, { rounds: "all" }, device), Array(3).fill(spent));
  const client = await connect(server.url, device(0));
  await client.forget();
  assert.deepEqual(await client.train("t", unread), { ...spent, rounds: 0 });
  client.close();

  for (const name of readdirSync(stateDir))
    if (name.endsWith(".ledger")) appendFileSync(join(stateDir, name), "?");
  await assert.rejects(train(server.url, unread, {}, device(0)), { code: "storage", message: /damaged/ });
});

test("a client counts an upload to a cohort that fails", async (t) => {
  const server = await serveTask(t, DENSE, TWICE.replace("participations = 2", "participations = 1"));
  const [stateDir, stop] = [temporaryFolder(t.after.bind(t)), new AbortController()];
  const device = (i) => ({ stateDir, account: `${i}` });
  let unmasking = 0;
  const url = await startProxy(t, server.url, ({ route }) => route === "unmask" && ++unmasking && "stall");
  const lost = assert.rejects(all(url, { signal: stop.signal }, device), { code: "aborted" });
  await until("all have uploaded", () => unmasking === 3);
  stop.abort();
  await lost;
  await server.kill();
  await server.restart();
  assert.deepEqual(await train(url, unread, {}, device(0)), {
    rounds: 0,
    reason: "budget-spent",
    version: 0,
  });
});

test("neither new settings nor a restart of the task takes from a ledger", async (t) => {
  const server = await serveTask(t, DENSE, TWICE);
  const change = (command, ...setting) => server.admin("task", command, "t", "--set", ...setting);
  const ledger = async () => (await server.status()).privacy;
  const policy = { maxEpsilon: 5.25 };
  const stateDir = temporaryFolder(t.after.bind(t));
  const device = (i) => ({ stateDir, account: `${i}`, policy });
  await change("update", "privacy.max_participations=1");
  await all(server.url, {}, device);
  const before = await ledger();

  await assert.rejects(change("update", "privacy.noise_multiplier=1e8"), /cannot fit a ring/);
  await change("update", "privacy.noise_multiplier=2");
  await change("restart", "privacy.max_participations=2", "--allow-weaker-privacy");
  assert.equal((await ledger()).epsilon, before.epsilon);
  // The new settings are within the policy, but not on top of what was spent under the old ones.
  assert.equal((await train(server.url, unread, {}, device(0))).reason, "budget-spent");
  await all(server.url);
  // Multipliers of 1 and 2, by dp-accounting.
  assertClose([(await ledger()).epsilon], [5.9268], "both rounds", 0.03);
});

test("a push keeps the clipping norm, and an evaluation ends the bound", async (t) => {
  const server = await serveTask(t, DENSE, `${TWICE}\nclip_quantile = 0.5`);
  await all(server.url);
  await server.admin("model", "push", "t", DENSE);
  await all(server.url);
  const { history, privacy } = await server.status();
  assert.ok(history[0].clip_norm === 1 && history[1].clip_norm !== 1 && privacy.epsilon > 0);

  await server.admin(
    "task",
    "update",
    "t",
    "--allow-weaker-privacy",
    "--set",
    "privacy=",
    "--set",
    "evaluate.clients=3",
  );
  const clients = await Promise.all(datasets.map(() => connect(server.url)));
  await Promise.all(clients.map((each, i) => each.evaluate("t", datasets[i]).finally(() => each.close())));
  const { epsilon, unnoised_cohorts } = (await server.status()).privacy;
  assert.deepEqual([epsilon, unnoised_cohorts], [null, 1]);
});

test("asynchronous rounds keep to the budget", async (t) => {
  const server = await serveTask(t, DENSE, TWICE.replace("[round]", '[round]\nmode = "async"'));
  const results = await all(server.url, { rounds: "all" }, () => ({ policy: { maxEpsilon: 8 } }));
  assert.deepEqual(results, Array(3).fill({ rounds: 2, reason: "budget-spent", version: 2 }));
  const { privacy } = await server.status();
  assert.deepEqual([privacy.participations, privacy.epsilon], [2, privacy.max_epsilon]);
});

test("the server stops a token's subject, whatever device it comes back on", async (t) => {
  const server = await serveTask(t, DENSE, TWICE, undefined, ["--jwt-secret", SECRET]);
  const sign = async (subject) => (await run(root, covey, ["token", subject, "--jwt-secret", SECRET])).trim();
  const tokens = await Promise.all(["a", "b", "c"].map(sign));
  for (const reason of ["done", "done", "budget-spent"]) {
    const results = await all(server.url, {}, (i) => ({ token: tokens[i] }));
    assert.deepEqual(
      results.map((result) => result.reason),
      Array(3).fill(reason),
    );
  }
});

test("covey join demands noise, and keeps its budget in its --state-dir", async (t) => {
  const columns = Array.from({ length: 13 }, (_, i) => `x${i}`);
  const server = await serveTask(
    t,
    DENSE,
    `${TWICE}\n[data]\nfeatures = ${JSON.stringify(columns)}\nlabel = "y"`,
  );
  const folder = temporaryFolder(t.after.bind(t));
  writeFileSync(join(folder, "rows.csv"), `${columns},y\n${Array(14).fill(1)}`);
  const visit = async (epsilon) => {
    const flags = `--data rows.csv --state-dir state --rounds 1 --json --max-epsilon ${epsilon}`;
    const lines = await run(folder, covey, ["join", server.url, "t", ...flags.split(" ")]);
    return JSON.parse(lines.trim().split("\n").pop()).reason;
  };
  await assert.rejects(visit(7), /epsilon is 7\.\d+, which is more than the policy allows/);
  const others = Promise.all(datasets.slice(1).map((data) => train(server.url, data, { rounds: 2 })));
  for (const reason of ["done", "done", "budget-spent"]) assert.equal(await visit(8), reason);
  await others;
});

test("tabs share one budget, which signing out does not renew", async (t) => {
  const browser = await startBrowser({ webgpu: false });
  t.after(() => browser.close());
  const server = await serveTask(t, DENSE, TWICE, browser.origin);
  const visit = async ({ url, x, y }) => {
    const client = await globalThis.covey.connect(url, { policy: { maxEpsilon: 8 } });
    const { reason } = await client.train("t", { x: Float32Array.from(x), y: Int32Array.from(y) });
    client.close();
    await client.forget();
    return reason;
  };
  const page = { url: server.url, x: [...datasets[0].x], y: [...datasets[0].y] };
  const others = Promise.all(datasets.slice(1).map((data) => train(server.url, data, { rounds: 2 })));
  for (const reason of ["done", "done", "budget-spent"])
    assert.equal(await (await browser.tab()).evaluate(visit, page), reason);
  await others;
});
