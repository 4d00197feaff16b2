/** Nodes behind nginx that serve the task `t`, for the cluster's tests and its benchmark. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";

import { startAggregator } from "../../tools/aggregator.mjs";
import { covey } from "../../tools/build.mjs";
import { afterExit, freePort, scratchFolder } from "../../tools/daemons.mjs";
import { ensurePython } from "../../tools/python.mjs";
import { root } from "../../tools/run.mjs";
import { sql, startNginx } from "../../tools/services.mjs";
import { until } from "./server.mjs";

const ADMIN_TOKEN = "the cluster's admin token";
/** A write past a file-size limit then fails, as one to a full disk does, and does not end the process. */
const COMMAND = ["sh", "-c", 'trap "" XFSZ; exec "$0" "$@"', covey];

/** Runs `action` with a scope, whose `after` takes clean-ups. The last one given runs first. */
export async function withScope(action) {
  const cleanups = [];
  try {
    return await action({ after: (cleanup) => cleanups.unshift(cleanup) });
  } finally {
    for (const cleanup of cleanups) await cleanup();
  }
}

/** The path of a linear model with 1,000 inputs. */
export function linearModel(scope, parameters) {
  ensurePython();
  const folder = scratchFolder("model");
  scope.after(folder.remove);
  const path = join(folder.path, "linear.onnx");
  execFileSync("python", [join(root, "tests/bench/linear.py"), String(parameters), path]);
  return path;
}

/** The URL of a new database on `server`. */
export async function newDatabase(server, options = "") {
  const name = `t${randomUUID().replaceAll("-", "")}`;
  await sql(server, `CREATE DATABASE ${name} ${options}`);
  return new URL(name, server).href;
}

const urlOf = (port) => `http://127.0.0.1:${port}`;

/** It keeps its address through restarts. */
class Node {
  #args;
  #env;
  #runs = [];
  isUp = false;

  constructor(port, args, env) {
    this.url = urlOf(port);
    /** As its row has it. */
    this.advertised = env.COVEY_ADVERTISE_URL ? new URL(env.COVEY_ADVERTISE_URL).href : this.url;
    this.#args = [...args, "--listen", `127.0.0.1:${port}`];
    this.#env = { COVEY_ADMIN_TOKEN: ADMIN_TOKEN, ...env };
  }

  get pid() {
    return this.#runs.at(-1).pid;
  }

  get log() {
    return this.#runs.map((run) => run.log()).join("--- started again\n");
  }

  get(path) {
    return fetch(this.url + path, { headers: { authorization: `Bearer ${ADMIN_TOKEN}` } });
  }

  async start() {
    const run = await startAggregator(this.#args, this.#env, COMMAND);
    run.exited.then(afterExit('kill -s KILL "$1"', [String(run.pid)]).cancel);
    this.#runs.push(run);
    this.isUp = true;
  }

  async kill() {
    this.isUp = false;
    await this.#runs.at(-1)?.kill();
  }

  /** Resolves once it has ended well. */
  async stop() {
    this.#signal("SIGTERM");
    assert.deepEqual(await this.#runs.at(-1).exited, [0, null]);
  }

  freeze() {
    this.#signal("SIGSTOP");
  }

  wake() {
    this.#signal("SIGCONT");
  }

  #signal(name) {
    this.isUp = name === "SIGCONT";
    process.kill(this.pid, name);
  }
}

export class Cluster {
  /**
   * Starts the nodes at the same moment, on a database that may be empty. Without one it takes a single node.
   * `envOf(url)` resolves to more variables for the node that listens there.
   */
  static async start(scope, { model, settings, size = 3, database, blobs, flags = [], env, envOf }) {
    const folder = scratchFolder("cluster");
    scope.after(folder.remove);
    const task = join(folder.path, "task.toml");
    writeFileSync(task, `name = "t"\nmodel = ${JSON.stringify(model)}\n${settings}`);
    const storage = database ? ["--database-url", database, "--blob-url", blobs] : [];
    const ports = await Promise.all(Array.from({ length: size }, freePort));
    const access = flags.includes("--jwt-secret") ? [] : ["--allow-anonymous"];
    const args = [task, ...storage, ...access, ...flags];
    const makeNode = async (port) => new Node(port, args, { ...env, ...(await envOf?.(urlOf(port))) });
    const nodes = await Promise.all(ports.map(makeNode));
    scope.after(() => Promise.all(nodes.map((node) => node.kill())));
    const starts = await Promise.allSettled(nodes.map((node) => node.start()));
    for (const { reason } of starts) if (reason) throw reason;

    const nginx = await startNginx(nodes.map(({ url }) => url));
    scope.after(nginx.stop);
    return Object.assign(new Cluster(), { nodes, nginx, database });
  }

  get up() {
    return this.nodes.filter((node) => node.isUp);
  }

  /** A counter of Prometheus's, over all its labels and all nodes that are up. */
  async count(name) {
    const pages = await Promise.all(this.up.map(async (node) => (await node.get("/metrics")).text()));
    const values = pages.join("\n").match(new RegExp(`(?<=^${name}.* )[\\d.]+$`, "gm")) ?? [];
    return values.reduce((sum, value) => sum + Number(value), 0);
  }

  /** The task's status, once the database gives it. */
  async status() {
    let reply, status;
    await until("a node has the task's status", async () => {
      reply = await this.up[0].get("/v1/admin/tasks/t");
      status = await reply.json();
      return reply.status !== 503;
    });
    assert.ok(reply.ok, status.message);
    return status;
  }

  /** The rows of a query, as objects. */
  async rows(query) {
    return JSON.parse(await sql(this.database, `SELECT COALESCE(json_agg(q), '[]') FROM (${query}) q`));
  }

  /** Waits until these nodes have a lease each, and no other has. */
  async untilLeasesSettle(nodes = this.up) {
    const urls = (list) => String(list.map(({ advertised }) => advertised).sort());
    const agree = async () => urls(await this.rows("SELECT url AS advertised FROM nodes")) === urls(nodes);
    await until(`the nodes are ${urls(nodes)}`, agree, 500);
  }

  async host() {
    const [{ url }] = await this.rows("SELECT url FROM tasks JOIN nodes ON nodes.id = host");
    return this.nodes.find((node) => node.advertised === url);
  }

  /** The cohorts in one of `states`. `node` is missing where its lease has ended. */
  async cohorts(...states) {
    const query = "SELECT c.id, c.state, url FROM cohorts c LEFT JOIN nodes ON nodes.id = node ORDER BY c.id";
    const cohorts = (await this.rows(query)).filter(({ state }) => states.includes(state));
    return cohorts.map(({ id, url }) => ({ id, node: this.nodes.find((node) => node.advertised === url) }));
  }
}
