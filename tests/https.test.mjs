/** HTTPS from the server itself, and from nginx with the configuration in deploy/. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { copyFileSync, readFileSync } from "node:fs";
import { createServer, connect as dial } from "node:net";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

import { freePort } from "../tools/daemons.mjs";
import { root } from "../tools/run.mjs";
import { startNginx, startPostgres } from "../tools/services.mjs";
import { startBrowser } from "./support/browser.mjs";
import { SECRET, certificates, files, run, sample, serve, sign } from "./support/operator.mjs";
import { until } from "./support/server.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { THREE, examples, train } from "./support/updates.mjs";

const POLL = 'route="/v1/tasks/{task}/cohorts/{cohort}/poll"';

const COLUMNS = [..."abcdefghijklm"];
const CSV_TASK = `${THREE}\n[data]\nfeatures = ${JSON.stringify(COLUMNS)}\nlabel = "y"`;

/** One round of a native client, which trusts only `ca`. */
async function joinAs(sub, url, ca, file) {
  const csv = file(`${sub}.csv`, `${COLUMNS},y\n${COLUMNS.map((_, i) => i / 13)},1\n`);
  const jwt = await sign({ sub });
  const token = sub === "a" ? ["--token", jwt] : ["--token-file", file(`${sub}.jwt`, `${jwt}\n`)];
  const flags = ["--data", csv, "--rounds", "1", ...token, "--ca-cert", ca];
  assert.match(await run(["join", url, "t", ...flags]), /Contributed to version 1/);
}

async function behindNginx(t, server, options) {
  const nginx = await startNginx([server.url], options);
  t.after(nginx.stop);
  return nginx;
}

test("native clients train over TLS, and a new certificate needs no restart", async (t) => {
  const file = files(t);
  const [first, second] = ["first", "second"].map((name) => certificates(file, name));
  const tls = (cert, key) => ["--tls-cert", cert, "--tls-key", key];
  await assert.rejects(serve(t, tls(first.cert, second.key)), /cannot use .*second-key.pem as the key/);
  await assert.rejects(serve(t, tls(first.key, first.key)), /first-key.pem has no certificate/);

  const flags = [...tls(first.cert, first.key), "--jwt-secret", SECRET];
  const server = await serve(t, flags, { settings: CSV_TASK });
  assert.match(server.url, /^https:/);
  await Promise.all([..."abc"].map((sub) => joinAs(sub, server.url, first.ca, file)));

  const plain = await fetch(`${server.url.replace("https", "http")}/v1/tasks/t/model`);
  assert.equal(plain.status, 400);
  assert.match((await plain.json()).message, /speaks HTTPS/);

  const show = (ca) => run(["task", "show", "t", "--json", "--server", server.url], { COVEY_CA_CERT: ca });
  await assert.rejects(show(second.ca), { stderr: /certificate/ });
  for (const part of ["cert", "key"]) copyFileSync(second[part], first[part]);
  await until("it has reloaded", () => server.log().includes("reloaded the certificate"));
  assert.equal(JSON.parse(await show(second.ca)).round, 1);
  await assert.rejects(show(first.ca), { stderr: /certificate/ });
});

fullTest(
  "a cluster with TLS shares a drawn admin token, and is not ready without its database",
  async (t) => {
    const [file, postgres] = [files(t), await startPostgres()];
    t.after(postgres.stop);
    const { ca, cert, key } = certificates(file, "node");
    const env = {
      COVEY_ADMIN_TOKEN: "",
      COVEY_DATABASE_URL: postgres.url,
      COVEY_BLOB_URL: pathToFileURL(file("blobs")).href,
      COVEY_JWT_SECRET: SECRET,
      COVEY_TLS_CERT: cert,
      COVEY_TLS_KEY: key,
      COVEY_CA_CERT: ca,
      COVEY_LEASE: "3s",
    };
    const start = async (flags) => {
      const monitor = `127.0.0.1:${await freePort()}`;
      const node = await serve(t, [...flags, "--metrics-listen", monitor], { env, settings: CSV_TASK });
      return { ...node, get: (path) => fetch(`http://${monitor}/${path}`) };
    };
    // One node is reached by the other without TLS, and one with it.
    const address = `127.0.0.1:${await freePort()}`;
    const nodes = [
      await start([]),
      await start(["--listen", address, "--advertise-url", `https://${address}`]),
    ];
    const total = async (series) =>
      (
        await Promise.all(nodes.map(async ({ get }) => sample(await (await get("metrics")).text(), series)))
      ).reduce((a, b) => a + b);
    await Promise.all([..."abc"].map((sub, i) => joinAs(sub, nodes[i % 2].url, ca, file)));
    assert.ok((await total("covey_forwarded_requests_total")) > 0);
    assert.equal(await total('covey_rounds_total{task="t"}'), 1);

    const drawn = { ...env, COVEY_ADMIN_TOKEN: readFileSync(nodes[0].file("data/admin-token"), "utf8") };
    assert.equal(
      JSON.parse(await run(["task", "show", "t", "--json", "--server", nodes[1].url], drawn)).round,
      1,
    );

    const answers = (path, status) =>
      until(`${path} is ${status}`, async () => (await nodes[0].get(path)).status === status);
    await postgres.shutDown();
    await answers("readyz", 503);
    await answers("healthz", 200);
    await until("errors are counted", () => total('covey_store_errors_total{store="database"}'));
    await postgres.start();
    await answers("readyz", 200);
  },
);

fullTest("nginx holds a long poll, and streams a large upload as it comes", async (t) => {
  const model = join(root, "examples/mnist/2nn.onnx");
  const server = await serve(t, ["--allow-anonymous"], { model });
  const nginx = await behindNginx(t, server);

  // The slow client's line stops after a megabyte, in the middle of its upload.
  let [sent, release] = [0];
  const released = new Promise((resolve) => (release = resolve));
  const line = createServer(async (client) => {
    const onward = dial(nginx.port, "127.0.0.1");
    onward.on("error", () => client.destroy()).pipe(client);
    try {
      for await (const chunk of client) {
        if ((sent += chunk.length) > 1e6) await released;
        onward.write(chunk);
      }
    } catch {
      // The client has hung up.
    }
    onward.destroy();
  });
  await once(line.listen(0, "127.0.0.1"), "listening");
  t.after(() => line.close());

  const wide = [1, 2, 3].map((seed) => examples(10, seed, 784));
  const retries = [];
  const onProgress = ({ phase }) => ["offline", "missed"].includes(phase) && retries.push(phase);
  const slow = train(`http://127.0.0.1:${line.address().port}`, wide[0], { onProgress });
  const held = `covey_http_request_duration_seconds_sum{${POLL}}`;
  await until("a poll was held for half of step_timeout", async () => (await server.metric(held)) >= 5);

  // Each upload has 8 bytes for each of the model's 199,210 weights.
  const wanted = 2 * 8 * 199_210 + 900_000;
  const received = () => server.metric("covey_http_received_bytes_total");
  const idle = await received();
  const others = wide.slice(1).map((data) => train(nginx.url, data));
  await until("the node has the start of the slow upload", async () => (await received()) - idle > wanted);
  release();
  assert.deepEqual(
    await Promise.all([slow, ...others]),
    Array(3).fill({ rounds: 1, reason: "done", version: 1 }),
  );
  assert.deepEqual(retries, []);
  assert.ok((await server.status()).history[0].upload_bytes > 1.5e6);

  // The operator's files are larger than any message too.
  const weights = server.file("weights.safetensors");
  await run(["model", "pull", "t", "-o", weights, "--server", nginx.url]);
  await run(["model", "push", "t", weights, "--server", nginx.url]);
  assert.equal((await server.status()).version, 2);
});

test("a tab that closes behind nginx, on HTTP/2, leaves the round at once", async (t) => {
  const browser = await startBrowser({ webgpu: false });
  t.after(browser.close);
  const flags = ["--jwt-secret", SECRET, "--trusted-proxy", "127.0.0.1", "--allow-origin", browser.origin];
  const server = await serve(t, flags, { settings: `${THREE}\nstep_timeout = "10m"\ndeadline = "1h"` });
  const { cert, key } = certificates(server.file, "nginx");
  const listen = (port) =>
    `listen 127.0.0.1:${port} ssl http2; ssl_certificate ${cert}; ssl_certificate_key ${key};`;
  const url = `https://127.0.0.1:${(await behindNginx(t, server, { listen })).port}`;

  const tab = await browser.tab();
  const devtools = await tab.context().newCDPSession(tab);
  await devtools.send("Security.setIgnoreCertificateErrors", { ignore: true });
  const start = async ([url, token]) => {
    const client = await globalThis.covey.connect(url, { token });
    void client.train("t", { x: new Float32Array(13), y: [0] });
  };
  const polling = tab.waitForRequest(/poll$/, { timeout: 60_000 });
  await tab.evaluate(start, [url, await sign()]);
  const joined = async () => (await server.status()).joined;
  await until("it has joined", async () => (await joined()) === 1);
  await polling;
  // Nothing shows that the poll has arrived, since the server holds it.
  await tab.waitForTimeout(500);
  await tab.close();
  await until("it has left", async () => (await joined()) === 0);
  assert.equal(await server.metric(`covey_http_requests_total{${POLL},status="closed"}`), 1);
});

test("behind a trusted proxy, each client has a rate of its own", async (t) => {
  const limit = ["--max-request-rate", "1", "--allow-anonymous"];
  const refusals = async (flags) => {
    const { url } = await behindNginx(t, await serve(t, [...limit, ...flags]));
    const from = async (address) =>
      (await fetch(`${url}/v1/tasks/t/model`, { headers: { "x-forwarded-for": address } })).status;
    const count = async (address) =>
      (await Promise.all(Array.from({ length: 30 }, (_, i) => from(address(i))))).filter((s) => s === 429)
        .length;
    return { many: await count((i) => `192.0.2.${i}`), one: await count(() => "198.51.100.1") };
  };
  const [trusting, doubting] = await Promise.all([
    refusals(["--trusted-proxy", "127.0.0.0/8"]),
    refusals([]),
  ]);
  // Three of the addresses would have to share one of 65,536 counters.
  assert.equal(trusting.many, 0);
  assert.ok(trusting.one > 0 && doubting.many > 0);
});
