/** An app outside the checkout that has installed the package, and the round that each of its forms trains. */

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import { cpSync, existsSync, mkdtempSync, readdirSync, rmSync, symlinkSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { delimiter, extname, join } from "node:path";
import { promisify } from "node:util";

import { connect } from "@covey/sdk";

import { root } from "../../tools/run.mjs";
import { data } from "../packaging/src/round.js";
import { serveTask } from "./server.mjs";
import { DENSE, TRAIN, assertMean, examples } from "./updates.mjs";

const TYPES = { ".html": "text/html", ".js": "text/javascript", ".wasm": "application/wasm" };

/** Gives what the program printed. */
export async function run(cwd, command, args, env = {}) {
  const options = { cwd, env: { ...process.env, ...env }, maxBuffer: 2 ** 26 };
  const { stdout } = await promisify(execFile)(command, args, options).catch((error) =>
    assert.fail(`${error.message}\n${error.stdout}`),
  );
  return stdout;
}

export function temporaryFolder(after) {
  const folder = mkdtempSync(join(tmpdir(), "covey-app-"));
  after(() => rmSync(folder, { recursive: true, force: true, maxRetries: 3 }));
  return folder;
}

/** A PATH, made inside `folder`, with every program of the real one but those that match. */
export function pathWithout(folder, unwanted) {
  const copies = process.env.PATH.split(delimiter)
    .filter(existsSync)
    .map((original) => {
      const copy = mkdtempSync(join(folder, "path-"));
      for (const name of readdirSync(original))
        if (!unwanted.test(name)) symlinkSync(join(original, name), join(copy, name));
      return copy;
    });
  return copies.join(delimiter);
}

/** Copies tests/packaging, bundlers and all, and installs the tarball of the last build there. */
export async function installTarball(app) {
  cpSync(join(root, "tests", "packaging"), app, { recursive: true, verbatimSymlinks: true });
  const packed = await run(root, "npm", ["pack", "--ignore-scripts", "--silent", "--pack-destination", app]);
  await run(app, "npm", ["install", "--offline", "--no-audit", `./${packed.trim().split("\n").pop()}`]);
}

/** Serves a folder until the test ends. `change(reply, path)` may alter or delay a reply. */
export async function serveFolder(t, folder, change = () => {}) {
  const site = createServer(async (request, response) => {
    const { pathname } = new URL(request.url, "http://127.0.0.1");
    const body = await readFile(join(folder, pathname)).catch(() => undefined);
    const headers = { "content-type": TYPES[extname(pathname)] ?? "text/plain" };
    const reply = { status: body ? 200 : 404, headers, body };
    await change(reply, pathname);
    response.writeHead(reply.status, headers).end(reply.body);
  });
  await once(site.listen(0, "127.0.0.1"), "listening");
  t.after(() => site.close().closeAllConnections());
  return `http://127.0.0.1:${site.address().port}`;
}

/** `train(server)` gives the JSON of the app's `trainRound`. Two clients in this process fill the cohort. */
export async function assertTrains(t, origin, train) {
  const { url } = await serveTask(t, DENSE, `${TRAIN}[round]\nclients = 3`, origin);
  const others = [examples(4, 1), examples(9, 2)];
  for (const rows of others) {
    const client = await connect(url);
    t.after(() => client.close());
    // If they fail, so does the app.
    client.train("t", rows).catch(() => undefined);
  }
  const { rounds, version, predictions, message } = JSON.parse(await train(url));
  assert.deepEqual([message, rounds, version, predictions], [undefined, 1, 1, data.y.length * 3]);
  await assertMean(url, 1, [data, ...others]);
}
