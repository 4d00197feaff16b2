/** `trainable` in every place, and tasks that began with a file that is now refused or read anew. */

import assert from "node:assert/strict";
import { appendFileSync, cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { loadModel } from "@covey/sdk";

import { startAggregator } from "../tools/aggregator.mjs";
import { root } from "../tools/run.mjs";
import { ADMIN_TOKEN, files, run, taskText } from "./support/operator.mjs";
import { serveTask } from "./support/server.mjs";
import { THREE, assertClose, assertMean, examples, fixture, train } from "./support/updates.mjs";

const LORA = fixture("exports/lora.onnx");
const pytorch = JSON.parse(readFileSync(fixture("exports/lora.json")));
const datasets = [1, 2, 3].map((seed) => examples(20, seed, 4));
const lineOf = (message) => JSON.parse(/trainable = (\[.*\])/.exec(message)[1]);
const failure = (promise) => promise.then(assert.fail, (error) => error);

test("a model with adapters predicts, and fits as in PyTorch once `trainable` says what trains", async () => {
  const model = await loadModel(readFileSync(LORA));
  const data = { x: Float32Array.from(pytorch.x), y: Int32Array.from(pytorch.y) };
  const options = { learningRate: 0.1, batchSize: 5, shuffle: false };
  assert.equal((await model.predict(data.x)).length, 40);
  const { message } = await failure(model.fit(data, options));
  await assert.rejects(model.fit(data, { trainable: "*" }), { code: "invalid-options" });

  await model.fit(data, { ...options, trainable: lineOf(message) });
  for (const [name, values] of Object.entries(await model.weights()))
    assertClose(values, pytorch.state[name], name);
  model.dispose();
});

test("a task trains only what `train.trainable` names", async (t) => {
  const file = files(t);
  const task = (settings) => file("task.toml", taskText("t", LORA, settings));
  const { stderr } = await failure(run(["check", task(THREE)]));
  const line = `trainable = ${JSON.stringify(lineOf(stderr))}`;
  const settings = THREE.replace("[round]", `${line}\n[round]`);
  const { trained, frozen } = JSON.parse(await run(["check", task(settings), "--json"]));
  assert.ok(trained.every(({ name }) => /lora_|modules_to_save|^b\./.test(name)));
  assert.deepEqual([trained.length, frozen.length], [7, 6]);

  const rows = pytorch.y.map((y, row) => `${pytorch.x.slice(4 * row, 4 * row + 4)},${y}\n`);
  const csv = file("rows.csv", `a,b,c,d,y\n${rows.join("").repeat(3)}`);
  const simulated = task(`rounds = 2\n${settings}\n[data]\nlabel = "y"`);
  const records = await run(["simulate", simulated, "--data", csv, "--clients", "3", "--json"]);
  assert.equal(JSON.parse(records.split("\n").at(-1)).round, 2);
  await assert.rejects(run(["check", task('[train]\ntrainable = ["nothing"]')]), /`train\.trainable`/);

  const { url, admin, pull, status } = await serveTask(t, LORA, settings);
  await Promise.all(datasets.map((data) => train(url, data)));
  await assertMean(url, 1, datasets);
  await admin("model", "push", "t", file("pulled.onnx", await pull()));
  await admin("task", "update", "t", "--set", "train.epochs=2");
  assert.equal((await status()).version, 2);
  await assert.rejects(admin("task", "update", "t", "--set", 'train.trainable=["*"]'), /covey task restart/);
  await assert.rejects(admin("task", "restart", "t", "--set", "train.trainable=[]"), /it has adapters/);
});

// A server that took these three files as they came made `tests/earlier/data` of them.
test("a stored task goes on with a file that is now refused, or read in another way", async (t) => {
  const names = ["lora", "modes", "divisor_ceil"];
  t.after(() => server?.kill());
  const file = files(t);
  cpSync(join(root, "tests/earlier"), file(""), { recursive: true });
  const flags = ["--data-dir", file("data"), "--listen", "127.0.0.1:0"];
  const start = () =>
    startAggregator([...names.map((name) => file(`${name}.toml`)), ...flags], {
      COVEY_ADMIN_TOKEN: ADMIN_TOKEN,
    });
  const admin = async (...args) => JSON.parse(await run([...args, "--server", server.url, "--json"]));
  const rows = file("rows.csv", "a,b,c,d,y\n1,2,3,4,0\n4,3,2,1,1\n");
  async function trainsAfter(name, round) {
    const visit = () => run(["join", server.url, name, "--data", rows, "--rounds", "1"]);
    await Promise.all([visit(), visit(), visit()]);
    assert.equal((await admin("task", "show", name)).round, round + 1, name);
  }

  let server = await start();
  for (const name of names) await trainsAfter(name, 0);
  assert.match(server.log(), /a new one is refused.*it has adapters/);
  assert.match(server.log(), /would train the model's file in another way/);

  // New settings in the same files, first for `serve` and then through the API.
  await server.kill();
  for (const name of names) appendFileSync(file(`${name}.toml`), "epochs = 2\n");
  server = await start();
  for (const name of names) {
    assert.equal((await admin("task", "show", name)).task.train.epochs, 2);
    appendFileSync(file(`${name}.toml`), "batch_size = 8\n");
    await admin("task", "update", file(`${name}.toml`));
    await admin("model", "pull", name, "-o", file("pulled.onnx"));
    await admin("model", "push", name, file("pulled.onnx"));
    await trainsAfter(name, 1);
  }

  const moved = file("moved.onnx", readFileSync(file("modes.onnx")));
  await admin("task", "update", "modes", "--set", `model=${moved}`);
  assert.match((await admin("task", "show", "modes")).task.model, /moved\.onnx$/);

  // A new run reads the file anew, and the file that `serve` has seen does not undo that run.
  await assert.rejects(admin("task", "restart", file("lora.toml")), /it has adapters/);
  await admin("task", "restart", "lora", "--set", `model=${file("modes.onnx")}`);
  file("lora.toml", readFileSync(file("lora.toml"), "utf8").replace("batch_size = 8\n", ""));
  await server.kill();
  server = await start();
  assert.equal((await admin("task", "show", "lora")).run, 2);
  await assert.rejects(admin("task", "update", file("lora.toml")), /it has adapters/);
});
