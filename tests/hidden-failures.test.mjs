/** Under noise, a failure that depends on a user's data must look to the server like any other visit. */

import assert from "node:assert/strict";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { files, run } from "./support/operator.mjs";
import { serveTask, startProxy } from "./support/server.mjs";
import { field, report, serveStatistics } from "./support/statistics.mjs";
import {
  DENSE,
  THREE,
  assertClose,
  examples,
  flatWeights,
  localUpdate,
  openFile,
  train,
} from "./support/updates.mjs";

const COLUMNS = Array.from({ length: 13 }, (_, i) => `x${i}`);
const DATA = `[data]\nfeatures = ${JSON.stringify(COLUMNS)}\nlabel = "y"\nmissing = "skip"`;
const FAINT = "[privacy]\nnoise_multiplier = 1e-6\nclip_norm = 10\nmax_participations = 2";
const others = [1, 2].map((seed) => examples(40, seed));
const good = examples(200, 3);
const csv = (row) => new Blob([`${COLUMNS},y\n${row}\n`]);

/** A proxy, and what it has passed on but for polls and check-ins, whose number depends on time. */
async function watch(t, target) {
  const seen = [];
  const url = await startProxy(t, target, ({ route, method, body }) => {
    const isBlob = /^[0-9a-f]{64}$/.test(route);
    if (!/^(poll|check-in|report)/.test(route)) seen.push([method, isBlob ? "blob" : route, body.length]);
  });
  return { url, seen };
}

async function visit(t, data) {
  const server = await serveTask(t, DENSE, `${THREE}\n${FAINT}\n${DATA}`);
  const [{ url, seen }, failed] = [await watch(t, server.url), []];
  const client = await connect(url);
  t.after(() => client.close());
  const onProgress = (event) => event.phase === "failed" && failed.push(event.cause);
  const [ending] = await Promise.all([
    client.train("t", data, { rounds: 2, onProgress }).catch((error) => error),
    ...others.map((data) => train(server.url, data, { rounds: 2 })),
  ]);
  return { server, client, ending, failed, seen: [...seen] };
}

test("a client that cannot train uploads zeros, pays, and tells only its page", async (t) => {
  const usual = await visit(t, good);
  assert.deepEqual([usual.ending.rounds, usual.failed], [2, []]);
  const updates = await Promise.all(others.map((data) => localUpdate(openFile(DENSE), data)));
  const mean = updates[0].map((value, i) => (value + updates[1][i]) / 3);

  for (const [data, code, diverged] of [
    [{ ...good, x: good.x.map((value) => value * 1e30) }, "diverged", 1],
    [{ ...good, y: good.y.map(() => 7) }, "invalid-data", 0],
    [{ csv: csv([...Array(13).fill("old"), 1]) }, "invalid-data", 0],
    [{ csv: csv([...Array(13).fill(""), 1]) }, "invalid-data", 0],
  ]) {
    const { server, client, ending, failed, seen } = await visit(t, data);
    assert.deepEqual([ending.code, failed.length, failed[0]], [code, 2, ending.message]);
    assert.deepEqual(seen, usual.seen);
    const [old, next] = await Promise.all(
      [0, 1].map((version) => client.model("t", { version }).then(flatWeights)),
    );
    assertClose(
      next.map((weight, i) => weight - old[i]),
      mean,
      "the step",
      1e-4,
    );
    assert.equal((await client.train("t", good)).reason, "budget-spent");
    const { history, failures } = await server.status();
    assert.deepEqual(
      history.map((record) => [record.clients, record.diverged]),
      Array(2).fill([3, diverged]),
    );
    assert.deepEqual(failures, []);
  }
});

test("so does covey join", async (t) => {
  const server = await serveTask(t, DENSE, `${THREE}\n${FAINT}\n${DATA}`);
  const data = files(t)("rows.csv", `${COLUMNS},y\n${Array(13).fill(1)},7`);
  await Promise.all([
    assert.rejects(run(["join", server.url, "t", "--data", data, "--rounds", "1"]), { stderr: /7/ }),
    ...others.map((data) => train(server.url, data, { maxWait: 60_000 })),
  ]);
  assert.equal((await server.status()).history[0].clients, 3);
});

test("records that do not fit a private task are reported as none, whatever the policy", async (t) => {
  const age = field("age", { operators: ["count"], range: [0, 90] });
  const privacy = "[privacy]\nnoise_multiplier = 1e-6\n[round]\nclients = 3";
  const visits = [];
  for (const own of [50, 91]) {
    const server = await serveStatistics(t, `${privacy}\n[statistics]\nmax_records = 1${age}`);
    const { url, seen } = await watch(t, server.url);
    const [ending] = await Promise.all([
      report(url, [{ age: own }]).catch((error) => error),
      ...[20, 30].map((age) => report(server.url, [{ age }])),
    ]);
    visits.push(seen);
    assert.deepEqual(
      [ending.code, (await server.latest()).clients],
      [own > 90 ? "invalid-data" : undefined, 3],
    );
  }
  assert.deepEqual(visits[1], visits[0]);
});
