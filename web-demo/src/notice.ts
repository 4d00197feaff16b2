/** The line at the top of the page. It shows a problem for as long as the problem lasts. */

import { describe, say } from "./dom.js";

const problems = new Map<object, string>();

/** Sets what is wrong with `source`. Without a text, it is well again. */
export function notify(source: object, text?: string): void {
  if (problems.get(source) === text) return;
  if (text) problems.set(source, text);
  else problems.delete(source);
  say("notice", [...problems.values()][0] ?? "");
}

export function fail(source: object, error: unknown): void {
  notify(source, `Something went wrong: ${describe(error)}`);
}
