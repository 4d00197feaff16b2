/** The tarball from `npm pack`, in the apps of tests/packaging, none of which has any configuration. */

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { readFileSync, rmSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, join } from "node:path";
import { createInterface } from "node:readline";
import { after, afterEach, test } from "node:test";
import { pathToFileURL } from "node:url";

import { root } from "../tools/run.mjs";
import {
  assertTrains,
  installTarball,
  pathWithout,
  run,
  serveFolder,
  temporaryFolder,
} from "./support/app.mjs";
import { launch } from "./support/browser.mjs";

const app = temporaryFolder(after);
await installTarball(app);
const browser = await launch({ webgpu: false });
after(() => browser.close());
// Vite sets it, and the next tool would take it for the user's choice.
afterEach(() => delete process.env.NODE_ENV);

/** What the page shows, in a fresh profile. */
async function visit(url, parameters) {
  const page = await browser.newPage();
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  try {
    await page.goto(`${url}?${new URLSearchParams(parameters)}`, { timeout: 90_000 });
    return await page.locator("output").textContent({ timeout: 90_000 });
  } finally {
    await page.close();
    assert.deepEqual(errors, []);
  }
}

function assertPageTrains(t, url, parameters) {
  return assertTrains(t, new URL(url).origin, (server) => visit(url, { server, ...parameters }));
}

async function inPageAndWorker(t, url) {
  await t.test("in the page", (t) => assertPageTrains(t, url));
  await t.test("in the app's own worker", (t) => assertPageTrains(t, url, { in: "worker" }));
}

// Vite 8 finds the files of a package that it has pre-bundled, and Vite 7 does not.
for (const [name, path] of [
  ["Vite", "vite"],
  ["Vite 7", pathToFileURL(join(app, "node_modules/vite-7/dist/node/index.js"))],
]) {
  const where = { root: app, logLevel: "warn" };

  test(`${name}'s dev server pre-bundles the package, and trains`, async (t) => {
    rmSync(join(app, "node_modules/.vite"), { recursive: true, force: true });
    const { createServer } = await import(path);
    const server = await createServer({ ...where, server: { host: "127.0.0.1", port: 0 } });
    t.after(() => server.close());
    await inPageAndWorker(t, (await server.listen()).resolvedUrls.local[0]);
    assert.match(readFileSync(join(app, "node_modules/.vite/deps/_metadata.json"), "utf8"), /@covey\/sdk/);
  });

  test(`${name}'s build trains`, async (t) => {
    await (await import(path)).build(where);
    await inPageAndWorker(t, `${await serveFolder(t, join(app, "dist"))}/index.html`);
  });
}

test("webpack's build trains", async (t) => {
  const webpack = createRequire(join(app, "package.json"))("webpack");
  const config = { mode: "production", context: app, output: { path: join(app, "dist"), clean: true } };
  const stats = await new Promise((resolve, reject) =>
    webpack(config, (error, stats) => (error ? reject(error) : resolve(stats))),
  );
  assert.deepEqual(stats.toJson().errors, []);
  await inPageAndWorker(t, `${await serveFolder(t, app)}/plain/webpack.html`);
});

test("Next.js", async (t) => {
  const next = join(app, "node_modules/next/dist/bin/next");
  // The second keeps it from asking the registry about its compilers for other platforms.
  const env = { ...process.env, NEXT_TELEMETRY_DISABLED: "1", NEXT_IGNORE_INCORRECT_LOCKFILE: "1" };
  await run(app, process.execPath, [next, "build"], env);
  const server = spawn(process.execPath, [next, "start", "-H", "127.0.0.1", "-p", "0"], { cwd: app, env });
  const closed = once(server, "close");
  t.after(() => (server.kill("SIGKILL"), closed));
  const url = await new Promise((resolve, reject) => {
    createInterface(server.stdout).on("line", (line) => {
      const found = /http:\/\/127\.0\.0\.1:\d+/.exec(line);
      if (found) resolve(found[0]);
    });
    closed.then(() => reject(new Error("Next.js did not start")));
  });

  await t.test("renders a page that imports the package", async () =>
    assert.match(await (await fetch(url)).text(), /<p>rendered<\/p>/),
  );
  await t.test("trains in that page", (t) => assertPageTrains(t, url));
  await t.test("trains in a server component", (t) => assertPageTrains(t, `${url}/on-server`));
});

test("Node trains, and then exits by itself", (t) =>
  assertTrains(t, undefined, (server) => run(app, process.execPath, ["src/node.js", server])));

const [OWN_POLICY, CDN_POLICY] = [
  ...readFileSync(join(root, "docs/install.md"), "utf8").matchAll(/^Content-Security-Policy:([^`]+)/gm),
].map(([, policy]) => policy.trim().replaceAll("\n", " "));

/** Opens the page that has no bundler, with every file served under `policy`. */
async function servePlain(t, policy, cdn) {
  let filled;
  const origin = await serveFolder(t, app, ({ headers }) => (headers["content-security-policy"] = filled));
  const open = (server) => {
    filled = policy.replaceAll("https://fl.example.com", server).replaceAll("https://cdn.example.com", cdn);
    return visit(`${origin}/plain/index.html`, { server, ...(cdn && { cdn }) });
  };
  return [origin, open];
}

test("a plain module script trains under the documented policy", async (t) =>
  assertTrains(t, ...(await servePlain(t, OWN_POLICY))));

test("a plain module script trains from a CDN under the documented policy", async (t) => {
  const cdn = await serveFolder(t, app, ({ headers }) => (headers["access-control-allow-origin"] = "*"));
  await assertTrains(t, ...(await servePlain(t, CDN_POLICY, cdn)));
});

for (const [what, policy, message] of [
  ["WebAssembly", OWN_POLICY.replace("'wasm-unsafe-eval'", ""), /Content.Security.Policy/i],
  ["workers", `${OWN_POLICY}; worker-src 'none'`, /Content-Security-Policy/],
]) {
  test(`a policy that forbids ${what} is named in the error`, async (t) => {
    const [origin, open] = await servePlain(t, policy);
    const failure = JSON.parse(await open(origin));
    assert.equal(failure.code, "load");
    assert.match(failure.message, message);
  });
}

test("no cache can hold another release's wasm or worker under this one's address", async (t) => {
  const served = new Map();
  const origin = await serveFolder(t, app, ({ body, headers }, path) => {
    if (path.includes("@covey")) served.set(basename(path), body);
    // Some hosts do not know the type.
    if (path.endsWith(".wasm")) headers["content-type"] = "application/octet-stream";
  });
  await assertPageTrains(t, `${origin}/plain/index.html`);
  assert.ok(served.delete("index.js"));
  assert.ok(
    ["worker.js", "covey.wasm", "model.wasm"].every((end) =>
      [...served.keys()].some((name) => name.endsWith(end)),
    ),
  );
  for (const [name, body] of served)
    assert.equal(name.split(".")[0], createHash("sha256").update(body).digest("hex").slice(0, 12));
});

const fallback = { status: 200, body: "<!doctype html>" };
for (const [file, how, reply, message] of [
  ["covey.wasm", "gone", { status: 404 }, /covey\.wasm gave HTTP status 404/],
  ["covey.wasm", "answered with the app's page", fallback, /covey\.wasm gave an HTML page/],
  ["worker.js", "gone", { status: 404 }, /worker\.js did not load/],
]) {
  test(`a cached page whose ${file} is ${how} says so`, async (t) => {
    const origin = await serveFolder(t, app, (original, path) => {
      if (path.endsWith(file)) Object.assign(original, reply).headers["content-type"] = "text/html";
    });
    const failure = JSON.parse(await visit(`${origin}/plain/index.html`, { server: origin }));
    assert.equal(failure.code, "load");
    assert.match(failure.message, message);
  });
}

for (const [name, options] of [
  ["a bundler", "--module esnext --moduleResolution bundler --lib es2022,dom"],
  ["Node", "--module nodenext --lib es2022 --types node"],
]) {
  test(`the types hold in a strict project for ${name}`, async () => {
    const strict = "--noEmit --strict --exactOptionalPropertyTypes --target es2022";
    const args = [...`${strict} ${options}`.split(" "), "--typeRoots", join(root, "node_modules/@types")];
    assert.equal(await run(app, join(root, "node_modules/.bin/tsc"), [...args, "types/consumer.ts"]), "");
  });
}

test("building the package with no Rust says what to install", async () => {
  const env = { PATH: pathWithout(app, /^(rust.*|cargo|micromamba)$/), XDG_CACHE_HOME: join(app, "cache") };
  await assert.rejects(run(root, "npm", ["run", "prepare"], env), /Covey needs Rust .* https:\/\/rustup\.rs/);
});
