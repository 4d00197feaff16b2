/** The manual's JavaScript and TypeScript, under strict `tsc` against the built package. */

import assert from "node:assert/strict";
import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { root } from "../tools/run.mjs";
import { run, temporaryFolder } from "./support/app.mjs";

/** What a snippet may use without declaring it. One that declares such a name hides this one. */
const GIVEN = `
import type * as covey from "@covey/sdk";
declare global {
  const connect: typeof covey.connect, loadModel: typeof covey.loadModel, CoveyError: typeof covey.CoveyError;
  const client: covey.Client, model: covey.Model, data: covey.Data;
  const url: string, SERVER: string, token: string;
  const file: File, heldOut: File, drawings: HTMLCanvasElement[], labels: number[];
  const notice: HTMLElement, checkbox: HTMLInputElement;
}`;

const FENCE = /^ *```(js|mjs|javascript|ts|mts|typescript)\b.*\n([^]*?)^ *```/gm;

/** Each snippet as a module, on the lines that it has in its page, so that an error names the place. */
function modulesOf(page) {
  const text = readFileSync(join(root, page), "utf8");
  return [...text.matchAll(FENCE)].flatMap(({ 1: language, 2: code, index }) => {
    const line = text.slice(0, index).split("\n").length;
    // JavaScript is also pasted into TypeScript, which reads no types from comments.
    const endings = /^(m?ts|typescript)$/.test(language)
      ? ["mts"]
      : /@param|@type/.test(code)
        ? ["mjs"]
        : ["mjs", "mts"];
    const name = `${page.replaceAll("/", "-")}-${line}`;
    return endings.map((ending) => [`${name}-${ending}.${ending}`, "\n".repeat(line) + code]);
  });
}

test("every snippet of the manual compiles", async (t) => {
  const pages = await run(root, "git", ["ls-files", "--cached", "--others", "--exclude-standard", "*.md"]);
  const modules = pages.trim().split("\n").flatMap(modulesOf);
  for (const page of ["README.md", "docs-javascript.md"])
    assert.ok(
      modules.some(([name]) => name.startsWith(page)),
      `no snippet is found in ${page}`,
    );

  const app = temporaryFolder((remove) => t.after(remove));
  mkdirSync(join(app, "node_modules/@covey"), { recursive: true });
  symlinkSync(root, join(app, "node_modules/@covey/sdk"));
  for (const name of ["jose", "@types"])
    symlinkSync(join(root, "node_modules", name), join(app, "node_modules", name));
  const settings = {
    extends: join(root, "tsconfig.base.json"),
    compilerOptions: { noEmit: true, checkJs: true, exactOptionalPropertyTypes: true, types: ["node"] },
  };
  for (const [name, text] of [...modules, ["given.mts", GIVEN], ["tsconfig.json", JSON.stringify(settings)]])
    writeFileSync(join(app, name), text);
  assert.equal(await run(app, join(root, "node_modules/.bin/tsc"), []), "");
});
