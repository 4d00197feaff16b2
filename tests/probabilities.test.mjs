/** A model that gives probabilities is scored as PyTorch scores it, wherever that happens. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { files, run, taskText } from "./support/operator.mjs";
import { serveTask, until } from "./support/server.mjs";
import { assertClose, fixture } from "./support/updates.mjs";

const EVALUATE = "[evaluate]\npublic = true\nclients = 3\nbins = 1000\n";
const BINARY = '[train]\nloss = "binary-cross-entropy"\n';
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

/** The result of three clients that all hold `data`. */
async function evaluate(url, data) {
  const clients = await Promise.all([1, 2, 3].map(() => connect(url)));
  await Promise.all(clients.map((client) => client.evaluate("t", data)));
  const { evaluations } = await clients[0].status("t");
  clients.forEach((client) => client.close());
  return evaluations[0];
}

test("federated evaluation gives PyTorch's loss, accuracy and AUC", async (t) => {
  const { x, steps } = JSON.parse(readFileSync(fixture("outputs/probabilities.json")));
  const losses = {
    "binary-cross-entropy": ["squeezed", "mean", "log_one_class"],
    "cross-entropy": ["both_classes", "softmax", "some_classes", "log_on_axis_1"],
    hinge: ["hinged"],
  };
  for (const [loss, names] of Object.entries(losses)) {
    for (const name of names) {
      const { output, values, y, scores } = steps.find(({ output }) => output === `${name}_out`);
      const settings = `[train]\nloss = "${loss}"\noutput = "${output}"\n${EVALUATE}`;
      const server = await serveTask(t, fixture("probabilities.onnx"), settings);
      const result = await evaluate(server.url, { x, y });
      await server.kill();
      assertClose([result.loss, result.accuracy], scores, name);
      if (result.confusion.length > 2) continue;
      const chances = values.length === y.length ? values : values.filter((_, at) => at % 2);
      const [yes, no] = [1, 0].map((label) => chances.filter((_, row) => y[row] === label));
      const area = mean(yes.flatMap((a) => no.map((b) => Number(a > b))));
      assertClose([result.auc], [area], `the AUC of ${name}`, result.aucError + 1e-9);
      assert.ok(result.aucError < 0.05, `${name}: ${result.aucError}`);
    }
  }
});

test("a test set and the simulator score a sigmoid, and `predict` gives it as it is", async (t) => {
  const file = files(t);
  const rows = ["-2,0", "-1,0", "1,1", "2,1"];
  const csv = file("rows.csv", ["x,y", ...rows, ...rows, ...rows].join("\n"));
  const settings = `${BINARY}[round]\nclients = 3\n[data]\nfeatures = ["x"]\nlabel = "y"\n`;
  const model = fixture("sigmoid.onnx");
  const server = await serveTask(t, model, `${settings}[test]\ndata = ${JSON.stringify(csv)}`);
  const scored = async () => JSON.parse((await server.admin("model", "list", "t", "--json")).stdout);
  await until("the version is scored", async () => /"test_loss":\d/.test(JSON.stringify(await scored())));
  const [{ test_loss, test_accuracy }] = [await scored()].flatMap((list) => list.versions ?? list);
  const loss = mean([6, 3].map((logit) => Math.log1p(Math.exp(-logit))));
  assertClose([test_loss, test_accuracy], [loss, 1], "the test set's scores");

  const client = await connect(server.url);
  t.after(() => client.close());
  const shared = await client.model("t");
  t.after(() => shared.dispose());
  assertClose(await shared.predict([1]), [1 / (1 + Math.exp(-3))], "the prediction");

  const task = file("task.toml", taskText("t", model, settings));
  const flags = ["--data", csv, "--test-data", csv, "--clients", "3", "--rounds", "1", "--json"];
  const [round] = (await run(["simulate", task, ...flags])).split("\n").map((line) => JSON.parse(line));
  assert.equal(round.test_accuracy, 1);
});
