/**
 * `node tools/circles.mjs [FOLDER]`: lists the modules that import each other in a circle, in Rust, TypeScript,
 * JavaScript and Python. Siblings are compared at every level, each with all that is inside it.
 */

import { existsSync, readFileSync } from "node:fs";
import { join, posix } from "node:path";

import { fileImports } from "./file-imports.mjs";
import { Stop, main, output, root } from "./run.mjs";
import { rustImports } from "./rust-imports.mjs";

/**
 * @typedef {import("./file-imports.mjs").Import} Import
 * @typedef {Map<string, Map<string, Import[]>>} Graph For each module, its imports from each sibling.
 */

/**
 * Each import joins the two siblings at which its paths part.
 * @param {Import[]} imports
 */
function siblingGraph(imports) {
  /** @type {Graph} */
  const graph = new Map();
  for (const each of imports) {
    const depth = each.from.findIndex((part, index) => part !== each.to[index]) + 1;
    if (depth === 0) continue;
    const [from = "", to = ""] = [each.from, each.to].map((path) => path.slice(0, depth).join("/"));
    const edges = graph.get(from) ?? new Map();
    graph.set(from, edges.set(to, [...(edges.get(to) ?? []), each]));
  }
  return graph;
}

/**
 * Each set of siblings that all reach each other, with the imports among them.
 * @param {Map<string, string>} sources The text of each file, by its path.
 * @returns {Graph[]}
 */
export function findCircles(sources) {
  const graph = siblingGraph([...rustImports(sources), ...fileImports(sources)]);
  const edges = (/** @type {string} */ module) => graph.get(module) ?? new Map();
  const reached = (/** @type {string} */ start) => {
    const modules = new Set(edges(start).keys());
    for (const module of modules) for (const next of edges(module).keys()) modules.add(next);
    return modules;
  };
  return [...graph.keys()].sort().flatMap((first) => {
    const circle = [...reached(first)].filter((module) => reached(module).has(first)).sort();
    if (circle[0] !== first) return [];
    return new Map(
      circle.map((from) => [from, new Map([...edges(from)].filter(([to]) => circle.includes(to)))]),
    );
  });
}

/** @param {Graph} circle */
export function describeCircle(circle) {
  const lines = [...circle].flatMap(([from, edges]) =>
    [...edges].map(([to, imports]) => {
      const names = [...new Set(imports.map(({ file, name }) => `${posix.basename(file)}: ${name}`))];
      const more = names.length > 6 ? `, and ${names.length - 6} more` : "";
      return `  ${posix.basename(from)} -> ${posix.basename(to)}  (${names.slice(0, 6).join(", ")}${more})`;
    }),
  );
  const [first = ""] = circle.keys();
  return [`A circle of ${circle.size} in ${posix.dirname(first)}:`, ...lines].join("\n");
}

/** The repository's source files, with those that are not committed yet. */
export function readSources() {
  const files = output("git", ["ls-files", "--cached", "--others", "--exclude-standard"])?.split("\n");
  if (!files) throw new Stop("The source files are listed with git, which failed.");
  const sources = files.filter(
    (file) => /\.(rs|pyi?|[cm]?[jt]sx?)$/.test(file) && existsSync(join(root, file)),
  );
  return new Map(sources.map((file) => [file, readFileSync(join(root, file), "utf8")]));
}

await main(import.meta.url, () => {
  const folder = posix.normalize(`${process.argv[2] ?? "."}/`).replace(/^\.\/$/, "");
  const sources = readSources();
  if (![...sources.keys()].some((file) => file.startsWith(folder)))
    throw new Stop(`There are no source files in ${folder}. Name a folder from the repository's root.`);
  const circles = findCircles(sources).filter((circle) =>
    [...circle.values()].some((edges) =>
      [...edges.values()].flat().some(({ file }) => file.startsWith(folder)),
    ),
  );
  if (circles.length > 0) throw new Stop(circles.map(describeCircle).join("\n\n"));
  console.log("No modules import each other in a circle.");
});
