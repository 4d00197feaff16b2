/** Runs a script's phases so that one failure hides no other, and reports their times. */

import { Stop } from "./run.mjs";

/** @param {number} seconds */
const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`.padStart(6);

/**
 * Gives `play` a function that runs one phase and says whether it passed. Fails at the end if any phase did.
 * @param {(phase: (name: string, action: () => unknown) => Promise<boolean>) => Promise<unknown>} play
 */
export async function runPhases(play) {
  const [lines, failures] = /** @type {[string[], string[]]} */ ([[], []]);
  const since = (/** @type {number} */ start) => clock(Math.round((performance.now() - start) / 1000));
  const begun = performance.now();
  await play(async (name, action) => {
    const start = performance.now();
    let passed = true;
    try {
      await action();
    } catch (error) {
      passed = false;
      failures.push(`${name}: ${error instanceof Stop ? error.message : /** @type {Error} */ (error).stack}`);
    }
    lines.push(`${since(start)}  ${passed ? "passed" : "FAILED"}  ${name}`);
    return passed;
  });
  console.log(["", ...lines, `${since(begun)}  in all`].join("\n"));
  if (failures.length > 0) throw new Stop(failures.join("\n"));
}
