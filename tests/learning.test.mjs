/** Optimizers, schedules and local parameters, through the real server, beside `federated/reference.py`. */

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";

import { connect, loadModel } from "@covey/sdk";

import { covey } from "../tools/build.mjs";
import { root } from "../tools/run.mjs";
import { startBrowser } from "./support/browser.mjs";
import { serveTask, startProxy } from "./support/server.mjs";
import { assertClose, train } from "./support/updates.mjs";

const MODEL = join(root, "tests/federated/model.onnx");
const { clients, tasks } = JSON.parse(readFileSync(join(root, "tests/federated/expected.json")));
const datasets = clients.map(({ x, y }) => ({ x: Float32Array.from(x), y: Int32Array.from(y) }));
const LOCAL = tasks.find(({ name }) => name === "a local BatchNorm");

function assertWeights(actual, expected) {
  for (const [name, values] of Object.entries(expected)) assertClose(actual[name], values, name, 2e-4);
}

function temporaryFolder(t) {
  const folder = mkdtempSync(join(tmpdir(), "covey-test-"));
  t.after(() => rmSync(folder, { recursive: true }));
  return folder;
}

async function weightsOf(url, options) {
  const client = await connect(url, options);
  const model = await client.model("t").finally(() => client.close());
  return model.weights().finally(() => model.dispose());
}

const EVENTS = {
  async crash(server) {
    await server.kill();
    await server.restart();
  },
  update: (server) => server.admin("task", "update", "t", "--set", "server.optimizer=yogi"),
  /** The same weights, in a version that is no round's. */
  async push(server, t) {
    const file = join(temporaryFolder(t), "same.onnx");
    writeFileSync(file, await server.pull());
    await server.admin("model", "push", "t", file);
  },
};

for (const { name, settings, event, shared, local } of tasks) {
  test(`five rounds with ${name} end as in PyTorch, across the server's ${event}`, async (t) => {
    const server = await serveTask(t, MODEL, settings);
    const devices = await Promise.all(datasets.map(() => connect(server.url)));
    t.after(() => devices.forEach((device) => device.close()));
    const run = (rounds) =>
      Promise.all(devices.map((device, i) => device.train("t", datasets[i], { rounds })));
    await run(2);
    await EVENTS[event](server, t);
    await run(3);
    for (const [i, device] of devices.entries())
      assertWeights(await (await device.model("t")).weights(), { ...shared, ...local[i] });
  });
}

test("local parameters outlast a reload, are one account's, and are in no request", async (t) => {
  const browser = await startBrowser({ webgpu: false });
  t.after(() => browser.close());
  const server = await serveTask(t, MODEL, LOCAL.settings, browser.origin);
  const requests = [];
  const url = await startProxy(t, server.url, ({ route, body }) => void requests.push({ route, body }));
  const stateDir = temporaryFolder(t);
  const tab = await browser.tab();
  const inPage = async (account, data) => {
    await tab.reload();
    await tab.waitForFunction(() => globalThis.covey);
    const visit = async ([url, account, data]) => {
      const client = await globalThis.covey.connect(url, { account });
      if (data) await client.train("t", { x: Float32Array.from(data.x), y: Int32Array.from(data.y) });
      else if (data === null) await client.forget();
      const weights = Object.entries(await (await client.model("t")).weights());
      return Object.fromEntries(weights.map(([name, values]) => [name, [...values]]));
    };
    return tab.evaluate(visit, [url, account, data]);
  };

  // No client lives for more than a round.
  const held = [];
  for (let round = 0; round < 5; round++) {
    const inNode = (i) => train(url, datasets[i], {}, { stateDir, account: `${i}` });
    const [weights] = await Promise.all([inPage("0", clients[0]), inNode(1), inNode(2)]);
    held.push(...Object.keys(LOCAL.local[0]).flatMap((name) => weights[name]));
  }
  assertWeights(await inPage("0"), { ...LOCAL.shared, ...LOCAL.local[0] });
  assertWeights(await weightsOf(url, { stateDir, account: "2" }), LOCAL.local[2]);

  const sent = Buffer.concat(requests.map(({ body }) => body));
  for (const value of held) assert.ok(!sent.includes(Buffer.from(Float32Array.of(value).buffer)), `${value}`);
  // Masks would hide the values, but not the room that they take.
  const frozen = await serveTask(t, MODEL, LOCAL.settings.replace("local =", "freeze ="));
  const whole = await serveTask(t, MODEL, LOCAL.settings.replace(/local =.*/, ""));
  const [withoutThem, withThem] = await Promise.all(
    [frozen, whole].map(async (other) => {
      let size;
      const note = ({ route, body }) => void (route === "upload" && (size = body.length));
      const url = await startProxy(t, other.url, note);
      await Promise.all(datasets.map((data) => train(url, data)));
      return size;
    }),
  );
  const first = requests.find(({ route, body }) => route === "upload" && body.length > 0);
  assert.deepEqual([first.body.length, withThem], [withoutThem, withoutThem + 16 * 8]);

  const initial = { "1.weight": [1, 1, 1, 1], "1.bias": [0, 0, 0, 0], "1.running_var": [1, 1, 1, 1] };
  assertWeights(await (await loadModel(await server.pull())).weights(), { ...LOCAL.shared, ...initial });
  assertWeights(await inPage("another"), initial);
  assertWeights(await inPage("0", null), initial);
  const leaver = await connect(url, { stateDir, account: "2" });
  await leaver.forget().finally(() => leaver.close());
  assertWeights(await weightsOf(url, { stateDir, account: "2" }), initial);
  assertWeights(await weightsOf(url, { stateDir, account: "1" }), LOCAL.local[1]);
});

test("a client that cannot keep its local parameters says so, and joins no cohort", async (t) => {
  const server = await serveTask(t, MODEL, LOCAL.settings);
  const stateDir = join(temporaryFolder(t), "file");
  writeFileSync(stateDir, "");
  await assert.rejects(train(server.url, datasets[0], {}, { stateDir }), { code: "storage" });
  assert.equal((await server.status()).joined, 0);
});

test("covey join keeps local parameters in its --state-dir", async (t) => {
  const server = await serveTask(
    t,
    MODEL,
    `${LOCAL.settings}\n[data]\nfeatures = ["a", "b", "c"]\nlabel = "y"`,
  );
  const folder = temporaryFolder(t);
  const joins = clients.map(({ x, y }, i) => {
    const [file, state] = [join(folder, `${i}.csv`), join(folder, `${i}`)];
    writeFileSync(
      file,
      ["a,b,c,y", ...y.map((label, row) => [...x.slice(3 * row, 3 * row + 3), label])].join("\n"),
    );
    return ["join", server.url, "t", "--data", file, "--state-dir", state, "--rounds", "1"];
  });
  for (let round = 0; round < 5; round++)
    await Promise.all(joins.map((args) => promisify(execFile)(covey, args)));
  assertWeights(await weightsOf(server.url), LOCAL.shared);
});
