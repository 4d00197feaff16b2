/** A server with a task of statistics, clients that report to it, and a real table. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";

import { connect } from "@covey/sdk";

import { startAggregator } from "../../tools/aggregator.mjs";
import { root } from "../../tools/run.mjs";
import { ADMIN_TOKEN, bearer, files, run } from "./operator.mjs";

export const realTable = (name) =>
  JSON.parse(readFileSync(join(root, "node_modules/vega-datasets/data", `${name}.json`), "utf8"));

/** A field's table in a task file. JSON's values are also TOML's. */
export function field(name, keys) {
  const lines = Object.entries(keys).map(([key, value]) => `${key} = ${JSON.stringify(value)}`);
  return `\n[statistics.fields.${JSON.stringify(name)}]\n${lines.join("\n")}\n`;
}

/** Serves the task `t` until the test ends. */
export async function serveStatistics(t, settings, flags = []) {
  // Hooks run in order, and the server must end before its folder goes.
  t.after(() => running?.kill());
  const file = files(t);
  const task = file("task.toml", `name = "t"\n${settings}`);
  const start = (address) =>
    startAggregator([task, "--listen", address, "--data-dir", file("data"), ...flags], {
      COVEY_ADMIN_TOKEN: ADMIN_TOKEN,
    });
  let running = undefined;
  running = await start("127.0.0.1:0");
  const { url } = running;
  const get = async (path) => (await fetch(`${url}/v1/admin/tasks/t${path}`, bearer(ADMIN_TOKEN))).json();
  return {
    url,
    file,
    get,
    admin: (...args) => run([...args, "--server", url]),
    latest: async () => (await get("/statistics")).windows.at(-1),
    async crashAndRestart() {
      await running.kill();
      running = await start(new URL(url).host);
    },
  };
}

/** As a new client, which has the `token` and the `policy`. */
export async function report(url, records, { token, policy, task = "t", ...options } = {}) {
  const client = await connect(url, { token, policy });
  return client.report(task, records, options).finally(() => client.close());
}

export const reportAll = (url, datasets, options) =>
  Promise.all(datasets.map((records) => report(url, records, options)));

/** Leaves at that phase of its cohort. */
export function dropOut(url, records, at, options) {
  const stop = new AbortController();
  const onProgress = ({ phase }) => phase === at && stop.abort();
  return assert.rejects(report(url, records, { ...options, signal: stop.signal, onProgress }), {
    code: "aborted",
  });
}
