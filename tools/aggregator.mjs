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
 * @returns {Promise<{ url: string, log: () => string, exited: Promise<unknown>, kill: () => Promise<unknown> }>}
 */
export async function startAggregator(args, env = {}) {
  const child = spawn(covey, ["serve", ...args], {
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
    if (url) return { url, log: () => log, exited, kill };
  }
  await exited;
  throw new Stop(`The aggregator did not start.\n${log}`);
}
