/** The demo's second page, on which visitors come and go one at a time. */

import { element, findServer, say } from "../dom.js";
import { clearPreview } from "../masks.js";
import { fetchTestSet } from "../mnist.js";
import { fail } from "../notice.js";
import { Scores } from "../scores.js";
import type { Scored } from "../task.js";
import { Watcher } from "../watcher.js";
import { showBatch } from "./batch.js";
import { TASK, fetchPrepare } from "./task.js";
import { Traffic } from "./traffic.js";
import { adopt } from "./weights.js";

/** In milliseconds. The batch gains a few reports in this time. */
const INTERVAL = 300;

async function start(): Promise<void> {
  clearPreview();
  const [server, prepare] = await Promise.all([findServer(), fetchPrepare()]);
  const testSet = await fetchTestSet(prepare);
  const task: Scored = { name: TASK, ...testSet, adopt, forget: () => undefined };
  const watcher = new Watcher(
    server,
    TASK,
    (status) => {
      if (!status) return void followRestart();
      showBatch(status);
      scores.heardOf(status.version);
    },
    INTERVAL,
  );
  const scores: Scores = new Scores(watcher, task, "Round, of 100 visitors each");

  /** A demo that is started again has its aggregator on another port. */
  async function followRestart(): Promise<void> {
    if ((await findServer().catch(() => server)) !== server) location.reload();
  }

  const [traffic, button] = [new Traffic({ server, prepare }), element<HTMLButtonElement>("stop")];
  let running = true;
  button.disabled = false;
  button.onclick = () => {
    running = !running;
    say("stop", running ? "Stop" : "Start");
    if (running) traffic.start();
    else traffic.stop();
  };
  traffic.start();
}

start().catch((error: unknown) => fail(start, error));
