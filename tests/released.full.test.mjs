/** The released npm package, which pages still have, against this server and beside this package. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";

import * as present from "@covey/sdk";

import { useReleasedPackage } from "../tools/released.mjs";
import { root } from "../tools/run.mjs";
import { serveBatches } from "./support/batches.mjs";
import { SECRET, files, serve, sign } from "./support/operator.mjs";
import { serveTask } from "./support/server.mjs";
import { field, serveStatistics } from "./support/statistics.mjs";
import {
  DENSE,
  THREE,
  assertClose,
  assertMean,
  examples,
  fixture,
  flatWeights,
  localUpdate,
  openFile,
} from "./support/updates.mjs";

const released = await import(pathToFileURL(join(useReleasedPackage(), "node.js")));
const pytorch = JSON.parse(readFileSync(fixture("dense.json")));
const datasets = [40, 25, 60].map((rows, seed) => examples(rows, seed + 1));

const PAIRS = join(root, "tests/tables/pairs.onnx");
const pairs = JSON.parse(readFileSync(join(root, "tests/tables/rounds.json")));

const COHORTS = {
  "released clients": [released, released, released],
  "released and present clients together": [released, present, released],
};

/** Gives what `use` makes of a new client of each package, and of its place in the list. */
function withEach(packages, url, use, options) {
  const visit = async ({ connect }, place) => {
    const client = await connect(url, typeof options === "function" ? options(place) : options);
    return use(client, place).finally(() => client.close());
  };
  return Promise.all(packages.map(visit));
}

for (const [who, packages] of Object.entries(COHORTS)) {
  test(`${who} train, and each round is their mean`, async (t) => {
    const { url } = await serveTask(t, DENSE, THREE);
    const results = await withEach(packages, url, (client, i) =>
      client.train("t", datasets[i], { rounds: 2 }),
    );
    for (const { rounds, reason, version } of results)
      assert.deepEqual([rounds, reason, version], [2, "done", 2]);
    for (const version of [1, 2]) await assertMean(url, version, datasets);
  });

  test(`${who} train under [privacy], and the round is their clipped mean`, async (t) => {
    const norm = 0.01;
    const privacy = `[privacy]\nclip_norm = ${norm}\nnoise_multiplier = 0.005\nmax_participations = 1`;
    const server = await serveTask(t, DENSE, `${THREE}\nmin_clients = 3\n${privacy}`);
    const train = (client, i) => client.train("t", datasets[i], { rounds: "all" });
    for (const { rounds, reason } of await withEach(packages, server.url, train))
      assert.deepEqual([rounds, reason], [1, "budget-spent"]);

    const read = (client, version) => client.model("t", { version }).then(flatWeights);
    const [old, next] = await withEach([released, released], server.url, read);
    const updates = await Promise.all(datasets.map((data) => localUpdate(openFile(DENSE), data)));
    const clipped = updates.map((each) => each.map((x) => x * Math.min(1, norm / Math.hypot(...each))));
    const mean = old.map((_, i) => clipped.reduce((sum, each) => sum + each[i], 0) / clipped.length);
    const error = Math.hypot(...mean.map((value, i) => next[i] - old[i] - value)) / Math.hypot(...mean);
    // The noise alone is a few hundredths of the mean.
    assert.ok(error > 0.005 && error < 0.25, `the step is off by ${error}`);
  });

  test(`${who} train with tokens`, async (t) => {
    const server = await serve(t, ["--jwt-secret", SECRET]);
    const train = (client, i) => client.train("t", datasets[i], { rounds: 2 });
    await withEach(packages, server.url, train, (i) => ({ token: () => sign({ sub: `user ${i}` }) }));
    const { history } = await server.status();
    assert.deepEqual(
      history.map(({ clients, examples }) => [clients, examples]),
      [
        [3, 125],
        [3, 125],
      ],
    );
    await assert.rejects(withEach([released], server.url, train), { code: "unauthorized" });
  });

  test(`${who} train tables as PyTorch does`, async (t) => {
    const training = "[train]\nloss = 'mse'\nlearning_rate = 0.1\nbatch_size = 4\nshuffle = false";
    const settings = `[tables.items]\n[tables.bias]\n${training}\n[round]\nclients = 3`;
    const [{ url, admin }, file] = [await serveTask(t, PAIRS, settings), files(t)];
    for (const table of ["items", "bias"]) {
      const lines = pairs.states[0][`${table}.weight`].map((row, key) => `${key}:${row.join(" ")}\n`);
      await admin("table", "import", "t", table, file("rows.txt", lines.join("")));
    }
    const keys = (rows) => BigUint64Array.from(rows, BigInt);
    const x = pairs.clients.map(({ item, seen }) => ({ item: keys(item), seen: keys(seen) }));
    const train = (client, i) => client.train("t", { x: x[i], y: pairs.clients[i].y }, { rounds: 2 });
    await withEach(packages, url, train, { policy: { allowTables: true } });
    await withEach(packages, url, async (client, i) =>
      assertClose(await (await client.model("t")).predict(x[i]), pairs.clients[i].predicted, "a score"),
    );
  });

  test(`${who} evaluate`, async (t) => {
    const { url } = await serveTask(t, DENSE, `${THREE}\n[evaluate]\npublic = true`);
    const labels = [0, 1, 2].map((label) => pytorch.y.map(() => label));
    await withEach(packages, url, (client, i) => client.evaluate("t", { x: pytorch.x, y: labels[i] }));
    const [{ evaluations }] = await withEach([released], url, (client) => client.status("t"));
    const guesses = pytorch.y.map((_, row) => {
      const scores = pytorch.output.slice(3 * row, 3 * row + 3);
      return scores.indexOf(Math.max(...scores));
    });
    const counts = [0, 1, 2].map((label) => guesses.filter((guess) => guess === label).length);
    assert.deepEqual([evaluations[0].clients, evaluations[0].confusion], [3, [counts, counts, counts]]);
  });

  test(`${who} report statistics`, async (t) => {
    const age = field("age", { type: "integer", range: [0, 99], operators: ["sum", "maximum"] });
    const word = field("word", { type: "string", operators: ["frequent"], min_clients: 2 });
    const { url } = await serveStatistics(t, `[statistics]\npublic = true${age}${word}[round]\nclients = 3`);
    const records = (i) => [{ age: 20 + i, word: i ? "tea" : "rye" }];
    const options = { policy: { allowStrings: true } };
    await withEach(packages, url, (client, i) => client.report("t", records(i)), options);
    const [{ statistics }] = await withEach([released], url, (client) => client.status("t"));
    const { age: ages, word: words } = statistics[0].fields;
    assert.deepEqual([ages.count, ages.sum, ages.maximum], [3, 63, 22]);
    assert.deepEqual(words.frequent, [{ text: "tea", count: 2, clients: 2 }]);
  });
}

test("a released client sends nothing to an evaluation with noise, and reads no data for it", async (t) => {
  const server = await serveTask(t, DENSE, `${THREE}\n[privacy]\nepsilon = 8\n[evaluate]`);
  const evaluate = (client) => client.evaluate("t", () => assert.fail("the data was read"));
  await assert.rejects(withEach([released], server.url, evaluate), { code: "protocol" });
});

test("a task with a helper tells a released client to upgrade", async (t) => {
  const server = await serveBatches(t, "\n[helper]");
  await assert.rejects(
    withEach([released], server.url, (client) => client.train("t", datasets[0])),
    { code: "unsupported-protocol", message: /upgrade/ },
  );
  assert.equal((await server.status()).batch.reports, 0);
});

test("a released page predicts with its published model, also after a restart with a schema", async (t) => {
  const server = await serveTask(t, DENSE, `${THREE}\n[data]\nclasses = ["a", "b", "c"]`);
  await server.admin("model", "publish", "t");
  await withEach(COHORTS["released clients"], server.url, (client, i) => client.train("t", datasets[i]));
  const conv = ["--set", `model=${fixture("conv.onnx")}`, "--set", "data.classes="];
  await server.admin("task", "restart", "t", ...conv, "--set", "data.schema=v2");
  await server.admin("model", "publish", "t");
  await withEach([released], server.url, async (client) => {
    const model = await client.model("t");
    assert.deepEqual([model.version, model.classes], [0, ["a", "b", "c"]]);
    assertClose(await model.predict(pytorch.x), pytorch.output, "the output");
  });
});

test("a released client keeps a BatchNorm in eval mode, and trains only the adapters", async (t) => {
  const adapters = THREE.replace("[round]", 'trainable = ["*lora_*"]\n[round]');
  const narrow = [1, 2, 3].map((seed) => examples(20, seed, 4));
  for (const [name, settings] of Object.entries({ modes: THREE, lora: adapters })) {
    const { url } = await serveTask(t, fixture(`exports/${name}.onnx`), settings);
    await withEach(COHORTS["released clients"], url, (client, i) => client.train("t", narrow[i]));
    await assertMean(url, 1, narrow);
  }
});

const upgrade = (fault) => ({
  code: "unsupported-protocol",
  message: new RegExp(`^version 0.1.0 of @covey/sdk .*(${fault}).*; upgrade the package`),
});
const lossSettings = (loss, output) => `[train]\nloss = "${loss}"\noutput = "${output}"\n`;
const SMALL_COHORTS = "[round]\nclients = 3\n[evaluate]\npublic = true\nclients = 3";

/** The loss for one of PyTorch's functions. */
const lossOf = (name) =>
  name === "hinge" ? name : name.startsWith("binary") ? "binary-cross-entropy" : "cross-entropy";

for (const name of ["probabilities", "layouts"]) {
  test(`a released client is refused for just those ${name} whose loss it gets wrong`, async (t) => {
    const { x, steps } = JSON.parse(readFileSync(fixture(`outputs/${name}.json`)));
    const [server, file] = [await serveTask(t, DENSE, THREE), files(t)];
    const model = `model = ${JSON.stringify(fixture(`${name}.onnx`))}\n`;
    const verdicts = new Set();
    for (const [at, { output, function: torch, y, scores }] of steps.entries()) {
      const [task, loss] = [`t${at}`, lossOf(torch)];
      const text = `name = "${task}"\n${model}${lossSettings(loss, output)}${SMALL_COHORTS}`;
      await server.admin("task", "create", file("task.toml", text));
      const fit = (y) => async (client) =>
        (await client.model(task)).fit({ x, y }, { loss, output, learningRate: 1e-9 });
      const [own] = await withEach([released], server.url, fit(y)).catch((error) => [error]);
      // Where the labels do not fit the last axis, it stops by itself.
      if (own.code === "invalid-data") continue;
      // One set of labels can give PyTorch's accuracy by chance.
      const [old, exact] = await withEach([released, present], server.url, fit(y.map(() => 0)));
      const errors = [own.loss - scores[0], own.accuracy - scores[1], old.accuracy - exact.accuracy];
      assert.ok(errors.every(Number.isFinite), own.message);
      const isRight = Math.hypot(...errors) < 1e-4;
      verdicts.add(isRight);
      const train = (client) => client.train(task, { x, y });
      if (isRight) {
        const results = await withEach(COHORTS["released clients"], server.url, train);
        for (const { rounds } of results) assert.equal(rounds, 1, output);
      } else {
        const alone = (client) => client.train(task, { x, y }, { maxWait: 20_000 });
        await assert.rejects(withEach([released], server.url, alone), upgrade("logits|axis"), output);
      }
    }
    assert.equal(verdicts.size, 2);
  });
}

test("a released client is refused for just the integers that it gets wrong", async (t) => {
  const data = { x: [200, 901, 7, 0, 16777215, 1234567, 0, 0], y: [0, 2] };
  const faults = { lookup_hashed: "integers past", lookup_counted: "positions", lookup_small: undefined };
  for (const [name, fault] of Object.entries(faults)) {
    const { url } = await serveTask(t, fixture(`${name}.onnx`), THREE);
    const predict = async (client) => (await client.model("t")).predict(data.x);
    const [old, exact] = await withEach([released, present], url, predict);
    assert.equal(
      old.some((value, at) => Math.abs(value - exact[at]) > 1e-5),
      fault !== undefined,
      name,
    );
    const train = (client) => client.train("t", data, { maxWait: 60_000 });
    if (fault) await assert.rejects(withEach([released], url, train), upgrade(fault));
    const results = await withEach(Array(3).fill(fault ? present : released), url, train);
    for (const { rounds } of results) assert.equal(rounds, 1, name);
  }
});

test("a stored task refuses a released client's scores by the version that it evaluates", async (t) => {
  const settings = `[train]\nloss = "binary-cross-entropy"\n${SMALL_COHORTS}`;
  const server = await serveTask(t, fixture("sigmoid.onnx"), settings);
  await server.admin("model", "publish", "t");
  await server.kill();
  await server.restart();
  const data = { x: [-2, -1, 1, 2], y: [0, 0, 1, 1] };
  const evaluate = (client) => client.evaluate("t", data, { version: 0, maxWait: 60_000 });
  const train = (client) => client.train("t", data, { maxWait: 60_000 });
  for (const use of [train, evaluate])
    await assert.rejects(withEach([released], server.url, use), upgrade("logits"));

  // The next run's model gives logits, and version 0 is still a sigmoid.
  await server.admin("task", "restart", "t", "--set", `model=${DENSE}`);
  const { x } = datasets[0];
  const logits = (client) => client.train("t", { x, y: Array(120).fill(1) });
  for (const { rounds } of await withEach(COHORTS["released clients"], server.url, logits))
    assert.equal(rounds, 1);
  await assert.rejects(withEach([released], server.url, evaluate), upgrade("logits"));
  await withEach([present, present, present], server.url, evaluate);
  const [{ evaluations }] = await withEach([released], server.url, (client) => client.status("t"));
  assert.equal(evaluations[0].clients, 3);
  assertClose([evaluations[0].accuracy], [1], "the accuracy");
});
