/** Reads the aggregator's status of a task. */

import { CoveyError } from "./error.js";
import type { Status } from "./types.js";

/** The server's keys are in snake case, and it writes null for what is absent. */
function revive(_: string, value: unknown): unknown {
  if (typeof value !== "object" || value === null || Array.isArray(value)) return value;
  const camel = (key: string) => key.replace(/_./g, (pair) => pair.slice(1).toUpperCase());
  const present = Object.entries(value).filter(([, each]) => each !== null);
  return Object.fromEntries(present.map(([key, each]) => [camel(key), each]));
}

export function readStatus(json: string): Status {
  try {
    // The keys of statistics are the task's own names.
    const { statistics } = JSON.parse(json) as Status;
    return { ...(JSON.parse(json, revive) as Status), ...(statistics && { statistics }) };
  } catch (cause) {
    throw new CoveyError("protocol", "the server's status of the task is not JSON", { cause });
  }
}
