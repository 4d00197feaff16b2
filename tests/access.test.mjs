/** Clients' tokens, signed by other libraries than the one that verifies them. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { generateKeyPairSync } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { connect } from "@covey/sdk";
import { UnsecuredJWT, jwtVerify } from "jose";

import { root } from "../tools/run.mjs";
import { useOperatorPython } from "../tools/setup-tests.mjs";
import { ADMIN_TOKEN, SECRET, bearer, files, run, serve, sign } from "./support/operator.mjs";
import { startProxy, until } from "./support/server.mjs";
import { THREE, examples, train } from "./support/updates.mjs";

const WITH_SECRET = ["--jwt-secret", SECRET];
const CHECK_INS = 'covey_http_requests_total{route="/v1/tasks/{task}/check-in",status="200"}';
const data = examples(20, 1);
const inSeconds = (offset) => Math.floor(Date.now() / 1000) + offset;
const pair = (kind, options) => generateKeyPairSync(kind, options);
const pem = ({ publicKey }) => publicKey.export({ type: "spki", format: "pem" });
const jwk = ({ publicKey }, more) => ({ ...publicKey.export({ format: "jwk" }), ...more });

/** "ok", or why the server refuses this token. */
async function verdict(server, token) {
  const response = await fetch(`${server.url}/v1/tasks/t/model`, bearer(await token));
  if (response.ok) return "ok";
  const { code, message } = await response.json();
  const challenge = response.headers.get("www-authenticate");
  assert.deepEqual([response.status, code, challenge], [401, "unauthorized", "Bearer"]);
  return message;
}

const trainAs = async (server, sub, options) =>
  train(server.url, data, options, { token: await sign({ sub }) });

test("a refusal names its cause, and no token reaches the log", async (t) => {
  const flags = [...WITH_SECRET, "--jwt-issuer", "app", "--jwt-audience", "covey", "--log-level", "debug"];
  const server = await serve(t, flags);
  const token = (claims, header) => sign({ iss: "app", aud: "covey", ...claims }, header);
  const claims = { iss: "app", aud: "covey", sub: "a", tasks: ["t"], exp: inSeconds(60) };
  const cases = [
    [token(), /^ok$/],
    [token({ tasks: "t", aud: ["other", "covey"], nbf: inSeconds(30) }, { alg: "HS512" }), /^ok$/],
    [token({ tasks: ["*"], exp: inSeconds(60) + 0.5 }), /^ok$/],
    [token({ exp: inSeconds(-1) }), /has expired/],
    [token({ exp: 1 }), /has expired/],
    [token({ exp: undefined }), /lacks a valid `exp`/],
    [token({ exp: Date.now() + 1000 }), /in seconds/],
    [token({ nbf: inSeconds(600) }), /not valid yet/],
    ...[undefined, "", 7].map((sub) => [token({ sub }), /lacks a `sub`/]),
    [token({ tasks: undefined }), /lacks `tasks`/],
    ...[[], ["other", "tt"], "t*"].map((tasks) => [token({ tasks }), /does not list "t"/]),
    [token({ iss: "other" }), /another `iss`/],
    [token({ iss: undefined }), /lacks a valid `iss`/],
    [token({ aud: "other" }), /another `aud`/],
    [token({ aud: undefined }), /lacks a valid `aud`/],
    [token({}, { key: Buffer.from(SECRET.toUpperCase()) }), /signature/],
    [token({}, { key: pair("ed25519").privateKey, alg: "EdDSA" }), /fits none/],
    [new UnsecuredJWT(claims).encode(), /is not a JWT/],
    [ADMIN_TOKEN, /is not a JWT/],
  ];
  // The second time, the server remembers what it verified.
  for (const [token, cause] of [...cases, ...cases]) assert.match(await verdict(server, token), cause);

  assert.match(server.log(), /status="401"/);
  for (const [token] of cases) assert.ok(!server.log().includes((await token).slice(-16)));
  assert.ok(!server.log().includes(SECRET));
});

test("public keys verify their own algorithms only, and can change while it runs", async (t) => {
  const [rsa, ed, old] = [pair("rsa", { modulusLength: 2048 }), pair("ed25519"), pair("ed25519")];
  const [p256, p384] = ["P-256", "P-384"].map((namedCurve) => pair("ec", { namedCurve }));
  const file = files(t);
  const blocks = [rsa, p256, p384, old].map(pem).join("\n").replaceAll("\n", "\r\n");
  const server = await serve(t, ["--jwt-keys", file("keys", `\uFEFF${blocks}`)]);
  const signed = ({ privateKey }, alg, kid) => verdict(server, sign({}, { key: privateKey, alg, kid }));
  for (const [alg, key] of Object.entries({ RS256: rsa, PS384: rsa, ES256: p256, ES384: p384 }))
    assert.equal(await signed(key, alg), "ok", alg);
  const oldToken = await sign({}, { key: old.privateKey, alg: "EdDSA" });
  assert.equal(await verdict(server, oldToken), "ok");
  assert.match(await signed(ed, "EdDSA"), /signature/);
  for (const key of [Buffer.from(pem(rsa)), rsa.publicKey.export({ type: "pkcs1", format: "der" })])
    assert.match(await verdict(server, sign({}, { key })), /fits none/);

  file("keys", "half a file");
  await until("it has read the file", () => server.log().includes("cannot reload"));
  assert.equal(await verdict(server, oldToken), "ok");

  const keys = [jwk(ed, { kid: "new" }), jwk(rsa, { alg: "RS256" }), jwk(p256), jwk(p384, { use: "enc" })];
  file(
    "keys",
    JSON.stringify({ keys: [...keys, { kty: "oct", k: Buffer.from(SECRET).toString("base64url") }] }),
  );
  await until("the old key is gone", async () => (await verdict(server, oldToken)) !== "ok");
  const accepted = [signed(ed, "EdDSA", "new"), signed(rsa, "RS256"), signed(p256, "ES256", "any")];
  assert.deepEqual(await Promise.all(accepted), ["ok", "ok", "ok"]);
  const refused = [signed(ed, "EdDSA", "old"), signed(rsa, "PS256"), signed(p384, "ES384")];
  for (const cause of [...refused, verdict(server, sign())]) assert.match(await cause, /fits none/);
});

test("weak keys, and serving others without tokens, are refused at the start", async (t) => {
  const file = files(t);
  const ed = pair("ed25519");
  const keys = (name, text) => ["--jwt-keys", file(name, text)];
  const cases = [
    [["--jwt-secret", "short"], /at least 32 bytes/],
    [["--jwt-secret-file", file("public", pem(ed))], /a key and not a secret/],
    [keys("private", ed.privateKey.export({ type: "pkcs8", format: "pem" })), /has a private key/],
    [keys("small", pem(pair("rsa", { modulusLength: 1024 }))), /needs 2048 bits/],
    [keys("curve", pem(pair("ec", { namedCurve: "secp256k1" }))), /is not an RSA, P-256/],
    [keys("cut", JSON.stringify({ keys: [jwk(ed, { x: "AAAA" })] })), /must have an RSA/],
    [keys("missing"), /cannot read .*missing/],
    [["--jwt-issuer", "app"], /need --jwt-secret/],
    [[...WITH_SECRET, "--allow-anonymous"], /--allow-anonymous/],
    [["--listen", "0.0.0.0:0"], /--allow-anonymous/],
    [["--trusted-proxy", "127.0.0.1"], /--allow-anonymous/],
    [["--advertise-url", "localhost:8470"], /must begin with http/],
  ];
  const env = { COVEY_LISTEN: "127.0.0.1:0", COVEY_DATA_DIR: file("data") };
  for (const [flags, stderr] of cases) await assert.rejects(run(["serve", ...flags], env), { stderr });
});

test("a server without tokens serves through a proxy only when told to", async (t) => {
  const ask = ({ url }) => fetch(`${url}/v1/tasks/t/model`, { headers: { "x-forwarded-for": "192.0.2.1" } });
  assert.match((await (await ask(await serve(t, []))).json()).message, /--allow-anonymous/);
  assert.equal((await ask(await serve(t, ["--allow-anonymous"]))).status, 200);
});

test("clients train with tokens, which only a task's own routes ask for", async (t) => {
  const server = await serve(t, WITH_SECRET);
  await assert.rejects(train(server.url, data), { code: "unauthorized", message: /need a token/ });
  const token = await sign({ tasks: ["other"] });
  await assert.rejects(train(server.url, data, {}, { token }), { code: "unauthorized", message: /"t"/ });
  const stranger = await connect(server.url);
  t.after(() => stranger.close());
  await assert.rejects(stranger.model("t"), { code: "unauthorized" });
  for (const route of ["advertise", "evaluate", "leave"])
    assert.equal((await fetch(`${server.url}/v1/tasks/t/${route}`, { method: "POST" })).status, 401);
  assert.equal((await server.status()).admitted, 0);

  const stripped = await startProxy(t, server.url, ({ route, headers }) => {
    if (!["check-in", "advertise", "leave", "model"].includes(route)) delete headers.authorization;
  });
  const tokens = [sign({ sub: "c", exp: inSeconds(-5) }), sign({ sub: "c" })];
  const results = await Promise.all([
    trainAs({ url: stripped }, "a"),
    trainAs({ url: stripped }, "'); DROP TABLE subjects; --"),
    train(server.url, data, {}, { token: () => tokens.shift() }),
  ]);
  assert.deepEqual(results, Array(3).fill({ rounds: 1, reason: "done", version: 1 }));
  assert.equal(tokens.length, 0);
});

test("a subject contributes once a round, however many clients it runs", async (t) => {
  const server = await serve(t, WITH_SECRET, { settings: `rounds = 1\n${THREE}` });
  const twins = [1, 2, 3].map(() => trainAs(server, "twin"));
  await until("one has joined", async () => (await server.status()).joined > 0);
  await until("all were answered", async () => (await server.metric(CHECK_INS)) >= 3);
  const others = await Promise.all([trainAs(server, "b"), trainAs(server, "c")]);
  const counts = (results) => results.map(({ rounds }) => rounds).sort();
  assert.deepEqual(counts(others), [1, 1]);
  assert.deepEqual(counts(await Promise.all(twins)), [0, 0, 1]);
});

test("a subject waits for round.min_interval, and others do not", async (t) => {
  const server = await serve(t, WITH_SECRET, { settings: `${THREE}\nmin_interval = "1h"` });
  const round = (names, options) => Promise.all([...names].map((name) => trainAs(server, name, options)));
  await round("abc");
  const [leaving, phases, before] = [new AbortController(), new Set(), await server.metric(CHECK_INS)];
  const again = round("abc", { signal: leaving.signal, onProgress: ({ phase }) => phases.add(phase) });
  await until("all were answered", async () => (await server.metric(CHECK_INS)) >= before + 3);
  assert.deepEqual(await round("def"), Array(3).fill({ rounds: 1, reason: "done", version: 2 }));
  leaving.abort();
  await assert.rejects(again, { code: "aborted" });
  assert.deepEqual([...phases], ["queued"]);
});

test("a subject contributes again once round.min_interval has passed", async (t) => {
  const server = await serve(t, WITH_SECRET, { settings: `${THREE}\nmin_interval = "1s"` });
  const uploads = [];
  const onProgress = ({ phase }) => phase === "uploading" && uploads.push(performance.now());
  await Promise.all([..."abc"].map((name) => trainAs(server, name, { rounds: 2, onProgress })));
  assert.equal(uploads.length, 6);
  assert.ok(uploads[3] - uploads[0] >= 1000);
});

test("`covey token` and the manual's back ends sign tokens that are accepted", async (t) => {
  const [file, env] = [files(t), { COVEY_JWT_SECRET: SECRET }];
  // The second is as Windows PowerShell saves it.
  const secrets = [
    file("old", SECRET.toUpperCase()),
    file("new", Buffer.from(`\uFEFF${SECRET}\r\n`, "utf16le")),
  ];
  const server = await serve(t, [], { env: { COVEY_JWT_SECRET_FILE: secrets.join(",") } });
  const minted = await run(["token", "a", "--task", "t,u", "--expires-in", "2h"], env);
  const { payload } = await jwtVerify(minted, Buffer.from(SECRET));
  assert.deepEqual([payload.sub, payload.tasks], ["a", ["t", "u"]]);
  assert.ok(Math.abs(payload.exp - inSeconds(7200)) < 600);

  const manual = readFileSync(join(root, "docs/access.md"), "utf8").replaceAll('"penguins"', '"t"');
  const code = (language) => new RegExp(`\`\`\`${language}\n(import [^\`]*)\`\`\``).exec(manual)[1];
  const output = (program, args) => execFileSync(program, args, { cwd: root, env, encoding: "utf8" }).trim();
  const tokens = [
    minted,
    run(["token", "a", "--jwt-secret-file", secrets[0]]),
    output(process.execPath, ["--input-type=module", "-e", `${code("js")}console.log(await coveyToken(7))`]),
    output(useOperatorPython(), ["-c", `${code("python")}print(covey_token(7))`]),
  ];
  for (const token of tokens) assert.equal(await verdict(server, token), "ok");
});
