/** Writes the package's code into dist: two entry points, the worker and the parts of the wasm module, one file each. */

import { createHash } from "node:crypto";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";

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

// The files do not go through wasm-opt, whose -O2 made the CNN train a quarter slower.
const [urls, texts] = /** @type {[string[], string[]]} */ ([[], []]);
for (const file of readdirSync(join(source, "wasm")).filter((name) => name.endsWith(".wasm"))) {
  const [name, wasm] = [basename(file, ".wasm"), readFileSync(join(source, "wasm", file))];
  // Vite would turn it into a `data:` URL, which the documented policy forbids.
  if (wasm.length <= 4096) throw new Error(`${file} is too small to be a part of its own`);
  urls.push(`${name}: new URL("./${writeHashed(file, wasm)}", import.meta.url)`);
  texts.push(`${name}: "${wasm.toString("base64")}"`);
}
const worker = writeHashed("worker.js", await bundle("worker.ts", true));
const index = (await bundle("index.ts", true))
  .replace("WASM_URLS", `({ ${urls.join(", ")} })`)
  .replace("WORKER_URL", `new URL("./${worker}", import.meta.url)`);
writeFileSync(join(dist, "index.js"), index);
const node = (await bundle("node.ts", false)).replace("WASM_BASE64", `({ ${texts.join(", ")} })`);
writeFileSync(join(dist, "node.js"), node);
