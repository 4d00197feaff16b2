/** Runs servers for the tests so that none of their processes or files outlives this process. */

import { spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { chownSync, closeSync, mkdtempSync, openSync, readFileSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { Stop, output } from "./run.mjs";

const START_SECONDS = 90;

/** PostgreSQL refuses to run as root, and the others have no need to. */
export const account =
  process.getuid?.() === 0
    ? { uid: Number(output("id", ["-u", "nobody"])), gid: Number(output("id", ["-g", "nobody"])) }
    : undefined;

/**
 * Has a shell run `script` once this process has ended, even by SIGKILL, which closes the pipe that it waits on.
 * @param {string} script
 * @param {string[]} args
 * @returns {{ now: () => Promise<unknown>, cancel: () => void }}
 */
export function afterExit(script, args) {
  const shell = spawn("sh", ["-c", `read -r _ || { ${script}; }`, "sh", ...args], {
    detached: true,
    stdio: ["pipe", "ignore", "ignore"],
  });
  const done = once(shell, "close");
  shell.unref();
  return {
    now: () => (shell.ref(), shell.stdin.end(), done),
    cancel: () => void shell.stdin.end("\n"),
  };
}

/**
 * A folder that the servers may write to.
 * @param {string} name
 * @param {string[]} [strays] Files elsewhere that go with it.
 * @returns {{ path: string, remove: () => Promise<unknown> }}
 */
export function scratchFolder(name, strays = []) {
  const path = mkdtempSync(join(tmpdir(), `covey-${name}-`));
  // A server that is still dying may write another file.
  const removal = afterExit('for _ in 1 2 3 4 5; do rm -rf "$@" && break; sleep 1; done', [path, ...strays]);
  if (account) chownSync(path, account.uid, account.gid);
  return { path, remove: removal.now };
}

/** @type {Set<number>} */
const given = new Set();

/**
 * A free loopback port. It is below those that the system hands out, so it stays free while its server restarts.
 * @returns {Promise<number>}
 */
export async function freePort() {
  for (let tries = 0; tries < 100; tries++) {
    // `fetch` refuses some ports, of which the highest is 10080.
    const port = randomInt(11_000, 32_000);
    if (given.has(port)) continue;
    given.add(port);
    const probe = createServer().listen(port, "127.0.0.1");
    if (await once(probe, "listening").catch(() => false)) {
      await once(probe.close(), "close");
      return port;
    }
  }
  throw new Stop("No loopback port is free.");
}

/**
 * @typedef {object} Daemon
 * @property {number | undefined} pid
 * @property {() => string} log
 * @property {(signal?: NodeJS.Signals) => Promise<unknown>} stop
 */

/**
 * Resolves once `ready` gives true. `signal` must end the program at once, with its children.
 * @param {string} program
 * @param {string[]} args
 * @param {{ folder: string, signal: NodeJS.Signals, ready: () => boolean | Promise<boolean> }} options
 * @returns {Promise<Daemon>}
 */
export async function startDaemon(program, args, { folder, signal, ready }) {
  // A pipe would fill while this process waits for another, and block the server.
  const logFile = join(folder, `${basename(program)}.log`);
  const [file, log] = [openSync(logFile, "a"), () => readFileSync(logFile, "utf8")];
  const child = spawn(program, args, {
    ...account,
    cwd: folder,
    // Nothing of the user's, such as cloud keys or a proxy, may reach it.
    env: { PATH: process.env.PATH, HOME: folder, TMPDIR: folder, LC_ALL: "C" },
    detached: true,
    stdio: ["ignore", file, file],
  });
  closeSync(file);
  await once(child, "spawn");
  const guard = afterExit('kill -s "$1" "$2"', [signal.slice("SIG".length), String(child.pid)]);
  const exited = once(child, "close").then(guard.cancel);
  const stop = (how = signal) => (child.kill(how), exited);

  const deadline = performance.now() + START_SECONDS * 1000;
  while (child.exitCode === null && performance.now() < deadline) {
    if (await ready()) return { pid: child.pid, log, stop };
    await sleep(100);
  }
  await stop();
  throw new Stop(`${program} did not start.\n${log()}`);
}
