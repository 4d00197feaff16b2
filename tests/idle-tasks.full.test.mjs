/** Tasks in which nothing happens cost the rounds of another task no work. */

import assert from "node:assert/strict";
import { test } from "node:test";

import { startLink } from "./support/link.mjs";
import { until } from "./support/server.mjs";
import { newSite, newStorage } from "./support/site.mjs";

const [IDLE, ROUNDS] = [40, 8];

test("a round reads nothing of idle tasks, and a change to one still takes effect", async (t) => {
  const [site, { database, blobs }] = await Promise.all([newSite(t), newStorage()]);
  const url = new URL(database);
  let replies = [];
  const link = await startLink(t, url.port, { onReply: (bytes) => replies.push(bytes) });
  [url.port, url.search] = [link.port, "sslmode=disable"];
  const tested = '\n[test]\ndata = "page/sample.csv"\n';
  const idle = Array.from({ length: IDLE }, (_, i) => site.taskFile(`idle-${i}`, tested));
  const storage = ["--database-url", url.href, "--blob-url", blobs, "--blob-grace", "1h"];
  const server = await site.serve([site.taskFile("busy", tested), ...idle, ...storage]);
  const isScored = async (task) => (await server.versions(task)).every(({ test_loss }) => test_loss > 0);
  for (let i = 0; i < IDLE; i++) await until("each first version is scored", () => isScored(`idle-${i}`));

  // PostgreSQL ends its reply to each statement with a message such as "SELECT 1".
  const work = async (task) => {
    replies = [];
    await server.train(task, ROUNDS);
    const text = Buffer.concat(replies).toString("latin1");
    return { statements: text.match(/(SELECT|UPDATE) \d+\0/g).length, names: text.split("idle-").length - 1 };
  };
  const crowded = await work("busy");
  // Once a minute a node lists its tasks in any case.
  assert.ok(crowded.names <= 2 * IDLE, `idle tasks were named ${crowded.names} times`);
  await until("the busy task's versions are scored", () => isScored("busy"));

  await server.admin("task", "pause", "idle-0");
  await server.admin("task", "resume", "idle-0");
  await server.train("idle-0", 1);
  await until("the woken task's version is scored", () => isScored("idle-0"));

  for (let i = 0; i < IDLE; i++) await server.admin("task", "delete", `idle-${i}`);
  const alone = await work("busy");
  // One statement for each idle task in each round would be this many more. Heartbeats make the rest.
  const counts = `${crowded.statements} statements beside idle tasks, and ${alone.statements} without`;
  t.diagnostic(counts);
  assert.ok(crowded.statements - alone.statements < IDLE * ROUNDS, counts);
});
