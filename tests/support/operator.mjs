/** What an operator has: a server with flags, keys and certificates, and its metrics. */

import { execFile, execFileSync } from "node:child_process";
import { chmodSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";

import { SignJWT } from "jose";

import { startAggregator } from "../../tools/aggregator.mjs";
import { covey } from "../../tools/build.mjs";
import { scratchFolder } from "../../tools/daemons.mjs";
import { DENSE, THREE } from "./updates.mjs";

export const SECRET = "a secret that is long enough to be accepted";
export const ADMIN_TOKEN = "the operator's token";

export const bearer = (token) => ({ headers: { authorization: `Bearer ${token}` } });

/** Gives a function that names a file in a new folder, and writes it if it is given a text. */
export function files(t) {
  const { path, remove } = scratchFolder("operator");
  t.after(remove);
  return (name, text) => {
    if (text !== undefined) writeFileSync(join(path, name), text);
    return join(path, name);
  };
}

/** Runs a command to its end. A failure is an error with `stderr`. */
export async function run(args, env = {}) {
  const options = { env: { COVEY_ADMIN_TOKEN: ADMIN_TOKEN, ...env }, timeout: 120_000 };
  return (await promisify(execFile)(covey, args, options)).stdout.trim();
}

export const taskText = (name, model, settings) =>
  `name = "${name}"\nmodel = ${JSON.stringify(model)}\n${settings}`;

/** Serves the task `t` until the test ends. */
export async function serve(t, flags, { model = DENSE, settings = THREE, env } = {}) {
  // Hooks run in order, and the server must end before its folder goes.
  t.after(() => server?.kill());
  let server = undefined;
  const file = files(t);
  server = await startAggregator([file("task.toml", taskText("t", model, settings)), ...flags], {
    COVEY_LISTEN: "127.0.0.1:0",
    COVEY_DATA_DIR: file("data"),
    COVEY_ADMIN_TOKEN: ADMIN_TOKEN,
    ...env,
  });
  const get = (path) => fetch(server.url + path, bearer(ADMIN_TOKEN));
  return {
    ...server,
    file,
    signal: (name) => process.kill(server.pid, name),
    status: async () => (await get("/v1/admin/tasks/t")).json(),
    metric: async (series) => sample(await (await get("/metrics")).text(), series),
  };
}

/** The value of the series that is written like this, or 0. */
export function sample(metrics, series) {
  const line = metrics.split("\n").find((line) => line.startsWith(`${series} `));
  return Number(line?.slice(series.length) ?? 0);
}

/** A token for the task `t`, as a back end would sign it. */
export function sign(claims, { key = Buffer.from(SECRET), ...header } = {}) {
  const exp = Math.floor(Date.now() / 1000) + 3600;
  return new SignJWT({ sub: "someone", tasks: ["t"], exp, ...claims })
    .setProtectedHeader({ alg: "HS256", ...header })
    .sign(key);
}

/** A new authority, and a certificate for 127.0.0.1 that it signed. */
export function certificates(file, name) {
  const [ca, caKey, cert, key] = ["ca", "ca-key", "cert", "key"].map((part) => file(`${name}-${part}.pem`));
  const make = (subject, out, keyOut, ...more) => {
    const request = "req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1".split(" ");
    const names = ["-subj", `/CN=${subject}`, "-out", out, "-keyout", keyOut];
    execFileSync("openssl", [...request, ...names, ...more], { stdio: "pipe" });
  };
  make(`${name} authority`, ca, caKey);
  const extensions = ["basicConstraints=CA:FALSE", "subjectAltName=IP:127.0.0.1"];
  make(name, cert, key, "-CA", ca, "-CAkey", caKey, ...extensions.flatMap((each) => ["-addext", each]));
  // nginx runs as another user.
  chmodSync(key, 0o644);
  return { ca, cert, key };
}
