/** Nodes that keep the database, and lose each other or the blob store. `settle` checks every version. */

import assert from "node:assert/strict";
import { describe } from "node:test";

import { Gate } from "./support/cluster-faults.mjs";
import { ROLES, scenario } from "./support/cluster-scene.mjs";
import { ROUND } from "./support/cluster-visitors.mjs";
import { startLink } from "./support/link.mjs";

/** nginx reaches each node at its port, and the other nodes reach it over a link. */
async function partition(scene, step) {
  const links = [];
  const { cluster, visitors } = await scene.start({
    async envOf(url) {
      const link = await startLink(scene.scope, new URL(url).port);
      links.push(link);
      return { COVEY_ADVERTISE_URL: link.url };
    },
  });
  const leases = () => cluster.rows("SELECT id FROM nodes ORDER BY id");
  const before = await leases();
  await visitors.round();
  const { release } = await scene.aim(ROLES[1], step);
  links.forEach((link) => link.cut());
  await release();
  await visitors.settle();
  await visitors.round();

  links.forEach((link) => link.mend());
  await visitors.round();
  assert.deepEqual(await leases(), before, "the partition cost a node its lease");
  await scene.assertFailed([]);
}

async function breakOneBlobStore(scene, role, decide) {
  const stores = new Map();
  const { cluster, visitors } = await scene.start({
    async envOf(url) {
      const store = await Gate.start(scene.scope, process.env.AWS_ENDPOINT_URL);
      stores.set(url, store);
      return { AWS_ENDPOINT_URL: store.url };
    },
  });
  await visitors.round();
  const { victim, doomed, release } = await scene.aim(role, "upload");
  const mend = stores.get(victim.url).answer(decide);
  await release();
  await cluster.untilLeasesSettle(cluster.nodes.filter((node) => node !== victim));
  const readiness = await victim.get("/readyz");
  assert.equal(readiness.status, 503);
  assert.match((await readiness.json()).message, /cannot use the blob store/);
  // nginx still sends it clients, who must get their model all the same.
  visitors.send(ROUND);
  await visitors.untilCounted();

  mend();
  await cluster.untilLeasesSettle();
  await visitors.round();
  await scene.assertFailed(doomed);
  assert.equal((await victim.get("/readyz")).status, 200);
}

const refuseWrites = ({ method }) => method === "PUT" && { status: 403 };

describe("a cluster", { concurrency: 6 }, () => {
  for (const step of ["gathering", "share"])
    scenario(`goes on when its nodes lose each other at the ${step}`, (scene) => partition(scene, step));

  scenario("takes the cohorts of a node whose blob store is silent", (scene) =>
    breakOneBlobStore(scene, ROLES[1], () => "stall"),
  );
  scenario("takes the cohorts of a node whose writes of blobs hang", (scene) =>
    breakOneBlobStore(scene, ROLES[1], ({ method }) => method === "PUT" && "stall"),
  );
  scenario(
    "answers nginx in time while the blob store is silent, so as not to pass for frozen",
    async (scene) => {
      const { cluster, store, visitors } = await scene.start({ size: 1 });
      await visitors.round();
      const [{ weights }] = await cluster.rows("SELECT weights FROM versions WHERE version = 0");
      const download = () => fetch(`${cluster.nginx.url}/v1/tasks/t/blobs/${weights}`);
      const mend = store.answer(() => "stall");
      assert.match((await (await download()).json()).message, /has no answer yet/);
      mend();
      assert.equal((await download()).status, 200);
    },
  );
  scenario("takes the task of a node that may not write blobs", (scene) =>
    breakOneBlobStore(scene, ROLES[0], refuseWrites),
  );
});
