/** A PyTorch client in the same rounds as browser tabs. python/tests has the rest of the package's tests. */

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { test } from "node:test";
import { promisify } from "node:util";

import { ensurePython } from "../tools/python.mjs";
import { startBrowser } from "./support/browser.mjs";
import { serveTask } from "./support/server.mjs";
import { DENSE, THREE, assertMean, examples } from "./support/updates.mjs";

const CLIENT = `
import json, sys
import covey, torch
from torch import nn

x, y = map(torch.tensor, json.loads(sys.argv[2]))
model = nn.Sequential(nn.Linear(13, 19), nn.ReLU(), nn.Linear(19, 7), nn.ReLU(), nn.Linear(7, 3))

def fit(model, plan):
    optimizer = torch.optim.SGD(model.parameters(), lr=plan.learning_rate)
    for inputs, labels in zip(x.view(-1, 13).split(plan.batch_size), y.split(plan.batch_size)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return len(y)

print(json.dumps(vars(covey.connect(sys.argv[1]).train("t", model, fit, rounds=2, max_wait=120))))
`;

async function visit({ url, x, y }) {
  const client = await globalThis.covey.connect(url, { backend: "cpu", exclusive: false });
  const data = { x: Float32Array.from(x), y: Int32Array.from(y) };
  return client.train("t", data, { rounds: 2, maxWait: 120_000 });
}

test("PyTorch's update is averaged with those of two tabs", async (t) => {
  ensurePython();
  const browser = await startBrowser({ webgpu: false });
  t.after(() => browser.close());
  const { url } = await serveTask(t, DENSE, THREE, browser.origin);
  const datasets = [120, 30, 75].map((rows, seed) => examples(rows, seed + 1));
  const [own, ...others] = datasets.map(({ x, y }) => ({ url, x: [...x], y: [...y] }));

  const python = promisify(execFile)("python", ["-c", CLIENT, url, JSON.stringify([own.x, own.y])]);
  t.after(() => python.child.kill());
  const results = await Promise.all([
    python.then(({ stdout }) => JSON.parse(stdout)),
    ...others.map(async (data) => (await browser.tab()).evaluate(visit, data)),
  ]);

  for (const result of results) assert.deepEqual(result, { rounds: 2, reason: "done", version: 2 });
  for (const version of [1, 2]) await assertMean(url, version, datasets);
});
