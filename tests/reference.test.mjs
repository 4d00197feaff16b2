/** What the docs promise of the package: a line for every error code. */

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { root } from "../tools/run.mjs";

const read = (path) => readFileSync(join(root, path));
const found = (text, pattern) => Array.from(String(text).matchAll(pattern), ([, code]) => code);

test("docs/errors.md has every code in the source, and no other", () => {
  const scripts = readdirSync(join(root, "sdk-wasm/js")).filter((name) => name.endsWith(".ts"));
  const client = [
    ...scripts.flatMap((name) =>
      found(read(`sdk-wasm/js/${name}`), /(?:CoveyError\(\s*|code(?::| :| =) )"([a-z-]+)"/g),
    ),
    ...["sdk-wasm/client", "sdk-wasm/model"].flatMap((crate) =>
      found(read(`${crate}/src/error.rs`), /"([a-z-]+)",?$/gm),
    ),
  ];
  const server = found(read("shared/src/refusal.rs"), /=> "([a-z-]+)"/g);
  const documented = found(read("docs/errors.md"), /^\| `([a-z-]+)` \|/gm);
  assert.deepEqual(documented.toSorted(), [...new Set([...client, ...server])].sort());

  // The type leaves out the codes under the last heading, which never reach an app.
  const [reaching] = String(read("docs/errors.md")).split("## Handled by the client");
  const typed = found(read("sdk-wasm/js/error.ts"), /^ {2}\| "([a-z-]+)"/gm);
  assert.deepEqual(typed.sort(), found(reaching, /^\| `([a-z-]+)` \|/gm).sort());
});
