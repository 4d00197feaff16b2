/** Runs the commands of docs/tutorial.md in one shell, and does in Chromium what its text asks. */

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { test } from "node:test";

import { covey } from "../tools/build.mjs";
import { ensurePython } from "../tools/python.mjs";
import { output, root } from "../tools/run.mjs";
import { putOnPath } from "../tools/setup.mjs";
import { launch } from "./support/browser.mjs";
import { until } from "./support/server.mjs";

async function freePorts(count) {
  const servers = Array.from({ length: count }, () => createServer().listen(0, "127.0.0.1"));
  await Promise.all(servers.map((server) => once(server, "listening")));
  const ports = servers.map((server) => server.address().port);
  await Promise.all(servers.map((server) => once(server.close(), "close")));
  return ports;
}

/** Gives a function that runs commands and resolves to what they printed. */
function startShell(t, cwd, env) {
  const shell = spawn("bash", ["-e"], { cwd, env: { ...process.env, ...env }, detached: true });
  const closed = once(shell, "close");
  let printed = "";
  for (const stream of [shell.stdout, shell.stderr]) stream.on("data", (chunk) => (printed += chunk));
  t.after(async () => {
    // Its group holds whatever it left running.
    if (shell.stdout.readable) process.kill(-shell.pid, "SIGKILL");
    await closed;
    rmSync(cwd, { recursive: true });
  });
  return async (commands) => {
    printed = "";
    shell.stdin.write(`{\n${commands}} </dev/null 2>&1\necho "-- ran --"\n`);
    const isOver = () => printed.includes("-- ran --") || shell.exitCode !== null;
    await until(`this has run:\n${commands}`, isOver);
    assert.equal(shell.exitCode, null, `${commands}\n${printed}`);
    return printed;
  };
}

async function trainInThreeTabs(t, url, move) {
  await until("the page is served", () => fetch(url).catch(() => false));
  const browser = await launch({ webgpu: false });
  t.after(() => browser.close());
  const context = await browser.newContext();
  await context.route("**/main.js", async (route) => {
    const response = await route.fetch();
    await route.fulfill({ response, body: move(await response.text()) });
  });
  const visit = async () => {
    const page = await context.newPage();
    await page.goto(url);
    await page.getByRole("button", { name: "Train" }).click();
    return page.getByText(/Took part|Error/).textContent({ timeout: 60_000 });
  };
  for (const outcome of await Promise.all([visit(), visit(), visit()])) {
    assert.match(outcome, /Took part in 5 rounds/);
  }
}

test("the tutorial leads from a PyTorch model to a trained one", async (t) => {
  ensurePython();
  putOnPath(dirname(covey));
  const folder = mkdtempSync(join(tmpdir(), "covey-tutorial-"));
  const packed = output("npm", ["pack", "--ignore-scripts", "--silent", "--pack-destination", folder]);
  const COVEY_SDK = join(folder, packed.split("\n").pop());
  const run = startShell(t, folder, { COVEY_SDK, npm_config_offline: "true", npm_config_audit: "false" });

  // The tutorial's two ports may be taken here.
  const [server, site] = await freePorts(2);
  const move = (text) =>
    text
      .replace(/\b(8470|8000)\b/g, (port) => (port === "8470" ? server : site))
      .replace("covey serve", `covey serve --listen 127.0.0.1:${server}`);

  const page = readFileSync(join(root, "docs", "tutorial.md"), "utf8");
  let printed = "";
  for (const [, commands] of page.matchAll(/^```sh\n(.*?)^```$/gms)) {
    printed += await run(move(commands));
    if (commands.includes("http.server")) await trainInThreeTabs(t, `http://127.0.0.1:${site}`, move);
  }
  const simulated = JSON.parse(printed.match(/^\{"round":20,.*$/m)[0]);
  assert.ok(simulated.test_accuracy > 0.8, printed);
  assert.match(printed, /ended, with 20 of 20 rounds/);
  assert.ok(Number(printed.match(/PyTorch gets (\d+)% right/)[1]) > 85, printed);
});
