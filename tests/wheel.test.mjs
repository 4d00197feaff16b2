/** The wheel, installed as a user installs it. python/tests has the tests of what it does. */

import assert from "node:assert/strict";

import { ensurePython } from "../tools/python.mjs";
import { useRequirements, wheel } from "../tools/wheel.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { installPackage } from "./support/wheel.mjs";

test("with no PyTorch and no Node, the wheel simulates, serves and trains", async () => {
  const source = ["--no-index", "--find-links", useRequirements(), wheel()];
  const { run, runScript } = await installPackage(["python3"], source);
  await runScript("arrays.py");
  // It starts the command again, which here is no binary.
  assert.equal(JSON.parse(await run("covey", "bench", "--json", "--clients=3", "--length=100")).clients, 3);
  await assert.rejects(run("covey", "check", "missing.toml"), /missing\.toml/);
});

fullTest("beside PyTorch, the wheel takes a module from its export to trained weights", async () => {
  ensurePython();
  const source = ["--no-index", "--no-deps", "--ignore-installed", wheel()];
  const { runScript } = await installPackage(["python", "--system-site-packages"], source);
  await runScript("module.py");
});
