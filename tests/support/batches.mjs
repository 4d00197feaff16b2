/** An aggregator and its helper as two processes, with a gate between them, and visitors who upload once. */

import assert from "node:assert/strict";

import { connect } from "@covey/sdk";

import { startAggregator, startHelper } from "../../tools/aggregator.mjs";
import { Gate } from "./cluster-faults.mjs";
import { ADMIN_TOKEN, bearer, files, run, sample } from "./operator.mjs";
import { until } from "./server.mjs";
import { field } from "./statistics.mjs";
import { DENSE, flatWeights } from "./updates.mjs";

export const HELPER_TOKEN = "the aggregator's token at its helper";
export const EXACT = '\n[privacy]\nmechanism = "none"\n';

/** Each visitor's value is a digit of its own, so a sum shows who is in it and how often. */
export const DIGITS = field("digit", { type: "integer", range: [0, 1e9], operators: ["sum"] });
export const digit = (visitor) => [{ digit: 10 ** visitor }];

/** A server that keeps its address when it is started again. */
async function restartable(t, start) {
  t.after(() => running?.kill());
  let running = undefined;
  running = await start("127.0.0.1:0");
  const { url, key } = running;
  return {
    url,
    key,
    log: () => running.log(),
    kill: () => running.kill(),
    async start(...args) {
      running = await start(new URL(url).host, ...args);
    },
    async stop() {
      process.kill(running.pid, "SIGTERM");
      assert.deepEqual(await running.exited, [0, null]);
    },
  };
}

/** A helper behind a gate. `table` is what a task file needs in order to use it. */
export async function gatedHelper(t, flags = ["--min-reports", "3"]) {
  let file = undefined;
  const helper = await restartable(t, (address, own = flags) => {
    file ??= files(t);
    const args = ["--listen", address, "--data-dir", file("data"), ...own];
    return startHelper(args, { COVEY_HELPER_TOKEN: HELPER_TOKEN });
  });
  const gate = await Gate.start(t, helper.url);
  const addKey = async () =>
    (await run(["helper", "key", "add", "--data-dir", file("data")])).split(" ").at(-1);
  return { ...helper, gate, addKey, table: `\n[helper]\nurl = "${gate.url}"\nkey = "${helper.key}"\n` };
}

/** Serves the task `t`. Its `settings` have a `[helper]`, and a task of statistics has a `model` of null. */
export async function serveBatches(t, settings, { model = DENSE, flags = [], env } = {}) {
  let file = undefined;
  const server = await restartable(t, (address) => {
    file ??= files(t);
    const text = `name = "t"\n${model ? `model = ${JSON.stringify(model)}\n` : ""}${settings}`;
    return startAggregator(
      [file("task.toml", text), "--listen", address, "--data-dir", file("data"), ...flags],
      {
        COVEY_ADMIN_TOKEN: ADMIN_TOKEN,
        COVEY_HELPER_TOKEN: HELPER_TOKEN,
        ...env,
      },
    );
  });
  const get = (path) => fetch(server.url + path, bearer(ADMIN_TOKEN));
  const status = async () => (await get("/v1/admin/tasks/t")).json();
  return {
    ...server,
    status,
    admin: (...args) => run([...args, "--server", server.url]),
    metric: async (series) => sample(await (await get("/metrics")).text(), series),
    /** Gives the first status of which the condition holds. */
    async until(what, holds) {
      let last;
      await until(what, async () => holds((last = await status())), 20).catch((cause) => {
        throw new Error(`${cause.message}\n${JSON.stringify(last?.batch)}\n${server.log()}`, { cause });
      });
      return last;
    },
  };
}

/** Linear in 1,000 inputs, with this loss, each visitor raises a weight of its own by 1 and moves no other. */
export const ONE_HOT = '[train]\nloss = "mae"\nlearning_rate = 1\n';

export function oneHot(visitor) {
  const x = new Float32Array(1000);
  x[visitor] = 1;
  return { x, y: Float32Array.of(10) };
}

/** The one-hot visitors in each of these rounds, each as often as it counted. */
export async function visitorsIn(url, history) {
  const client = await connect(url);
  const weights = async (version) => {
    const model = await client.model("t", { version });
    return flatWeights(model).finally(() => model.dispose());
  };
  const rounds = [];
  for (const { version, clients } of history) {
    const [old, next] = [await weights(version - 1), await weights(version)];
    const sum = next.map((weight, i) => (weight - old[i]) * clients);
    const isWhole = (value) => Math.abs(value - Math.round(value)) < 0.02 && value > -0.5;
    assert.ok(sum.every(isWhole), `version ${version} is no mean of ${clients} updates`);
    rounds.push(sum.flatMap((times, visitor) => Array(Math.abs(Math.round(times))).fill(visitor)));
  }
  client.close();
  return rounds;
}
