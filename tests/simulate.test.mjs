/** The simulator's clients: their speeds, their local parameters, and their noise. */

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { promisify } from "node:util";

import { covey } from "../tools/build.mjs";
import { root } from "../tools/run.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { examples, random } from "./support/updates.mjs";

const folder = mkdtempSync(join(tmpdir(), "covey-test-"));
after(() => rmSync(folder, { recursive: true }));

// Six users with 50 rows each, of whom every other one has the opposite taste.
const next = random(1);
const rows = Array.from({ length: 300 }, (_, row) => {
  const liked = next() < 0.5;
  return [row % 6, (liked ? 1 : -1) * (1 + next()), next(), next(), Number(liked) ^ (row % 2)];
});
writeFileSync(join(folder, "data.csv"), ["user,a,b,c,y", ...rows].join("\n"));

async function simulate(settings, flags) {
  const model = JSON.stringify(join(root, "tests/federated/model.onnx"));
  const data = "[data]\nfeatures = ['a', 'b', 'c']\nlabel = 'y'";
  writeFileSync(join(folder, "task.toml"), `name = "t"\nmodel = ${model}\n${data}\n${settings}`);
  const args = `simulate task.toml --data data.csv --partition column:user ${flags}`.split(" ");
  const { stdout } = await promisify(execFile)(covey, args, { cwd: folder });
  return stdout.trim().split("\n").map(JSON.parse);
}

/** The clients train for 1, 2, 4, 8, 16 and 32 seconds. */
const SPREAD = "--test-data data.csv --speed 50 --speed-spread 32 --protocol-time 500ms";
const times = (lines) =>
  lines.map(({ elapsed, clients, discarded }) => [Math.round(2 * elapsed) / 2, clients, discarded]);

test("a synchronous round lasts as long as the slowest client that it needs", async () => {
  const all = await simulate("[round]\nclients = 6", `${SPREAD} --rounds 2`);
  assert.deepEqual(times(all), [
    [32.5, 6, 0],
    [65, 6, 0],
  ]);
  const fastest = await simulate("[round]\nclients = 4", `${SPREAD} --rounds 2 --over-select`);
  assert.deepEqual(times(fastest), [
    [8.5, 4, 2],
    [17, 4, 2],
  ]);
});

test("asynchronous rounds wait for no slow client, and take its update unless it is too stale", async () => {
  const settings = "[round]\nmode = 'async'\nclients = 3\nconcurrency = 6";
  const [patient, strict] = [
    await simulate(settings, `${SPREAD} --rounds 12`),
    await simulate(`${settings}\nmax_staleness = 2`, `${SPREAD} --rounds 12`),
  ];
  // The slowest is done at 32 seconds.
  assert.deepEqual(times(patient)[0], [4.5, 3, 0]);
  assert.ok(
    patient.at(-1).elapsed > 33 &&
      patient.every(({ clients, discarded }) => clients === 3 && discarded === 0),
  );
  assert.ok(strict.some(({ discarded }) => discarded > 0));
  await assert.rejects(simulate(settings, "--over-select"), /for synchronous rounds/);
  await assert.rejects(simulate(settings, "--speed-spread 0.5"), /--speed-spread must be/);
});

test("each client is scored with its own local parameters", async () => {
  const settings = "[round]\nclients = 6\n[train]\nlearning_rate = 0.2\nbatch_size = 64\nepochs = 10";
  const accuracy = async (more) => (await simulate(settings + more, "--rounds 3")).at(-1).test_accuracy;
  assert.ok((await accuracy("\nlocal = ['3']")) > 0.85);
  assert.ok((await accuracy("")) < 0.7);
});

fullTest("a task that states only its epsilon learns", async (t) => {
  const { x, y } = examples(4000, 1, 4);
  const lines = Array.from(y, (label, row) => [...x.subarray(4 * row, 4 * row + 4), label]);
  writeFileSync(join(folder, "wide.csv"), ["a,b,c,d,y", ...lines].join("\n"));
  const model = JSON.stringify(join(root, "aggregator/starter/model.onnx"));
  const data = "[data]\nfeatures = ['a', 'b', 'c', 'd']\nlabel = 'y'";
  const task = `name = "t"\nmodel = ${model}\n${data}\n[train]\nlearning_rate = 0.5\nepochs = 10`;
  const accuracy = async (settings) => {
    writeFileSync(join(folder, "task.toml"), `${task}\n${settings}`);
    const args = "simulate task.toml --data wide.csv --rounds 6".split(" ");
    const { stdout } = await promisify(execFile)(covey, args, { cwd: folder });
    return JSON.parse(stdout.trim().split("\n").pop()).test_accuracy;
  };
  // The commonest label is half of the rows.
  const [exact, noised] = [await accuracy(""), await accuracy("[privacy]\nepsilon = 8")];
  assert.ok(noised > 0.65 && noised > exact - 0.2, `${noised} with noise, and ${exact} without`);
  t.diagnostic(`${noised} with noise, and ${exact} without`);
});
