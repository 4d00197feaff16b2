/** Every test is in one tier, and a phase that fails hides no other. */

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { test } from "node:test";

import { runPhases } from "../tools/phases.mjs";
import { Stop } from "../tools/run.mjs";
import { testFiles } from "../tools/test.mjs";

const MIXED = `import { fullTest, test } from "${new URL("support/tiers.mjs", import.meta.url)}";
test("one", () => console.log("ran the quick test"));
fullTest("other", () => console.log("ran the full test"));`;

function folderOf(t, files) {
  const folder = mkdtempSync(join(tmpdir(), "covey-tiers-"));
  t.after(() => rmSync(folder, { recursive: true }));
  for (const [path, text] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, path)), { recursive: true });
    writeFileSync(join(folder, path), text);
  }
  return folder;
}

test("a test file is in a tier by its name, and one that would be in none is refused", (t) => {
  const files = { "a.test.mjs": "", "b.full.test.mjs": "", "deep/c.test.mjs": MIXED, "support/d.mjs": "" };
  assert.deepEqual(testFiles(folderOf(t, files)), {
    quick: ["a.test.mjs", "deep/c.test.mjs"],
    full: ["b.full.test.mjs", "deep/c.test.mjs"],
  });
  for (const stray of ["e.tests.mjs", "deep/e.test.js"])
    assert.throws(
      () => testFiles(folderOf(t, { ...files, [stray]: "" })),
      new RegExp(`No tier runs ${stray}`),
    );
});

test("each tier runs its own tests of a file, and the quick one names those that it leaves", (t) => {
  const folder = folderOf(t, { "a.test.mjs": MIXED, "a.full.test.mjs": MIXED });
  for (const [file, tier, expected] of [
    ["a.test.mjs", "quick", ["ran the quick", "left to"]],
    ["a.test.mjs", "full", ["ran the full"]],
    ["a.test.mjs", undefined, ["ran the quick", "ran the full"]],
    ["a.full.test.mjs", "full", ["ran the quick", "ran the full"]],
  ]) {
    const options = { env: { COVEY_TEST_TIER: tier }, encoding: "utf8" };
    const { stdout } = spawnSync(process.execPath, [join(folder, file)], options);
    assert.deepEqual(stdout.match(/ran the \w+|left to/g), expected, `${file} in the tier ${tier}`);
  }
});

test("the phases go on after a failure, and the end names each failure and each time", async (t) => {
  const log = t.mock.method(console, "log", () => {});
  const fail = (message) => () => Promise.reject(new Stop(message));
  const played = runPhases(async (phase) => {
    await phase("first", fail("one cause"));
    await phase("second", () => {});
    await phase("third", fail("another"));
  });
  await assert.rejects(played, { message: "first: one cause\nthird: another" });
  const lines = log.mock.calls[0].arguments[0].trim().split(/\s*\d+:\d\d {2}/);
  assert.deepEqual(lines, ["", "FAILED  first", "passed  second", "FAILED  third", "in all"]);
});
