/** Blobs that are lost or altered: they are reported, never served or published, mended, and left out of a backup. */

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { cpSync, readFileSync, renameSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, it } from "node:test";
import { promisify } from "node:util";

import { covey } from "../tools/build.mjs";
import { root } from "../tools/run.mjs";
import { fileOf, refused, sqlite, stop } from "./support/blobs.mjs";
import { until } from "./support/server.mjs";
import { ADMIN_TOKEN, newSite, newStorage } from "./support/site.mjs";

const ADAM = '[server]\noptimizer = "adam"\n';
const cutShort = (file) => truncateSync(file, 5);
const alter = (file) => writeFileSync(file, readFileSync(file).reverse());
const damage = async (server, task = "t") => (await server.show(task)).damage.join("\n");

async function trained(t, settings) {
  const site = await newSite(t);
  const server = await site.serve([site.taskFile("t", settings)]);
  await server.train("t", 2);
  return { site, server, file: (version, part) => fileOf(site, "t", version, part) };
}

describe("a damaged blob", { concurrency: 3 }, () => {
  it("shows in `task show`, and a push of the same weights mends it", async (t) => {
    const { site, server, file } = await trained(t);
    const good = await server.pull("t", 2);
    await stop(server);
    cutShort(file(2, "weights"));

    const broken = await site.serve([]);
    const env = { COVEY_ADMIN_TOKEN: ADMIN_TOKEN };
    const { stdout } = await promisify(execFile)(covey, ["task", "show", "t", "--server", broken.url], {
      env,
    });
    assert.match(stdout, /the weights of version 2: object \w+\/\w+ does not match its hash/);
    await refused(broken.pull("t", 2), /task "t" has lost the weights of version 2.*`covey model push`/);
    await broken.admin("model", "push", "t", good);
    assert.equal(await damage(broken), "");
    assert.deepEqual(readFileSync(await broken.pull("t", 2)), readFileSync(good));
    await broken.train("t", 1);
  });

  it("is never published or served, until its object is put back", async (t) => {
    const { site, server, file } = await trained(t);
    const weights = file(1, "weights");
    const [digest] = sqlite(
      site.path("covey-data/covey.sqlite"),
      "SELECT weights FROM versions WHERE version = 1",
    );
    const bytes = readFileSync(weights);
    for (const spoil of [rmSync, cutShort, alter]) {
      spoil(weights);
      await refused(
        server.admin("model", "publish", "t", "--version", "1"),
        /has lost the weights of version 1/,
      );
      assert.equal((await fetch(`${server.url}/v1/tasks/t/blobs/${digest}`)).status, 503);
      assert.match(await damage(server), /^the weights of version 1: /);
      writeFileSync(weights, bytes);
      assert.equal(await damage(server), "");
    }
    assert.equal((await server.show("t")).published, null);
    await server.admin("model", "publish", "t", "--version", "1");
  });

  it("of an old version is found by the sweep", async (t) => {
    const { site, server, file } = await trained(t);
    await stop(server);
    rmSync(file(0, "weights"));
    cutShort(file(1, "weights"));
    const again = await site.serve(["--blob-grace", "0s"]);
    const both = /^the weights of version 0: .* is missing\nthe weights of version 1: .* its hash$/;
    await until("both are found", async () => both.test(await damage(again)));
  });

  it("from the task's files is mended by whatever sends them again", async (t) => {
    const { site, server, file } = await trained(t, '[test]\ndata = "page/sample.csv"\n');
    await stop(server);
    const test = "(SELECT test FROM tasks)";
    for (const part of ["graph", "data", "weights", test]) alter(file(0, part));
    const served = await site.serve([site.path("t.toml")]);
    await served.admin("task", "update", "t", "--set", "train.batch_size=8");
    await served.pull("t", 0);

    for (const command of [
      ["task", "update", "t", "t.toml"],
      ["model", "push", "t", "model.onnx"],
      ["task", "restart", "t", "t.toml"],
    ]) {
      rmSync(file(0, "graph"));
      assert.match(await damage(served), /^the graph of versions 0 to \d/);
      await served.admin(...command);
      assert.equal(await damage(served), "", command.join(" "));
    }
    await served.train("t", 1);
  });

  it("that the server made is made again, or a push starts it afresh", async (t) => {
    const { site, server, file } = await trained(t, `${ADAM}[compression]\ndownload_bits = 8\n`);
    await stop(server);
    rmSync(file(2, "quantized"));
    const second = await site.serve([]);
    await until("it is made again", async () => (await damage(second)) === "");
    await stop(second);

    alter(file(2, "optimizer"));
    const third = await site.serve([]);
    assert.match(await damage(third), /^the optimizer state of version 2: /);
    await third.admin("model", "push", "t", await third.pull("t", 2));
    await third.train("t", 1);
  });

  it("of a table stops a publication, and an import of the same rows mends it", async (t) => {
    const site = await newSite(t);
    cpSync(join(root, "tests/formats/1"), site.path("covey-data"), { recursive: true });
    const server = await site.serve([]);
    const rows = await server.trainTables(0);
    const live = "SELECT object FROM blobs JOIN shards USING (task, digest) WHERE until IS NULL";
    const importAgain = () => server.admin("table", "import", "pairs", "items", "items.txt", "--replace");
    const shards = () => sqlite(site.path("covey-data/covey.sqlite"), live);
    await server.admin("task", "restart", "pairs");
    await importAgain();
    for (const shard of shards()) cutShort(site.path("covey-data/blobs", shard));

    await refused(server.admin("model", "publish", "pairs"), /has lost a table's shard of version/);
    await importAgain();
    assert.equal(await damage(server, "pairs"), "");
    assert.equal(await server.trainTables(0), rows);
    await server.admin("model", "publish", "pairs");
  });

  it("is left out of a backup, which has all else, names it, and can be restored", async (t) => {
    const { site, server, file } = await trained(t, ADAM);
    await server.admin("task", "create", site.taskFile("other"));
    const latest = readFileSync(await server.pull("t", 2));
    await stop(server);
    renameSync(file(1, "weights"), site.path("aside"));
    alter(file(0, "weights"));
    const names = /task "t" has lost the weights of version 0: .* its hash/;
    const { stdout, stderr } = await site.run(["backup", "saved"]).catch((error) => error);
    assert.match(JSON.parse(stdout).lost.sort()[0], names);
    assert.match(stderr, /has lost the weights of version 1: .* is missing/);

    renameSync(site.path("aside"), file(1, "weights"));
    await refused(site.run(["backup", "saved"]), /lacks 1 of/);
    const { flags } = await newStorage();
    await refused(site.run(["move", "--data-dir", "saved", ...flags]), /has lost the weights of version 0/);
    for (const storage of [["--data-dir", site.path("saved")], flags]) {
      const restored = await site.serve(storage);
      assert.deepEqual(readFileSync(await restored.pull("t", 2)), latest);
      assert.match(await damage(restored), /^the weights of version 0: [^\n]*$/);
      await Promise.all([restored.pull("t", 1), restored.pull("other", 0), restored.train("t", 1)]);
    }
  });
});
