/**
 * Real clients whose updates are one-hot: each visit raises a weight of its own by 1, and moves no other.
 * So the difference between two versions shows exactly whose updates a round holds, and how often.
 */

import assert from "node:assert/strict";

import { connect } from "@covey/sdk";

import { until } from "./server.mjs";
import { flatWeights } from "./updates.mjs";

export const WEIGHTS = 1000;
export const [COHORT, ROUND] = [3, 6];

/** The gradient of the absolute error is -1 while the output is below the label. */
export const SETTINGS = `
[train]
loss = "mae"
learning_rate = 1
[round]
clients = ${ROUND}
cohort_size = ${COHORT}
deadline = "10m"
step_timeout = "1m"
`;
const LABEL = 10;

export class Visitors {
  #cluster;
  #url;
  #stop = new AbortController();
  #visits = [];
  /** Each version's weights, as they were first seen. */
  #models = [];
  /** The visits that have trained and joined a cohort. */
  joined = new Set();

  constructor(scope, cluster, url) {
    [this.#cluster, this.#url] = [cluster, url];
    scope.after(() => this.#stop.abort());
  }

  get count() {
    return this.#visits.length;
  }

  /** Each goes on until it is told that it counted. */
  send(count, url = this.#url) {
    for (let i = 0; i < count; i++) {
      const visit = this.#visit(this.count, url);
      // `settle` reports a failure.
      visit.catch(() => undefined);
      this.#visits.push(visit);
    }
  }

  async #visit(weight, url) {
    const data = { x: new Float32Array(WEIGHTS), y: Float32Array.of(LABEL) };
    data.x[weight] = 1;
    const onProgress = ({ phase }) => phase === "waiting" && this.joined.add(weight);
    const client = await connect(url);
    try {
      return await client.train("t", data, { signal: this.#stop.signal, onProgress });
    } finally {
      client.close();
    }
  }

  /** Sends as many more as it takes to fill rounds, until all have counted. Gives the rounds' records. */
  async untilCounted() {
    let history;
    await until(
      "every visitor has counted",
      async () => {
        await Promise.all(this.#visits.map((visit) => Promise.race([visit, undefined])));
        ({ history } = await this.#cluster.status());
        const waiting = this.count - history.reduce((sum, { clients }) => sum + clients, 0);
        if (waiting % ROUND > 0) this.send(ROUND - (waiting % ROUND));
        return waiting <= 0;
      },
      200,
    );
    return history;
  }

  /** The same, and then it checks every version. */
  async settle() {
    await this.#check(await this.untilCounted(), await Promise.all(this.#visits));
  }

  async round() {
    this.send(ROUND);
    await this.settle();
  }

  async #check(history, results) {
    assert.ok(history.length >= this.#models.length - 1, "a committed round is lost");
    for (const { rounds, reason } of results) assert.deepEqual([rounds, reason], [1, "done"]);
    for (const node of this.#cluster.up) await this.#compareModels(node, history.length);

    const holders = results.map(() => []);
    history.forEach(({ round, clients }, before) => {
      assert.equal(round, before + 1);
      const [old, next] = this.#models.slice(before);
      const sum = next.map((weight, i) => (weight - old[i]) * clients);
      const isWhole = (value) => Math.abs(value - Math.round(value)) < 0.02 && value > -0.5;
      assert.ok(sum.every(isWhole), `version ${round} is no mean of ${clients} updates`);
      const counted = sum.flatMap((times, visit) => Array(Math.round(times)).fill(visit));
      assert.equal(counted.length, clients);
      for (const visit of counted) holders[visit].push(round);
    });
    const told = results.map(({ version }) => [version]);
    assert.deepEqual(holders, told, "each update must be once in the version that its client was told");
  }

  async #compareModels(node, latest) {
    const client = await connect(node.url);
    for (let version = 0; version <= latest; version++) {
      const model = await client.model("t", { version });
      const weights = await flatWeights(model);
      model.dispose();
      assert.deepEqual(weights, (this.#models[version] ??= weights), `two models share version ${version}`);
    }
    client.close();
  }
}
