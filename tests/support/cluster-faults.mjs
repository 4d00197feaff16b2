/** Ways to hold a round at a step, and to break what a cluster stands on. */

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { rmSync, writeFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { join } from "node:path";

import { afterExit, scratchFolder } from "../../tools/daemons.mjs";
import { output } from "../../tools/run.mjs";
import { startProxy, until } from "./server.mjs";

/** A proxy that can hold requests back or fail them. */
export class Gate {
  /** The last segment of each request's path. */
  routes = [];
  #open = new Set();
  #rule;

  static async start(scope, target) {
    const gate = new Gate();
    gate.url = await startProxy(scope, target, async (request) => {
      gate.routes.push(request.route);
      gate.#open.add(request);
      request.closed.then(() => gate.#open.delete(request));
      return gate.#rule?.(request);
    });
    return gate;
  }

  /** Holds the requests that match. Once there are `count`, it gives the function that lets them go on. */
  async hold(count, matches) {
    let [held, release] = [0];
    const released = new Promise((resolve) => (release = () => resolve()));
    this.#rule = (request) => (matches(request) ? (held++, released) : undefined);
    await until(`${count} requests are held`, () => held >= count);
    return release;
  }

  /** Has `startProxy`'s `decide` answer the requests from now on. Gives the function that ends that. */
  answer(decide) {
    this.#rule = decide;
    return () => void (this.#rule = undefined);
  }

  /** Breaks every connection, before the server has the request or after. Gives `{ failed, mend }`. */
  break({ afterServing = false } = {}) {
    const outage = { failed: 0, mend: () => (this.#rule = undefined) };
    this.#rule = ({ cut }) => (outage.failed++, afterServing ? "lose-reply" : (cut(), "stall"));
    this.cut();
    return outage;
  }

  cut() {
    for (const { cut } of this.#open) cut();
  }
}

/**
 * A way to PostgreSQL on which `lose(text)` makes the next connection that sends a statement with that text,
 * or has prepared one, go silent without closing. `lost` counts them.
 */
export async function lossyLink(scope, database) {
  const [url, sockets] = [new URL(database), []];
  const port = Number(url.port);
  const link = { lost: 0, lose: (text) => (doomed = text) };
  let doomed;
  const server = createServer((client) => {
    const upstream = connect(port, "127.0.0.1");
    let [sent, isSilent] = ["", false];
    sockets.push(client, upstream);
    for (const [one, other] of [
      [client, upstream],
      [upstream, client],
    ])
      one.on("error", () => undefined).on("close", () => other.destroy());
    upstream.pipe(client);
    client.on("data", (bytes) => {
      sent += bytes.toString("latin1");
      if (doomed && !isSilent && sent.includes(doomed))
        [doomed, isSilent, link.lost] = [undefined, true, link.lost + 1];
      if (!isSilent) upstream.write(bytes);
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  scope.after(() => (sockets.forEach((socket) => socket.destroy()), server.close()));
  [url.port, url.search] = [server.address().port, "sslmode=disable"];
  return Object.assign(link, { url: url.href });
}

/** Keeps others from writing to a table. `untilWaited` resolves once a transaction is stuck on it. */
export async function lockTable(scope, cluster, table) {
  const psql = spawn("psql", ["--no-psqlrc", "--quiet", cluster.database], {
    stdio: ["pipe", "ignore", "ignore"],
  });
  const exited = once(psql, "close");
  const unlock = () => (psql.stdin.end(), exited);
  scope.after(unlock);
  psql.stdin.write(`BEGIN; LOCK TABLE ${table} IN SHARE MODE;\n`);
  const has = async (condition) => {
    const here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    const query = `SELECT pid FROM pg_locks WHERE ${here} AND relation = '${table}'::regclass AND ${condition}`;
    return (await cluster.rows(query)).length > 0;
  };
  await until("the table is locked", () => has("granted AND mode = 'ShareLock'"));
  return { unlock, untilWaited: () => until("a transaction waits for the table", () => has("NOT granted")) };
}

/**
 * A folder on a small disk of its own. If this account may not mount one, `isMounted` is false, and
 * `fill` sets the nodes' file-size limit to zero instead.
 */
export function smallDisk(scope) {
  const { path, remove } = scratchFolder("disk");
  scope.after(remove);
  const isMounted = output("mount", ["-t", "tmpfs", "-o", "size=32m", "covey-test", path]) !== undefined;
  // Lazily, since a server may still have files open there.
  if (isMounted) scope.after(afterExit('umount -l "$1"', [path]).now);
  const limit = (nodes, size) =>
    nodes.forEach(({ pid }) => execFileSync("prlimit", [`--pid=${pid}`, `--fsize=${size}:`]));
  const filler = join(path, "filler");
  return {
    path,
    isMounted,
    /** What a write then fails with. */
    complaint: isMounted ? /No space left on device|disk is full/ : /File too large|disk I\/O error/,
    fill(nodes) {
      if (isMounted) assert.throws(() => writeFileSync(filler, Buffer.alloc(33 << 20)), { code: "ENOSPC" });
      else limit(nodes, 0);
    },
    free: (nodes) => (isMounted ? rmSync(filler) : limit(nodes, "unlimited")),
  };
}
