/** What a client gives by default to a server that is not on its own machine. */

import assert from "node:assert/strict";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { CSV_DATA, elsewhere, join, ROWS, visitElsewhere } from "./support/elsewhere.mjs";
import { files, run, taskText } from "./support/operator.mjs";
import { serveTask, startProxy } from "./support/server.mjs";
import { field, report, serveStatistics } from "./support/statistics.mjs";
import { assertMean, DENSE, examples, THREE, train, TRAIN } from "./support/updates.mjs";

const datasets = [40, 7, 120].map((rows, seed) => examples(rows, seed + 1));
const unread = () => assert.fail("the data was read");
const CONSENT = "connect(url, { policy: { allowExact: true, minClients: 3 } })";
/** Of 28 clients, 8 may drop out. */
const LARGE = "[round]\nclients = 28\nmin_clients = 28";

async function refusal(call) {
  const error = await call.then(assert.fail, (error) => error);
  assert.equal(error.code, "policy", error.message);
  const [, task, page] = error.message.match(/^Either.*\n([^]*)\nor accept.*\n +(.*)/m);
  return { task, page, message: error.message };
}

/** Does as a developer who pastes the line. */
const optionsIn = (line) => new Function("connect", "url", `return ${line}`)((_, options) => options);

const trainAll = (url, all, options) =>
  Promise.all(all.map((data, i) => train(url, data, {}, { account: `${i}`, ...options })));

test("a default task gets nothing from a default client, and either cure that it names trains", async (t) => {
  visitElsewhere(t);
  const server = await serveTask(t, DENSE, THREE);
  const routes = [];
  const url = elsewhere(await startProxy(t, server.url, ({ route }) => void routes.push(route)));
  const { task, page } = await refusal(train(url, unread));
  assert.deepEqual([page, routes], [CONSENT, ["check-in", "leave"]]);

  await trainAll(url, datasets, optionsIn(page));
  await assertMean(server.url, 1, datasets);

  const cured = await serveTask(t, DENSE, `${TRAIN}${task}\nstep_timeout = "60s"`);
  const results = await trainAll(elsewhere(cured.url), Array(28).fill(datasets[1]));
  assert.deepEqual(results, Array(28).fill({ rounds: 1, reason: "done", version: 1 }));
  assert.ok((await cured.status()).privacy.max_epsilon <= 10);
});

test("each option lifts its own rule and no other", async (t) => {
  visitElsewhere(t);
  const [exact, central, loose, small] = await Promise.all(
    [
      LARGE,
      `${LARGE}\n[privacy]\nepsilon = 4\nmechanism = "central"`,
      `${LARGE}\n[privacy]\nepsilon = 10.5`,
      "[round]\nclients = 27\n[privacy]\nepsilon = 4",
    ].map(async (settings) => elsewhere((await serveTask(t, DENSE, settings)).url)),
  );
  const accepted = new Error("it came as far as the data");
  for (const [url, policy, cure] of [
    [exact, {}, /{ allowExact: true }/],
    [exact, { allowCentral: true }, /{ allowExact: true }/],
    [exact, { allowExact: true }],
    [exact, { allowExact: true, maxEpsilon: 20 }, /maxEpsilon: undefined/],
    [central, {}, /{ allowCentral: true }/],
    [central, { allowCentral: true }],
    [central, { allowExact: true }],
    [central, { allowExact: true, maxEpsilon: 3 }, /{ maxEpsilon: 4\.0\d }/],
    [central, { allowCentral: true, maxDelta: 1e-90 }, /{ maxEpsilon: 1\d\.\d\d }/],
    [loose, {}, /{ maxEpsilon: 10\.5\d }/],
    [loose, { maxEpsilon: 11 }],
    [loose, { allowExact: true }],
    [small, {}, /{ minClients: \d+ }/],
    [small, { allowExact: true }, /{ minClients: \d+ }/],
    [small, { minClients: 19 }],
    [small, { minClients: 2 }],
  ]) {
    const call = train(url, () => Promise.reject(accepted), {}, { policy });
    if (cure) assert.match((await refusal(call)).page, cure);
    else await assert.rejects(call, { cause: accepted }, JSON.stringify(policy));
  }
});

test("the roster decides, when a cohort is smaller than its plan let hope", async (t) => {
  visitElsewhere(t);
  const server = await serveTask(t, DENSE, `${TRAIN}[round]\nclients = 40\ndeadline = "1s"`);
  const routes = new Set();
  const url = elsewhere(await startProxy(t, server.url, ({ route }) => void routes.add(route)));
  const stop = new AbortController();
  const others = datasets.slice(1).map((data) => train(server.url, data, { signal: stop.signal }));
  const { task } = await refusal(train(url, datasets[0], {}, { policy: { allowExact: true } }));
  stop.abort();
  await Promise.allSettled(others);
  assert.deepEqual(task.split(/\n */), ["    [round]", "min_clients = 28"]);
  assert.deepEqual([routes.has("advertise"), routes.has("share")], [true, false]);
});

test("two clients are summed only if both ask, and are told what that gives away", async (t) => {
  const TWO = `${TRAIN}[round]\nclients = 2\n[evaluate]`;
  const [server, two] = [await serveTask(t, DENSE, TWO), datasets.slice(1)];
  const { page, message } = await refusal(train(server.url, unread));
  assert.equal(page, "connect(url, { policy: { minClients: 2 } })");
  const checked = await run(["check", files(t)("task.toml", taskText("t", DENSE, TWO))]);
  assert.match(message, /each client learns the other's update/);
  assert.match(checked, /^Warning: .*each client learns the other's update/m);

  await trainAll(server.url, two, optionsIn(page));
  await assertMean(server.url, 1, two);
});

test("evaluation and statistics are held to the same defaults", async (t) => {
  visitElsewhere(t);
  const scored = await serveTask(t, DENSE, `${THREE}\n[evaluate]`);
  const evaluate = async (data, options) => {
    const client = await connect(elsewhere(scored.url), options);
    return client.evaluate("t", data).finally(() => client.close());
  };
  const { task, page } = await refusal(evaluate(unread));
  assert.match(task, /\[evaluate]\s+min_clients = 28/);
  await Promise.all(datasets.map((data, i) => evaluate(data, { account: `${i}`, ...optionsIn(page) })));
  assert.equal((await scored.status()).evaluations[0].examples, 167);

  const words = field("word", { type: "string", operators: ["frequent"] });
  const counted = await serveStatistics(t, `[round]\nclients = 3${words}`);
  assert.deepEqual(optionsIn((await refusal(report(elsewhere(counted.url), unread))).page), {
    policy: { allowExact: true, minClients: 3, allowStrings: true },
  });
});

test("only a local server, however it is spelled, does without HTTPS", async () => {
  const local = ["localhost", "LOCALHOST:80", "127.9.8.7", "127.1", "0x7f.1", "2130706433", "[0:0::1]"];
  for (const host of local) (await connect(`http://${host}`)).close();
  const others = ["127.0.0.1.test", "localhost.test", "a.localhost", "128.0.0.1", "0.0.0.0", "[::2]"];
  for (const host of [...others, "fl.test/localhost", "fl.test#@localhost"]) {
    const { task, page } = await refusal(connect(`http://${host}`, { policy: { allowExact: true } }));
    assert.match(task, /--tls-cert/);
    (await connect(`http://${host}`, { stateDir: "unused", ...optionsIn(page) })).close();
  }
});

test("no redirect leads a message anywhere, or a download off HTTPS", async (t) => {
  visitElsewhere(t);
  const server = await serveTask(t, DENSE, THREE);
  const reached = [];
  const target = await startProxy(t, server.url, ({ route }) => void reached.push(route));
  const redirecting = (which, scheme) =>
    startProxy(t, server.url, ({ url }) => {
      const headers = { location: elsewhere(target, scheme) + url };
      return url.includes(which) && { status: 307, headers };
    });
  const consent = optionsIn(CONSENT);
  const [messages, downloads] = [await redirecting("check-in", "http"), await redirecting("blobs", "http")];
  for (const url of [elsewhere(messages), messages, elsewhere(downloads)])
    await assert.rejects(train(url, unread, {}, consent), { code: "policy" });
  assert.deepEqual(reached, []);

  await trainAll(elsewhere(await redirecting("blobs", "https")), datasets, consent);
  await assertMean(server.url, 1, datasets);
  assert.ok(reached.length > 0);
});

test("a page refuses as Node does, and trains once it consents", async (t) => {
  const browser = await startBrowser({ webgpu: false });
  t.after(() => browser.close());
  const [server, tab] = [await serveTask(t, DENSE, THREE, browser.origin), await browser.tab()];
  const visit = async ([url, policy, x, y]) => {
    const client = await globalThis.covey.connect(url, { policy });
    return client.train("t", { x, y }).finally(() => client.close());
  };
  const inPage = (url, policy) => tab.evaluate(visit, [url, policy, [...datasets[0].x], [...datasets[0].y]]);
  const url = elsewhere(server.url, "http");
  await assert.rejects(inPage(url, {}), /allowHttp: true/);
  await assert.rejects(inPage(url, { allowHttp: true }), /allowExact: true, minClients: 3/);
  const headers = { "access-control-allow-origin": browser.origin };
  const moved = await startProxy(t, server.url, (request) => ({
    status: 307,
    headers: { ...headers, location: url + request.url },
  }));
  await assert.rejects(inPage(moved, {}), /redirects/);

  const consent = { allowHttp: true, allowExact: true, minClients: 3 };
  await Promise.all([inPage(url, consent), trainAll(server.url, datasets.slice(1))]);
  await assertMean(server.url, 1, datasets);
});

test("covey join refuses too, and names its flags", async (t) => {
  const [server, file] = [await serveTask(t, DENSE, THREE + CSV_DATA), files(t)];
  const flags = ["--data", file("rows.csv", ROWS), "--rounds", "1"];
  const visit = () => join(t, elsewhere(server.url, "http"), flags, { HOME: file("home") });
  for (const cure of ["--allow-http", "--allow-exact --min-clients 3"]) {
    const { stderr } = await visit().then(assert.fail, (error) => error);
    assert.ok(stderr.includes(cure), stderr);
    flags.push(...cure.split(" "));
  }
  const [result] = await Promise.all([visit(), trainAll(server.url, datasets.slice(1))]);
  assert.deepEqual(result, { rounds: 1, reason: "done", version: 1 });
});

test("covey check says what a page elsewhere will need, in its smallest cohort", async (t) => {
  const file = files(t);
  const check = (settings, ...flags) =>
    run(["check", file("task.toml", taskText("t", DENSE, settings)), ...flags]);
  const needs = async (settings) => JSON.parse(await check(settings, "--json")).elsewhere;
  assert.ok((await check(THREE)).includes(CONSENT));
  const [training, evaluation] = await needs(`${THREE}\n[evaluate]\nclients = 30\nmin_clients = 30`);
  assert.deepEqual([training.page, training.flags], [CONSENT, "--allow-exact --min-clients 3"]);
  assert.deepEqual([evaluation.call, evaluation.flags], ["evaluate", "--allow-exact"]);
  assert.deepEqual(await needs(training.task), []);

  const [short] = await needs("[round]\nclients = 100\nmin_clients = 10\n[privacy]\nepsilon = 4");
  assert.deepEqual([short.task, short.flags], ["[round]\nmin_clients = 28", "--min-clients 7"]);
  const [trusting] = await needs(`${LARGE}\n[secure]\nmax_collusion = 0\n[privacy]\nepsilon = 10`);
  assert.equal(trusting.task, "[secure]\nmax_collusion = 0.05");
});

test("the lines that covey check gives a task of statistics make it valid and accepted", async (t) => {
  const file = files(t);
  const bit = field("bit", { range: [0, 1], operators: ["sum"] });
  const needs = async (settings) =>
    JSON.parse(await run(["check", file("task.toml", `name = "t"\n${settings}${bit}`), "--json"])).elsewhere;
  const [{ call, task }] = await needs("[round]\nclients = 3");
  assert.equal(call, "report");
  assert.deepEqual(await needs(task), []);
});
