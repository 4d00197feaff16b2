/** Reads which file imports which, in TypeScript, JavaScript and Python. */

import { posix } from "node:path";

/**
 * @typedef {object} Import
 * @property {string[]} from The path of the module that imports, from the outside in.
 * @property {string[]} to
 * @property {string} file
 * @property {string} name What is imported.
 */

/** Matches static, dynamic and type imports, and those in JSDoc, which parsers take for comments. */
const SCRIPT_IMPORT = /\b(?:from|import|require)\s*\(?\s*"(\.\.?\/[^"]+)"/g;
const PYTHON_IMPORT = /^[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*\)|.*)/gm;

/**
 * Each import of a script, as the files that it may mean, the likeliest first.
 * @param {string} file
 * @param {string} text
 */
function scriptCandidates(file, text) {
  return [...text.matchAll(SCRIPT_IMPORT)].map(([, specifier = ""]) => {
    const path = posix.join(posix.dirname(file), specifier);
    return [
      path,
      path.replace(/\.js$/, ".ts"),
      ...[".ts", ".js", "/index.ts", "/index.js"].map((end) => path + end),
    ];
  });
}

/**
 * The same for Python, where an absolute import may start in any folder above the file.
 * @param {string} file
 * @param {string} text
 */
function pythonCandidates(file, text) {
  const folders = file.split("/").map((_, up) => posix.join(file, "../".repeat(up + 1)));
  return [...text.replace(/#.*/g, "").matchAll(PYTHON_IMPORT)].flatMap(([, source = "", names = ""]) => {
    const dots = source.search(/[^.]|$/);
    const starts = dots > 0 ? folders.slice(dots - 1, dots) : folders;
    return (names.replace(/ as \w+/g, "").match(/[\w.*]+/g) ?? []).map((name) =>
      starts
        .flatMap((start) =>
          [`${source}.${name}`, source].filter(Boolean).map((path) => posix.join(start, ...path.split("."))),
        )
        .flatMap((path) => [`${path}.py`, `${path}.pyi`, posix.join(path, "__init__.py")]),
    );
  });
}

/**
 * @param {Map<string, string>} sources
 * @returns {Import[]}
 */
export function fileImports(sources) {
  return [...sources].flatMap(([file, text]) => {
    if (file.endsWith(".rs")) return [];
    return (/\.pyi?$/.test(file) ? pythonCandidates : scriptCandidates)(file, text).flatMap((candidates) => {
      const to = candidates.find((candidate) => sources.has(candidate));
      return to ? [{ from: file.split("/"), to: to.split("/"), file, name: posix.basename(to) }] : [];
    });
  });
}
