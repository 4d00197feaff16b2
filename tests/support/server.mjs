/** The real aggregator for one test, and a proxy that watches or breaks a client's requests. */

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer, request as forward } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

import { startAggregator } from "../../tools/aggregator.mjs";
import { covey } from "../../tools/build.mjs";

const env = { COVEY_ADMIN_TOKEN: "test token" };

/** Serves the task `t` until the test ends. */
export async function serveTask(t, model, settings, origin = "http://localhost", flags = []) {
  const folder = mkdtempSync(join(tmpdir(), "covey-test-"));
  const task = join(folder, "task.toml");
  writeFileSync(task, `name = "t"\nmodel = ${JSON.stringify(model)}\n${settings}`);
  const start = (address) =>
    startAggregator(
      [task, "--listen", address, "--data-dir", join(folder, "data"), "--allow-origin", origin, ...flags],
      env,
    );
  let running = await start("127.0.0.1:0");
  const { url } = running;
  const admin = (...args) => promisify(execFile)(covey, [...args, "--server", url], { env });
  t.after(async () => {
    await running.kill();
    rmSync(folder, { recursive: true });
  });
  return {
    url,
    kill: () => running.kill(),
    /** How many cohorts' sums wait for their round. */
    summed: () =>
      readdirSync(folder, { recursive: true }).filter((path) => /sums.[0-9a-f]{32}$/.test(path)).length,
    restart: async () => void (running = await start(new URL(url).host)),
    admin,
    status: async () => JSON.parse((await admin("task", "show", "t", "--json")).stdout),
    async pull() {
      await admin("model", "pull", "t", "-o", join(folder, "pulled.onnx"));
      return readFileSync(join(folder, "pulled.onnx"));
    },
  };
}

/**
 * `decide({ route, method, url, body, headers, arrived, closed, cut })` may answer "stall", to keep the request
 * from the server, "lose-reply", `{ status, headers }` to reply in its place, or `{ target }` to send it
 * elsewhere. Anything else lets it through. `cut()` breaks the connection, then or later.
 */
export async function startProxy(t, target, decide) {
  const proxy = createServer(async (request, response) => {
    const [arrived, closed] = [performance.now(), once(response, "close")];
    const body = await buffer(request).catch(() => undefined);
    const { method, headers, url } = request;
    const route = url
      .split("/")
      .pop()
      .replace(/[?&]via=\d+$/, "");
    const cut = () => void response.destroy();
    const verdict = body
      ? await decide({ route, method, url, body, headers, arrived, closed, cut })
      : "stall";
    if (verdict === "stall") return;
    if (verdict?.status) return response.writeHead(verdict.status, verdict.headers).end();
    const upstream = forward(
      (verdict?.target ?? target) + url,
      { method, headers, agent: false },
      (reply) => {
        if (verdict === "lose-reply") response.destroy();
        else
          reply
            .on("error", () => response.destroy())
            .pipe(response.writeHead(reply.statusCode, reply.headers));
      },
    );
    response.on("close", () => upstream.destroy());
    upstream.on("error", () => response.destroy()).end(body);
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  t.after(() => proxy.close().closeAllConnections());
  return `http://127.0.0.1:${proxy.address().port}`;
}

export async function until(what, condition, pause = 50) {
  for (let tries = 0; tries < 60_000 / pause; tries++) {
    if (await condition()) return;
    await sleep(pause);
  }
  assert.fail(`gave up waiting until ${what}`);
}
