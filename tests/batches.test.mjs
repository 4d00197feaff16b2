/** Tasks with a helper, from the aggregator's side: each kind of work, and what an operator does meanwhile. */

import assert from "node:assert/strict";

import { connect } from "@covey/sdk";

import { DIGITS, EXACT, digit, gatedHelper, serveBatches } from "./support/batches.mjs";
import { SECRET, sign } from "./support/operator.mjs";
import { startProxy } from "./support/server.mjs";
import { report } from "./support/statistics.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { DENSE, TRAIN, assertMean, examples, train } from "./support/updates.mjs";

const EMBEDDED = "\n[helper]\n";
/** A new host waits this long for the offers of the one before it. */
const three = (more = "") => `\n[round]\nclients = 3\nstep_timeout = "2s"\n${more}`;
const datasets = Array.from({ length: 100 }, (_, seed) => examples(20 + (seed % 7), seed + 1));
const causes = ({ failures }) => failures.map(({ cause }) => cause).join("\n");
const counted = ({ history }) => history.reduce((sum, { clients }) => sum + clients, 0);
const atRound = (server, wanted) => server.until(`round ${wanted}`, ({ round }) => round === wanted);

/** One at a time, and each is gone before the next comes. */
async function visit(url, visitors, connectOptions) {
  for (const data of visitors) {
    const { rounds, reason } = await train(url, data, {}, connectOptions);
    assert.deepEqual([rounds, reason], [1, "done"]);
  }
}

test("100 visitors upload once and leave, and the exact mean is committed", async (t) => {
  const helper = await gatedHelper(t, []);
  const server = await serveBatches(t, `rounds = 1\n${TRAIN}${helper.table}${EXACT}`);
  await visit(server.url, datasets.slice(0, 99), { helper: helper.key });
  const { round, batch } = await server.until("99 are stored", ({ batch }) => batch.reports === 99);
  assert.equal(round, 0);
  assert.deepEqual(batch, {
    reports: 99,
    needed: 100,
    waiting: 99,
    evaluating: null,
    helper: "ready",
    problem: null,
  });
  assert.match(
    await server.admin("task", "show", "t"),
    /The batch has 99 of 100 reports.\nThe helper is ready/,
  );
  const open = await (await fetch(`${server.url}/v1/tasks/t/status`)).json();
  assert.deepEqual([open.batch, open.helper], [{ reports: 99, needed: 100 }, "ready"]);

  await visit(server.url, datasets.slice(99), { helper: helper.key });
  const { history, failures } = await atRound(server, 1);
  const [{ clients, dropped, rejected, examples, staleness }] = history;
  const rows = datasets.reduce((sum, { y }) => sum + y.length, 0);
  assert.deepEqual([clients, dropped, rejected, examples, staleness, failures], [100, 0, 0, rows, 0, []]);
  await assertMean(server.url, 1, datasets);
  assert.equal(helper.gate.routes.filter((route) => route.startsWith("release")).length, 1);
  assert.equal((await train(server.url, datasets[0])).reason, "task-ended");
});

test("a report that does not open is dropped alone, and its batch goes on filling", async (t) => {
  const server = await serveBatches(t, TRAIN + EMBEDDED + EXACT + three());
  // A message ends with the masked zeros that close its vector.
  const spoiler = await startProxy(t, server.url, ({ route, body }) => {
    if (route === "reports") body[body.length - 1] ^= 1;
  });
  await visit(server.url, datasets.slice(0, 2));
  await visit(spoiler, datasets.slice(9, 10));
  const rejections = () => server.metric('covey_reports_total{task="t",outcome="rejected"}');
  await server.until("it is dropped", async () => (await rejections()) === 1);
  await visit(server.url, datasets.slice(2, 3));
  const { history, failures } = await atRound(server, 1);
  assert.deepEqual([history[0].clients, history[0].rejected, history[0].uploaded, failures], [3, 1, 4, []]);
  await assertMean(server.url, 1, datasets.slice(0, 3));
});

test("under noise, a burst of ten rounds' visitors all count, each with one upload", async (t) => {
  const server = await serveBatches(t, `${TRAIN}${EMBEDDED}[round]\nclients = 3\n`);
  let [arrived, uploads, goOn] = [0, 0];
  const together = new Promise((resolve) => (goOn = resolve));
  // All have trained on the first version before any is offered a batch.
  const url = await startProxy(t, server.url, async ({ route }) => {
    uploads += route === "reports";
    if (route !== "offer") return;
    if (++arrived === 30) goOn();
    await together;
  });
  await Promise.all(datasets.slice(0, 30).map((data) => visit(url, [data])));
  assert.equal(uploads, 30);
  const status = await server.until("all are summed or wait", (status) => {
    return status.batch.waiting < 3 && counted(status) + status.batch.waiting === 30;
  });
  assert.deepEqual(status.failures, []);
  assert.ok(status.history.every(({ precision, epsilon }) => precision === "noised" && epsilon <= 8));
});

test("an evaluation stays with its version until its batch is full", async (t) => {
  const server = await serveBatches(t, `${TRAIN}${EMBEDDED}${EXACT}${three()}[evaluate]\n`);
  const evaluate = async (data) => {
    const client = await connect(server.url);
    return client.evaluate("t", data).finally(() => client.close());
  };
  assert.equal((await evaluate(datasets[0])).version, 0);
  await visit(server.url, datasets.slice(3, 6));
  const { batch } = await atRound(server, 1);
  assert.deepEqual(batch.evaluating, { version: 0, reports: 1, needed: 3 });
  for (const data of datasets.slice(1, 3)) assert.equal((await evaluate(data)).version, 0);
  const { evaluations } = await server.until("there is a result", ({ evaluations }) => evaluations.length);

  const client = await connect(server.url);
  t.after(() => client.close());
  const model = await client.model("t", { version: 0 });
  let mean = 0;
  for (const { x, y } of datasets.slice(0, 3)) {
    const logits = await model.predict(x);
    y.forEach((label, row) => {
      const shares = logits.slice(3 * row, 3 * row + 3).map(Math.exp);
      mean -= Math.log(shares[label] / (shares[0] + shares[1] + shares[2])) / 63;
    });
  }
  assert.deepEqual([evaluations[0].version, evaluations[0].clients, evaluations[0].examples], [0, 3, 63]);
  assert.ok(Math.abs(evaluations[0].loss - mean) < 1e-5, `${evaluations[0].loss} is not ${mean}`);
  assert.equal((await evaluate(datasets[0])).version, 1);
});

fullTest(
  "under noise a share of the visitors evaluate, with the budget that the others train with",
  async (t) => {
    const server = await serveBatches(
      t,
      `${TRAIN}${EMBEDDED}[round]\nclients = 1000\n[evaluate]\nclients = 3\nshare = 0.5`,
      {
        flags: ["--jwt-secret", SECRET],
      },
    );
    const outcomes = [];
    // Forty draws give under three of either kind once in 10^9.
    for (const [visitor, data] of datasets.slice(0, 40).entries()) {
      const token = await sign({ sub: `user ${visitor}` });
      const client = await connect(server.url, { token });
      const { reason } = await client.evaluate("t", data).finally(() => client.close());
      outcomes.push(`${reason} ${(await train(server.url, data, {}, { token })).reason}`);
    }
    assert.deepEqual(new Set(outcomes), new Set(["done budget-spent", "not-asked done"]));
    const asked = outcomes.filter((outcome) => outcome.startsWith("done")).length;
    const { batch } = await server.until("all are summed or wait", ({ evaluations, batch }) => {
      return batch.waiting < 40 - asked + 3 && evaluations[0]?.clients + batch.waiting === 40;
    });
    assert.equal(batch.reports, 40 - asked);
  },
);

fullTest("an exact sum that cannot be used is recorded, and the next batch is encoded anew", async (t) => {
  const server = await serveBatches(t, `${TRAIN}[compression]\nbits = 8${EMBEDDED}${EXACT}${three()}`);
  const play = async (url, visitors, [rounds, failed]) => {
    await visit(url, visitors);
    return server.until(
      "its batch ends",
      ({ round, failures }) => round === rounds && failures.length === failed,
    );
  };
  const [usual, wild] = [datasets.slice(0, 3), { ...datasets[0], x: datasets[0].x.map((x) => 1e4 * x) }];
  assert.match(causes(await play(server.url, [wild, ...usual.slice(1)], [0, 1])), /far larger/);
  await play(server.url, usual, [1, 1]);
  // The ring's checksum takes a lane that is off by a step for an overflow.
  const shifter = await startProxy(t, server.url, ({ route, body }) => {
    if (route === "reports") body[300]++;
  });
  await visit(shifter, usual.slice(0, 1));
  assert.match(
    causes(await play(server.url, usual.slice(1), [1, 2])),
    /3 reports was lost: the sum did not fit/,
  );
  await play(server.url, usual, [2, 2]);
  const { history } = await play(server.url, usual, [3, 2]);
  assert.deepEqual(
    history.map(({ bits, overflowed }) => [bits === 8, overflowed]),
    [
      [false, false],
      [false, true],
      [true, false],
    ],
  );
});

test("statistics count each subject once, and find strings with consent", async (t) => {
  const words = '\n[statistics.fields.word]\ntype = "string"\noperators = ["frequent"]\nmin_clients = 1\n';
  const server = await serveBatches(t, `[statistics]${DIGITS}${words}${EMBEDDED}${EXACT}${three()}`, {
    model: null,
    flags: ["--jwt-secret", SECRET],
  });
  const as = async (visitor) => {
    const records = [{ ...digit(visitor)[0], word: visitor === 1 ? "rare" : "usual" }];
    const token = await sign({ sub: `user ${visitor}` });
    return (await report(server.url, records, { token, policy: { allowStrings: true } })).reason;
  };
  assert.deepEqual(
    [await as(0), await as(0), await as(1), await as(2)],
    ["done", "already-reported", "done", "done"],
  );
  const [{ clients, fields }] = (await server.until("a result", (all) => all.statistics.length)).statistics;
  assert.deepEqual([clients, fields.digit.sum], [3, 111]);
  assert.deepEqual(
    fields.word.frequent.map(({ text, count }) => [text, count]),
    [
      ["usual", 2],
      ["rare", 1],
    ],
  );
});

test("a helper that refuses the task says why before any client comes", async (t) => {
  const helper = await gatedHelper(t, ["--min-reports", "5"]);
  const server = await serveBatches(t, TRAIN + helper.table + three());
  const status = await server.until("it is recorded", ({ failures }) => failures.length);
  assert.equal(status.batch.helper, "refusing");
  for (const text of [status.batch.problem, causes(status), server.log()])
    assert.match(text, /under 5 reports.*raise/);
  assert.equal(await server.metric('covey_task_helper_ready{task="t"}'), 0);

  await server.admin("task", "update", "t", "--set", "round.clients=5");
  await visit(server.url, datasets.slice(0, 5));
  assert.equal((await atRound(server, 1)).batch.helper, "ready");
});

fullTest("while the helper is away reports wait, and the open batches still take more", async (t) => {
  const helper = await gatedHelper(t);
  const server = await serveBatches(t, TRAIN + helper.table + EXACT + three());
  await visit(server.url, datasets.slice(0, 1));
  const opened = () => helper.gate.routes.filter((route) => route.startsWith("verify")).length > 0;
  await server.until("a spare has been opened, and the report verified", opened);
  await helper.kill();
  await visit(server.url, datasets.slice(1, 6));
  const away = await server.until("that shows", ({ batch }) => batch.problem && batch.waiting === 6);
  assert.deepEqual([away.round, away.batch.helper], [0, "away"]);
  for (const text of [away.batch.problem, server.log()]) assert.match(text, /the helper is unavailable/);
  // A stop waits neither for a batch nor for the helper.
  await server.stop();
  await Promise.all([helper.start(), server.start()]);
  const isDone = (status) => counted(status) === 6 && status.batch?.waiting === 0;
  assert.equal((await server.until("all have counted, and none waits", isDone)).round, 2);
  await assertMean(server.url, 1, datasets.slice(0, 3));
});

fullTest(
  "reports outlast a pause, new settings and a new key, and any that are lost are recorded",
  async (t) => {
    const [helper, other] = [await gatedHelper(t), await gatedHelper(t)];
    const server = await serveBatches(t, TRAIN + helper.table + EXACT + three());
    await visit(server.url, datasets.slice(0, 1));
    await server.admin("task", "pause", "t");
    assert.equal((await train(server.url, datasets[1])).reason, "paused");
    await server.admin("task", "resume", "t");
    await visit(server.url, datasets.slice(1, 2));
    await server.admin("task", "update", "t", "--set", "train.learning_rate=0.01");
    await visit(server.url, datasets.slice(2, 3));
    assert.deepEqual((await atRound(server, 1)).failures, []);
    // All three trained at the former rate.
    await assertMean(server.url, 1, datasets.slice(0, 3));

    await visit(server.url, datasets.slice(0, 2));
    const rotated = await helper.addKey();
    await server.admin("task", "update", "t", "--set", `helper.key="${rotated}"`);
    await visit(server.url, datasets.slice(2, 3), { helper: [helper.key, rotated] });
    await atRound(server, 2);
    await visit(server.url, datasets.slice(0, 3), { helper: rotated });
    assert.deepEqual((await atRound(server, 3)).failures, []);

    const moved = ["--set", `helper.url=${other.gate.url}`, "--set", `helper.key="${other.key}"`];
    const changes = [
      [["model", "push", "t", DENSE], /a model was pushed/],
      [["task", "restart", "t"], /the task was restarted/],
      [["task", "update", "t", ...moved], /a batch of 2 reports was lost: the task has another helper/],
    ];
    for (const [command, cause] of changes) {
      await visit(server.url, datasets.slice(0, 2));
      await server.admin(...command);
      const recorded = async () => cause.test(await server.admin("task", "records", "t"));
      await server.until(
        `${cause} is recorded`,
        async ({ batch }) => batch?.waiting === 0 && (await recorded()),
      );
    }
    await visit(server.url, datasets.slice(0, 4), { helper: other.key });
    assert.equal((await atRound(server, 1)).history[0].clients, 3);

    const discards = [];
    other.gate.answer(({ method }) => void discards.push(method));
    await server.admin("task", "delete", "t");
    await server.until("the helper hears of the deletion", () => discards.includes("DELETE"));
  },
);

fullTest("a task gains and loses its helper within a run, and the loss of reports is recorded", async (t) => {
  const server = await serveBatches(t, three(EMBEDDED + EXACT));
  await visit(server.url, datasets.slice(0, 2));
  await server.admin("task", "update", "t", "--set", "helper=", "--allow-weaker-privacy");
  await server.until("the loss is recorded", (status) => /2 reports.*was removed/.test(causes(status)));
  await Promise.all(datasets.slice(0, 3).map((data) => train(server.url, data)));
  await server.admin("task", "update", "t", "--set", "helper={}");
  await visit(server.url, datasets.slice(3, 6));
  assert.equal(counted(await atRound(server, 2)), 6);
});

fullTest("a batch near its expiry is released if it has enough, and else recorded as lost", async (t) => {
  const round = '\n[round]\nclients = 10\nmin_clients = 3\ndeadline = "1h"\n';
  const [enough, short] = await Promise.all(
    [3, 2].map(async (visitors) => {
      const server = await serveBatches(t, `${TRAIN}${EMBEDDED}expiry = "10s"\n${EXACT}${round}`);
      await Promise.all(datasets.slice(0, visitors).map((data) => visit(server.url, [data])));
      return server.until("it ends", ({ round, failures }) => round + failures.length);
    }),
  );
  assert.deepEqual([counted(enough), enough.failures, counted(short)], [3, [], 0]);
  assert.match(
    causes(short),
    /a batch of 2 reports was lost: it has reached `helper.expiry`, and it needed 3/,
  );
});
