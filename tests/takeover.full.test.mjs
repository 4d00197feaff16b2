/** A user's live page takes over from one that is gone or frozen. Places here outlast the tests. */

import assert from "node:assert/strict";
import { after, test } from "node:test";

import { startBrowser } from "./support/browser.mjs";
import { SECRET, serve, sign } from "./support/operator.mjs";
import { startProxy, until } from "./support/server.mjs";
import { DENSE, examples, THREE, train } from "./support/updates.mjs";

const browser = await startBrowser({ webgpu: false });
after(() => browser.close());
const data = examples(20, 1);
const settings = `${THREE}\nstep_timeout = "10m"\ndeadline = "10m"\n[evaluate]`;
const start = (t, ...flags) =>
  serve(t, ["--allow-origin", browser.origin, ...flags], { model: DENSE, settings });

async function openTab(t) {
  const tab = await browser.tab();
  t.after(() => tab.close());
  return tab;
}

/** Starts a call, whose result is then in `ended`, and waits until it reaches the phase. */
async function begin(tab, url, { token, call = "train", phase = "waiting" } = {}) {
  const visit = async ([url, token, call, x, y]) => {
    const client = await globalThis.covey.connect(url, { token });
    globalThis.ended = client[call]("t", { x, y }, { onProgress: (event) => (globalThis.last = event) });
  };
  await tab.evaluate(visit, [url, token, call, [...data.x], [...data.y]]);
  await reaches(tab, phase);
}

const reaches = (tab, phase) =>
  tab.waitForFunction((phase) => globalThis.last?.phase === phase, phase, { polling: 50 });

test("the page behind a link gets its user's place", async (t) => {
  const [server, tab, token] = [await start(t, "--jwt-secret", SECRET), await openTab(t), await sign()];
  for (const call of ["evaluate", "evaluate", "train", "train"]) {
    await tab.goto(`${browser.origin}/?${Math.random()}`);
    await tab.waitForFunction(() => globalThis.covey);
    await begin(tab, server.url, { token, call });
  }
  assert.equal((await server.status()).admitted, 1);
  const others = ["b", "c"].map(async (sub) => train(server.url, data, {}, { token: await sign({ sub }) }));
  const results = await Promise.all([tab.evaluate(() => globalThis.ended), ...others]);
  assert.deepEqual(results, Array(3).fill({ rounds: 1, reason: "done", version: 1 }));
});

test("a page that trains round after round gives up no place", async (t) => {
  const [server, tab, routes] = [await start(t), await openTab(t), new Set()];
  const url = await startProxy(t, server.url, ({ route }) => void routes.add(route));
  const twice = async ([url, x, y]) => {
    const client = await globalThis.covey.connect(url);
    for (const rounds of [2, 1]) await client.train("t", { x, y }, { rounds });
  };
  const others = [1, 2].map(() => train(server.url, data, { rounds: 3 }));
  await Promise.all([tab.evaluate(twice, [url, [...data.x], [...data.y]]), ...others]);
  assert.deepEqual([routes.has("upload"), routes.has("leave")], [true, false]);
});

test("a tab takes over from one that is frozen, which then does not count in the same round", async (t) => {
  const [server, frozen, live] = [await start(t), await openTab(t), await openTab(t)];
  await begin(frozen, server.url);
  await begin(live, server.url, { phase: "held" });
  // Headless Chromium freezes no page, since all are visible. A debugger stops one as well.
  const devtools = await frozen.context().newCDPSession(frozen);
  await devtools.send("Debugger.enable");
  await devtools.send("Debugger.pause");
  const stopped = frozen.evaluate(() => 0);
  await reaches(live, "waiting");
  assert.equal((await server.status()).admitted, 1);

  await devtools.detach();
  await stopped;
  await reaches(frozen, "held");
  await Promise.all([
    live.evaluate(() => globalThis.ended),
    train(server.url, data),
    train(server.url, data),
  ]);
  await reaches(frozen, "waiting");
  await until("it is in the next round", async () => (await server.status()).joined === 1);
  assert.equal((await server.status()).round, 1);
});
