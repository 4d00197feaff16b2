/** Starts `covey serve` or `covey helper` as a child process. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";

import { covey } from "./build.mjs";
import { Stop } from "./run.mjs";

/**
 * @typedef {{
 *   url: string,
 *   pid: number | undefined,
 *   log: () => string,
 *   exited: Promise<unknown>,
 *   kill: () => Promise<unknown>,
 * }} Running
 */

/**
 * Resolves once it listens.
 * @param {string[]} args
 * @param {NodeJS.ProcessEnv} [env]
 * @param {[string, ...string[]]} [command] What runs `covey`, in the same process.
 * @returns {Promise<Running>}
 */
export function startAggregator(args, env = {}, [program, ...first] = [covey]) {
  return start("aggregator", program, [...first, "serve", ...args], env, "listening on");
}

/**
 * Resolves once it listens and has said its key.
 * @param {string[]} args
 * @param {NodeJS.ProcessEnv} [env]
 * @returns {Promise<Running & { key: string }>}
 */
export async function startHelper(args, env = {}) {
  const { last, ...running } = await start("helper", covey, ["helper", ...args], env, "key");
  return { ...running, key: last };
}

/**
 * @param {string} name
 * @param {string} program
 * @param {string[]} args
 * @param {NodeJS.ProcessEnv} env
 * @param {string} label Of the line that the server prints last as it starts. `last` is the rest of that line.
 */
async function start(name, program, args, env, label) {
  const child = spawn(program, args, {
    env: { ...process.env, ...env },
    stdio: ["ignore", "pipe", "pipe"],
  });
  const exited = once(child, "close");
  const kill = () => (child.kill("SIGKILL"), exited);
  process.once("exit", kill);
  void exited.then(() => process.off("exit", kill));
  let log = "";
  child.stderr.on("data", (/** @type {Buffer} */ chunk) => (log += chunk.toString()));

  let url = "";
  for await (const line of createInterface(child.stdout)) {
    url ||= /^listening on (\S+)$/.exec(line)?.[1] ?? "";
    const last = line.startsWith(`${label} `) && line.slice(label.length + 1);
    if (last) return { url, last, pid: child.pid, log: () => log, exited, kill };
  }
  await exited;
  throw new Stop(`The ${name} did not start.\n${log}`);
}
