/** The crates of the workspace, as cargo lists them. */

import { Stop, output } from "./run.mjs";

/**
 * @returns {{
 *   name: string,
 *   manifest_path: string,
 *   targets: { crate_types: string[] }[],
 *   dependencies: { name: string, kind: "dev" | "build" | null }[],
 * }[]}
 */
export function crates() {
  const metadata = output("cargo", ["metadata", "--no-deps", "--format-version=1"]);
  if (!metadata) throw new Stop("`cargo metadata` failed. Run it to see why.");
  return JSON.parse(metadata).packages;
}
