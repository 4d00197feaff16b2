/**
 * `node tests/formats/make.mjs FORMAT` saves a data folder as the built `covey` writes it, and what that
 * `covey` reads from it. Make one for each released format, and never make a released one again.
 */

import assert from "node:assert/strict";
import { cpSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { root } from "../../tools/run.mjs";
import { withScope } from "../support/cluster.mjs";
import { until } from "../support/server.mjs";
import { newSite } from "../support/site.mjs";

const format = process.argv[2];
assert.match(format ?? "", /^\d+$/, "name the format: the number of the last migration");
const folder = join(root, "tests/formats", format);

const PLANTS = `
[server]
optimizer = "adam"
keep_versions = 2
[compression]
download_bits = 8
[test]
data = "page/sample.csv"
`;
const PRIVATE = `
[privacy]
mechanism = "distributed"
clip_norm = 1.0
noise_multiplier = 2.0
delta = 1e-6
max_participations = 20
`;

const COUNTS = `
[statistics]
[statistics.fields.height]
type = "integer"
range = [0, 99]
operators = ["sum", "variance", "quantiles"]
[round]
clients = 3
`;
const VISITS = `
[helper]
[privacy]
mechanism = "none"
`;
const PAIRS = `
name = "pairs"
model = "pairs.onnx"
[tables.items]
optimizer = "adam"
shard_rows = 2
[tables.bias]
[data]
label = "y"
inputs = { item.features = ["item"], seen.features = ["a", "b"] }
[train]
loss = "mse"
shuffle = false
[round]
clients = 3
`;

await withScope(async (scope) => {
  const site = await newSite(scope);
  const files = [
    site.taskFile("plants", PLANTS),
    site.taskFile("private", PRIVATE),
    site.taskFile("visits", VISITS),
  ];
  cpSync(join(root, "tests/tables/pairs.onnx"), site.path("pairs.onnx"));
  writeFileSync(site.path("pairs.toml"), PAIRS);
  const server = await site.serve([
    ...files,
    site.path("pairs.toml"),
    site.statisticsFile("counts", COUNTS),
    "--blob-grace",
    "0s",
  ]);
  await server.train("plants", 2);
  await server.admin("model", "publish", "plants", "--round", "2");
  const pushed = await server.pull("plants", 2);
  await server.admin("model", "push", "plants", pushed, "--metric", "f1=0.5", "--note", "refined");
  await server.train("plants", 3);

  await server.train("private", 1);
  await server.admin("task", "restart", "private");
  await server.train("private", 1);
  await server.admin("task", "pause", "private");

  await server.report(
    "counts",
    ["ann", "bob", "cy"].map((name, i) => [name, [{ height: 10 + i }]]),
  );

  await server.train("visits", 1);
  await until("the batch has committed", async () => (await server.show("visits")).round === 1);
  await server.client("visits", "di", 1);

  const rows = [await server.trainTables(2)];

  await until("it has scored and pruned", async () => {
    const versions = await server.versions("plants");
    return versions.at(-1).test_loss && !versions[4].retained;
  });
  rmSync(folder, { recursive: true, force: true });
  await site.run(["backup", folder]);
  rmSync(join(folder, "lock"));
  const contents = await server.contents();
  // A backup lacks the key of the batch that waits, so that batch fails as soon as the folder is served.
  const visits = contents.find(({ status }) => status.name === "visits");
  const { name, round, version, history } = visits.status;
  visits.status = { name, round, version, history };
  delete visits.records;
  writeFileSync(join(folder, "contents.json"), `${JSON.stringify(contents)}\n`);
  // The next round's rows depend on the slots that were saved.
  rows.push(await server.trainTables(1));
  writeFileSync(join(folder, "rows.json"), `${JSON.stringify(rows)}\n`);
});
