/** This release opens the data of every format there has been, reads it whole, and trains on. */

import assert from "node:assert/strict";
import { cpSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { root } from "../tools/run.mjs";
import { sql } from "../tools/services.mjs";
import { until } from "./support/server.mjs";
import { newSite, newStorage } from "./support/site.mjs";
import { assertClose } from "./support/updates.mjs";

/** `actual` without the keys that `expected` lacks, which a later release may add. */
function asOf(expected, actual) {
  if (Array.isArray(actual)) return actual.map((item, i) => asOf(expected?.[i], item));
  if (!expected || !actual || typeof actual !== "object") return actual;
  return Object.fromEntries(Object.keys(expected).map((key) => [key, asOf(expected[key], actual[key])]));
}

// A new migration fails here until its fixture is made.
for (const format of readdirSync(join(root, "aggregator/store/migrations")).map((name) => parseInt(name))) {
  for (const isMoved of [false, true]) {
    test(`a data folder of format ${format} is whole ${isMoved ? "in a cluster" : "in place"}`, async (t) => {
      const site = await newSite(t);
      cpSync(join(root, `tests/formats/${format}`), site.path("covey-data"), { recursive: true });
      const { database, flags = [] } = isMoved ? await newStorage() : {};
      if (isMoved) await site.run(["move", ...flags]);
      const server = await site.serve(flags);

      const expected = JSON.parse(readFileSync(site.path("covey-data/contents.json")));
      assert.deepEqual(asOf(expected, await server.contents()), expected);

      const [saved, next] = JSON.parse(readFileSync(site.path("covey-data/rows.json")));
      const numbers = (rows) => rows.trim().split(/[:\s]/).map(Number);
      assert.equal(await server.trainTables(0), saved);
      assertClose(numbers(await server.trainTables(1)), numbers(next), "the table's rows", 1e-4);

      // Format 1 did not keep the settings of a run that ended, and a later run's may not suit its model.
      const hasSettings = async (version) => {
        const file = site.path(`${version}.onnx`);
        await server.admin("model", "pull", "private", "--version", String(version), "-o", file);
        return readFileSync(file).includes('"learning_rate"');
      };
      assert.deepEqual([await hasSettings(1), await hasSettings(3)], [format > 1, true]);

      await server.admin("task", "resume", "private");
      await Promise.all([server.train("plants", 1), server.train("private", 1)]);
      const [plants, noised] = await Promise.all(["plants", "private"].map(server.show));
      assert.deepEqual([plants.round, plants.version, plants.published], [6, 7, 2]);
      assert.ok(plants.history.at(-1).loss < plants.history[0].loss);
      assert.deepEqual([noised.run, noised.round, noised.privacy.participations], [2, 2, 3]);
      const reporters = ["ann", "di", "ed", "flo"].map((name) => [name, [{ height: 20 }]]);
      assert.equal((await server.report("counts", reporters))[0].reason, "already-reported");
      assert.equal((await server.show("counts")).statistics[0].fields.height.sum, 93);
      if (format >= 3) {
        // The waiting report's batch is read and given up, since no backup has an embedded helper's batches.
        const visits = () => server.show("visits");
        await until("the batch has failed", async () => (await visits()).failures.length === 1);
        await server.train("visits", 1);
        await until("the next batch has committed", async () => (await visits()).round === 2);
      }
      if (isMoved) {
        // The three subjects are known again, so their limits go on from where they were.
        const uploads =
          "SELECT string_agg(uploads::text, ' ' ORDER BY task) FROM subjects WHERE task NOT IN ('counts', 'pairs', 'visits')";
        assert.equal(await sql(database, uploads), "6 6 6 3 3 3");
      }
    });
  }
}
