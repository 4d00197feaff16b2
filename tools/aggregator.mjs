/** Starts `covey serve` as a child process. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";

import { covey } from "./build.mjs";
import { Stop } from "./run.mjs";

/**
 * Resolves once it listens.
 * @param {string[]} args
 * @param {NodeJS.ProcessEnv} [env]
 * @param {[string, ...string[]]} [command] What runs `covey`, in the same process.
 * @returns {Promise<{
 *   url: string,
 *   pid: number | undefined,
 *   log: () => string,
 *   exited: Promise<unknown>,
 *   kill: () => Promise<unknown>,
 * }>}
 */
export async function startAggregator(args, env = {}, [program, ...first] = [covey]) {
  const child = spawn(program, [...first, "serve", ...args], {
    env: { ...process.env, ...env },
    stdio: ["ignore", "pipe", "pipe"],
  });
  const exited = once(child, "close");
  const kill = () => (child.kill("SIGKILL"), exited);
  process.once("exit", kill);
  void exited.then(() => process.off("exit", kill));
  let log = "";
  child.stderr.on("data", (/** @type {Buffer} */ chunk) => (log += chunk.toString()));

  for await (const line of createInterface(child.stdout)) {
    const url = /^listening on (\S+)$/.exec(line)?.[1];
    if (url) return { url, pid: child.pid, log: () => log, exited, kill };
  }
  await exited;
  throw new Stop(`The aggregator did not start.\n${log}`);
}
