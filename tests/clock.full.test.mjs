/** A server whose clock is wrong for a while, and is then put right. libfaketime moves it. */

import assert from "node:assert/strict";
import { existsSync, mkdirSync, renameSync, utimesSync } from "node:fs";
import { test } from "node:test";

import { startAggregator } from "../tools/aggregator.mjs";
import { useFakeTime } from "../tools/setup.mjs";
import { ADMIN_TOKEN, SECRET, bearer, files, sign } from "./support/operator.mjs";
import { until } from "./support/server.mjs";
import { field, report } from "./support/statistics.mjs";
import { DENSE, THREE, examples, train } from "./support/updates.mjs";

const [HOUR, DAY] = [3600, 24 * 3600];
/** In the middle of an hour, so that no window ends while a test runs. */
const START = Date.UTC(new Date().getUTCFullYear() + 3, 0, 1, 12, 20) / 1000;

/** `setClock` takes the seconds by which the server's clock is ahead. */
async function serveWithClock(t, settings, flags = [], prepare = undefined) {
  t.after(() => server?.kill());
  let server = undefined;
  const [file, offset] = [files(t), START - Math.floor(Date.now() / 1000)];
  const setClock = (ahead) => {
    const seconds = offset + ahead;
    renameSync(file("next", `${seconds < 0 ? "" : "+"}${seconds}`), file("clock"));
  };
  setClock(0);
  const task = file("task.toml", `name = "t"\n${settings}`);
  await prepare?.(task, file);
  server = await startAggregator([task, "--listen", "127.0.0.1:0", "--data-dir", file("data"), ...flags], {
    COVEY_ADMIN_TOKEN: ADMIN_TOKEN,
    LD_PRELOAD: useFakeTime(),
    FAKETIME_TIMESTAMP_FILE: file("clock"),
    FAKETIME_NO_CACHE: "1",
    FAKETIME_DONT_FAKE_MONOTONIC: "1",
  });
  const get = async (path) =>
    (await fetch(`${server.url}/v1/admin/tasks/t${path}`, bearer(ADMIN_TOKEN))).json();
  return { ...server, setClock, get, file };
}

const tokenOf = (user) => sign({ sub: `user ${user}`, exp: START + 365 * DAY });

test("a client counts once in a window, wherever the clock has been meanwhile", async (t) => {
  const digits = field("digit", { type: "integer", range: [0, 1e9], operators: ["sum"] });
  const settings = `[statistics]\nwindow = "1h"${digits}\n[round]\nclients = 3`;
  const server = await serveWithClock(t, settings, ["--jwt-secret", SECRET]);
  const reportAt = async (ahead, users) => {
    server.setClock(ahead);
    const send = async (user) => report(server.url, [{ digit: 10 ** user }], { token: await tokenOf(user) });
    return [...new Set((await Promise.all(users.map(send))).map(({ reason }) => reason))].join();
  };
  assert.equal(await reportAt(0, [0, 1, 2]), "done");
  assert.equal(await reportAt(2 * HOUR, [3, 4, 5]), "done");
  assert.equal(await reportAt(0, [0, 1, 2]), "already-reported");
  assert.equal(await reportAt(30 * DAY, [0, 1, 2]), "done");
  assert.equal(await reportAt(0, [0, 1, 2]), "already-reported");
  // A report in a window to come keeps nobody out of this one, and still counts when that comes.
  assert.equal(await reportAt(0, [3, 4, 5]), "done");
  assert.equal(await reportAt(HOUR, [0, 1, 2]), "done");
  assert.equal(await reportAt(2 * HOUR, [3, 4, 5]), "already-reported");
  // Who is in the first window is forgotten by now, so a clock that falls behind finds it closed.
  assert.equal(await reportAt(3 * HOUR, [0, 1, 2]), "done");
  assert.equal(await reportAt(0, [0, 1, 2]), "window-closed");
  assert.match(server.log(), /the clock is back in a closed window/);

  const { windows } = await server.get("/statistics?after=0");
  const first = Math.floor(START / HOUR);
  assert.deepEqual(
    windows.map(({ window, fields }) => [window - first, fields.digit.sum]),
    [
      [0, 111111],
      [1, 111],
      [2, 111000],
      [3, 111],
      [720, 111],
    ],
  );
  assert.equal((await server.get("")).statistics.at(-1).window, first, "the latest is not one to come");
});

test("after a round with the clock 30 days ahead, a subject waits for min_interval and no longer", async (t) => {
  const settings = `model = ${JSON.stringify(DENSE)}\n${THREE}\nmin_interval = "1h"`;
  const server = await serveWithClock(t, settings, ["--jwt-secret", SECRET]);
  const trainAt = async (ahead, maxWait) => {
    server.setClock(ahead);
    const visit = async (user) =>
      train(server.url, examples(5, user), { maxWait }, { token: await tokenOf(user) });
    return (await Promise.all([1, 2, 3].map(visit))).map(({ reason }) => reason).join();
  };
  assert.equal(await trainAt(30 * DAY, 60_000), "done,done,done");
  assert.equal(await trainAt(0, 3000), "max-wait,max-wait,max-wait");
  assert.equal(await trainAt(HOUR + 1, 60_000), "done,done,done");
});

test("a clock that is years ahead of the blob store's sweeps away nothing new", async (t) => {
  const orphan = (digit) => `data/blobs/${"a".repeat(32)}/${digit.repeat(32)}`;
  // With the true time, a round commits and two objects are left behind, of which one is old.
  const prepare = async (task, file) => {
    const first = await startAggregator([task, "--listen", "127.0.0.1:0", "--data-dir", file("data")]);
    await Promise.all([1, 2, 3].map((seed) => train(first.url, examples(5, seed)))).finally(first.kill);
    mkdirSync(file(orphan("")));
    file(orphan("1"), "its row is about to be written");
    utimesSync(file(orphan("2"), "a crash left it"), 0, 0);
  };
  const settings = `model = ${JSON.stringify(DENSE)}\n${THREE}`;
  const server = await serveWithClock(t, settings, ["--blob-grace", "1s"], prepare);
  await until("it has swept", () => server.log().includes("swept"));
  assert.match(server.log(), /swept.* cohorts=0/);
  assert.deepEqual(
    ["1", "2"].map((digit) => existsSync(server.file(orphan(digit)))),
    [true, false],
  );
});
