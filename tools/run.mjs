/** Runs programs for the scripts in this folder, which may need nothing but Node until set-up is done. */

import { spawn, spawnSync } from "node:child_process";
import { realpathSync } from "node:fs";
import { setPriority } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const root = fileURLToPath(new URL("..", import.meta.url));

/** A failure that needs no stack trace to be understood. */
export class Stop extends Error {}

/**
 * @param {string} command
 * @param {string[]} args
 */
export function run(command, args) {
  const { status, error } = spawnSync(command, args, { cwd: root, stdio: "inherit" });
  if (status !== 0) throw new Stop(`\`${[command, ...args].join(" ")}\` failed. ${error?.message ?? ""}`);
}

/**
 * Starts one of this folder's scripts, which goes on while `run` blocks. Gives the function that waits for it.
 * @param {string} script
 * @param {string[]} [args]
 * @param {number} [priority] As for `os.setPriority`.
 * @returns {() => Promise<void>}
 */
export function startScript(script, args = [], priority) {
  const child = spawn(process.execPath, [join("tools", script), ...args], { cwd: root, stdio: "inherit" });
  if (priority !== undefined && child.pid) setPriority(child.pid, priority);
  const status = new Promise((resolve) => child.on("close", resolve));
  return async () => {
    if ((await status) !== 0) throw new Stop(`tools/${script} failed. Its message is above.`);
  };
}

/**
 * What a program prints, or undefined if it is missing or fails.
 * @param {string} command
 * @param {string[]} args
 * @returns {string | undefined}
 */
export function output(command, args) {
  const { status, stdout } = spawnSync(command, args, { cwd: root, encoding: "utf8" });
  return status === 0 ? stdout.trim() : undefined;
}

/**
 * Runs a program from node_modules.
 * @param {string} name
 * @param {string[]} args
 */
export function runPackage(name, args) {
  run(join(root, "node_modules", ".bin", name), args);
}

/**
 * Runs `action` if the module at `url` is the script that Node was started with.
 * @param {string} url
 * @param {() => unknown} action
 */
export async function main(url, action) {
  if (!process.argv[1] || realpathSync(process.argv[1]) !== fileURLToPath(url)) return;
  try {
    await action();
  } catch (error) {
    if (!(error instanceof Stop)) throw error;
    console.error(`\n${error.message}`);
    process.exit(1);
  }
}
