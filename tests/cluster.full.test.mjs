/**
 * Three nodes behind nginx, on PostgreSQL and an S3 store, while things break. A round has two cohorts.
 * Each `settle` checks that no committed round is lost, that each update is once in the version that its
 * client was told, and that no node has another model for a version.
 */

import assert from "node:assert/strict";
import { chownSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { describe } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";

import { account } from "../tools/daemons.mjs";
import { sql, startPostgres } from "../tools/services.mjs";
import { lossyLink, smallDisk } from "./support/cluster-faults.mjs";
import { LEASE_MS, ROLES, scenario } from "./support/cluster-scene.mjs";
import { ROUND, WEIGHTS } from "./support/cluster-visitors.mjs";
import { newDatabase } from "./support/cluster.mjs";
import { SECRET, sign } from "./support/operator.mjs";
import { until } from "./support/server.mjs";
import { train } from "./support/updates.mjs";

const STEPS = ["gathering", "share", "upload", "unmask", "sum", "commit"];
const SERVER = process.env.COVEY_TEST_DATABASE_URL;

async function restartPostgres(scene) {
  const postgres = await startPostgres();
  scene.scope.after(postgres.stop);
  const { cluster, visitors } = await scene.start({ database: postgres.url });
  const leases = () => cluster.rows("SELECT id FROM nodes ORDER BY id");
  const before = await leases();
  for (const step of ["gathering", "upload", "transaction"]) {
    const release = await scene.reach(step);
    await postgres.shutDown();
    await release();
    await sleep(1.25 * LEASE_MS);
    await postgres.start();
    await visitors.settle();
  }
  assert.deepEqual(await leases(), before, "the outage cost a node its lease");
  await scene.assertFailed([]);
  scene.assertOneUploadEach();
}

async function loseBlobStore(scene) {
  const { store, visitors } = await scene.start();
  for (const [step, afterServing] of [
    ["upload", false],
    ["commit", false],
    ["unmask", true],
  ]) {
    const release = await scene.reach(step);
    const outage = store.break({ afterServing });
    release();
    await sleep(1.25 * LEASE_MS);
    await until("the nodes have tried again", () => outage.failed >= 4);
    outage.mend();
    await visitors.settle();
  }
  await scene.assertFailed([]);
  scene.assertOneUploadEach();
}

/** The disk fills while a round is at `step`, or before it if there is none. */
async function fillDisk(scene, t, disk, step) {
  const { cluster, visitors } = scene;
  if (!disk.isMounted) t.diagnostic("This account may not mount a disk, so a file-size limit stands in.");
  const { round } = await cluster.status();
  const release = step ? await scene.reach(step) : () => visitors.send(ROUND);
  disk.fill(cluster.nodes);
  release();
  const complaints = () => cluster.nodes.flatMap(({ log }) => log.split(disk.complaint).slice(1));
  await until("the logs name the cause", () => complaints().length >= 6);
  assert.equal((await cluster.status()).round, round);
  disk.free(cluster.nodes);
  await visitors.settle();
  await visitors.round();
  scene.assertOneUploadEach();
}

async function killNode(scene, role, step) {
  const { cluster, visitors } = await scene.start();
  await visitors.round();
  const { victim, doomed, release } = await scene.aim(role, step);
  await victim.kill();
  await release();
  await cluster.untilLeasesSettle();
  await visitors.settle();
  await scene.assertFailed(doomed);
  await victim.start();
  await visitors.round();
}

/**
 * nginx still lists the node, and its connections stay open. It wakes with its write done or its transaction
 * begun, after the others have gone on without it.
 */
async function freezeNode(scene, role, step) {
  const { cluster, visitors } = await scene.start();
  await visitors.round();
  const { victim, doomed, release } = await scene.aim(role, step);
  victim.freeze();
  await release();
  await cluster.untilLeasesSettle();
  await visitors.settle();

  victim.wake();
  await cluster.untilLeasesSettle();
  await visitors.round();
  await scene.assertFailed(doomed);
}

async function replaceNodes(scene) {
  const { cluster, visitors } = await scene.start();
  for (const [role, step] of ROLES.flatMap((role) => STEPS.map((step) => [role, step]))) {
    const { victim, release } = await scene.aim(role, step);
    const stopped = victim.stop();
    const isUp = `SELECT id FROM nodes WHERE state = 'up' AND url = '${victim.url}'`;
    await until("the node has begun to leave", async () => (await cluster.rows(isUp)).length === 0);
    await release();
    await Promise.all([stopped, visitors.settle()]);
    await victim.start();
    await cluster.untilLeasesSettle();
  }
  await scene.assertFailed([]);
}

// Most of the time goes in waiting for leases, so they run side by side, the longest first.
describe("a cluster", { concurrency: 5 }, () => {
  scenario("loses nothing to a SIGTERM at any step, and takes nodes in", replaceNodes);
  scenario("waits out restarts of PostgreSQL that outlast a lease", restartPostgres);
  scenario("sends a query again that a connection has lost", async (scene) => {
    const link = await lossyLink(scene.scope, await newDatabase(SERVER));
    const { visitors } = await scene.start({ size: 1, database: link.url });
    link.lose("SELECT id, task, node");
    await until("the node's view is stuck", () => link.lost === 1);
    link.lose("INSERT INTO cohorts");
    await visitors.round();
    assert.equal(link.lost, 2);
    scene.assertOneUploadEach();
  });
  scenario("waits out a blob store that is away, or whose replies are lost", loseBlobStore);

  for (const [role, step] of [
    [ROLES[0], "commit"],
    [ROLES[0], "transaction"],
    [ROLES[1], "sum"],
    [ROLES[1], "upload"],
  ]) {
    scenario(`fences off ${role}, frozen at the ${step}`, (scene) => freezeNode(scene, role, step));
  }
  for (const role of ROLES) {
    for (const step of role === ROLES[0] ? [...STEPS, "transaction"] : STEPS)
      scenario(`goes on when ${role} is killed at the ${step}`, (scene) => killNode(scene, role, step));
  }

  scenario("lets clients meet that each know only one node", async (scene) => {
    const { cluster, visitors } = await scene.start({ size: ROUND });
    for (const { url } of cluster.nodes) visitors.send(1, url);
    await visitors.settle();
    assert.equal((await cluster.status()).round, 1);
    await scene.assertFailed([]);
  });

  scenario("counts a subject once in a round whose host dies", async (scene) => {
    const { cluster, front } = await scene.start({
      flags: ["--lease", `${LEASE_MS}ms`, "--jwt-secret", SECRET],
    });
    const [stop, phases] = [new AbortController(), []];
    scene.scope.after(() => stop.abort());
    const data = { x: new Float32Array(WEIGHTS).fill(1), y: [10] };
    const visit = async (sub, options) =>
      train(front.url, data, { signal: stop.signal, ...options }, { token: await sign({ sub }) });
    const first = Promise.all(["a", "b", "c"].map((sub) => visit(sub)));
    await until("a sum is stored", async () => (await cluster.cohorts("summed")).length === 1);
    await (await cluster.host()).kill();
    await cluster.untilLeasesSettle();

    const onProgress = ({ phase }) => phases.push(phase);
    assert.equal((await visit("a", { maxWait: 3000, onProgress })).reason, "max-wait");
    assert.ok(!phases.includes("training"), String(phases));
    await Promise.all([first, ...["d", "e", "f"].map((sub) => visit(sub))]);
    assert.deepEqual(
      (await cluster.status()).history.map(({ clients }) => clients),
      [ROUND],
    );
  });

  scenario("stops each node once a newer release has migrated the database", async (scene) => {
    const { cluster } = await scene.start();
    await sql(cluster.database, "UPDATE covey_migrations SET version = version + 1000");
    await until("the nodes have stopped", () =>
      cluster.nodes.every(({ log }) => log.includes("error: a newer release")),
    );
  });

  scenario("leads uploads through nginx straight to their cohorts' nodes", async (scene) => {
    const { cluster, front, visitors } = await scene.start();
    // A node finds its key by chance, so the first rounds may have a cohort that is led astray.
    for (let round = 0; ; round++) {
      assert.ok(round < 20, "uploads are still forwarded");
      visitors.send(ROUND);
      const release = await front.hold(ROUND, ({ route }) => route === "upload");
      const before = await cluster.count("covey_forwarded_requests_total");
      release();
      await until("the round commits", async () => (await cluster.status()).round > round);
      const forwarded = (await cluster.count("covey_forwarded_requests_total")) - before;
      await visitors.settle();
      if (forwarded === 0) break;
    }
  });

  scenario("finds the open cohort for a node that takes another for the host", async (scene) => {
    const { cluster, front, visitors } = await scene.start();
    let poll;
    visitors.send(1);
    const release = await front.hold(1, (request) => request.route === "poll" && (poll = request));
    const host = await cluster.host();
    const [{ value }] = await cluster.rows("SELECT value FROM settings WHERE name = 'cluster'");
    const forwarded = {
      method: "POST",
      body: poll.body,
      headers: { "covey-node": value, "covey-hops": "1" },
    };
    const { url } = cluster.nodes.find((node) => node !== host);
    const reply = await fetch(`${url}${poll.url.split("?")[0]}?brief=true`, forwarded);
    assert.equal(reply.status, 200, await reply.text());
    release();
    await visitors.settle();
  });

  scenario("waits out a full disk under its blobs", async (scene, t) => {
    const disk = smallDisk(scene.scope);
    await scene.start({ blobs: pathToFileURL(disk.path).href });
    await scene.visitors.round();
    await fillDisk(scene, t, disk, "upload");
  });

  scenario("waits out a full disk under PostgreSQL's tables", async (scene, t) => {
    const disk = smallDisk(scene.scope);
    if (!disk.isMounted) return t.skip("this account may not mount a disk");
    const [postgres, tables] = [await startPostgres(), join(disk.path, "tables")];
    scene.scope.after(postgres.stop);
    mkdirSync(tables);
    if (account) chownSync(tables, account.uid, account.gid);
    await sql(postgres.url, `CREATE TABLESPACE small LOCATION '${tables}'`);
    await scene.start({ database: await newDatabase(postgres.url, "TABLESPACE small") });
    // The first cohort is sure to need a new page.
    await fillDisk(scene, t, disk);
  });

  scenario("of one node, on SQLite, waits out a full disk", async (scene, t) => {
    const disk = smallDisk(scene.scope);
    await scene.start({ size: 1, database: undefined, flags: ["--data-dir", disk.path] });
    await scene.visitors.round();
    await fillDisk(scene, t, disk, "upload");
  });
});
