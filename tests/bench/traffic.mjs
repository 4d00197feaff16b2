/** The share of a small site's visitors whose training counts, with default settings and real page loads. */

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { connect } from "@covey/sdk";

import { gatedHelper, serveBatches } from "../support/batches.mjs";
import { elsewhere, visitElsewhere } from "../support/elsewhere.mjs";
import { startProxy } from "../support/server.mjs";
import { examples, random, train } from "../support/updates.mjs";
import { withScope } from "./scope.mjs";
import { figure, verdict } from "./table.mjs";

/** Ranges, in the visitors' seconds. A device takes the same time to train on each of its pages. */
const [VISIT, PAGE, TRAINING] = [
  [20, 60],
  [5, 25],
  [0, 10],
];
/** In the same seconds, before a request reaches the server. One that is cut off sooner never does. */
const [REQUEST, UPLOAD] = [0.1, 1];
/** While any client works, the visitors' clock runs this much faster than the one that it works by. */
const SPEED = 10;
/** The default of `round.clients`. */
const BATCH = 100;

/** The visitors' time. It skips only the stretches in which no client has anything to do. */
class Clock {
  now = 0;
  working = new Set();
  #timers = [];

  until(time) {
    return new Promise((wake) => this.#timers.push({ time, wake }));
  }

  /** Runs until `work` has ended. */
  async run(work) {
    let isOver = false;
    const ended = work.finally(() => (isOver = true));
    ended.catch(() => undefined);
    for (let last = performance.now(); !isOver;) {
      await sleep(1);
      const real = performance.now();
      this.now += ((real - last) / 1000) * SPEED;
      last = real;
      this.#timers.sort((a, b) => a.time - b.time);
      if (this.working.size === 0) this.now = Math.max(this.now, this.#timers[0]?.time ?? 0);
      while (this.#timers[0]?.time <= this.now) this.#timers.shift().wake();
    }
    return ended;
  }
}

/** One page: it trains as soon as it loads, and goes at `end` whatever it is doing. Gives its last phase. */
async function page(clock, end, { url, options, data, seconds, onTrained }) {
  const [self, gone] = [{}, clock.until(end)];
  let [last, isGone] = ["connecting", false];
  clock.working.add(self);
  const client = await connect(url, options);
  async function slowly() {
    clock.working.delete(self);
    await clock.until(clock.now + seconds);
    if (!isGone) clock.working.add(self);
    return data;
  }
  function onProgress({ phase, step, steps }) {
    last = phase === "training" && step === steps ? "trained" : phase;
    if (last === "trained") onTrained();
  }
  const call = client.train("t", slowly, { onProgress }).then(
    () => (last = "ended"),
    (error) => assert.equal(error.code, "closed", error.message),
  );
  const idle = () => clock.working.delete(self);
  call.then(idle, idle);
  await gone;
  isGone = true;
  client.close();
  await call;
  return last;
}

async function measure(scope, online, visitors) {
  visitElsewhere(scope);
  const helper = await gatedHelper(scope, []);
  const server = await serveBatches(scope, helper.table);
  /** By batch, the reports that reached the server. They only say how many are needed to fill it. */
  const batches = new Map();
  const proxy = await startProxy(scope, server.url, async ({ route, url, body, closed }) => {
    const arrives = sleep((1000 * (route === "reports" ? UPLOAD : REQUEST)) / SPEED, true);
    if (!(await Promise.race([arrives, closed.then(() => false)]))) return "stall";
    const batch = /batches\/(\w+)/.exec(url)?.[1];
    if (batch) batches.set(batch, (batches.get(batch) ?? new Set()).add(body.toString("base64")));
  });
  const [url, clock, next] = [elsewhere(proxy), new Clock(), random(Math.round(1000 * online))];
  const between = ([least, most]) => least + next() * (most - least);
  const [trained, cuts] = [new Set(), []];

  const visits = [];
  for (let at = 0, arrival = 0; at < visitors; at++) {
    arrival -= (Math.log(1 - next()) * (VISIT[0] + VISIT[1])) / 2 / online;
    const [leaves, ends] = [arrival + between(VISIT), []];
    for (let end = arrival; end < leaves; ends.push(Math.min(end, leaves))) end += between(PAGE);
    const options = { helper: helper.key, account: `visitor ${at}` };
    const visitor = { url, options, data: examples(10, at), seconds: between(TRAINING) };
    const browse = async () => {
      for (const end of ends)
        cuts.push(await page(clock, end, { ...visitor, onTrained: () => trained.add(at) }));
    };
    visits.push(clock.until(arrival).then(browse));
  }
  await clock.run(Promise.all(visits));

  // Later visitors would fill the last batch. These stand in for them, and are taken off the count.
  let fillers = 0;
  while ([...batches.values()].some(({ size }) => size < BATCH)) {
    assert.ok(fillers < 3 * BATCH, "a batch does not fill");
    const options = { helper: helper.key, account: `filler ${fillers++}` };
    assert.equal((await train(url, examples(10, fillers), {}, options)).rounds, 1);
  }
  const { history } = await server.until(
    "all batches commit",
    ({ history }) => history.length >= batches.size,
  );
  const counted = history.reduce((sum, { clients }) => sum + clients, 0) - fillers;
  assert.ok(counted <= trained.size, "a visitor counted twice");
  const cutAt = (...phases) => cuts.filter((last) => phases.includes(last)).length;
  const share = counted / trained.size;
  return [
    ...[online, clock.now / 3600, visitors, cuts.length].map(figure),
    ...[cutAt("connecting", "queued", "downloading", "training"), cutAt("trained", "uploading")].map(String),
    ...[trained.size, counted].map(String),
    `${figure(100 * share)}%`,
    verdict("95%", share >= 0.95),
  ];
}

export async function traffic({ quick }) {
  const rows = [];
  for (const online of [0.3, 2, 10])
    rows.push(await withScope((scope) => measure(scope, online, quick ? 30 : 290)));
  const titles =
    "Online,Hours,Visitors,Pages,Cut before training ended,Cut after,Trained,Counted,Share,Target";
  return [titles.split(","), ...rows];
}
