/** Makes a server on loopback look as if it were on another machine, under a name that resolves nowhere. */

import { execFile } from "node:child_process";
import { promisify } from "node:util";

import { covey } from "../../tools/build.mjs";
import { files } from "./operator.mjs";

/** Chromium maps this name to loopback too. */
export const HOST = "fl.test";

export const elsewhere = (url, scheme = "https") => `${scheme}://${HOST}:${new URL(url).port}`;

/** Leads Node's requests for `HOST` to loopback, and gives the state folder that clients then default to. */
export function visitElsewhere(t) {
  const [real, before, home] = [globalThis.fetch, process.env.XDG_STATE_HOME, files(t)("state")];
  globalThis.fetch = async (request, options) => {
    const url = new URL(request.url ?? request);
    if (url.hostname !== HOST) return real(request, options);
    const { method, headers, redirect, signal } = request;
    const body = method === "POST" ? await request.arrayBuffer() : undefined;
    const target = `http://127.0.0.1:${url.port}${url.pathname}${url.search}`;
    return real(target, { method, headers, redirect, signal, body });
  };
  process.env.XDG_STATE_HOME = home;
  t.after(() => {
    globalThis.fetch = real;
    if (before === undefined) delete process.env.XDG_STATE_HOME;
    else process.env.XDG_STATE_HOME = before;
  });
  return home;
}

const COLUMNS = Array.from({ length: 13 }, (_, i) => `x${i}`);
/** With this table, the dense model's task takes `ROWS`. */
export const CSV_DATA = `\n[data]\nfeatures = ${JSON.stringify(COLUMNS)}\nlabel = "y"\n`;
export const ROWS = `${COLUMNS},y\n${Array(14).fill(1)}`;

/**
 * Runs `covey join` and gives its last line. A failure is an error with `stderr`. The server, which
 * takes absolute URLs, is also the proxy through which `HOST` is reached.
 */
export async function join(t, url, flags, env = {}, signal = undefined) {
  const proxy = `http://127.0.0.1:${new URL(url).port}`;
  const options = { env: { HTTP_PROXY: proxy, HTTPS_PROXY: proxy, ...env }, timeout: 120_000, signal };
  const command = promisify(execFile)(covey, ["join", url, "t", "--json", ...flags], options);
  t.after(() => command.child.kill());
  return JSON.parse((await command).stdout.trim().split("\n").pop());
}
