/** The admin API beside PyTorch, curl and its own description, and on several nodes. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { request } from "node:http";
import { join } from "node:path";
import { json } from "node:stream/consumers";

import { ensurePython } from "../tools/python.mjs";
import { root } from "../tools/run.mjs";
import { run as runIn } from "./support/app.mjs";
import { ADMIN_TOKEN, SECRET, bearer, run, serve, sign, taskText } from "./support/operator.mjs";
import { serveTask, until } from "./support/server.mjs";
import { newSite, newStorage } from "./support/site.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { DENSE } from "./support/updates.mjs";

/** Gives the objects that a command prints. */
async function admin({ url }, ...args) {
  const printed = await run([...args, "--server", url, "--json"]);
  return printed.split("\n").map((line) => JSON.parse(line));
}

test("every route in the description refuses no token, a wrong one and a client's", async (t) => {
  const server = await serve(t, ["--jwt-secret", SECRET]);
  const description = await (await fetch(`${server.url}/v1/admin/openapi.json`, bearer(ADMIN_TOKEN))).json();
  assert.deepEqual(JSON.parse(await run(["openapi"])), description);
  for (const [, name] of JSON.stringify(description).matchAll(/"#\/components\/schemas\/(\w+)"/g))
    assert.ok(description.components.schemas[name], name);

  const client = await sign({ tasks: ["*"] });
  assert.equal((await fetch(`${server.url}/v1/tasks/t/model`, bearer(client))).status, 200);
  const routes = Object.entries(description.paths).flatMap(([path, methods]) =>
    Object.keys(methods).map((method) => [method.toUpperCase(), path]),
  );
  const ids = routes.map(([method, path]) => description.paths[path][method.toLowerCase()].operationId);
  assert.equal(new Set(ids).size, routes.length);
  const call = ([method, path], options) =>
    fetch(
      server.url +
        path.replace("{task}", "t").replace("export/{format}", "export/text").replace("{format}", "onnx"),
      {
        method,
        body: description.paths[path][method.toLowerCase()].requestBody && '{"note": "x"}',
        ...options,
      },
    );
  const before = await server.status();
  for (const route of routes) {
    for (const options of [{}, bearer(""), bearer(`${ADMIN_TOKEN}x`), bearer(client), bearer(SECRET)]) {
      const reply = await call(route, options);
      assert.deepEqual([reply.status, (await reply.json()).code], [401, "unauthorized"], route.join(" "));
    }
  }
  assert.deepEqual(await server.status(), before);

  // The same requests reach their handlers with the right token. The task goes last.
  for (const route of routes.toSorted(([a], [b]) => (a === "DELETE") - (b === "DELETE"))) {
    const reply = await call(route, bearer(ADMIN_TOKEN));
    const text = await reply.text();
    assert.ok(
      reply.ok || reply.status === 400 || /no table|no-statistics/.test(text),
      `${route.join(" ")}: ${text}`,
    );
  }
  const documented = readFileSync(join(root, "docs/admin-api.md"), "utf8").matchAll(
    /^\| `([A-Z]+) (\/\S+)`/gm,
  );
  assert.deepEqual(
    [...documented].map(([, method, path]) => [method, `/v1/admin${path}`]).sort(),
    routes.sort(),
  );
});

test("a route refuses a query or a body that it would not heed", async (t) => {
  const server = await serve(t, []);
  const call = async (method, path, body) =>
    (await fetch(`${server.url}/v1/admin/tasks/t${path}`, { ...bearer(ADMIN_TOKEN), method, body })).json();
  const before = await server.status();
  assert.match((await call("POST", "/publish", '{"version": 0}')).message, /takes no body/);
  assert.match((await call("DELETE", "?run=1")).message, /takes no query/);
  assert.match((await call("POST", "/restart?if_version=7")).message, /unknown field `if_version`/);
  assert.deepEqual(await server.status(), before);
  assert.equal((await call("POST", "/publish?version=0", "{}")).published, 0);
});

test("a body is refused before it is sent, for its token and then for its size", async (t) => {
  const server = await serve(t, []);
  const announce = (token) =>
    new Promise((resolve, reject) => {
      const form = { "content-type": "multipart/form-data; boundary=x", "content-length": 2 ** 30 + 1 };
      const options = { method: "POST", headers: { ...bearer(token).headers, ...form }, agent: false };
      request(`${server.url}/v1/admin/tasks`, options, (reply) => resolve(json(reply)))
        .on("error", reject)
        .flushHeaders();
    });
  assert.equal((await announce("wrong")).code, "unauthorized");
  assert.equal((await announce(ADMIN_TOKEN)).code, "too-large");
});

fullTest("pushed files, however PyTorch saved them, score as they do in PyTorch", async (t) => {
  ensurePython();
  const server = await serve(t, []);
  const { file } = server;
  const printed = await runIn(file("."), "python", [join(root, "tests/support/trainer.py")]);
  const scores = Object.entries(JSON.parse(printed.trim().split("\n").pop()));
  const settings = `[data]\nscale = ${1 / 256}\n[train]\nfreeze = ["stem"]\n[test]\ndata = "."`;
  file("net.toml", taskText("net", "model.onnx", settings));

  const parts = [
    "task=@net.toml",
    "model=@model.onnx",
    "external=@model.onnx.data",
    "test_images=@t10k-images-idx3-ubyte.gz",
    "test_labels=@t10k-labels-idx1-ubyte.gz",
  ].flatMap((part) => ["-F", part]);
  const curl = ["-sS", "--fail-with-body", "--noproxy", "*", "-H", `Authorization: Bearer ${ADMIN_TOKEN}`];
  await runIn(file("."), "curl", [...curl, ...parts, `${server.url}/v1/admin/tasks`]);
  for (const [name] of scores.slice(1)) await admin(server, "model", "push", "net", file(name));
  for (const [name, message] of Object.entries({
    pickle: /not with torch\.save/,
    bare: /lacks "norm\.running_mean", "norm\.running_var"/,
    untied: /are tied, but differ/,
    thawed: /"stem\.bias" differs from the task's/,
  })) {
    await assert.rejects(admin(server, "model", "push", "net", file(`${name}.safetensors`)), message);
  }

  let versions;
  const areScored = async () => (versions = await admin(server, "model", "list", "net")).at(-1).test_loss;
  await until("the versions are scored", areScored);
  // A new run from the same files, this time sent by the command, begins as the first did.
  await admin(server, "task", "restart", file("net.toml"));
  await until("the new run is scored", areScored);
  assert.equal(versions.length, scores.length + 1);
  assert.ok(scores[1][1].loss < scores[0][1].loss - 0.1, "the trainer has trained");
  for (const [at, [name, { loss, accuracy }]] of [...scores, scores[0]].entries()) {
    const { test_loss, test_accuracy } = versions[at];
    assert.ok(Math.abs(test_loss - loss) < 1e-5, `${name}: ${test_loss} is not ${loss}`);
    assert.ok(Math.abs(test_accuracy - accuracy) < 1e-9, `${name}: ${test_accuracy} is not ${accuracy}`);
  }
});

test("a restart with an unchanged file keeps an update, whatever digits the file has", async (t) => {
  const server = await serveTask(t, DENSE, `rounds = 20\n[train]\nlearning_rate = ${1 / 11}`);
  await server.admin("task", "update", "t", "--set", "rounds=500");
  await server.kill();
  await server.restart();
  assert.equal((await server.status()).rounds, 500);
});

test("what one node is told holds on the others at once", async (t) => {
  const [site, { flags }] = [await newSite(t), await newStorage()];
  const [one, other] = [await site.serve(flags), await site.serve(flags)];
  await one.admin("task", "create", site.taskFile("t"));
  await other.train("t", 2);
  await other.admin("model", "push", "t", await one.pull("t", 1));
  await one.train("t", 1);
  await one.admin("model", "publish", "t", "--version", "3");
  await one.admin("task", "pause", "t");
  const impatient = ["--data", site.path("page/sample.csv"), "--max-wait", "1s"];
  assert.deepEqual(await other.client("t", "ann", 1, impatient), [
    { rounds: 0, reason: "max-wait", version: 4 },
  ]);
  assert.equal((await other.show("t")).admitted, 0);

  const [{ status, versions }] = await other.contents();
  assert.deepEqual([status.state, status.round, status.version, status.published], ["paused", 3, 4, 3]);
  assert.equal(versions[3].weights, versions[1].weights);
  assert.equal(new Set(versions.map(({ weights }) => weights)).size, 4);

  await other.admin("task", "delete", "t");
  await assert.rejects(one.client("t", "ann"), { stderr: /no task named/ });
});
