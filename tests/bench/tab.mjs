/** Times the built package in one tab of a real cohort or batch, whose other members run in this process. */

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";

import { connect } from "@covey/sdk";

import { findChromium } from "../../tools/setup.mjs";
import { temporaryFolder } from "../support/app.mjs";
import { EXACT, serveBatches } from "../support/batches.mjs";
import { LOOPBACK_ONLY } from "../support/browser.mjs";
import { serveTask, startProxy, until } from "../support/server.mjs";
import { takePart } from "./member.mjs";
import { withScope } from "./scope.mjs";

/** The messages of a round, each of which follows some of the client's work. */
const STEPS = ["advertise", "share", "upload", "unmask"];
/** The first is on the 64-bit ring, and is not among those of which the median is taken. */
const ROUNDS = 6;

const sum = (values) => values.reduce((total, value) => total + value);

/** Without Playwright, whose recording of each upload takes longer than the masks do. */
function openTab(scope, url) {
  const profile = `--user-data-dir=${temporaryFolder(scope.after)}`;
  const flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"];
  const browser = spawn(findChromium(), [...flags, LOOPBACK_ONLY, profile, url], { stdio: "ignore" });
  const exited = once(browser, "exit");
  const close = () => (browser.kill(), exited);
  process.once("exit", close);
  scope.after(close);
}

/**
 * Two proxies. The tab works on each step while the others wait with theirs done, so that it has the
 * machine to itself. `steps` gets the time that it took from the replies to its next requests.
 */
async function takeTurns(scope, server, neighbours) {
  const steps = [];
  let [theirs, open, answered, seconds] = [0, 0, 0, 0];
  const forOthers = await startProxy(scope, server, async ({ route }) => {
    if (!STEPS.includes(route)) return;
    const step = Math.floor(theirs++ / neighbours);
    await until("the tab has taken its step", () => steps.length > step);
  });
  const forTab = await startProxy(scope, server, async ({ route, body, arrived, closed }) => {
    // A client does no work before these, and the others are at theirs.
    const asksAtOnce = route === "poll" || route === "check-in";
    if (open++ === 0 && !asksAtOnce) seconds += Math.max(0, arrived - answered) / 1000;
    closed.then(() => ([open, answered] = [open - 1, performance.now()]));
    if (STEPS.includes(route)) {
      steps.push({ route, seconds, bytes: body.length });
      seconds = 0;
    } else {
      const due = neighbours * Math.min(steps.length + 1, ROUNDS * STEPS.length);
      await until("the others have taken their step", () => theirs >= due);
    }
  });
  return { forOthers, forTab, steps };
}

/** All of a tab's own work in a round, in seconds: the median, its steps, and the first round's. */
export function timeTab(origin, model, length, neighbours) {
  return withScope(async (scope) => {
    const round = `[round]\nclients = ${neighbours + 1}\ndeadline = "1h"\nstep_timeout = "5m"`;
    const { url } = await serveTask(scope, model, `[train]\nlearning_rate = 1e-4\n${round}`, origin);
    const { forOthers, forTab, steps } = await takeTurns(scope, url, neighbours);
    const others = await Promise.all(Array.from({ length: neighbours }, () => connect(forOthers)));
    scope.after(() => others.forEach((client) => client.close()));
    openTab(scope, `${origin}/tests/bench/tab.html?server=${forTab}&rounds=${ROUNDS}`);
    // A browser is busy for a while after it starts.
    await sleep(5000);
    await Promise.all(others.map((client) => takePart(client, ROUNDS)));

    const [first, ...rounds] = Array.from({ length: ROUNDS }, (_, round) => {
      const own = steps.splice(0, STEPS.length);
      assert.equal(own.map(({ route }) => route).join(), STEPS.join(), "the tab missed a step");
      assert.equal(Math.round(own[2].bytes / length), round === 0 ? 8 : 4, "bytes a value");
      return { steps: own, seconds: sum(own.map(({ seconds }) => seconds)) };
    });
    return { ...rounds.sort((a, b) => a.seconds - b.seconds)[rounds.length >> 1], first: first.seconds };
  });
}

/**
 * The medians of a tab's seconds from the offer of a batch: until it has `sealed` and masked its report, and
 * until it has also stored it, paid for it and `sent` its first bytes.
 */
export function timeReport(origin, model, length) {
  return withScope(async (scope) => {
    const settings = `[train]\nlearning_rate = 1e-4\n[round]\nclients = 3\n[helper]${EXACT}`;
    const server = await serveBatches(scope, settings, { model, flags: ["--allow-origin", origin] });
    const [sealed, reports] = [[], []];
    let offered = 0;
    const forTab = await startProxy(scope, server.url, ({ route, body, arrived, closed }) => {
      const seconds = (arrived - offered) / 1000;
      if (route === "offer") closed.then(() => (offered = performance.now()));
      if (route === "reports") reports.push({ seconds, bytes: body.length });
      return route === "sealed" && sealed.push(seconds) && { status: 204 };
    });
    openTab(scope, `${origin}/tests/bench/tab.html?server=${forTab}&rounds=${ROUNDS}&tells=1`);
    for (let round = 0; round < ROUNDS; round++) {
      await until("the tab has uploaded", () => reports.length > round);
      // A browser is busy for a while after it starts, and the first round is not timed.
      if (round === 0) await sleep(5000);
      for (const client of [await connect(server.url), await connect(server.url)])
        await takePart(client, 1).finally(() => client.close());
    }
    assert.deepEqual([sealed.length, reports.length], [ROUNDS, ROUNDS], "the tab's reports");
    for (const { bytes } of reports.slice(1)) assert.equal(Math.round(bytes / length), 4, "bytes a value");
    const median = ([, ...warm]) => warm.sort((a, b) => a - b)[warm.length >> 1];
    return { sealed: median(sealed), sent: median(reports.map(({ seconds }) => seconds)) };
  });
}
