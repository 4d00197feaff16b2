/** The client as a guest in an app: when it holds back, and how it stops. */

import assert from "node:assert/strict";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { connect } from "@covey/sdk";

import { startBrowser } from "./support/browser.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { DENSE, THREE, TRAIN, assertMean, examples, train } from "./support/updates.mjs";

const browser = await startBrowser({ webgpu: false });
after(() => browser.close());
const datasets = [40, 7, 120].map((rows, seed) => examples(rows, seed + 1));
const others = (url) => Promise.all(datasets.slice(1).map((data) => train(url, data)));
const joined = (server, count) =>
  until(`${count} have joined`, async () => (await server.status()).joined === count);

/** A tab in which `visit(options)` trains, and `events` has what it heard. */
async function openTab(t, url, connectOptions) {
  const tab = await browser.tab();
  t.after(() => tab.close());
  const open = async ({ url, connectOptions, x, y }) => {
    const client = await globalThis.covey.connect(url, connectOptions);
    const events = (globalThis.events = []);
    globalThis.visit = (options) =>
      client.train("t", { x, y }, { onProgress: (event) => events.push(event), ...options });
  };
  await tab.evaluate(open, { url, connectOptions, x: [...datasets[0].x], y: [...datasets[0].y] });
  return {
    tab,
    visit: (options) => tab.evaluate((options) => globalThis.visit(options), options),
    events: () => tab.evaluate(() => globalThis.events.splice(0)),
    reaches: (phase) =>
      tab.waitForFunction((phase) => globalThis.events.at(-1)?.phase === phase, phase, { polling: 50 }),
  };
}

test("one tab of an account trains a task, and the next takes over when it closes", async (t) => {
  const server = await serveTask(t, DENSE, THREE, browser.origin);
  const [first, second] = [await openTab(t, server.url), await openTab(t, `${server.url}/`)];
  const closed = assert.rejects(first.visit());
  await joined(server, 1);

  assert.deepEqual(await second.visit({ maxWait: 700 }), { rounds: 0, reason: "max-wait", version: 0 });
  assert.deepEqual(await second.events(), [{ phase: "held", cause: "other-tab" }]);
  const waiting = second.visit();
  await second.reaches("held");
  await first.tab.close();
  await Promise.all([closed, second.reaches("waiting")]);
  await joined(server, 1);

  const stranger = await openTab(t, server.url, { account: "someone else" });
  const results = await Promise.all([waiting, stranger.visit(), train(server.url, datasets[1])]);
  assert.deepEqual(results, Array(3).fill({ rounds: 1, reason: "done", version: 1 }));
});

test("a tab that is reloaded after its upload does not join the same round again", async (t) => {
  const server = await serveTask(t, DENSE, `${TRAIN}[round]\nclients = 6\ncohort_size = 3`, browser.origin);
  const first = await openTab(t, server.url);
  const [closed, early] = [assert.rejects(first.visit()), others(server.url)];
  await first.reaches("unmasking");
  // Its cohort cannot do without its shares, so they must have arrived before it closes.
  await until("its cohort is summed", () => server.summed() === 1);
  await first.tab.close();

  const second = await openTab(t, server.url);
  assert.equal((await second.visit({ maxWait: 700 })).reason, "max-wait");
  assert.deepEqual(await second.events(), [{ phase: "held", cause: "last-round" }]);
  const next = assert.rejects(second.visit());
  await Promise.all([closed, early, ...datasets.map((data) => train(server.url, data))]);
  await assertMean(server.url, 1, [...datasets, ...datasets]);
  await second.reaches("waiting");
  await second.tab.close();
  await next;
});

test("a tab whose app says no leaves the task to another tab", async (t) => {
  const server = await serveTask(t, DENSE, THREE, browser.origin);
  const [first, second] = [await openTab(t, server.url), await openTab(t, server.url)];
  const patient = first.tab.evaluate(() => globalThis.visit({ mayTrain: () => !globalThis.hidden }));
  await first.reaches("waiting");
  const taking = second.visit();
  await first.tab.evaluate(() => (globalThis.hidden = true));
  await second.reaches("waiting");
  await Promise.all([taking, others(server.url)]);
  await assertMean(server.url, 1, datasets);

  // The second tab's call has ended, so the turn is free again.
  await first.tab.evaluate(() => (globalThis.hidden = false));
  assert.deepEqual((await Promise.all([patient, others(server.url)]))[0].version, 2);
});

test("mayTrain holds a client back before a round, and takes it out of one", async (t) => {
  const server = await serveTask(t, DENSE, THREE);
  let [requests, allowed] = [0, false];
  const url = await startProxy(t, server.url, () => void requests++);
  const events = [];
  const options = { mayTrain: async () => allowed, onProgress: (event) => events.push(event) };
  assert.equal((await train(url, datasets[0], { ...options, maxWait: 400 })).reason, "max-wait");
  assert.deepEqual([events, requests], [[{ phase: "held", cause: "app" }], 0]);

  const visit = train(url, datasets[0], options);
  for (const count of [1, 0, 1]) {
    allowed = count === 1;
    await joined(server, count);
  }
  await Promise.all([visit, others(server.url)]);
  await assertMean(server.url, 1, datasets);
  assert.equal(events.filter(({ step }) => step === 0).length, 1, "it trained once");

  const cause = new Error("no battery");
  await assert.rejects(train(url, datasets[0], { mayTrain: () => Promise.reject(cause) }), {
    code: "callback",
    cause,
  });
});

test("Save-Data ends a call before any request, unless the app overrides it", async (t) => {
  const server = await serveTask(t, DENSE, THREE, browser.origin);
  let requests = 0;
  const { tab, visit } = await openTab(t, await startProxy(t, server.url, () => void requests++));
  const saveData = () => void Object.defineProperty(navigator.connection, "saveData", { value: true });
  await tab.evaluate(saveData);
  assert.deepEqual([await visit(), requests], [{ rounds: 0, reason: "save-data", version: 0 }, 0]);
  assert.equal((await Promise.all([visit({ ignoreSaveData: true }), others(server.url)]))[0].rounds, 1);

  const later = await openTab(t, server.url);
  const waiting = later.visit();
  await joined(server, 1);
  await later.tab.workers()[0].evaluate(saveData);
  assert.deepEqual(await waiting, { rounds: 0, reason: "save-data", version: 1 });
  await joined(server, 0);
});

fullTest("a tab that is offline from its first call waits for the network", async (t) => {
  const server = await serveTask(t, DENSE, THREE, browser.origin);
  const [brief, patient] = [await openTab(t, server.url, { account: "b" }), await openTab(t, server.url)];
  await browser.setOffline(true);
  t.after(() => browser.setOffline(false));
  const visit = patient.visit();
  // Longer than a client waits for a server that has never answered it.
  const outage = sleep(9000);
  assert.equal((await brief.visit({ maxWait: 500 })).reason, "max-wait");
  await outage;
  assert.deepEqual((await patient.events()).at(-1), { phase: "offline", cause: "this device is offline" });
  await browser.setOffline(false);
  await Promise.all([visit, others(server.url)]);
  await assertMean(server.url, 1, datasets);
  assert.equal((await patient.events())[0].phase, "queued");
});

test("a client comes back no sooner than Retry-After says", async (t) => {
  const server = await serveTask(t, DENSE, THREE);
  const [times, events] = [[], []];
  const url = await startProxy(t, server.url, () => {
    const status = [429, 503][times.push(performance.now()) - 1];
    return { status, headers: { "retry-after": "1" } };
  });
  const visit = train(url, datasets[0], { onProgress: (event) => events.push(event) });
  await Promise.all([visit, others(server.url)]);
  assert.ok(times[1] - times[0] >= 1000 && times[2] - times[1] >= 1000, String(times));
  assert.deepEqual(events.slice(1, 3), [{ phase: "held", cause: "server" }, { phase: "queued" }]);

  const busy = await startProxy(t, server.url, () => ({ status: 429, headers: { "retry-after": "600" } }));
  assert.equal((await train(busy, datasets[0], { maxWait: 60_000 })).reason, "max-wait");
});

test("a signal stops a call whatever it is waiting for, and the client can train again", async (t) => {
  const server = await serveTask(t, DENSE, THREE.replace("[train]", "[train]\nepochs = 1000000000"));
  let stalls;
  const client = await connect(await startProxy(t, server.url, ({ route }) => stalls?.(route)));
  t.after(() => client.close());
  const never = () => new Promise(() => {});
  const cases = {
    held: (stop) => ({ mayTrain: () => (stop(), never()) }),
    queued: (stop) => void (stalls = () => (stop(), "stall")),
    offline: (stop) => ((stalls = () => "lose-reply"), { onProgress: ({ cause }) => cause && stop() }),
    downloading: (stop) => void (stalls = (route) => route.length === 64 && (stop(), "stall")),
    "a data function": (stop) => ({ data: () => (stop(), never()) }),
    training: (stop) => ({ onProgress: ({ step }) => step > 0 && stop() }),
  };
  for (const [name, arrange] of Object.entries(cases)) {
    const controller = new AbortController();
    stalls = undefined;
    const { data = datasets[0], ...options } = arrange(() => controller.abort(name)) ?? {};
    const call = client.train("t", data, { ...options, signal: controller.signal });
    await assert.rejects(call, { code: "aborted", cause: name });
  }
  await until("its place is free", async () => (await server.status()).admitted === 0);
});

test("an upload is never sent if the app stops on hearing of it", async (t) => {
  const server = await serveTask(t, DENSE, THREE.replace("clients = 3", "clients = 4"), browser.origin);
  const routes = new Set();
  const { tab } = await openTab(t, await startProxy(t, server.url, ({ route }) => void routes.add(route)));
  const stopped = tab.evaluate(() => {
    const stop = new AbortController();
    const onProgress = ({ phase }) => {
      if (phase !== "uploading") return;
      for (const began = Date.now(); Date.now() - began < 200;);
      stop.abort();
    };
    return globalThis.visit({ signal: stop.signal, onProgress }).catch(({ code }) => code);
  });
  await Promise.all(datasets.map((data) => train(server.url, data)));
  assert.deepEqual([await stopped, routes.has("share"), routes.has("upload")], ["aborted", true, false]);
});
