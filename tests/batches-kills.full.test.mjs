/**
 * Nothing is lost: either server is killed at each step of a batch, and so is a cluster's node. Each
 * visitor's update is one-hot, so the versions show that every stored report counts exactly once.
 */

import assert from "node:assert/strict";
import { after, describe, it } from "node:test";

import {
  EXACT,
  HELPER_TOKEN,
  ONE_HOT,
  gatedHelper,
  oneHot,
  serveBatches,
  visitorsIn,
} from "./support/batches.mjs";
import { Gate, lockTable } from "./support/cluster-faults.mjs";
import { scenario } from "./support/cluster-scene.mjs";
import { linearModel } from "./support/cluster.mjs";
import { until } from "./support/server.mjs";
import { train } from "./support/updates.mjs";

const model = linearModel({ after }, 1000);
const settings = (helper) => `${ONE_HOT}${helper.table}${EXACT}[round]\nclients = 3\nstep_timeout = "1s"\n`;
const range = (count) => Array.from({ length: count }, (_, index) => index);

/** Has the first request that matches wait for `fault`, before its server has it or after. Its sender gets no reply. */
function strike(gate, target, matches, when, fault) {
  return new Promise((resolve, reject) => {
    const mend = gate.answer(async ({ method, url, headers, body, cut, route }) => {
      if (!matches({ method, route })) return;
      mend();
      const { authorization = "", "content-type": type = "" } = headers;
      const request = { method, headers: { authorization, "content-type": type }, body };
      const served = when === "after" && fetch(target + url, request).then((reply) => assert.ok(reply.ok));
      await Promise.resolve(served).then(fault).then(resolve, reject);
      cut();
      return "stall";
    });
  });
}

/** Three more visitors, one after another. */
async function visit(url, round) {
  for (const visitor of range(3)) {
    const { rounds, reason } = await train(url, oneHot(3 * round + visitor));
    assert.deepEqual([rounds, reason], [1, "done"]);
  }
}

async function assertEachCountedOnce(url, status, visitors) {
  let last;
  await until("all have counted", async () => {
    last = await status();
    return last.history.reduce((sum, { clients }) => sum + clients, 0) >= visitors;
  });
  const counted = (await visitorsIn(url, last.history)).flat().sort((a, b) => a - b);
  assert.deepEqual(counted, range(visitors));
  const lost = last.failures.filter(
    ({ cause }) => !cause.startsWith("reports wait: the helper is unavailable"),
  );
  assert.deepEqual(lost, []);
}

const route = (wanted) => (request) => request.route.split("?")[0] === wanted;
const STEPS = {
  open: route("batches"),
  verify: route("verify"),
  release: route("release"),
  // The aggregator has stored the sum, and is committing it.
  discard: ({ method }) => method === "DELETE",
};

describe("a kill", { concurrency: 2 }, () => {
  for (const victim of ["aggregator", "helper"]) {
    it(`of the ${victim} before and after each step loses no report`, async (t) => {
      const helper = await gatedHelper(t);
      const server = await serveBatches(t, settings(helper), { model });
      const front = await Gate.start(t, server.url);
      const doomed = victim === "helper" ? helper : server;
      const restart = () => doomed.kill().then(() => doomed.start());
      const steps = Object.values(STEPS).map((matches) => [helper.gate, helper.url, matches]);
      if (doomed === server)
        steps.push([front, server.url, route("offer")], [front, server.url, route("reports")]);
      let rounds = 0;
      for (const [gate, target, matches] of steps) {
        for (const when of ["before", "after"]) {
          await Promise.all([strike(gate, target, matches, when, restart), visit(front.url, rounds++)]);
          await server.until(`round ${rounds}`, ({ round }) => round === rounds);
        }
      }
      await assertEachCountedOnce(server.url, server.status, 3 * rounds);
    });
  }
});

scenario("a cluster loses its task's host at each step, and no report", async (scene) => {
  const helper = await gatedHelper(scene.scope);
  const { cluster, front } = await scene.start({
    settings: settings(helper),
    flags: ["--lease", "2s"],
    env: { AWS_ENDPOINT_URL: process.env.AWS_ENDPOINT_URL, COVEY_HELPER_TOKEN: HELPER_TOKEN },
  });
  let [rounds, lost] = [0];
  const loseHost = async () => (lost = await cluster.host()).kill();
  const inCommit = async () => {
    const lock = await lockTable(scene.scope, cluster, "versions");
    return { struck: lock.untilWaited().then(loseHost).then(lock.unlock) };
  };
  const faults = [
    () => ({ struck: strike(front, cluster.nginx.url, route("reports"), "after", loseHost) }),
    () => ({ struck: strike(helper.gate, helper.url, STEPS.verify, "after", loseHost) }),
    () => ({ struck: strike(helper.gate, helper.url, STEPS.release, "after", loseHost) }),
    inCommit,
  ];
  for (const arm of faults) {
    const { struck } = await arm();
    await Promise.all([struck, visit(front.url, rounds++)]);
    await until(`round ${rounds}`, async () => (await cluster.status()).round === rounds);
    await lost.start();
    await cluster.untilLeasesSettle();
  }
  await assertEachCountedOnce(cluster.nginx.url, () => cluster.status(), 3 * rounds);
  await until(
    "the reports are deleted",
    async () => !(await cluster.rows("SELECT batch FROM reports")).length,
  );
});
