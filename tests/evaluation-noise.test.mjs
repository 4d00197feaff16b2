/** Evaluation under noise, in cohorts and in batches: its figures, its budget, and who is asked. */

import assert from "node:assert/strict";

import { connect } from "@covey/sdk";

import { elsewhere, visitElsewhere } from "./support/elsewhere.mjs";
import { SECRET, files, run, serve, sign, taskText } from "./support/operator.mjs";
import { serveTask, startProxy, until } from "./support/server.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { DENSE, THREE, TRAIN, assertClose, examples, train } from "./support/updates.mjs";

const PROTOCOLS = { cohorts: THREE, batches: `${THREE}\n[helper]` };
const FAINT = "\n[privacy]\nnoise_multiplier = 1e-4\nmax_participations = 1";
const EVALUATE = "\n[evaluate]\npublic = true\nshare = 1.0";
const trio = [150, 7, 40].map((rows, seed) => examples(rows, seed + 11));
const unread = () => assert.fail("the data was read");

async function withClient(url, use, options) {
  const client = await connect(url, options);
  return use(client).finally(() => client.close());
}

const evaluate = (url, data, options) => withClient(url, (client) => client.evaluate("t", data), options);
const evaluateAll = (url, all, each = () => ({})) =>
  Promise.all(all.map((data, i) => evaluate(url, data, each(i))));

/** A batch is released after its last upload has been answered. */
async function results(url, count = 1) {
  let evaluations;
  await until("the results are in", async () => {
    ({ evaluations } = await withClient(url, (client) => client.status("t")));
    return evaluations.reduce((sum, { cohorts }) => sum + cohorts, 0) >= count;
  });
  return evaluations;
}

/** Version 0's loss and accuracy by plain arithmetic, with each client as at most so many rows. */
async function figures(url, datasets, most) {
  const model = await withClient(url, (client) => client.model("t", { version: 0 }));
  let [rows, loss, right] = [0, 0, 0];
  for (const { x, y } of datasets) {
    const [logits, weight] = [await model.predict(x), Math.min(1, most / y.length)];
    for (const [row, label] of y.entries()) {
      const shares = [...logits.subarray(3 * row, 3 * row + 3)].map(Math.exp);
      rows += weight;
      loss -= weight * Math.log(shares[label] / (shares[0] + shares[1] + shares[2]));
      right += weight * (shares[label] === Math.max(...shares));
    }
  }
  model.dispose();
  return [loss / rows, right / rows];
}

for (const [protocol, settings] of Object.entries(PROTOCOLS)) {
  test(`in ${protocol}, faint noise gives the clients' figures, and bad data only zeros`, async (t) => {
    const server = await serveTask(
      t,
      DENSE,
      `${settings}${FAINT}${EVALUATE}\nclients = 4\nmin_clients = 4\nmax_examples = 50`,
    );
    const broken = [
      { ...trio[0], x: trio[0].x.map(() => 3e38) },
      { ...trio[0], y: trio[0].y.map(() => 7) },
    ];
    const visit = async (data) => {
      const [sent, phases] = [new Set(), []];
      const url = await startProxy(t, server.url, ({ route, method, body }) => {
        if (method === "POST" && route !== "poll") sent.add(`${route} ${body.length}`);
      });
      const onProgress = ({ phase }) => phases.push(phase);
      const call = withClient(url, (client) => client.evaluate("t", data, { onProgress }));
      const ending = await call.then(
        ({ reason }) => reason,
        ({ code }) => code,
      );
      return { ending, failed: phases.includes("failed"), sent: [...sent].sort() };
    };
    const visits = await Promise.all([trio[0], trio[1], ...broken].map(visit));
    assert.deepEqual(
      visits.map(({ ending, failed }) => [ending, failed]),
      [
        ["done", false],
        ["done", false],
        ["diverged", true],
        ["invalid-data", true],
      ],
    );
    for (const { sent } of visits) assert.deepEqual(sent, visits[0].sent);

    const [result] = await results(server.url);
    assert.deepEqual([result.clients, result.examples], [4, 57]);
    assert.deepEqual(result.limits, { maxExamples: 50, lossRange: [0, 3.1] });
    const expected = await figures(server.url, trio.slice(0, 2), 50);
    assertClose([result.loss, result.accuracy, result.clipped], [...expected, 0], "the figures", 0.005);
    assertClose([result.confusion.flat().reduce((sum, cell) => sum + cell)], [57], "the cells", 0.5);
    const { loss, accuracy } = result.standardErrors;
    assert.ok(loss > 0 && loss < 0.001 && accuracy > 0 && accuracy < loss && result.auc === undefined);
    const { evaluations, privacy } = await server.status();
    assert.equal(evaluations[0].standard_errors.loss, loss);
    assert.deepEqual([privacy.participations, privacy.unnoised_cohorts], [1, 0]);
  });

  test(`in ${protocol}, a device and a subject each have one budget for training and evaluation`, async (t) => {
    const server = await serve(t, ["--jwt-secret", SECRET], { settings: settings + FAINT + EVALUATE });
    const stateDir = server.file("state");
    const as = async (sub, account) => ({ token: await sign({ sub }), account, stateDir });
    const [scorers, trainers] = await Promise.all(
      ["scorer", "trainer"].map((role) => Promise.all([0, 1, 2].map((i) => as(role + i, role + i)))),
    );
    await evaluateAll(server.url, trio, (i) => scorers[i]);
    await Promise.all(trio.map((data, i) => train(server.url, data, {}, trainers[i])));
    await until("the round commits", async () => (await server.status()).round === 1);

    const reasons = [
      await train(server.url, unread, {}, await as("new", "scorer0")),
      await train(server.url, unread, {}, await as("scorer0", "new")),
      await evaluate(server.url, unread, await as("newer", "trainer0")),
      await evaluate(server.url, unread, await as("trainer0", "newer")),
    ].map(({ reason }) => reason);
    assert.deepEqual(reasons, Array(4).fill("budget-spent"));
  });

  fullTest(`in ${protocol}, exact and noised sums of one version stay apart`, async (t) => {
    const exact = protocol === "batches" ? '\n[privacy]\nmechanism = "none"' : "";
    const server = await serveTask(t, DENSE, settings + exact + EVALUATE);
    await evaluateAll(server.url, trio);
    await results(server.url);
    const mechanism = protocol === "batches" ? "helper" : "central";
    const noise = [`privacy.mechanism=${mechanism}`, "privacy.noise_multiplier=0.01"];
    await server.admin("task", "update", "t", ...noise.flatMap((setting) => ["--set", setting]));
    await evaluateAll(server.url, trio);
    const [before] = (await results(server.url, 2)).slice(1);
    await evaluateAll(server.url, trio);

    const [pooled, noised] = await results(server.url, 3);
    assert.deepEqual([pooled.clients, pooled.examples, pooled.standardErrors], [3, 197, undefined]);
    assertClose(
      [pooled.loss, pooled.accuracy],
      await figures(server.url, trio, Infinity),
      "the exact figures",
    );
    assert.deepEqual([noised.version, noised.clients, noised.examples], [0, 6, 6]);
    assertClose([noised.standardErrors.examples], [Math.SQRT2 * before.standardErrors.examples], "the error");
    const [loss] = await figures(server.url, trio, 1);
    assertClose([noised.loss], [loss], "the noised loss", 6 * noised.standardErrors.loss);
  });

  fullTest(`in ${protocol}, only a share is asked to evaluate while the task trains`, async (t) => {
    const server = await serveTask(t, DENSE, `${settings}${FAINT}\n[evaluate]\nshare = 1e-12`);
    await withClient(server.url, async (client) => {
      const spared = { counted: false, reason: "not-asked", version: 0 };
      assert.deepEqual(await client.evaluate("t", unread), spared);
      const others = trio.slice(1).map((data) => train(server.url, data));
      assert.equal((await Promise.all([client.train("t", trio[0]), ...others]))[0].rounds, 1);
    });
    await until("the round commits", async () => (await server.status()).round === 1);
    await server.admin("task", "pause", "t");
    const reasons = (await evaluateAll(server.url, trio)).map(({ reason }) => reason);
    assert.deepEqual(reasons, Array(3).fill("done"));
  });
}

test("a subject that waits to evaluate gets no place to train, and the reverse", async (t) => {
  const server = await serve(t, ["--jwt-secret", SECRET], { settings: THREE + FAINT + EVALUATE });
  for (const [first, second] of [
    ["evaluate", "train"],
    ["train", "evaluate"],
  ]) {
    const [options, stop] = [{ token: await sign({ sub: first }) }, new AbortController()];
    let isWaiting = false;
    const onProgress = ({ phase }) => (isWaiting ||= phase === "waiting");
    const waits = (client) => client[first]("t", trio[1], { signal: stop.signal, onProgress });
    const stopped = assert.rejects(withClient(server.url, waits, options), { code: "aborted" });
    await until("it waits for its cohort", () => isWaiting);
    const other = await withClient(
      server.url,
      (client) => client[second]("t", unread, { maxWait: 300 }),
      options,
    );
    assert.equal(other.reason, "max-wait");
    stop.abort();
    await stopped;
  }
});

fullTest("a default page evaluates in cohorts, with the noise that `covey check` accepts", async (t) => {
  visitElsewhere(t);
  const settings = `${TRAIN}[round]\nclients = 28\nmin_clients = 28\nstep_timeout = "60s"
    [privacy]\nepsilon = 8\nmax_participations = 1${EVALUATE}`;
  const check = await run(["check", files(t)("task.toml", taskText("t", DENSE, settings)), "--json"]);
  assert.deepEqual(JSON.parse(check).elsewhere, []);
  const server = await serveTask(t, DENSE, settings);
  const datasets = Array.from({ length: 28 }, (_, seed) => examples(10, seed));
  await evaluateAll(elsewhere(server.url), datasets, (i) => ({ account: `${i}` }));
  const [{ loss, accuracy, standardErrors }] = await results(server.url);
  const expected = await figures(server.url, datasets, 1);
  assertClose([loss], [expected[0]], "the loss", 9 * standardErrors.loss);
  assertClose([accuracy], [expected[1]], "the accuracy", 9 * standardErrors.accuracy);
  assert.ok(standardErrors.accuracy > 0.025 && standardErrors.accuracy < 0.08, `${standardErrors.accuracy}`);
});
