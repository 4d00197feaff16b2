/** The server's data: retention, backup, the move to a cluster, and storage that is named wrongly. */

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import { cpSync, existsSync, readdirSync, rmSync } from "node:fs";
import { createServer } from "node:http";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";

import { freePort } from "../tools/daemons.mjs";
import { sql } from "../tools/services.mjs";
import { refused, sqlite, stop } from "./support/blobs.mjs";
import { startProxy, until } from "./support/server.mjs";
import { hashes, newSite, newStorage } from "./support/site.mjs";

const ADAM = '[server]\noptimizer = "adam"\n';
const exec = promisify(execFile);

/** A stopped server's folder, with two rounds. */
async function trainedFolder(site) {
  const server = await site.serve([site.taskFile("t", ADAM)]);
  await server.train("t", 2);
  const contents = await server.contents();
  await server.kill();
  return contents;
}

async function assertTrainsOn(server) {
  const { round } = await server.show("t");
  await server.train("t", 1);
  assert.ok((await server.show("t")).round > round);
}

test("retention frees the disk, spares the published version, and says what became of the others", async (t) => {
  const site = await newSite(t);
  const server = await site.serve([site.taskFile("t", `${ADAM}keep_versions = 2`), "--blob-grace", "0s"]);
  await server.train("t", 1);
  await server.admin("model", "publish", "t", "--round", "1");
  await server.train("t", 5);

  // The graph, [data], the optimizer's state, and the weights of four versions
  const files = () =>
    readdirSync(site.path("covey-data/blobs"), { recursive: true }).filter((name) =>
      /\/[0-9a-f]{32}$/.test(name),
    ).length;
  const retained = async () =>
    (await server.versions("t")).filter((each) => each.retained).map((each) => each.version);
  await until("versions are pruned", async () => String(await retained()) === "0,1,5,6" && files() === 7);
  assert.equal((await server.show("t")).history.length, 6);
  await server.pull("t", 1);
  await refused(server.pull("t", 3), /version 3 .* `server.keep_versions`/);
  await refused(server.admin("model", "publish", "t", "--round", "3"), /`server.keep_versions`/);
  const [{ token }] = await site.run(["token", "ann"]);
  const reply = await fetch(`${server.url}/v1/tasks/t/model?version=3`, {
    headers: { authorization: `Bearer ${token}` },
  });
  assert.match((await reply.json()).message, /version 3 .* `server.keep_versions`/);
  await assertTrainsOn(server);
});

for (const setUp of ["one machine", "a cluster"]) {
  test(`a backup of ${setUp}, taken while it trains and prunes, is whole and trains on`, async (t) => {
    const site = await newSite(t);
    const storage = async () => (setUp === "a cluster" ? (await newStorage()).flags : []);
    const flags = await storage();
    const server = await site.serve([
      site.taskFile("t", `${ADAM}keep_versions = 3`),
      ...flags,
      "--blob-grace",
      "20s",
    ]);
    // The clients end with the test.
    server.train("t").catch(() => {});
    await until("it trains", async () => (await server.show("t")).round >= 2);
    await site.run(["backup", "saved", ...flags]);
    const { history } = await server.show("t");
    await server.kill();

    // The restored server may commit one more at once, from a sum that the backup has.
    const [saved] = sqlite(site.path("saved/covey.sqlite"), "SELECT MAX(round) FROM versions");
    const target = await storage();
    if (target.length) await site.run(["move", "--data-dir", "saved", ...target]);
    const restored = await site.serve(["--data-dir", site.path("saved"), ...target]);
    const [{ status, versions }] = await restored.contents();
    assert.ok(saved >= 2 && versions.at(-1).weights);
    assert.deepEqual(status.history.slice(0, saved), history.slice(0, saved));
    await assertTrainsOn(restored);
  });
}

test("pg_dump and then a copy of the blobs restore a cluster", async (t) => {
  const [site, first, second] = await Promise.all([newSite(t), newStorage(), newStorage()]);
  const flags = ({ database }, name) => [
    "--database-url",
    database,
    "--blob-url",
    pathToFileURL(site.path(name)).href,
  ];
  const server = await site.serve([site.taskFile("t", ADAM), ...flags(first, "blobs")]);
  await server.train("t", 2);
  const contents = await server.contents();
  await exec("pg_dump", [
    "--format=custom",
    "--exclude-table-data=nodes",
    "--file",
    site.path("dump"),
    first.database,
  ]);
  await server.train("t", 1);
  await stop(server);
  cpSync(site.path("blobs"), site.path("copy"), { recursive: true });

  await exec("pg_restore", ["--dbname", second.database, site.path("dump")]);
  const restored = await site.serve(flags(second, "copy"));
  assert.match((await restored.show("t")).mismatch, /older than its blobs/);
  await site.run(["reclaim", ...flags(second, "copy")]);
  await until("the warning has gone", async () => !(await restored.show("t")).mismatch);
  assert.deepEqual(await restored.contents(), contents);
  await assertTrainsOn(restored);
});

test("a move that fails leaves no task, can be repeated, and never overwrites", async (t) => {
  const [site, { database, flags }] = await Promise.all([newSite(t), newStorage()]);
  const contents = await trainedFolder(site);
  const blobs = hashes(site.path("covey-data/blobs"));
  const move = async () => (await site.run(["move", ...flags]))[0];

  const isBlob = ({ method, url }) => method === "PUT" && /[0-9a-f]{32}$/.test(url);
  let writes = 0;
  const fails = (request) => isBlob(request) && ++writes > 2 && { status: 403 };
  const AWS_ENDPOINT_URL = await startProxy(t, process.env.AWS_ENDPOINT_URL, fails);
  await refused(site.run(["move", ...flags], { AWS_ENDPOINT_URL }), /no task was copied: cannot copy/);
  assert.equal(await sql(database, "SELECT COUNT(*) FROM tasks"), "0");

  const moved = await move();
  assert.deepEqual([moved.tasks, moved.already], [1, false]);
  assert.deepEqual(hashes(site.path("covey-data/blobs")), blobs);
  const cluster = await site.serve(["--data-dir", site.path("elsewhere"), ...flags]);
  assert.deepEqual(await cluster.contents(), contents);
  await cluster.train("t", 1);
  assert.deepEqual(await move(), { ...moved, already: true });

  await refused(site.run(["serve", "--listen", "127.0.0.1:0"]), /moved to a cluster.*delete .*moved/);
  await stop(await site.serve(flags));
  rmSync(site.path("covey-data/moved"));
  const old = await site.serve([]);
  await refused(move(), /another `covey` is using it/);
  await old.train("t", 2);
  await old.kill();
  await refused(move(), /the target has tasks already/);
  assert.equal((await cluster.show("t")).round, 3);

  await refused(site.run(["move", "--data-dir", "typo", ...flags]), /typo is no data folder/);
  await refused(site.run(["backup", "saved", "--data-dir", "typo"]), /typo is no data folder/);
  assert.ok(!existsSync(site.path("typo")) && !existsSync(site.path("saved")));
});

test("a move takes along a table that a later migration adds", async (t) => {
  const [site, first, second] = await Promise.all([newSite(t), newStorage(), newStorage()]);
  const table = "CREATE TABLE a_later_one (task TEXT REFERENCES tasks (name), n BIGINT, note TEXT);";
  const rows = "SELECT * FROM a_later_one ORDER BY n";
  await (await site.serve([site.taskFile("t"), ...first.flags])).kill();
  await (await site.serve(second.flags)).kill();
  await (await site.serve(["--data-dir", site.path("saved")])).kill();
  const sqlite = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
  await exec("python3", ["-c", sqlite, site.path("saved/covey.sqlite"), table]);
  await sql(second.database, table);
  await sql(
    first.database,
    `${table} INSERT INTO a_later_one SELECT 't', 9007199254740993 + n, NULLIF(repeat('é''', n % 3), '') FROM generate_series(1, 120) n`,
  );
  await site.run(["backup", "saved", ...first.flags]);
  await site.run(["move", "--data-dir", "saved", ...second.flags]);
  assert.equal(await sql(second.database, rows), await sql(first.database, rows));
});

test("wrong storage is refused with its cause, and no secret is printed", async (t) => {
  const [site, used, fresh] = await Promise.all([newSite(t), newStorage(), newStorage()]);
  await (await site.serve([site.taskFile("t"), ...used.flags])).kill();
  const [wrong, port] = ["Wr0ngS3cret", await freePort()];
  const altered = (changes) => Object.assign(new URL(used.database), changes).href;
  const { host, password } = new URL(used.database);
  const cases = [
    [
      { database: altered({ password: wrong }) },
      /cannot read the database at .*password authentication failed/,
    ],
    [{ database: altered({ pathname: "absent" }) }, /database "absent" does not exist/],
    [{ database: altered({ port }) }, /Connection refused/],
    [{ database: altered({}).replace("postgres", "mysql") }, /--database-url must be postgres:/],
    [{ database: `postgres://covey:x#${wrong}@${host}/covey` }, /percent-encoded/],
    [{ database: `postgres://127.0.0.1:${port}/${wrong}@${host}/covey` }, /percent-encoded/],
    [{ database: fresh.database }, /cannot use the blob store s3:.* belongs to another database/],
    [{ blobs: fresh.blobs }, /not the one that the database was used with/],
    [{ blobs: "s3://absent/covey" }, /cannot open the blob store s3:\/\/absent.*NoSuchBucket/s],
    [{ blobs: `s3://key:${wrong}@covey/covey` }, /S3 keys .* go in the environment/],
    [{ blobs: "blobs" }, /--blob-url must be s3:/],
    [{ env: { AWS_SECRET_ACCESS_KEY: wrong } }, /SignatureDoesNotMatch/],
    [{ env: { AWS_ACCESS_KEY_ID: "covey\r" } }, /AWS_ACCESS_KEY_ID has a space or a line ending/],
    [{ env: { AWS_ENDPOINT_URL: `http://127.0.0.1:${port}` } }, /Connection refused/],
    [{ env: { AWS_ENDPOINT_URL: `127.0.0.1:${port}` } }, /AWS_ENDPOINT_URL must begin with/],
  ];
  for (const [{ database = used.database, blobs = used.blobs, env }, cause] of cases) {
    const args = ["serve", "--listen", "127.0.0.1:0", "--database-url", database, "--blob-url", blobs];
    const { stderr, stdout } = await site.run([...args, "--log-level", "debug"], env).catch((error) => error);
    assert.match(stderr, cause);
    for (const secret of [wrong, password, process.env.AWS_SECRET_ACCESS_KEY]) {
      assert.ok(!(stderr + stdout).includes(secret), stderr);
    }
  }
  assert.equal((await (await site.serve([...used.flags])).show("t")).round, 0);
});

test("a data folder that has lost its database keeps its blobs", async (t) => {
  const site = await newSite(t);
  await (await site.serve([site.taskFile("t")])).kill();
  const blobs = hashes(site.path("covey-data/blobs"));
  for (const ending of ["", "-wal", "-shm"]) rmSync(site.path(`covey-data/covey.sqlite${ending}`));
  await refused(site.run(["serve", "t.toml", "--listen", "127.0.0.1:0"]), /belongs to another database/);
  assert.deepEqual(hashes(site.path("covey-data/blobs")), blobs);
});

test("cloud credentials are asked for only if the operator says so", async (t) => {
  const [site, { blobs }] = await Promise.all([newSite(t), newStorage()]);
  const { AWS_ACCESS_KEY_ID: AccessKeyId, AWS_SECRET_ACCESS_KEY: SecretAccessKey } = process.env;
  const keys = JSON.stringify({
    AccessKeyId,
    SecretAccessKey,
    Token: "",
    Expiration: "2999-01-01T00:00:00Z",
  });
  let requests = 0;
  const mock = createServer(
    ({ url }, response) => (requests++, response.end(url.endsWith("/role") ? keys : "role")),
  );
  await once(mock.listen(0, "127.0.0.1"), "listening");
  t.after(() => mock.close());
  const env = {
    AWS_ACCESS_KEY_ID: undefined,
    AWS_SECRET_ACCESS_KEY: undefined,
    AWS_METADATA_ENDPOINT: `http://127.0.0.1:${mock.address().port}`,
  };
  await (await site.serve([site.taskFile("t"), "--blob-url", blobs])).kill();
  await refused(site.run(["backup", "saved", "--blob-url", blobs], env), /set AWS_ACCESS_KEY_ID/);
  assert.equal(requests, 0);
  const [{ tasks }] = await site.run(["backup", "saved", "--blob-url", `${blobs}?credentials=role`], env);
  assert.ok(tasks === 1 && requests > 0);
});
