/** What the configuration in deploy/ logs, and how much it lets a distant client send at once. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { request } from "node:http";
import { connect } from "node:http2";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";

import { freePort } from "../tools/daemons.mjs";
import { root } from "../tools/run.mjs";
import { startNginx } from "../tools/services.mjs";
import { startLink } from "./support/link.mjs";
import { SECRET, files, serve, sign } from "./support/operator.mjs";
import { startProxy, until } from "./support/server.mjs";
import { examples, train } from "./support/updates.mjs";

const COHORT = "c0407".padEnd(32, "e");

test("no log names a client or its cohort, and nginx's shows which node fails", async (t) => {
  const flags = ["--jwt-secret", SECRET, "--trusted-proxy", "127.0.0.1", "--log-level", "debug"];
  const [server, dead] = [await serve(t, flags), `127.0.0.1:${await freePort()}`];
  const accessLog = files(t)("access.log");
  const [logging] = /^access_log .*/m.exec(readFileSync(join(root, "deploy/covey-listen.conf"), "utf8"));
  const listen = (port) => `listen 127.0.0.1:${port};\n${logging.replace(/\/var\/\S+/, accessLog)}`;
  const nginx = await startNginx([`http://${dead}`, server.url], { listen });
  t.after(nginx.stop);

  // The clients' requests reach nginx from an address that nothing else here has.
  const secrets = new Set(["127.0.0.77", COHORT]);
  const send = async (url, options, body) => {
    const sent = request(nginx.url + url, { ...options, localAddress: "127.0.0.77", agent: false });
    const [reply] = await once(sent.end(body), "response");
    await buffer(reply);
    return reply.statusCode;
  };
  const watcher = await startProxy(t, nginx.url, ({ url, body }) => {
    const [, cohort] = /cohorts\/(\w+)/.exec(url) ?? [];
    if (cohort) secrets.add(cohort).add(body.toString("hex", 0, 16));
  });
  const poll = (body) => send(`/v1/tasks/t/cohorts/${COHORT}/poll`, { method: "POST" }, body);
  assert.equal(await poll("no message"), 400, "the live node answers in place of the dead one");
  const visit = async (seed) => {
    const token = await sign({ sub: `subject-${seed}` });
    secrets.add(`subject-${seed}`).add(token);
    return train(watcher, examples(5, seed), {}, { token });
  };
  await Promise.all([1, 2, 3].map(visit));
  assert.equal(await poll(Buffer.alloc(600_000)).catch(() => 413), 413);
  await server.kill();
  assert.equal(await poll("no message"), 502);

  const failures = () => readFileSync(accessLog, "utf8");
  await until("nginx has logged the failure", () => failures().includes("status=502"));
  assert.ok(
    failures().includes(`nodes="${dead}, ${new URL(server.url).host}" replies="502, 400"`),
    failures(),
  );
  assert.match(server.log(), /DEBUG.*request/);
  for (const log of [failures(), nginx.log(), server.log()])
    for (const secret of secrets) assert.ok(!log.includes(secret), `${secret} is in:\n${log}`);
});

test("an upload counts whose reply is trickled to a proxy that will not wait", async (t) => {
  const server = await serve(t, [], { model: join(root, "examples/mnist/2nn.onnx") });
  const impatient = await startProxy(t, server.url, ({ route, headers }) => {
    if (route === "upload") headers.prefer = "wait=0";
  });
  const datasets = [1, 2, 3].map((seed) => examples(10, seed, 784));
  const results = await Promise.all(datasets.map((data) => train(impatient, data)));
  assert.deepEqual(results, Array(3).fill({ rounds: 1, reason: "done", version: 1 }));
  const uploads = 'covey_http_requests_total{route="/v1/tasks/{task}/cohorts/{cohort}/upload",status="200"}';
  assert.equal(await server.metric(uploads), 3);
});

/** The increments of HTTP/2's WINDOW_UPDATE frames for a stream (RFC 9113, sections 4.1 and 6.9). */
function windowUpdates(bytes, stream) {
  const updates = [];
  for (let at = 0; at + 13 <= bytes.length; at += 9 + bytes.readUIntBE(at, 3)) {
    if (bytes[at + 3] === 8 && bytes.readUInt32BE(at + 5) === stream)
      updates.push(bytes.readUInt32BE(at + 9));
  }
  return updates;
}

test("over HTTP/2, an upload or a push may send a megabyte in each round trip", async (t) => {
  const sink = await startProxy(t, undefined, () => ({ status: 200 }));
  const nginx = await startNginx([sink], { listen: (port) => `listen 127.0.0.1:${port} http2;` });
  t.after(nginx.stop);
  for (const path of [
    `/v1/tasks/t/cohorts/${COHORT}/upload`,
    `/v1/tasks/t/batches/${COHORT}/reports`,
    "/v1/admin/tasks/t/versions",
  ]) {
    const replies = [];
    const link = await startLink(t, nginx.port, { delay: 50, onReply: (bytes) => replies.push(bytes) });
    const session = connect(link.url);
    t.after(() => session.destroy());
    const body = Buffer.alloc(5_000_000);
    const began = performance.now();
    const upload = session.request({ ":method": "POST", ":path": path, "content-length": body.length });
    const [headers] = await once(upload.end(body), "response");
    assert.equal(headers[":status"], 200);
    t.diagnostic(`5 MB at a round trip of 100 ms took ${Math.round(performance.now() - began)} ms`);
    // A stream begins with 64 KiB, and the first update opens the rest of its window.
    assert.ok(65_536 + windowUpdates(Buffer.concat(replies), 1)[0] >= 1 << 20, path);
  }
});
