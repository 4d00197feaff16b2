/** Changes of a task's settings that need the operator's word, their log, and errors that quote users. */

import assert from "node:assert/strict";
import { execFile, execFileSync } from "node:child_process";
import { cpSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";

import { connect } from "@covey/sdk";

import { covey } from "../tools/build.mjs";
import { root } from "../tools/run.mjs";
import { ADMIN_TOKEN, SECRET, bearer, files, run, serve, sign, taskText } from "./support/operator.mjs";
import { until } from "./support/server.mjs";
import { newSite } from "./support/site.mjs";
import { field, reportAll, serveStatistics } from "./support/statistics.mjs";
import { DENSE } from "./support/updates.mjs";

const ROUND = "[round]\nclients = 40\nmin_clients = 40\n";
const PRIVATE = `${ROUND}[privacy]\nepsilon = 4\nmax_participations = 5\n`;
const sets = (settings) => settings.flatMap((setting) => ["--set", setting]);

const call = (url, path, options) =>
  fetch(`${url}/v1/admin/tasks${path}`, { ...bearer(ADMIN_TOKEN), ...options });

test("no command or route weakens a task's privacy unless it is asked to", async (t) => {
  const server = await serve(t, ["--log-format", "json"], { settings: PRIVATE });
  const admin = (...args) => run([...args, "--server", server.url]);
  const { task } = await server.status();
  const ways = [
    [["privacy="], /no noise/],
    [["privacy.epsilon=4.01"], /epsilon would go from 4.000 to 4.010/],
    [["privacy.epsilon=", "privacy.noise_multiplier=0.5"], /less noise/],
    [["privacy.delta=1e-5"], /`privacy.delta` would rise/],
    [["privacy.max_participations=6"], /`privacy.max_participations` would rise from 5 to 6/],
    [["privacy.max_participations=1"], /less noise/],
    [["privacy.mechanism=central"], /before it has noise/],
    [["secure.max_collusion=0"], /`secure.max_collusion`/],
  ];
  for (const [settings, cause] of ways) {
    for (const command of ["update", "restart"]) {
      const { stderr } = await admin("task", command, "t", ...sets(settings)).catch((error) => error);
      assert.match(stderr, cause);
      assert.match(stderr, /--allow-weaker-privacy/);
    }
  }
  const file = server.file("open.toml", taskText("t", DENSE, ROUND));
  await assert.rejects(admin("task", "update", file), /no noise/);
  const patch = { method: "PATCH", body: '{"privacy": null}' };
  assert.equal((await call(server.url, "/t", patch)).status, 409);
  const unchanged = await server.status();
  assert.deepEqual([unchanged.run, unchanged.task], [1, task]);

  const harmless = ["privacy.epsilon=3", "privacy.delta=1e-7", "privacy.clip_norm=2", "round.clients=50"];
  await admin("task", "update", "t", ...sets(harmless));
  await admin("task", "restart", "t", "--set", "privacy.epsilon=8", "--allow-weaker-privacy");
  const { warnings } = await (await call(server.url, "/t?allow_weaker_privacy=true", patch)).json();
  assert.match(warnings.join(), /weakens the privacy/);
  assert.equal((await server.status()).task.privacy, null);

  const changes = (name) =>
    (server.log().match(/.+\n/g) ?? [])
      .map((line) => JSON.parse(line))
      .filter(({ message, key }) => message === "changed a setting" && key === name)
      .map((line) => `${line.task}: ${line.old} to ${line.new}`);
  await until("the log has all three", () => changes("privacy.epsilon").length === 3);
  assert.deepEqual(changes("privacy.epsilon"), ["t: 4.0 to 3.0", "t: 3.0 to 8.0", "t: 8.0 to null"]);
  assert.deepEqual([changes("round.clients"), changes("round.deadline")], [["t: 40 to 50"], []]);
});

test("a server does not start on a file that has lost its [privacy]", async (t) => {
  const [site, file] = [await newSite(t), files(t)];
  const task = (settings) => file("t.toml", taskText("t", DENSE, settings));
  await (await site.serve([task(PRIVATE)])).kill();
  await assert.rejects(site.serve([task(ROUND)]), /no noise.*--allow-weaker-privacy/);
  const kept = await site.serve([]);
  assert.equal((await kept.show("t")).task.privacy.epsilon, 4);
  await kept.kill();
  const weaker = await site.serve([task(ROUND), "--allow-weaker-privacy"]);
  assert.equal((await weaker.show("t")).task.privacy, null);
  await until("it is logged", () => /key="privacy.epsilon" old=4.0 new=null/.test(weaker.log()));
});

test("a file that format 1 has served changes nothing, whether or not it states `min_clients = 1`", async (t) => {
  const height = { type: "integer", range: [0, 99], operators: ["sum", "variance", "quantiles"] };
  for (const stated of [{}, { min_clients: 1 }]) {
    const site = await newSite(t);
    cpSync(join(root, "tests/formats/1"), site.path("covey-data"), { recursive: true });
    // As if the API had changed the task since.
    const edit =
      "UPDATE tasks SET definition = json_set(definition, '$.round.clients', 7) WHERE name = 'counts'";
    const sqlite = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
    execFileSync("python3", ["-c", sqlite, site.path("covey-data/covey.sqlite"), edit]);
    const text = `[statistics]${field("height", { ...height, ...stated })}[round]\nclients = 3`;
    const server = await site.serve([site.statisticsFile("counts", text)]);
    assert.equal((await server.show("counts")).task.round.clients, 7);
  }
});

test("a terminal is asked before a task is deleted", async (t) => {
  const server = await serve(t, []);
  const inTerminal = `import os, pty, subprocess, sys
keyboard, terminal = pty.openpty()
os.write(keyboard, sys.argv[1].encode())
subprocess.run(sys.argv[2:], stdin=terminal, stderr=terminal)`;
  const tasksAfter = async (typed, name, ...flags) => {
    const command = [covey, "task", "delete", name, "--server", server.url, ...flags];
    const options = { env: { ...process.env, COVEY_ADMIN_TOKEN: ADMIN_TOKEN }, timeout: 60_000 };
    await promisify(execFile)("python3", ["-c", inTerminal, typed, ...command], options);
    return (await (await call(server.url, "")).json()).tasks.map(({ name }) => name);
  };
  await run(["task", "create", server.file("task.toml"), "--set", "name=u", "--server", server.url]);
  assert.deepEqual(await tasksAfter("\n", "t"), ["t", "u"]);
  assert.deepEqual(await tasksAfter("y\n", "t"), ["u"]);
  assert.deepEqual(await tasksAfter("", "u", "--yes"), []);
});

test("a token for another audience is refused by a server that names none", async (t) => {
  const server = await serve(t, ["--jwt-secret", SECRET]);
  const ask = async (claims) => fetch(`${server.url}/v1/tasks/t/status`, bearer(await sign(claims)));
  assert.equal((await ask({})).status, 200);
  for (const aud of ["another customer", ["one", "two"], [], ""]) {
    const reply = await ask({ aud });
    assert.equal(reply.status, 401);
    assert.match((await reply.json()).message, /has an `aud`.*--jwt-audience/);
  }
});

test("clients read only the strings that ten clients had, unless the task says otherwise", async (t) => {
  const word = field("word", { type: "string", operators: ["frequent"], top: 2, by: "place" });
  const settings = `[statistics]\nkeys.place = ["in", "out"]${word}[round]\nclients = 11\nmin_clients = 11`;
  const server = await serveStatistics(t, settings);
  // One client has its own two words far more often than all have theirs.
  const words = (i) => [...(i < 10 ? ["ten"] : []), ...(i < 9 ? ["nine"] : []), ...(i ? [] : own)];
  const own = [...Array(40).fill("secret"), ...Array(30).fill("private")];
  const datasets = Array.from({ length: 11 }, (_, i) => [{ place: "in", word: words(i) }]);
  await reportAll(server.url, datasets, { policy: { allowStrings: true } });
  const texts = ({ fields: { word } }) =>
    [word, word.by.in].map(({ frequent }) => frequent.map(({ text }) => text).join());
  const client = await connect(server.url);
  t.after(() => client.close());
  const shownWith = async (setting) => {
    await server.admin("task", "update", "t", "--set", `statistics.${setting}`);
    return texts((await client.status("t")).statistics[0]);
  };
  assert.deepEqual(await shownWith("public=true"), ["ten", "ten"]);
  assert.deepEqual(texts(await server.latest()), ["secret,private", "secret,private"]);
  assert.deepEqual(await shownWith("fields.word.min_clients=11"), ["", ""]);
});

test("an error is short, however long the text that it quotes", async (t) => {
  const server = await serve(t, []);
  const [word, words] = ["k".repeat(3e6), "k ".repeat(1.5e6)];
  const assertShort = (message, cause) => {
    assert.ok(message.length < 1000, `${message.length} characters for ${cause}`);
    assert.match(message, cause);
  };
  for (const [settings, cause] of [
    [`${word} = 1`, /unknown key `k+…k+`; did you mean/],
    [`[data.inputs.${word}]\nscales = 1`, /unknown key `data.inputs.k+…k+.scales`/],
    [`[data.inputs.${word}]\n${word.slice(2e6)} = 1`, /unknown key/],
    [`"${words}" = 1`, /unknown key/],
    [`rounds = ${word}`, /line 3, column 10/],
    [`rounds = "${word}"`, /`rounds` is wrong.*expected/],
    [`[train]\nloss = "${words}"`, /`train.loss`/],
    [`[train]\nfreeze = ["${word}"]`, /freeze/],
  ]) {
    const text = taskText("t", DENSE, settings);
    assertShort((await run(["check", server.file("long.toml", text)]).catch((error) => error)).stderr, cause);
    const body = new FormData();
    body.set("task", text);
    assertShort((await (await call(server.url, "/t", { method: "PATCH", body })).json()).message, cause);
  }
  const path = word.slice(0, 10_000);
  for (const [route, options, cause] of [
    ["/t", { method: "PATCH", body: `{"${word}": 1}` }, /unknown key/],
    ["/t/metrics", { method: "POST", body: `{"${word}": 1}` }, /unknown field/],
    [`/${path}`, {}, /no task named/],
    [`/t?${path}=1`, {}, /unknown field/],
  ])
    assertShort((await (await call(server.url, route, options)).json()).message, cause);

  const client = await connect(server.url);
  t.after(() => client.close());
  const model = await client.model("t");
  for (const [failing, cause] of [
    [() => client.model("t", { [word]: 1 }), /has no option.*it has version/],
    [() => connect(server.url, { [words]: 1 }), /has no option/],
    [() => client.model(path), /no task named/],
    [() => model.predict(new Float32Array(13), { output: word }), /output/],
  ])
    await assert.rejects(failing(), ({ message }) => (assertShort(message, cause), true));
});
