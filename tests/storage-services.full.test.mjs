/** PostgreSQL with TLS, with lost queries, with a replica and behind PgBouncer, and S3 stores that lack things. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { chmodSync, chownSync } from "node:fs";
import { connect, createServer } from "node:net";
import { describe, it } from "node:test";

import { account } from "../tools/daemons.mjs";
import { sql, startPgBouncer, startPostgres } from "../tools/services.mjs";
import { refused, stop } from "./support/blobs.mjs";
import { lossyLink } from "./support/cluster-faults.mjs";
import { bearer, certificates, files, sample } from "./support/operator.mjs";
import { startProxy, until } from "./support/server.mjs";
import { ADMIN_TOKEN, newSite, newStorage } from "./support/site.mjs";

const storage = (database, blobs) => ["--database-url", database, "--blob-url", blobs];
const get = (server, path) => fetch(server.url + path, bearer(ADMIN_TOKEN));
const versions = async (server) => (await server.versions("t")).map(({ version }) => version);

/** Stops a service when the test ends. */
async function during(t, starting) {
  const service = await starting;
  t.after(service.stop);
  return service;
}

/** A name that a failover points elsewhere. Connections that are open stay where they are. */
async function movableAddress(t, database) {
  const [url, sockets] = [new URL(database), []];
  let port = url.port;
  const server = createServer((client) => {
    const upstream = connect(Number(port), "127.0.0.1");
    for (const [one, other] of [
      [client, upstream],
      [upstream, client],
    ]) {
      sockets.push(one.setNoDelay());
      one.on("error", () => undefined).on("close", () => other.destroy());
      one.pipe(other);
    }
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => (sockets.forEach((socket) => socket.destroy()), server.close()));
  url.port = server.address().port;
  return { url: url.href, moveTo: (other) => (port = new URL(other).port) };
}

/** The old server lives on, read-only, as some managed services leave it. */
async function makeReadOnly(url) {
  await sql(url, "ALTER SYSTEM SET default_transaction_read_only = on");
  await sql(url, "SELECT pg_reload_conf()");
}

async function catchUp(replica, primary) {
  const position = await sql(primary, "SELECT pg_current_wal_lsn()");
  const query = `SELECT pg_last_wal_replay_lsn() >= '${position}'`;
  await until("the replica has caught up", async () => (await sql(replica, query)) === "t");
}

/** A site that has trained one round on a primary, which a replica follows. */
async function replicated(t, poolMode) {
  const [site, { blobs }, primary] = await Promise.all([
    newSite(t),
    newStorage(),
    during(t, startPostgres()),
  ]);
  const replica = await during(t, startPostgres([], { replicaOf: primary.url }));
  const address = await movableAddress(t, primary.url);
  const { url } = poolMode ? await during(t, startPgBouncer(address.url, poolMode)) : address;
  const flags = storage(url, blobs);
  const server = await site.serve([site.taskFile("t"), ...flags]);
  await server.train("t", 1);
  return { site, flags, blobs, server, address, primary: primary.url, replica: replica.url };
}

describe("a database", { concurrency: 3 }, () => {
  it("that loses queries costs a node neither its heartbeat nor a request that never ends", async (t) => {
    const [site, { database, blobs }] = await Promise.all([newSite(t), newStorage()]);
    const link = await lossyLink(t, database);
    const server = await site.serve([site.taskFile("t"), ...storage(link.url, blobs), "--lease", "2s"]);
    link.lose("FROM failures");
    const status = get(server, "/v1/admin/tasks/t");
    await until("a request's query is lost", () => link.lost === 1);

    // More than the heartbeat has connections.
    for (const lost of [2, 3, 4]) {
      link.lose("beat = beat + 1");
      await until("a heartbeat is lost", () => link.lost === lost);
    }
    const beat = () => sql(database, "SELECT beat FROM nodes");
    const before = await beat();
    await until("the node beats again", async () => (await beat()) !== before);
    assert.equal((await status).status, 503);
    await server.train("t", 1);
  });

  for (const poolMode of [undefined, "transaction"]) {
    it(`is followed to its promoted replica${poolMode ? ", through PgBouncer" : ""}`, async (t) => {
      const { server, address, primary, replica } = await replicated(t, poolMode);
      await makeReadOnly(primary);
      await until("writes fail", () => server.log().includes("read-only transaction"));
      await server.pull("t", 1);
      await catchUp(replica, primary);
      await sql(replica, "SELECT pg_promote()");
      address.moveTo(replica);
      await server.train("t", 2);
      assert.deepEqual(await versions(server), [0, 1, 2, 3]);
      assert.equal(await sql(replica, "SELECT MAX(version) FROM versions"), "3");
      assert.equal((await server.show("t")).mismatch, undefined);
    });
  }

  it("whose replica lacks a round goes on from the version before, and keeps the round's blobs", async (t) => {
    const { site, blobs, server, address, primary, replica } = await replicated(t);
    await catchUp(replica, primary);
    await sql(replica, "SELECT pg_promote()");
    await server.train("t", 1);
    const newer = "SELECT COUNT(*) > 0 FROM stamps WHERE written = 1 AND number > ";
    const last = await sql(replica, "SELECT MAX(number) FROM stamps");
    await until("the round is stamped", async () => (await sql(primary, newer + last)) === "t");
    address.moveTo(replica);
    await makeReadOnly(primary);

    await until("it says so", () => server.log().includes("the database and the blob store differ"));
    await server.train("t", 2);
    assert.deepEqual(await versions(server), [0, 1, 2, 3]);
    await server.admin("task", "delete", "t");
    await stop(server);
    const [{ tasks }] = await site.run(["backup", "rescued", ...storage(primary, blobs)]);
    assert.equal(tasks, 1);
  });

  it("that is a copy of a live one cannot delete its task", async (t) => {
    const [site, { database, blobs, flags }, copy] = await Promise.all([
      newSite(t),
      newStorage(),
      newStorage(),
    ]);
    const original = await site.serve([site.taskFile("t"), ...flags]);
    const dump = execFileSync("pg_dump", ["--format=custom", "--exclude-table-data=nodes", database]);
    execFileSync("pg_restore", ["--dbname", copy.database], { input: dump });
    const trial = await site.serve(storage(copy.database, blobs));
    await trial.admin("task", "delete", "t");
    await until("both have noticed", () => [original, trial].every(({ log }) => log().includes("differ")));
    await original.pull("t", 0);
  });

  for (const mode of ["session", "transaction"]) {
    it(`works behind PgBouncer with ${mode} pooling`, async (t) => {
      const [site, { database, blobs }] = await Promise.all([newSite(t), newStorage()]);
      const { url } = await during(t, startPgBouncer(database, mode));
      const flags = [site.taskFile("t"), ...storage(url, blobs)];
      // Session pooling has 20 connections to give, and a node may take 10.
      const nodes = await Promise.all([site.serve(flags), site.serve(flags)]);
      await Promise.all(["ann", "bob", "cy"].map((name, i) => nodes[i % 2].client("t", name, 3)));
      await nodes[0].admin("model", "publish", "t");
      assert.deepEqual(await versions(nodes[1]), [0, 1, 2, 3]);
      for (const node of nodes) await stop(node);
      for (const node of nodes) assert.doesNotMatch(node.log(), /ERROR|differ/);

      const locks = "SELECT COUNT(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database";
      assert.equal(
        await sql(database, `${locks} WHERE locktype = 'advisory' AND datname = current_database()`),
        "0",
      );
      assert.equal(await sql(url, "SHOW idle_in_transaction_session_timeout"), "0");
      assert.equal((await site.run(["backup", "saved", ...storage(url, blobs)]))[0].tasks, 1);
    });
  }

  it("on another host must prove who it is, unless its URL says otherwise", async (t) => {
    const [site, plain, { blobs }, file] = await Promise.all([
      newSite(t),
      newStorage(),
      newStorage(),
      files(t),
    ]);
    const [own, other] = [certificates(file, "own"), certificates(file, "other")];
    const names = [
      "-subj",
      "/CN=db",
      "-addext",
      "subjectAltName=DNS:db.test",
      "-addext",
      "basicConstraints=CA:FALSE",
    ];
    const signer = ["-CA", own.ca, "-CAkey", file("own-ca-key.pem")];
    execFileSync(
      "openssl",
      ["req", "-x509", "-days", "1", "-key", own.key, "-out", own.cert, ...names, ...signer],
      { stdio: "pipe" },
    );
    chmodSync(own.key, 0o600);
    if (account) chownSync(own.key, account.uid, account.gid);
    const tls = ["ssl=on", `ssl_cert_file=${own.cert}`, `ssl_key_file=${own.key}`];
    const { url } = await during(t, startPostgres(tls));
    await stop(await site.serve(storage(url, blobs)));
    await stop(await site.serve(plain.flags));

    // `hostaddr` keeps the connection on this machine, whatever the name.
    const at = (database, hostname, query) =>
      Object.assign(new URL(database), { hostname, search: `hostaddr=127.0.0.1&${query}` }).href;
    const open = (database, store, env) =>
      site.run(["reclaim", ...storage(database, store)], { HOME: site.path("."), ...env });
    const CURE = /sslrootcert=FILE.*sslmode=verify-ca.*sslmode=disable/;
    for (const [host, query, isAccepted, env] of [
      ["db.test", "", false],
      ["db.test", `sslrootcert=${own.ca}`, true],
      ["db.test", "", true, { PGSSLROOTCERT: own.ca }],
      ["db.test", `sslrootcert=${other.ca}`, false],
      ["db.test", "sslrootcert=system", false],
      ["impostor.test", `sslrootcert=${own.ca}`, false],
      ["impostor.test", `sslrootcert=${own.ca}&sslmode=verify-ca`, true],
      ["db.test", `sslmode=require&sslrootcert=${own.ca}`, true],
      ["db.test", `sslmode=require&sslrootcert=${other.ca}`, false],
      ["db.test", "", false, { PGSSLMODE: "require", PGSSLROOTCERT: other.ca }],
      ["127.0.0.1", `sslmode=require&sslrootcert=${other.ca}`, false],
      ["db.test", "sslmode=require", true],
    ]) {
      const opened = open(at(url, host, query), blobs, env);
      await (isAccepted ? opened : refused(opened, CURE)).catch((error) =>
        assert.fail(`${host}?${query}: ${error}`),
      );
    }
    const withoutTls = (query, env) => open(at(plain.database, "db.test", query), plain.blobs, env);
    await refused(withoutTls(""), CURE);
    await refused(withoutTls("", { PGSSLMODE: "verify_full" }), /PGSSLMODE/);
    await withoutTls("sslmode=disable");
    await withoutTls("", { PGSSLMODE: "disable" });
  });
});

it("a store without bulk delete has its sums deleted, and a delete that fails is counted", async (t) => {
  const [site, { blobs }] = await Promise.all([newSite(t), newStorage()]);
  const sums = new Set();
  let mayDelete = true;
  const endpoint = await startProxy(t, process.env.AWS_ENDPOINT_URL, ({ method, url }) => {
    if (method === "POST" && /[?&]delete/.test(url)) return { status: 400 };
    if (!url.includes("/sums/")) return undefined;
    if (method === "DELETE" && !mayDelete) return { status: 403 };
    if (method === "PUT") sums.add(url);
    if (method === "DELETE") sums.delete(url);
  });
  const server = await site.serve([site.taskFile("t"), "--blob-url", blobs], { AWS_ENDPOINT_URL: endpoint });
  const failed = async () =>
    sample(await (await get(server, "/metrics")).text(), "covey_failed_deletes_total");
  await server.train("t", 2);
  await until("the sums are deleted", () => sums.size === 0);
  assert.equal(await failed(), 0);

  mayDelete = false;
  await server.train("t", 1);
  await until("the failure is counted", async () => (await failed()) === 1);
  assert.equal(sums.size, 1);
});
