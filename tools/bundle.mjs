/** Writes the package's code into dist: two entry points, the worker and the wasm module, one file each. */

import { createHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { build } from "rolldown";

import { root } from "./run.mjs";

const source = join(root, "sdk-wasm", "js");
const dist = join(root, "dist");

/**
 * @param {string} entry
 * @param {boolean} minify
 */
async function bundle(entry, minify) {
  const input = join(source, entry);
  const { output } = await build({
    input,
    external: /^node:/,
    write: false,
    output: { minify, comments: false },
  });
  if (output.length !== 1) throw new Error(`${entry} must come out as one file`);
  return output[0].code;
}

/**
 * Names a file by its content, so that no cache can pair it with the code of another release.
 * @param {string} name
 * @param {string | Buffer} content
 */
function writeHashed(name, content) {
  const hashed = `${createHash("sha256").update(content).digest("hex").slice(0, 12)}.${name}`;
  writeFileSync(join(dist, hashed), content);
  return hashed;
}

// The module does not go through wasm-opt, whose -O2 made the CNN train a quarter slower.
const wasm = readFileSync(join(source, "wasm", "covey_bg.wasm"));
// An app's bundler copies the worker as it is, so it is minified here.
const worker = await bundle("worker.ts", true);
const index = (await bundle("index.ts", false))
  .replace('"./covey.wasm"', `"./${writeHashed("covey.wasm", wasm)}"`)
  .replace('"./worker.js"', `"./${writeHashed("worker.js", worker)}"`);
writeFileSync(join(dist, "index.js"), index);
const node = (await bundle("node.ts", false)).replace("WASM_BASE64", `"${wasm.toString("base64")}"`);
writeFileSync(join(dist, "node.js"), node);
