/** An operator unmounts a disk, or serves a database and blobs from different times. Nothing is lost. */

import assert from "node:assert/strict";
import {
  cpSync,
  existsSync,
  mkdirSync,
  readdirSync,
  renameSync,
  rmdirSync,
  utimesSync,
  writeFileSync,
} from "node:fs";
import { dirname, join } from "node:path";
import { describe, it } from "node:test";
import { pathToFileURL } from "node:url";

import { root } from "../tools/run.mjs";
import { objects, replace, sqlite, stop } from "./support/blobs.mjs";
import { until } from "./support/server.mjs";
import { newSite } from "./support/site.mjs";

const EAGER = ["--blob-grace", "0s"];
const KEEP_ONE = '[server]\noptimizer = "adam"\nkeep_versions = 1';
const DIFFER = /the database and the blob store differ/;
const [DATABASE, BLOBS] = ["covey-data/covey.sqlite", "covey-data/blobs"];

/** Makes every object old enough for the sweep. */
function age(folder) {
  const yesterday = new Date(Date.now() - 86_400_000);
  for (const name of Object.keys(objects(folder))) utimesSync(join(folder, name), yesterday, yesterday);
}

/** Leaves a half-written file, whose removal shows that a sweep has been through its deletions. */
function watchSweep(folder) {
  const file = join(folder, dirname(Object.keys(objects(folder))[0]), `${"0".repeat(32)}#1`);
  writeFileSync(file, "");
  utimesSync(file, 0, 0);
  return () => until("the sweep has run", () => !existsSync(file));
}

function assertKept(folder, expected) {
  const now = objects(folder);
  assert.deepEqual(
    Object.keys(expected).filter((name) => now[name] !== expected[name]),
    [],
    "objects were deleted",
  );
}

const retained = async (server) =>
  (await server.versions("t")).filter((each) => each.retained).map((each) => each.version);

/** Serves the task for one round, copies the data folder to `older`, and serves it for two more. */
async function twoAges(site, settings) {
  const first = await site.serve([site.taskFile("t", settings)]);
  await first.train("t", 1);
  await stop(first);
  replace(site.path("older"), site.path("covey-data"));
  const second = await site.serve([]);
  await second.train("t", 2);
  await second.admin("task", "create", site.taskFile("later"));
  const contents = await second.contents();
  await stop(second);
  assert.doesNotMatch(first.log() + second.log(), /differ|WARN|ERROR/);
  replace(site.path("newer"), site.path("covey-data"));
  return contents;
}

describe("storage", { concurrency: 3 }, () => {
  it("has rounds wait while the blobs' disk is unmounted", async (t) => {
    const site = await newSite(t);
    const [blobs, disk] = [site.path(BLOBS), site.path("disk")];
    const server = await site.serve([site.taskFile("t")]);
    await server.train("t", 1);
    const model = await server.pull("t", 1);
    renameSync(blobs, disk);
    mkdirSync(blobs, { recursive: true });

    const round = server.train("t", 1);
    await until("a sum waits", () => /unmounted.*trying again/.test(server.log()));
    await assert.rejects(server.admin("model", "push", "t", model));
    await assert.rejects(server.admin("task", "create", site.taskFile("other")));
    const { round: committed, damage } = await server.show("t");
    assert.deepEqual([committed, damage, readdirSync(blobs)], [1, [], []]);

    rmdirSync(blobs);
    renameSync(disk, blobs);
    await round;
    await server.kill();
    const again = await site.serve([]);
    await again.pull("t", 2);
    assert.equal((await again.show("t")).mismatch, undefined);
  });

  it("keeps a newer database's blobs from an older one's sweep, retention and deletions", async (t) => {
    const site = await newSite(t);
    const contents = await twoAges(site, '[server]\noptimizer = "adam"');
    const blobs = site.path(BLOBS);
    age(blobs);
    const newer = objects(blobs);
    replace(site.path(DATABASE), site.path("older/covey.sqlite"));

    // The second time, it has more versions than the newer database.
    for (const rounds of [4, 1]) {
      const swept = watchSweep(blobs);
      const older = await site.serve([site.taskFile("t", KEEP_ONE), ...EAGER]);
      await older.train("t", rounds);
      await until("it has pruned", async () => (await retained(older)).length === 2);
      await swept();
      assert.match(older.log(), /differ: .* older than its blobs.*`covey reclaim`/);
      assert.match((await older.show("t")).mismatch, DIFFER);
      // Retention goes on for what it has written itself: the latest weights and optimizer state stay.
      const own = () => Object.keys(objects(blobs)).filter((name) => !(name in newer));
      await until("its own old blobs are gone", () => own().length === 2);
      if (rounds === 1) {
        await older.admin("task", "delete", "t");
        await until("the task's blobs are gone", () => own().length === 0);
      }
      await stop(older);
      assertKept(blobs, newer);
    }

    replace(site.path(DATABASE), site.path("newer/covey.sqlite"));
    const restored = await site.serve([]);
    const withoutWarning = ({ status: { mismatch, ...status }, ...rest }) => (
      assert.match(mismatch, DIFFER),
      { status, ...rest }
    );
    assert.deepEqual((await restored.contents()).map(withoutWarning), contents);
    await restored.train("t", 1);
  });

  it("frees what was kept at `covey reclaim`, and only then", async (t) => {
    const site = await newSite(t);
    await twoAges(site);
    assert.deepEqual(await site.run(["reclaim"]), [{ differed: false, deleted: 0 }]);
    age(site.path(BLOBS));
    replace(site.path(DATABASE), site.path("older/covey.sqlite"));
    const server = await site.serve([]);
    assert.match((await server.show("t")).mismatch, DIFFER);

    // Two versions' weights, and the three blobs of the later task.
    assert.deepEqual(await site.run(["reclaim"]), [{ differed: true, deleted: 5 }]);
    assert.deepEqual(objects(site.path(BLOBS)), objects(site.path("older/blobs")));
    await server.train("t", 1);
    await until("the warning has gone", async () => !(await server.show("t")).mismatch);
    await stop(server);
    assert.doesNotMatch((await site.serve([])).log(), DIFFER);
  });

  it("says that the blobs are older, and which versions they lack", async (t) => {
    const site = await newSite(t);
    await twoAges(site, KEEP_ONE);
    replace(site.path(BLOBS), site.path("older/blobs"));
    age(site.path(BLOBS));
    const [before, swept] = [objects(site.path(BLOBS)), watchSweep(site.path(BLOBS))];
    const server = await site.serve(EAGER);
    await swept();
    await until("it has pruned", async () => (await retained(server)).length === 2);
    const { mismatch, damage } = await server.show("t");
    assert.match(mismatch, /the blob store is older than the database/);
    assert.match(String(damage), /the weights of version 3: object .* is missing/);
    await stop(server);
    assertKept(site.path(BLOBS), before);
  });

  it("lets neither a database nor its copy, served side by side, delete the other's blobs", async (t) => {
    const site = await newSite(t);
    const flags = ["--blob-url", pathToFileURL(site.path("shared")).href, ...EAGER];
    const first = await site.serve([site.taskFile("t", KEEP_ONE), ...flags]);
    await first.train("t", 1);
    await stop(first);
    cpSync(site.path("covey-data"), site.path("copy"), { recursive: true });

    const original = await site.serve(flags);
    const copy = await site.serve(["--data-dir", site.path("copy"), ...flags]);
    for (const [one, other, version] of [
      [original, copy, 1],
      [copy, original, 3],
    ]) {
      await one.train("t", 2);
      await until("it has pruned", async () => String(await retained(one)) === "0,3");
      await other.pull("t", version);
      assert.deepEqual((await other.show("t")).damage, []);
    }
    await copy.admin("task", "delete", "t");
    await original.train("t", 1);
    await original.pull("t", 0);
    for (const server of [original, copy])
      assert.equal(server.log().split(DIFFER).length, 2, "it is said once");
  });

  it("tells newer blobs beside a database of format 1, which has no stamps", async (t) => {
    for (const hasNewer of [false, true]) {
      const site = await newSite(t);
      cpSync(join(root, "tests/formats/1"), site.path("covey-data"), { recursive: true });
      const blobs = site.path(BLOBS);
      const newer = join(blobs, dirname(Object.keys(objects(blobs))[0]), "a".repeat(32));
      const [last] = sqlite(site.path(DATABASE), "SELECT MAX(time) FROM versions");
      const written = new Date(Date.parse(last) + (hasNewer ? 1000 : -86_400_000));
      writeFileSync(newer, "weights");
      utimesSync(newer, written, written);
      // A first start migrates the database, and then finds the disk unmounted.
      const empty = ["--blob-url", pathToFileURL(site.path("empty")).href];
      await assert.rejects(site.serve(empty), /has no `database-id`/);
      const swept = watchSweep(blobs);
      const server = await site.serve(EAGER);
      await swept();
      assert.deepEqual([DIFFER.test(server.log()), existsSync(newer)], [hasNewer, hasNewer]);
    }
  });

  it("leaves all data in covey.sqlite at a clean stop", async (t) => {
    const site = await newSite(t);
    const server = await site.serve([site.taskFile("t")]);
    await server.train("t", 2);
    await stop(server);
    assert.deepEqual(readdirSync(site.path("covey-data")).sort(), ["blobs", "covey.sqlite", "lock"]);
    cpSync(site.path(DATABASE), site.path("alone.sqlite"));
    assert.deepEqual(sqlite(site.path("alone.sqlite"), "SELECT version FROM versions ORDER BY 1"), [0, 1, 2]);
  });
});
