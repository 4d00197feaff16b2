/** The demo page. `?clients=N` fixes how many clients the tab runs, and `?backend=` sets their back end. */

import { setUpDigits } from "./digits.js";
import { element, findServer, say } from "./dom.js";
import { Federation } from "./federation.js";
import { fail } from "./notice.js";
import { setUpPenguins } from "./penguins.js";
import type { Setting, Task } from "./task.js";

async function start(): Promise<void> {
  const query = new URLSearchParams(location.search);
  const setting = {
    server: await findServer(),
    backend: query.get("backend") ?? "auto",
    clients: Number(query.get("clients")) || undefined,
  } as Setting;
  let federation: Federation | undefined;
  let running = true;
  const [digits, penguins] = await Promise.all([setUpDigits(), setUpPenguins(setting, startPenguins)]);

  function startPenguins(): void {
    if (chosen() === penguins) showTask();
  }

  function chosen(): Task {
    const name = document.querySelector<HTMLInputElement>("[name=task]:checked")?.value;
    return name === digits.name ? digits : penguins;
  }

  function showTask(): void {
    const task = chosen();
    for (const { name } of [digits, penguins]) element(name).hidden = name !== task.name;
    federation?.close();
    federation = new Federation({ ...setting }, task, running, followRestart);
  }

  /** A demo that is started again has its aggregator on another port. */
  async function followRestart(): Promise<void> {
    const server = await findServer().catch(() => setting.server);
    if (server === setting.server) return;
    setting.server = server;
    showTask();
  }

  element("tasks").onchange = showTask;
  element("stop").onclick = () => {
    running = !running;
    say("stop", running ? "Stop" : "Start");
    federation?.setRunning(running);
  };
  element("drop").onclick = () => federation?.dropOne();
  element("add").onclick = () => federation?.resize(1);
  element("remove").onclick = () => federation?.resize(-1);
  showTask();
}

start().catch((error: unknown) => fail(start, error));
