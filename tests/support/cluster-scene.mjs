/** What the tests of a cluster's faults share: three nodes behind nginx, and a round held at any step. */

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, it } from "node:test";

import { startStorage } from "../../tools/services.mjs";
import { Gate, lockTable } from "./cluster-faults.mjs";
import { COHORT, ROUND, SETTINGS, Visitors, WEIGHTS } from "./cluster-visitors.mjs";
import { Cluster, linearModel, newDatabase, withScope } from "./cluster.mjs";
import { until } from "./server.mjs";

export const LEASE_MS = 4000;
export const ROLES = ["the task's host", "a cohort's node"];

if (!process.env.COVEY_TEST_BLOB_URL) after(await startStorage());
const { COVEY_TEST_DATABASE_URL: SERVER, COVEY_TEST_BLOB_URL: BUCKET, AWS_ENDPOINT_URL } = process.env;
// Each node that runs has one.
process.setMaxListeners(100);
const model = linearModel({ after }, WEIGHTS);

/** A cluster with a gate before its nginx, and one before its blob store. */
class Scene {
  async start(options = {}) {
    const { scope } = this;
    this.store = await Gate.start(scope, AWS_ENDPOINT_URL);
    this.cluster = await Cluster.start(scope, {
      model,
      settings: SETTINGS,
      database: "database" in options ? undefined : await newDatabase(SERVER),
      blobs: `${BUCKET}/${randomUUID()}`,
      flags: ["--lease", `${LEASE_MS}ms`],
      env: { AWS_ENDPOINT_URL: this.store.url },
      ...options,
    });
    this.front = await Gate.start(scope, this.cluster.nginx.url);
    this.visitors = new Visitors(scope, this.cluster, this.front.url);
    return this;
  }

  /** Sends a round's visitors and holds them at `step`. Gives the function that lets them go on. */
  async reach(step) {
    const { cluster, front, store, visitors } = this;
    if (step === "gathering") {
      // One cohort's sum is stored, and one client waits for the next.
      visitors.send(COHORT + 1);
      await until("all have joined", () => visitors.joined.size === visitors.count);
      await until("a sum is stored", async () => (await cluster.cohorts("summed")).length === 1);
      return () => visitors.send(COHORT - 1);
    }
    if (step === "transaction") {
      const lock = await lockTable(this.scope, cluster, "versions");
      visitors.send(ROUND);
      await lock.untilWaited();
      return lock.unlock;
    }
    visitors.send(ROUND);
    const writes = ({ method, url }, isSum) =>
      method === "PUT" && /\/[0-9a-f]{32}$/.test(url) && url.includes("/sums/") === isSum;
    if (step === "sum") return store.hold(ROUND / COHORT, (request) => writes(request, true));
    if (step === "commit") return store.hold(1, (request) => writes(request, false));
    return front.hold(ROUND, ({ route }) => route === step);
  }

  /** The same, with the node in `role`, and the cohorts that only it can finish. */
  async aim(role, step) {
    for (let tries = 0; tries < 5; tries++) {
      const release = await this.reach(step);
      const host = await this.cluster.host();
      const runners = (await this.cluster.cohorts("running", "summed")).map(({ node }) => node);
      const victim = role === ROLES[0] ? host : runners.find((node) => node !== host);
      const doomed = (await this.cluster.cohorts("running")).filter(({ node }) => node === victim);
      if (victim) return { victim, doomed, release };
      await release();
      await this.visitors.settle();
    }
    assert.fail("the host runs every cohort itself");
  }

  async assertFailed(cohorts) {
    const ids = (list) => list.map(({ id }) => id);
    assert.deepEqual(ids(await this.cluster.cohorts("failed")), ids(cohorts), "the cohorts that failed");
  }

  assertOneUploadEach() {
    assert.equal(this.front.routes.filter((route) => route === "upload").length, this.visitors.count);
  }
}

export function scenario(name, play) {
  it(name, (t) =>
    withScope(async (scope) => {
      const scene = Object.assign(new Scene(), { scope });
      await play(scene, t).catch((error) => {
        for (const { url, log } of scene.cluster?.nodes ?? []) t.diagnostic(`The log of ${url}:\n${log}`);
        throw error;
      });
    }),
  );
}
